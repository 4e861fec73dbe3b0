"""Tells a wrong rank from the sound ones, by their notes and the run's past. It is replicated.

A rank is wrong if it is far from the others and from the past as well. So neither a spike that all
ranks share, nor one rank that has all but stopped, makes a sound rank look wrong. Only + - x / and
square roots go into a verdict, and those give the same bits on every CPU.
"""

import math
from collections.abc import Collection, Mapping
from statistics import median_high, median_low
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from flodl_py._localsgd.move import GradientSizes, Move

Faults: TypeAlias = dict[int, str]  # what each wrong rank did, in words

# `python -m benchmarks.speedup healthy` shows how near sound runs come to these.
_FAR = 8.0  # times the others' move
_FAR_PAST = 3.0  # times the run's longest
_FAR_ALONE = 30.0  # with only the past to go by, or only one other rank
_FAR_GRADIENT = 50.0  # times the others', and the run's largest
_REACH, _ERASED = 0.8, 0.1  # of the weights, past which a change need only be...
_FAR_SUDDEN = 4.0  # ...so many times the others' and the last windows'
_ERASED_ALONE = 0.5
_CHANCE = 3.0  # standard deviations: among few weights, a sound change may well point at zero
_RATE_RISE = 4.0  # that a schedule may give, over the full rate or the others'

_RECENT = 3  # windows
_GROWTH, _DECAY = 2.0, 0.999  # of a peak in a window, so that one spike does not blind the guard
_SETTLED = 2.0  # times over the model; until then, a peak may lack its longest fragment
_LEAST_TELLING_RATE = 0.01  # below which a move is mostly rounding, or a script's own writes
_MOST_ON_PROBATION = 2  # if yet another rank then looks wrong, it is the samples that they had
_CLEAN_WINDOWS = 8  # after which a rank is trusted again
_FIRST_REST, _REST_GROWTH, _LONGEST_REST = 16, 4, 4096  # windows


class Suspect(Struct, frozen=True):
    strikes: int = 0
    rest: int = 0  # windows that are left of it
    clean: int = 0  # that it has trained since its last strike


