"""Every error that flodl-py raises on purpose. Import them from `flodl_py`."""


class FlodlError(Exception):
    """Base of all the others. A message says what was expected, what happened and what to try."""


class ConfigError(FlodlError, ValueError):
    """An argument, setting or file cannot be used."""


class AuthenticationError(FlodlError):
    """The peer holds another salt, or a frame was altered or replayed."""


class ProtocolError(FlodlError):
    """The peer sent something that the protocol does not allow."""


class SchemaMismatchError(FlodlError):
    """Ranks called different collectives, or passed different tensors. The group stays usable."""


class DeadlineError(FlodlError, TimeoutError):
    """A peer stayed unreachable or silent for longer than its deadline."""


class ConnectionLostError(FlodlError, ConnectionError):
    """The connection to the relay ended. Connect again to go on."""


class EvictedError(FlodlError):
    """The run went on without this rank. Connect again to wait for `admit()`."""


class PeerFailedError(FlodlError):
    """The collective could not complete without `rank`. In an agreement, it failed in `step`."""

    def __init__(self, message: str, rank: int, step: int | None = None) -> None:
        super().__init__(message, rank)
        self.rank = rank
        self.step = step

    def __str__(self) -> str:
        return str(self.args[0])
