"""A world of one, so that a script also runs with no daemon at all."""

from flodl_py._client.session import Reply, closed_error
from flodl_py._protocol.records import WORLD, Call, Contribution, Outcome
from flodl_py._reduce.layout import layout_of
from flodl_py._reduce.ops import check_domain, check_slices
from flodl_py._reduce.packing import Packed
from flodl_py.errors import ConfigError


class SoloSession:
    def __init__(self, group: int = WORLD) -> None:
        self.rank = 0
        self.last = Outcome("solo", group, 0, (0,))
        self._closed = False

    def open(self) -> None:
        """A world of one has formed already."""

    def run(self, call: Call, contribution: Contribution, source: Packed) -> Reply:
        if self._closed:
            raise closed_error()
        check_domain(call.op, layout_of(call.schema))
        if call.slices:
            check_slices(layout_of(call.schema).specs[0].shape, 1)
        if call.root != self.rank:
            raise ConfigError(f"The root must be rank 0 in a world of one, but is {call.root}.")
        rejected = call.op == "average" and contribution.contributes and not source.is_finite()
        self.last = Outcome(
            self.last.run,
            self.last.group,
            contribution.number,
            members=(0,),
            ranks=() if rejected else (0,),
            mass=0.0 if rejected else contribution.weight,
            rejected=(0,) if rejected else (),
            notes={0: contribution.note} if contribution.note else {},
        )
        whole = source.layout.nbytes if call.op == "all_gather" or call.slices else 0
        return Reply(self.last, source.read(0, whole), (0,)) if whole else Reply(self.last)

    def subgroup(self, group_id: int, ranks: tuple[int, ...]) -> "SoloSession":
        if self._closed:
            raise closed_error()
        return SoloSession(group_id)

    def sit_out(self, away: bool) -> None:
        """No round runs without the only rank."""

    def interrupt(self) -> None:
        """No call ever waits."""

    def close(self, *, clean: bool) -> None:
        self._closed = True
