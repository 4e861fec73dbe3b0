"""The read-only HTTP face of both daemons: health, metrics and the page."""
