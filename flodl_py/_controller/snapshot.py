"""What a controller must remember to take up a run, after a restart or from another."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from flodl_py._controller.roster import Departure, Member
from flodl_py._controller.routing import RouteChoice
from flodl_py._controller.subgroup import StoredSubgroup
from flodl_py._protocol.actions import Action
from flodl_py._protocol.election import Mandate, Replica
from flodl_py._protocol.records import Outcome


class Snapshot(Struct, frozen=True):
    incarnation: int = 0
    host_names: dict[str, str] = {}
    members: dict[int, Member] = {}
    departed: dict[int, Departure] = {}
    outcomes: tuple[Outcome, ...] = ()  # one a group; the relays may know later ones
    subgroups: dict[int, StoredSubgroup] = {}
    # Version 1 lacks these, and so has no host that drains and no standby.
    draining: tuple[str, ...] = ()
    mandate: Mandate = Mandate()


class Settings(Struct, frozen=True):
    """The first controller's flags, which hold for all that follow it."""

    world_size: int
    max_wait_s: float | None
    route: RouteChoice
    checkpoint_every_s: float | None


class SaveSnapshot(Action):
    """Must be durable before any later action is carried out."""

    snapshot: Snapshot


_decode = msgspec.json.Decoder(tuple[Settings, Snapshot]).decode


def encode_replica(mandate: Mandate, settings: Settings, snapshot: Snapshot) -> Replica:
    return Replica(mandate, msgspec.json.encode((settings, replace(snapshot, mandate=Mandate()))))


def decode_replica(replica: Replica) -> tuple[Settings, Snapshot]:
    settings, snapshot = _decode(replica.state)
    return settings, replace(snapshot, mandate=replica.mandate)
