"""Only a path that older pickles name. Training is in `_training`."""
