"""The rank's side of collectives. Its public names are exported by `flodl_py`."""
