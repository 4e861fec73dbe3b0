"""Sockets, shared memory, and the driver that runs a state machine on an event loop."""
