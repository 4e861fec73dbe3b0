"""The subgroups of a run. Each opens with its first rank, and ends with its last."""

from flodl_py._controller.context import Context
from flodl_py._controller.pairs import Pairs
from flodl_py._controller.roster import Departure
from flodl_py._controller.rounds import Rounds
from flodl_py._controller.subgroup import StoredSubgroup, Subgroup
from flodl_py._protocol.records import Outcome, SubgroupRef


class Subgroups:
    def __init__(
        self, stored: dict[int, StoredSubgroup], groups: dict[int, Rounds], context: Context
    ) -> None:
        """It adds their rounds to `groups`, and removes them."""
        self.by_id = {number: Subgroup(context.roster, each) for number, each in stored.items()}
        self.pairs = Pairs(self.by_id, context.hosts)
        self._groups = groups
        self._context = context
        # By rank and subgroup. After a restart, a quit can be heard of before the subgroup.
        self._early_quits: dict[int, dict[int, Departure]] = {}

    def enter(self, ref: SubgroupRef) -> None:
        if ref.group not in self._groups:
            subgroup = Subgroup(self._context.roster, StoredSubgroup(ref.ranks))
            start = Outcome(ref.run, ref.group, 0, ref.ranks)
            self.by_id[ref.group] = subgroup
            self._groups[ref.group] = Rounds(start, subgroup, self._context)
            self._context.is_unstored = True
            for rank in ref.ranks:
                if departure := self._early_quits.get(rank, {}).pop(ref.group, None):
                    self._remove(ref.group, rank, departure)
        self.pairs.note_change(ref.group)

    def quit(self, group_id: int, rank: int, clean: bool) -> None:
        departure = Departure(clean, "it left the subgroup" + ("" if clean else " with an error"))
        if group_id not in self._groups:
            self._early_quits.setdefault(rank, {})[group_id] = departure
        self._remove(group_id, rank, departure)

    def forget_quits(self, rank: int) -> None:
        self._early_quits.pop(rank, None)

    def lose(self, rank: int, departure: Departure) -> None:
        """It has left the run."""
        self.forget_quits(rank)
        for group_id in list(self.by_id):
            self._remove(group_id, rank, departure)

    def stored(self) -> dict[int, StoredSubgroup]:
        return {group_id: subgroup.stored() for group_id, subgroup in self.by_id.items()}

    def _remove(self, group_id: int, rank: int, departure: Departure) -> None:
        if (subgroup := self.by_id.get(group_id)) and subgroup.remove(rank, departure):
            self._context.is_unstored = True
            self._groups[group_id].lose(rank)
            self.pairs.note_change(group_id)
            if not subgroup.members:
                del self.by_id[group_id], self._groups[group_id]
