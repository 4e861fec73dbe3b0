"""How long each kind of silence may last. None of them limits the length of a round."""

import math
from dataclasses import astuple, dataclass

from flodl_py._base.variables import variable
from flodl_py.errors import ConfigError

# A supervisor that signals every process, or a launcher that passes one on, repeats a SIGTERM.
SAME_SIGNAL_S = 2.0
_MIN_SCALE = 0.1
_MAX_SECONDS = 1e9  # as good as never, and still fits the kernel's timers


@dataclass(frozen=True)
class Deadlines:
    connect_s: float = 30.0
    handshake_s: float = 10.0
    write_s: float = 30.0  # without progress
    silence_s: float = 5.0  # until a silent host or a stopped rank is lost
    patience_s: float = 120.0  # a rank without its relay, or a relay without a controller
    heartbeat_s: float = 0.25
    redial_s: float = 1.5  # TCP's own back-off can outlast `silence_s`, so a relay dials afresh
    reset_s: float = 0.1  # for a live relay to come back after its connection was reset
    peer_s: float = 2.5  # until a silent link between relays is routed round
    probe_s: float = 0.2  # for which each direction of a short link is measured
    late_notice_s: float = 10.0
    grace_s: float = 3.0  # the least for which a training window waits for a late rank

    @property
    def lease_s(self) -> float:
        """For which a relay decides rounds alone. It ends before a new run can form."""
        return self.redial_s

    def scaled(self, scale: float) -> "Deadlines":
        return Deadlines(*(min(seconds * scale, _MAX_SECONDS) for seconds in astuple(self)))

    @staticmethod
    def from_environment() -> "Deadlines":
        text = variable("FLODL_NET_TIMEOUT_SCALE") or "1"
        try:
            scale = float(text)
        except ValueError:
            scale = math.nan
        if not (math.isfinite(scale) and scale >= _MIN_SCALE):
            raise ConfigError(
                f"FLODL_NET_TIMEOUT_SCALE must be a finite number of at least {_MIN_SCALE}, "
                f"but is {text!r}."
            )
        return Deadlines().scaled(scale)
