"""Which committed samples the anchors may lack, since their fragment has not had its turn."""

import numpy as np

from tests.simulation.training.model import is_counted

LEFT_BEHIND = "a rank's work is not in the anchors after its fragment's turn"


class UnsentRows:
    """It goes by the ranks' weights, and not by the machine's own count."""

    def __init__(self, world):
        self._world = world
        self._held = {}  # by each rank, dead or alive: the windows that each row has waited
        self._sent_in = {}  # the window that brought each row to the anchors
        self.lost = set()  # with a rank's work
        self._thinned = set()  # the ranks of whose work a sparse window sent a part
        self._longest_turn = 1

    def may_lack(self, state):
        later = (row for row, window in self._sent_in.items() if window > state.windows)
        return self.lost.union(later, *self._held.values())

    def is_owed_by(self, rank):
        """Whether its weights hold committed work that the anchors lack."""
        has_rest = not np.array_equal(rank.model.dense, rank.weights.anchors.of("dense"))
        return any(self._held.get(rank, {}).values()) or (rank in self._thinned and has_rest)

    def note_offer(self, rank):
        """To a partial window, which may commit its samples though this rank never hears of it."""
        rows = is_counted(rank.model.tally) & ~is_counted(rank.weights.anchors.of("tally"))
        waits = dict.fromkeys(np.flatnonzero(rows).tolist(), 0)
        self._held[rank] = waits | self._held.get(rank, {})

    def check_window(self, rank, report):
        """Once the rank has applied it."""
        turn, is_in = report.turn, is_counted(rank.weights.anchors.of("tally")).tolist()
        self._longest_turn = max(self._longest_turn, turn.fragments)
        held = self._held.pop(rank, {})
        self._sent_in |= {row: rank.local.replicated.windows for row in held if is_in[row]}
        waits = self._held[rank] = {row: count + 1 for row, count in held.items() if not is_in[row]}
        limit = self._longest_turn if turn.is_partial else 1
        assert max(waits.values(), default=0) < limit, LEFT_BEHIND
        if turn.is_sparse and report.samples:
            self._thinned.add(rank)
        elif not turn.is_partial:
            self._thinned.discard(rank)
        if turn.is_partial and report.samples:
            self._world.on_moment("unsent work", rank)
            self._world.reach("a partial window", "sparse" if turn.is_sparse else "fragment")

    def note_dropped_work(self, rank):
        self.lost.update(self._held.pop(rank, ()))
        self._thinned.discard(rank)

    def note_older_state(self):
        """The run goes on from a checkpoint, or from a rank that fell behind."""
        self.lost.update(self._sent_in, *self._held.values())
