"""A regular package, or any installed `tests` would hide it from `python -m tests.gpu`."""
