"""What a controller must remember to take up a run after a restart."""

from msgspec import Struct

from flodl_py._controller.roster import Departure, Member
from flodl_py._controller.subgroup import StoredSubgroup
from flodl_py._protocol.actions import Action
from flodl_py._protocol.records import Outcome


class Snapshot(Struct, frozen=True):
    incarnation: int = 0
    host_names: dict[str, str] = {}
    members: dict[int, Member] = {}
    departed: dict[int, Departure] = {}
    outcomes: tuple[Outcome, ...] = ()  # one a group; the relays may know later ones
    subgroups: dict[int, StoredSubgroup] = {}


class SaveSnapshot(Action):
    """Must be durable before any later action is carried out."""

    snapshot: Snapshot
