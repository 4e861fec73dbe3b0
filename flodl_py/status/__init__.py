"""The read-only HTTP face of both daemons."""
