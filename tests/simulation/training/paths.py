"""Each path of the training machine, by the event that it logs there and words from its reason."""

TRAINING_PATHS = {
    "training goes on during a round": ("trained during a round", ""),
    "a rank misses rounds": ("this rank fell behind, and will catch up", "without this rank."),
    "a rank is evicted": ("this rank fell behind, and will catch up", "The run went on"),
    "a rank loses its relay": ("this rank fell behind, and will catch up", "closed the connection"),
    "a rank catches up": ("caught up", ""),
    "a rank dies in a transfer": ("round failed", "rank"),
    "a window gives NaN": ("this rank's window gave NaN or infinity, and is dropped", ""),
    "a weight is thawed": ("thawed", ""),
    "a run resumes": ("resumed from a checkpoint", ""),
    "a rank is drained": ("leaving the run", "flodl drain"),
    "a rank gets SIGTERM": ("leaving the run", "SIGTERM"),
    "the controller's disk is full": ("cannot store the checkpoint", "No space"),
    "the controller is away at a save": ("cannot store the checkpoint", "cannot reach"),
    "a checkpoint runs out of memory": ("cannot make a checkpoint", "MemoryError"),
    "a rank saves to its own disk": ("saved the state on this rank's own disk", ""),
    "a run resumes from that": ("a rank's own save is taken up", ""),
    "no disk takes a drained rank's state": ("rank exited", "1"),
    "no disk takes the final state": ("rank raised", "could take its last checkpoint"),
}
