"""What a controller is started with."""

from dataclasses import dataclass, field

from msgspec.structs import asdict

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.limits import Sizing
from flodl_py._controller.routing import RouteChoice
from flodl_py._controller.snapshot import Settings


@dataclass(frozen=True)
class ControllerConfig:
    world_size: int
    max_wait_s: float | None = None  # for a live rank that is late
    deadlines: Deadlines = field(default_factory=Deadlines)
    sizing: Sizing = field(default_factory=Sizing)
    route: RouteChoice = "auto"
    checkpoint_every_s: float | None = None

    def settings(self) -> Settings:
        return Settings(self.world_size, self.max_wait_s, self.route, self.checkpoint_every_s)

    @staticmethod
    def inherited(settings: Settings, deadlines: Deadlines, sizing: Sizing) -> "ControllerConfig":
        return ControllerConfig(**asdict(settings), deadlines=deadlines, sizing=sizing)
