"""Messages, frames, the handshake and the actions of state machines. It does no I/O."""
