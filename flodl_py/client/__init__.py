"""Private: the rank's side. Its public names are exported by `flodl_py`."""
