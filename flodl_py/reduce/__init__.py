"""Private: how tensors are laid out in a round, and the arithmetic on its chunks."""
