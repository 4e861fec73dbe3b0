"""The `flodl` command. Every command and its flags are declared in commands.py."""
