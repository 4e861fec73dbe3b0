"""The daemon that owns membership, commits rounds and stores checkpoints."""
