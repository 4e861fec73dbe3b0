"""Each path of the training machine, by the event that it logs there and words from its reason."""

from itertools import permutations

from tests.simulation.training import histories, wrong_ranks

TRAINING_PATHS = {
    **histories.PATHS,
    **wrong_ranks.PATHS,
    "training goes on during a round": ("trained during a round", ""),
    "a rank misses rounds": ("this rank fell behind, and will catch up", "without this rank."),
    "a rank is evicted": ("this rank fell behind, and will catch up", "The run went on"),
    "a rank loses its relay": ("this rank fell behind, and will catch up", "closed the connection"),
    "a rank catches up": ("caught up", ""),
    "a newcomer catches up apart": ("catching up while the others train", ""),
    "it takes a whole window that it missed": ("replayed an outer step", "whole"),
    "it takes a partial one": ("replayed an outer step", "partial"),
    "it then needs no more of the weights": ("a newcomer came in with the weights", ""),
    "it goes on after a break": ("catching up while the others train", "before the break"),
    "a rank keeps its older optimizer": ("this rank goes on with its own, older optimizer", ""),
    "a window sends one fragment": ("a partial window", "fragment"),
    "a window is sparse": ("a partial window", "sparse"),
    "a rank that falls behind loses its unsent work": ("unsent work was lost", ""),
    "a rank keeps it through a recovery": ("a rank with unsent work got an optimizer", ""),
    "a rank is lost between two fragments": (
        "a rank was lost between two fragments, so the window is sent again",
        "",
    ),
    "a rank dies in a transfer": ("round failed", "rank"),
    "a window gives NaN": ("this rank's window gave NaN or infinity, and is dropped", ""),
    **{
        f"a rank goes from {one} to {other}": ("switched", f"{one} to {other}")
        for one, other in permutations(("exact", "divided", "whole"), 2)
    },
    "gradients leave during backward": ("gradients left during backward", ""),
    "an exact step lacks a rank": ("an exact step lacked a rank", ""),
    "an exact step is left out for NaN": ("an exact step was left out", ""),
    "scripts step after different batches": (
        "the ranks step after different batches, so their steps are not one process's",
        "",
    ),
    "a scaler skips an exact step": ("a scaler skipped a step", "exact"),
    "a rank that rested is given an optimizer": ("a rank that rested got an optimizer", ""),
    "a scheduler misses an epoch": ("a scheduler missed an epoch", ""),
    "ranks share an evaluation": ("evaluated", "with others"),
    "a rank does the part of one that is lost": ("evaluated", "for a lost rank"),
    "a rank waits for the others' evaluation": ("overheard an evaluation", ""),
    "a rank loses its batch as it evaluates": ("a step was void", ""),
    "a script stops the run": ("stopped", ""),
    "a loop of steps gets its shape": ("took a first step", ""),
    "a weight is thawed": ("thawed", ""),
    "a script leaves its loop": ("rank ended", "left its loop"),
    "a checkpoint is stored in mid-run": ("stored", "periodic"),
    "a last save waits for the controller": ("stored", "after a wait"),
    "another rank saves for the first": ("another rank saved", ""),
    "a run resumes": ("resumed from a checkpoint", ""),
    "a rank is drained": ("leaving the run", "flodl drain"),
    "a rank gets SIGTERM": ("leaving the run", "SIGTERM"),
    "the controller's disk is full": ("cannot store the checkpoint", "No space"),
    "the controller is away at a save": ("cannot store the checkpoint", "cannot reach"),
    "a checkpoint runs out of memory": ("cannot make a checkpoint", "MemoryError"),
    "a rank saves to its own disk": ("saved the state on this rank's own disk", ""),
    "a run resumes from that": ("a rank's own save is taken up", ""),
    "no disk takes a drained rank's state": ("rank ended", "1"),
    "no disk takes the final state": ("rank ended", "could take its last checkpoint"),
}
