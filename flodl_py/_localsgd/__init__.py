"""A training rank's decisions, as a state machine with no torch, threads, clocks or sockets."""
