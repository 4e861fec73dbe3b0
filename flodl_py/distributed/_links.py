"""The connections and threads behind one process group."""

import threading
import time
from collections.abc import Sequence

from torch import Tensor

from flodl_py._client.group import Group
from flodl_py.distributed._inbox import Inbox
from flodl_py.distributed._lane import Job, Lane, destroyed_error, for_any_thread
from flodl_py.distributed._messages import as_bytes, send_message
from flodl_py.distributed._watchdog import Watchdog
from flodl_py.distributed._work import Work
from flodl_py.errors import PeerFailedError


def subgroup(root: Group, ranks: Sequence[int], label: str) -> Group:
    """`ranks` holds this one, and only ranks that the run formed with."""
    if lost := set(ranks).difference(root.members):
        raise PeerFailedError(f"This call needs rank {min(lost)}, which is gone.", min(lost))
    group = root._subgroup(ranks, label)
    assert group is not None
    return group


class Links:
    """A lane for the collectives, and a two-rank group for each direction that messages take.

    So a message neither waits for a collective, nor for a message to or from another rank.
    """

    def __init__(
        self, root: Group, group: Group, ranks: Sequence[int], label: str, watchdog: Watchdog
    ) -> None:
        self.ranks = list(ranks)
        self.place = self.ranks.index(root.rank)
        self.lane = Lane(group, watchdog)
        self.inbox = Inbox(self.ranks, lambda source: self._pair(source, self.place), watchdog)
        self.closed = False
        self._root = root
        self._label = label
        self._watchdog = watchdog
        self._outgoing: dict[int, Lane] = {}
        self._lock = threading.Lock()

    def send(self, work: Work, tensor: Tensor, target: int, tag: int, timeout_s: float) -> None:
        with self._lock:
            if self.closed:
                raise destroyed_error()
            if target not in self._outgoing and (pair := self._pair(self.place, target)):
                self._outgoing[target] = Lane(pair, self._watchdog)
        if lane := self._outgoing.get(target):
            call = for_any_thread(lambda: send_message(lane.group, tag, as_bytes(tensor)), [tensor])
            lane.submit(Job(call, work, timeout_s), blocking=False)
        else:
            self.inbox.deliver(target, tag, as_bytes(tensor).to("cpu", copy=True))
            work.finish()

    def close(self, give_up: float) -> None:
        """Calls that nobody waited for have until `give_up` to end, since peers may need them."""
        with self._lock:
            self.closed = True
        lanes = [*self._outgoing.values(), self.lane]
        for lane in lanes:
            lane.drain(give_up - time.monotonic())
        self.inbox.close()
        for lane in lanes:
            lane.close()

    def _pair(self, source: int, target: int) -> Group | None:
        """None for a message from a rank to itself."""
        if source == target:
            return None
        ends = [self.ranks[source], self.ranks[target]]
        return subgroup(self._root, ends, f"{self._label} from {ends[0]}")
