"""What a relay has promised in elections, and its copy of the controller's state."""

from msgspec import Struct

from flodl_py._protocol.actions import Action
from flodl_py._protocol.election import Replica, Voter


class Ballot(Struct, frozen=True):
    """A relay that loses it takes a new id, so none can break a promise that it has forgotten."""

    voter: Voter
    replica: Replica = Replica()


class SaveBallot(Action):
    """Must be durable before any later action, if the relay has a state folder."""

    ballot: Ballot | None  # None once it has resigned
