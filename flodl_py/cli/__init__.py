"""Private: the `flodl` command."""
