"""Private: the daemon that owns membership and commits rounds."""
