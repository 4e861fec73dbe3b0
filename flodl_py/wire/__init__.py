"""Private: bytes on a socket. Shared by the controller, the relay and the client."""
