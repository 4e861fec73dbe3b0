"""How the last run ended, what each rank did, and how to get at the model."""

import shlex
from pathlib import Path

from flodl_py._controller.history import Exit, Run, Training, with_work
from flodl_py._protocol.overview import Ending, EndingKind, RankView

_SAME_CAUSE_S = 10.0  # ranks that go this soon after one has failed may have gone because of it


def ending_of(run: Run, training: Training | None, state: Path | None) -> Ending | None:
    if run.ended_at is None:
        return None
    kind, why = _verdict(run, run.ended_at)
    export = None
    if state and training and training.has_checkpoint:
        words = ["flodl", "export", str(state.absolute()), "model.safetensors"]
        export = shlex.join([*words, "--run", training.name]).encode(errors="replace").decode()
    advice = _advice(kind, is_stored=bool(export), keeps=bool(state)) if training else ""
    return Ending(kind, run.ended_at, why, advice, export, _totals(run, training))


def _advice(kind: EndingKind, *, is_stored: bool, keeps: bool) -> str:
    goes_on = kind != "finished"
    if is_stored:
        resume = "The same training command resumes from the last checkpoint. " * goes_on
        return f"{resume}To export the model, run this on the controller's machine:"
    if keeps:
        return "The controller's newest checkpoint does not hold this model. See the ranks' logs."
    elsewhere = " A rank that has saved one on its own disk says so in its log." * goes_on
    return f"The controller holds no checkpoint of it. It keeps them with --state DIR.{elsewhere}"


def _verdict(run: Run, ended_at: float) -> tuple[EndingKind, str]:
    if run.is_finished:
        return "finished", ""
    if run.is_orphaned:
        return "failed", "The controller ended before the run did."
    last = {rank: gone for rank, gone in run.exits.items() if ended_at - gone.at < _SAME_CAUSE_S}
    if last and all(gone.state == "left" and gone.host in run.drained for gone in last.values()):
        return "stopped", "The ranks were asked to leave."
    if faults := [rank for rank, gone in last.items() if gone.state != "left"]:
        rank = min(faults, key=lambda rank: (last[rank].state != "failed", last[rank].at))
        gone = last[rank]
        where = f" on {gone.host}" * bool(gone.host)  # it has none if it never joined
        what = "failed" if gone.state == "failed" else "was lost"
        return "failed", f"Rank {rank}{where} {what}: {gone.why}"
    if run.trains or run.has_trained:
        return "stopped", "The ranks left before the end."
    return "finished", ""


def _totals(run: Run, training: Training | None) -> list[RankView]:
    works = training.ranks if training else {}
    total = sum(work.samples(is_gone=True) for work in works.values())
    views = []
    for rank in sorted(works.keys() | run.exits.keys()):
        work, gone = works.get(rank), run.exits.get(rank, Exit("left", 0.0))
        share = work.samples(is_gone=True) / total if work and total else None
        view = RankView(rank, gone.host, gone.state, share=share, why=gone.why)
        views.append(with_work(view, work, is_gone=True))
    return views
