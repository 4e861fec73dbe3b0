"""The daemon that folds one host's ranks and speaks for them."""