class Guard(Struct, frozen=True):
    """Stored in checkpoints, without its suspects."""

    recent: tuple[Move, ...] = ()  # a typical rank's, of each of the last windows
    peak: Move | None = None  # the one with the longest steps
    seen: float = 0.0  # how often over those have covered the model
    gradients: GradientSizes = GradientSizes()  # a typical rank's largest
    suspects: dict[int, Suspect] = {}

    def judge_window(
        self, moves: Mapping[int, Move], members: Collection[int], leader: int
    ) -> tuple[Faults, Faults]:
        """The ranks to reject, and those that look as wrong but are let through."""
        if len(members) < 2 and not any(map(self.is_convicted, members)):
            return {}, {}
        may_load = {leader, 0}  # as a script tells its first rank
        witnesses = [moves[leader]] if leader in moves else moves.values()
        if not any(each.steps and not each.is_loaded for each in witnesses):
            may_load.update(moves)
        found = {
            rank: why
            for rank, move in moves.items()
            if not (move.is_loaded and rank in may_load)
            if (why := self._fault_of(rank, move, _peers(moves, rank)))
        }
        faults = self._upheld(found, members)
        return faults, {rank: why for rank, why in found.items() if rank not in faults}

    def judge_step(
        self, moves: Mapping[int, Move], members: Collection[int], pasts: Mapping[int, Move]
    ) -> Faults:
        """In the "exact" mode, where each is a rank's last step, and all should be the same.

        The `pasts` are each rank's last step that was.
        """
        found = {}
        for rank, move in moves.items():
            others = [each for other, each in moves.items() if other != rank]
            peers = _peers(moves, rank)
            credited = self._credited(rank, move, peers)
            is_as_before = rank in pasts and credited.over(pasts[rank]) <= _FAR_PAST
            times = median_low(map(credited.over, peers)) if peers else 0.0
            if times > _FAR and not (is_as_before and len(peers) == 1):
                found[rank] = f"its last step was {_times(times)} as long as the others'"
            elif why := self._fault_in_gradients(move, others):
                found[rank] = why
        return self._upheld(found, members) if len(found) < len(moves) else {}

    def rests(self, rank: int) -> bool:
        return rank in self.suspects and self.suspects[rank].rest > 0

    def is_convicted(self, rank: int) -> bool:
        """It was wrong again after a repair."""
        return rank in self.suspects and self.suspects[rank].strikes > 1

    def after_rejecting(self, rank: int) -> "Guard":
        strikes = self.suspects.get(rank, Suspect()).strikes + 1
        rest = min(_FIRST_REST * _REST_GROWTH ** (strikes - 2), _LONGEST_REST) if strikes > 1 else 0
        suspects = self.suspects | {rank: Suspect(strikes, rest)}
        return replace(self, suspects=suspects)

    def after_restarting(self, ranks: Collection[int]) -> "Guard":
        """Someone may have mended them, so they get their next try at once."""
        suspects = {r: replace(s, rest=0) if r in ranks else s for r, s in self.suspects.items()}
        return replace(self, suspects=suspects)

    def after_window(self, moves: Mapping[int, Move]) -> "Guard":
        """That was applied."""
        moves = {rank: move for rank, move in moves.items() if move.vouches_for(move)}
        suspects = {
            rank: Suspect(each.strikes, max(each.rest - 1, 0), each.clean + (rank in moves))
            for rank, each in self.suspects.items()
            if each.clean < _CLEAN_WINDOWS
        }
        kinds = zip(self.gradients, *(move.gradients for move in moves.values()), strict=True)
        gradients = GradientSizes(*(_peak(past, sizes) for past, *sizes in kinds))
        guard = replace(self, suspects=suspects, gradients=gradients)
        telling = [
            move
            for move in moves.values()
            if move.rate >= _LEAST_TELLING_RATE
            and math.isfinite(move.rate + move.reach + move.erased)
        ]
        if not telling:
            return guard
        usual = sorted(telling, key=lambda move: move.pace)[(len(telling) - 1) // 2]
        if len(telling) == 2 and any(move.over(usual) > _FAR for move in telling):
            return guard  # and it may be the shorter one that is wrong
        usual, peak = replace(usual, gradients=GradientSizes()), self.peak
        seen = self.seen if peak and peak.vouches_for(usual) else 0.0
        if peak and seen and usual.pace < peak.pace:
            peak = replace(peak, length=peak.length * _DECAY)
        elif peak and seen >= _SETTLED and usual.pace > _GROWTH * peak.pace:
            peak = replace(peak, length=peak.length * _GROWTH)
        else:
            peak = usual
        recent = (*self.recent, usual)[-_RECENT:]
        return replace(guard, recent=recent, peak=peak, seen=min(seen + usual.part, _SETTLED))

    def _fault_of(self, rank: int, move: Move, peers: list[Move]) -> str:
        if move.is_written and not (peers or rank in self.suspects):
            return ""  # alone, it may write what one process would
        move = self._credited(rank, move, peers)
        move = replace(move, length=max(move.length - move.retained, 0.0))
        has_past = self.peak and self.peak.vouches_for(move) and self.seen >= 1
        past = _since(move, self.peak) if self.peak and has_past else None
        if peers:
            times = median_low(map(move.over, peers))
            limit = _FAR_ALONE if past is None and len(peers) == 1 else _FAR
            if times > limit and (past is None or past > _FAR_PAST):
                return f"it moved {_times(times)} as far as the others"
        elif past and past > (_FAR if self.is_convicted(rank) else _FAR_ALONE):
            return f"it moved {_times(past)} as far as any rank had"
        return self._fault_in_weights(move, peers) or self._fault_in_gradients(move, peers)

    def _fault_in_weights(self, move: Move, peers: list[Move]) -> str:
        """At a high rate, a sound window is not far shorter than the weights themselves."""
        if not (recent := [each for each in self.recent if each.vouches_for(move)]):
            return ""
        # The least of its past, since a short window says little of a far longer one.
        usual = min(map(move.may_erase, recent))
        usual = max(usual, median_high(map(move.may_erase, peers))) if peers else usual
        by_chance = _CHANCE * max(move.reach, 1.0) / math.sqrt(move.values or math.inf)
        if move.erased > max(_ERASED if peers else _ERASED_ALONE, _FAR_SUDDEN * usual, by_chance):
            return "its weights were overwritten"
        # Not while the weights grow from nothing, when any window may double them.
        is_telling = max(each.reach for each in (*recent, *peers)) < _REACH
        if peers and is_telling and move.reach > max(_REACH, by_chance):
            sudden = median_low(_since(move, each) for each in recent)
            if min(sudden, median_low(move.over(each, power=0) for each in peers)) > _FAR_SUDDEN:
                return f"it changed its weights by {move.reach:.0%} at once"
        return ""

    def _fault_in_gradients(self, move: Move, others: list[Move]) -> str:
        kinds = zip(self.gradients, *(each.gradients for each in (move, *others)), strict=True)
        for past, own, *theirs in kinds:
            sizes = [size for size in theirs if 0 < size < math.inf]
            if sizes and own > _FAR_GRADIENT * max(usual := median_high(sizes), past):
                return f"its gradient was {_times(own / usual)} as large as the others'"
        return ""

    def _credited(self, rank: int, move: Move, peers: list[Move]) -> Move:
        """With no more than the others' rate, unless a schedule could have given it its own."""
        rates = [each.rate for each in peers or self.recent[-1:]] or [1.0]
        if rank not in self.suspects and move.rate <= _RATE_RISE * max(1.0, *rates):
            return move
        return replace(move, rate=min(move.rate, median_high(rates)))

    def _upheld(self, found: Faults, members: Collection[int]) -> Faults:
        """Samples that make every rank look wrong are trained on at last, as in one process."""
        doubted = [rank for rank in members if rank in self.suspects]
        on_probation = [rank for rank in doubted if not self.is_convicted(rank)]
        has_sound_one = bool(set(members).difference(doubted, found))
        if has_sound_one and len(on_probation) < _MOST_ON_PROBATION:
            return found
        known = doubted if has_sound_one else list(filter(self.is_convicted, members))
        return {rank: why for rank, why in found.items() if rank in known}


def are_alike(moves: Collection[Move]) -> bool:
    lengths = [move.length for move in moves]
    return 0 < max(lengths, default=0.0) < _FAR * min(lengths)


def _peers(moves: Mapping[int, Move], rank: int) -> list[Move]:
    return [m for other, m in moves.items() if other != rank and m.vouches_for(moves[rank])]


def _since(move: Move, earlier: Move) -> float:
    """Unlike another rank in the same window, that may have been at a far higher rate."""
    return move.over(earlier) / min(max(move.rate, _LEAST_TELLING_RATE) / earlier.rate, 1.0)


def _peak(past: float, sizes: Collection[float]) -> float:
    if not (sizes := [size for size in sizes if 0 < size < math.inf]):
        return past
    usual = median_low(sizes)
    return max(past * _DECAY, min(usual, past * _GROWTH)) if past else usual


def _times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if ratio < 1e6 else "over a million times"
