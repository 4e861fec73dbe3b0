"""What must hold after each window, and whenever a rank ends."""

import msgspec

from flodl_py._localsgd.replicated import WindowReport
from flodl_py.errors import FlodlError
from tests.simulation.training.model import assert_counted_once

UNSAVED = "a rank reported success, and the model is not saved"
_NO_DISK = "could take its last checkpoint"
# What a script may be told. Any other error is the product's own fault.
_ERRORS = (
    _NO_DISK,
    "The run finished while this rank was out of it",
    "has finished, and is never overwritten",
    "another has taken its place",
    "gave NaN or infinity every time",
)
_ERRORS_OF_A_FIRST_JOIN = ("Connection refused", "closed the connection", "went on without")


class Checks:
    def __init__(self, world):
        self.skips_samples = False  # a script has left an epoch early
        self._world = world
        self._digests = {}  # after each window
        self._results = {}  # the final weights, by lineage

    def check_window(self, rank):
        window, digest = rank.last_window, rank.local.replicated.digest(rank.weights.digest)
        key = (window.run, window.number)
        assert self._digests.setdefault(key, digest) == digest, "two ranks' states differ"
        self.check_tally(rank.weights.anchors["tally"], rank.local.replicated)

    def check_tally(self, tally, state):
        assert_counted_once(tally, state.ledger, whole_epochs=not self.skips_samples)

    def check_exit(self, rank):
        ending, world = rank.ending, self._world
        if isinstance(ending, BaseException):
            expected = _ERRORS + _ERRORS_OF_A_FIRST_JOIN * (rank.local.rank < 0)
            if not (isinstance(ending, FlodlError) and any(x in str(ending) for x in expected)):
                raise ending
        world.reach("rank ended", str(ending))
        if ending == 1 or _NO_DISK in str(ending):
            assert rank.has_failed_to_save, "a rank gave up on saving before it had tried"
        elif ending == "finished":
            self._check_result(rank)
        elif ending in (0, "left its loop"):
            assert self._is_safe(rank) or self._has_heir(rank), UNSAVED

    def _check_result(self, rank):
        state, weights = rank.local.replicated, rank.model.to_bytes()
        assert state.finished
        assert state.ledger.epoch == self._world.job.epochs or self.skips_samples
        self.check_tally(rank.model.tally, state)
        assert self._results.setdefault(state.lineage, weights) == weights, "the models differ"
        assert self._is_safe(rank), UNSAVED

    def _is_safe(self, rank):
        """Its state is on a disk, or its script has it and was promised no more."""
        state = rank.local.replicated
        has_script = rank.ending != 0 and not rank.saw_checkpoints_kept
        was_told = rank.ending == "left its loop" and rank.has_failed_to_save
        return (
            has_script
            or was_told
            or not state.ledger.batches
            or any(
                each.manifest.lineage == state.lineage
                and (each.manifest.finished, each.manifest.step) >= (state.finished, state.windows)
                for each in self._world.checkpoints()
            )
        )

    def _has_heir(self, rank):
        """Another was in its last round and meant to go on, and has not left the model unsaved."""
        last, window = rank.known_round, rank.last_window
        notes = window.notes.items() if window else ()
        leaving = {r for r, n in notes if msgspec.msgpack.decode(n, type=WindowReport).leaving}
        return any(
            other.ending != 0
            and (other.ending != "left its loop" or self._is_safe(other))
            and last.includes(other.local.rank)
            and other.local.rank not in {rank.local.rank, *leaving}
            and other.last_round.run == last.run
            and other.last_round.number + 1 >= last.number
            for other in self._world.ranks
            if other.last_round
        )
