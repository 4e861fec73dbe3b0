"""`flodl_py.join`: an ordinary loop, on state that every rank replicates. Start at run.py."""
