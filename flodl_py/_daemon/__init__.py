"""The daemons as processes: assembling a controller, signals, and the host daemon."""
