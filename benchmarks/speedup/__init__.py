"""How much sooner than its fastest machine a cluster reaches the same loss."""
