"""Finds or starts the daemons for ranks of another launcher. Importing it loads no torch."""
