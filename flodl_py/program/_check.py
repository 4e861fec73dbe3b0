"""The small rounds in which ranks compare notes, so that all of them go on or all of them raise."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import zip_longest

import msgspec
import numpy as np

from flodl_py._base.text import disagreement
from flodl_py._client.group import Group
from flodl_py.errors import FlodlError, PeerFailedError, SchemaMismatchError
from flodl_py.program._fit import Fit, Ranks
from flodl_py.program._nodes import WORLD, Body
from flodl_py.program._walk import walk

_SHOWN_RANKS = 8


class _Opening(msgspec.Struct, array_like=True):
    program: bytes  # its digest
    problem: str
    subgroups: str
    sent: list[tuple[int, str, str]]  # group id, buffer, dtype and shape


def require_all(expected: Ranks, present: Collection[int]) -> None:
    if missing := set(expected).difference(present):
        raise PeerFailedError(
            f"The program cannot go on without rank {min(missing)}, which is gone. No buffer was "
            "changed. Run it again to go on with the ranks that are left.",
            min(missing),
        )


class ProgramCheck:
    """Each method is a collective of the whole group, and takes one round if the ranks concur."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.ranks = group.members

    def on_start(self, program: Body, fit: Fit, problem: FlodlError | None) -> None:
        subgroups = {group: list(ranks) for group, ranks in sorted(fit.groups.items())}
        del subgroups[WORLD]
        sent = [(group, name, str(spec)) for (group, name), spec in fit.sent.items()]
        own = _Opening(program._digest, _describe(problem), str(subgroups), sent)
        openings = {
            rank: msgspec.msgpack.decode(data, type=_Opening)
            for rank, data in self._share(msgspec.msgpack.encode(own)).items()
        }
        # First, because a rank with another program is likely to lack its buffers as well.
        if any(opening.program != own.program for opening in openings.values()):
            self._explain_other_program(program)
        _raise_first(problem, {rank: opening.problem for rank, opening in openings.items()})
        _require_same(
            {rank: opening.subgroups for rank, opening in openings.items()},
            "The ranks passed different subgroups",
            "Pass every subgroup on every rank, also on those outside it.",
        )
        specs: dict[tuple[int, str], dict[int, str]] = defaultdict(dict)
        for rank, opening in openings.items():
            for group, name, spec in opening.sent:
                specs[group, name][rank] = spec
        for (_, name), opinions in specs.items():
            _require_same(
                opinions,
                f"The ranks differ in buffer {name!r}",
                "Give it the same shape and dtype on every rank of its group.",
            )

    def on_value(self, name: str, value: int) -> None:
        """Ranks that took different branches would wait for each other in different rounds."""
        _require_same(
            self._share_text(str(value)),
            f"Buffer {name!r} decides which collectives run, but the ranks differ in it",
            "Put an AllReduce or a Broadcast of that buffer first.",
        )

    def on_success(self, problem: FlodlError | None) -> None:
        _raise_first(problem, self._share_text(_describe(problem)))

    def _explain_other_program(self, program: Body) -> None:
        outline = "\n".join(
            f"{visit} at depth {visit.depth}" + " of an otherwise branch" * visit.otherwise
            for visit in walk(program.body)
        )
        outlines = self._share_text(outline)
        fix = "Build the same program on every rank."
        for number, lines in enumerate(zip_longest(*(o.split("\n") for o in outlines.values())), 1):
            _require_same(
                {rank: line or "nothing" for rank, line in zip(outlines, lines, strict=True)},
                f"The ranks hold different programs, from node {number} on",
                fix,
            )
        raise SchemaMismatchError(
            "The ranks' programs read alike, but their digests differ. Install the same version "
            "of flodl-py on every host."
        )

    def _share_text(self, text: str) -> dict[int, str]:
        return {rank: data.decode() for rank, data in self._share(text.encode()).items()}

    def _share(self, data: bytes) -> dict[int, bytes]:
        """Every rank's `data`, of any length. It travels only if the digests show a difference."""
        summary = len(data).to_bytes(8, "little") + hashlib.sha256(data).digest()
        summaries = self._gather(summary)
        if all(theirs == summary for theirs in summaries.values()):
            return dict.fromkeys(summaries, data)
        lengths = {rank: int.from_bytes(theirs[:8], "little") for rank, theirs in summaries.items()}
        padded = self._gather(data.ljust(max(lengths.values())))
        return {rank: padded[rank][:length] for rank, length in lengths.items()}

    def _gather(self, data: bytes) -> dict[int, bytes]:
        gathered = self._group.all_gather(np.frombuffer(data, np.uint8))
        require_all(self.ranks, gathered)
        return {rank: gathered[rank].tobytes() for rank in self.ranks}


def _describe(problem: FlodlError | None) -> str:
    if problem is None:
        return ""
    return f"{type(problem).__name__}: {problem}".encode(errors="backslashreplace").decode()


def _raise_first(own: FlodlError | None, problems: Mapping[int, str]) -> None:
    if own is not None:
        raise own
    for rank, problem in problems.items():
        if problem:
            raise PeerFailedError(f"Rank {rank} cannot run the program. {problem}", rank)


def _require_same(opinions: Mapping[int, str], subject: str, fix: str) -> None:
    if sides := disagreement(opinions, _SHOWN_RANKS):
        raise SchemaMismatchError(f"{subject}: {sides}. No buffer was changed. {fix}")
