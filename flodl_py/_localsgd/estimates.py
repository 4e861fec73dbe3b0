"""How much sooner than the fastest rank alone a strategy reaches the same loss, and which is best.

Times are measured. What a sample is worth when ranks train apart is a fit to the runs of
`benchmarks/speedup`, so it is only a guide to other models.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from msgspec.structs import replace as replace_in

from flodl_py._localsgd import shares as division
from flodl_py._localsgd.link import Link
from flodl_py._localsgd.profile import RankProfile, Stabiliser
from flodl_py._localsgd.rotation import MOST_FRAGMENTS
from flodl_py._localsgd.strategy import Mode, Strategy
from flodl_py._reduce.wires import Wire

USUAL_STEPS = 10_000  # in a run whose length is not known
MOST_STEPS = 100_000  # beyond which the fit is not trusted to go on improving
_LONGEST_WINDOW = 1000
_EXACT_PREFERENCE = 1.1  # its result is certain, and the others' is an estimate
_ALONE_PREFERENCE = 1.1
_DIVIDED_PREFERENCE = 1.1  # over whole batches, whose worth differs more between models
_BACKWARD_PART = 0.6  # of a step
_MOST_BUCKETS = 6
_OVERLAP_MARGIN = 1.1  # of a window over its round, so that noise stalls nobody
_LONGEST_EXACT_BATCHES = 128
_AGREEMENT_PART = 0.004  # of the time, for syncs that do no more than keep the weights safe
_COARSE_WORTH = 0.96  # of a sample, on the ternary and sparse wires
_SETTLING_PART = 0.02  # of an epoch's time, for a last window that is denser than the others
_WORK_PART = 0.03  # of the time, for which a large model's syncs may keep its device waiting
_LARGE_VALUES = 1 << 20
_FRAGMENTED_VALUES, _LEAST_FRAGMENTS = 1 << 24, 4  # past which memory asks for so many
_SHORTEST_WHOLE = 3
_UNSCALED_WASTE = 1.6
_OPTIMIZER_TENSORS = 2  # for each weight, as Adam has


@dataclass(frozen=True)
class Conditions:
    profiles: Mapping[int, RankProfile]  # each with a pace
    link: Link
    noise: float = 1.0  # from 0, where the ranks' changes are the same, to 1, where none agree
    epoch_steps: float = USUAL_STEPS
    run_steps: float = USUAL_STEPS
    wire: Wire | None = None  # that the script insists on
    is_stream: bool = False  # so no rank can rest
    done: float = 0.0  # the part of the run
    counts_steps: bool = False  # so the script may act on a step's number, which all should see

    @property
    def alone_s(self) -> float:
        """A sample, on the fastest rank."""
        return min(profile.pace for profile in self.profiles.values())

    @property
    def batch(self) -> int:
        return self.profiles[division.fastest_first(self.profiles)[0]].batch

    @property
    def divides(self) -> bool:
        kinds = {(profile.batch, profile.drops_last) for profile in self.profiles.values()}
        return len(kinds) == 1 and all(profile.least for profile in self.profiles.values())

    @property
    def stabiliser(self) -> Stabiliser:
        return next(iter(self.profiles.values())).stabiliser

    def among(self, ranks: list[int]) -> "Conditions":
        return replace(self, profiles={rank: self.profiles[rank] for rank in sorted(ranks)})


def breadth(parts: Collection[float]) -> float:
    """As many equal ranks would average as much noise away as ranks with these parts do."""
    return max(sum(parts) ** 2 / sum(part * part for part in parts), 1.0) if parts else 1.0


def worth(strategy: Strategy, given: Conditions) -> float:
    """The part of its samples with which one machine would reach the same loss."""
    rounding = _COARSE_WORTH if strategy.wire in ("ternary", "sparse") else 1.0
    if strategy.mode == "exact" or strategy.is_alone:
        return rounding
    is_whole, length = strategy.mode == "whole", given.run_steps / 1000
    shares = strategy.shares.items()
    ranks = breadth([1 / given.profiles[r].pace if is_whole else share for r, share in shares])
    batches_apart, most = strategy.age * (ranks if is_whole else 1), 1.0
    waste = 0.018 * given.noise * (ranks - 1) ** 0.65 * batches_apart**0.85 / length**0.35
    if is_whole:
        unshared = 0.22 * (ranks - 1) ** 1.2 * max(strategy.age, 10) ** 0.1 / length**0.25
        unshared *= 1.0 if given.stabiliser == "adaptive optimizer" else _UNSCALED_WASTE
        waste = max(waste, unshared)
        # Steps that are shared out make up for each other only as far as they are noise.
        most = (1 + given.noise * (ranks - 1)) / ranks
    # In few windows, the sparse wire does not even carry one rank's work.
    least = 0.0 if strategy.wire == "sparse" else 1 / ranks
    return rounding * max(min(1 / (1 + waste), most), least)


def step_s(strategy: Strategy, given: Conditions) -> float:
    """Of the rank whose steps the window counts, without any sync."""
    if strategy.mode == "whole":
        return min(given.profiles[r].step_s(share) for r, share in strategy.shares.items())
    return division.step_s(strategy.shares, given.profiles)


def backward_s(strategy: Strategy, given: Conditions) -> float:
    accumulation = max(given.profiles[rank].accumulation for rank in strategy.shares)
    return _BACKWARD_PART * step_s(strategy, given) / accumulation


def throughput(strategy: Strategy, given: Conditions) -> float:
    """Samples a second, against the fastest rank alone."""
    link, each_s = given.link, step_s(strategy, given)
    profiles = [given.profiles[rank] for rank in strategy.shares]
    samples = float(profiles[0].stride)
    if strategy.mode == "whole":
        samples = sum(each_s / profile.pace for profile in profiles)
    elif strategy.mode == "exact":
        each_s += link.gradients_s(strategy.wire, strategy.buckets, backward_s(strategy, given))
    training_s, round_s = strategy.steps * each_s, link.round_s(strategy.wire, strategy.fragments)
    window_s = link.work_s(strategy.fragments) + (
        max(training_s, round_s) if strategy.overlaps else training_s + round_s
    )
    # No training overlaps an epoch's last round, or the whole window after a partial one.
    last_s = round_s + strategy.is_partial * _whole_window_s(strategy, link)
    at_the_end_s = last_s * samples / profiles[0].stride / given.epoch_steps
    return samples * given.alone_s / (window_s / strategy.steps + at_the_end_s)


def _whole_window_s(strategy: Strategy, link: Link) -> float:
    wire = strategy.window_wire(is_partial=False)
    return strategy.fragments * link.round_s(wire, strategy.fragments) + link.work_s()


def speedup(strategy: Strategy, given: Conditions) -> float:
    return throughput(strategy, given) * worth(strategy, given)


def merit(strategy: Strategy, given: Conditions) -> float:
    bonus = _EXACT_PREFERENCE if strategy.mode == "exact" else 1.0
    return speedup(strategy, given) * (_ALONE_PREFERENCE if strategy.is_alone else bonus)


def switching_part(now: Strategy, wanted: Strategy, given: Conditions) -> float:
    """Of the time that is left, for which the change would hold up the training."""
    cost_s = given.link.round_s(now.wire) * (now.mode != wanted.mode)
    if now.mode != wanted.mode == "exact" or not wanted.shares.keys() <= now.shares.keys():
        cost_s += optimizer_copy_s(given.link)
    left_s = max(given.run_steps * (1 - given.done), 1.0) * step_s(wanted, given)
    return cost_s / left_s


def syncs_too_often(strategy: Strategy, given: Conditions) -> bool:
    """So a large model's device waits for clearly longer than it may."""
    least_s = _least_window_s(given.link, strategy.fragments) * (strategy.mode != "exact")
    return _OVERLAP_MARGIN * strategy.steps * step_s(strategy, given) < least_s


def optimizer_copy_s(link: Link) -> float:
    return _OPTIMIZER_TENSORS * link.round_s("f32")


def best(given: Conditions) -> Strategy:
    """Among the fastest rank alone, the fastest two, and so on."""
    order = division.fastest_first(given.profiles)
    if given.is_stream:
        return tuned("whole", given)
    candidates = [tuned("divided", given.among(order[:1]))]
    candidates += (best_together(given.among(order[:count])) for count in _counts(len(order)))
    return max(candidates, key=lambda strategy: merit(strategy, given))


def best_together(given: Conditions) -> Strategy:
    divides = given.divides and len(division.fitting(given.batch, given.profiles)) > 1
    offered: dict[Mode, object] = {
        "exact": divides,
        "divided": divides and given.stabiliser,  # on its slice, plain SGD could diverge
        "whole": not (divides and given.counts_steps),
    }
    modes = [mode for mode, is_offered in offered.items() if is_offered]
    return max(
        (tuned(mode, given) for mode in modes),
        key=lambda each: merit(each, given) / (_DIVIDED_PREFERENCE if each.mode == "whole" else 1),
    )


def shares_for(mode: Mode, given: Conditions) -> division.Shares:
    if mode == "whole":
        return {rank: profile.batch for rank, profile in given.profiles.items()}
    if not given.divides:
        return {division.fastest_first(given.profiles)[0]: given.batch}
    return division.by_speed(given.batch, given.profiles)


def tuned(mode: Mode, given: Conditions) -> Strategy:
    """The best shares, window and wire for these ranks in this mode."""
    shares = shares_for(mode, given)
    if mode == "exact" and len(shares) > 1:
        return _exact(shares, given)
    shape = Strategy("divided" if mode == "exact" else mode, shares, 1, "int8")
    choices = _alone(shape, given) if shape.is_alone else _windows(shape, given)
    return max(choices, key=lambda strategy: speedup(strategy, given))


def _exact(shares: division.Shares, given: Conditions) -> Strategy:
    wire, link = given.wire or "int8", given.link
    plain = Strategy("exact", shares, 1, wire)
    hidden_s = backward_s(plain, given)
    buckets = min(
        range(1, _MOST_BUCKETS + 1),
        # Each further round also takes the host's time.
        key=lambda count: link.gradients_s(wire, count, hidden_s) + count * link.latency_s / 4,
    )
    longest = _LONGEST_EXACT_BATCHES // max(p.accumulation for p in given.profiles.values())
    steps = _steps_for((link.round_s(wire) + link.work_s()) / _AGREEMENT_PART, plain, given)
    return Strategy("exact", shares, max(min(steps, longest), 2), wire, False, buckets)


def _counts(ranks: int) -> Iterator[int]:
    """Every number of ranks to try, but for gaps among large ones."""
    while ranks > 1:
        yield ranks
        ranks -= max(ranks // 8, 1)


def _wires(shape: Strategy, given: Conditions) -> tuple[Wire, ...]:
    """The densest first. Only the outer step for divided batches is made for the sparse one."""
    if given.wire:
        return (given.wire,)
    is_divided = shape.mode == "divided" and not shape.is_alone
    return ("int8", "ternary", "sparse") if is_divided else ("int8", "ternary")


def _steps_for(seconds: float, shape: Strategy, given: Conditions) -> int:
    return min(max(math.ceil(seconds / step_s(shape, given)), 1), _LONGEST_WINDOW)


def _shapes(shape: Strategy, given: Conditions) -> Iterator[Strategy]:
    """On each wire, with about the most fragments that pay. A small model may also go whole."""
    link, each_s, wires = given.link, step_s(shape, given), _wires(shape, given)
    least = _LEAST_FRAGMENTS if link.values > _FRAGMENTED_VALUES else 1
    budget_s = _SETTLING_PART * given.epoch_steps * each_s
    settling: Wire = next((wire for wire in wires if link.transfer_s(wire) <= budget_s), "sparse")
    for wire in wires:
        # The sparse wire chooses what is due, so fragments only spread its work.
        turn_s = max(link.transfer_s(wire) * (wire != "sparse"), _least_window_s(link, 1))
        paying = min(turn_s / max(each_s, 2 * link.least_round_s), MOST_FRAGMENTS)
        most = 1 << int(math.log2(max(paying, 1)))
        counts = {most, most // 2, 1 if link.values <= _LARGE_VALUES else most}
        for fragments in sorted({max(count, least) for count in counts}):
            each = replace_in(shape, wire=wire, fragments=fragments)
            is_its_choice = wire == "sparse" and not given.wire
            yield replace_in(each, settling_wire=settling) if is_its_choice else each


def _least_window_s(link: Link, fragments: int) -> float:
    return link.work_s(fragments) / _WORK_PART if link.values > _LARGE_VALUES else 0.0


def _windows(shape: Strategy, given: Conditions) -> Iterator[Strategy]:
    link, shortest = given.link, 1
    if shape.mode == "whole":  # every rank takes a step in each window
        slowest_s = division.step_s(shape.shares, given.profiles)
        shortest = max(_steps_for(slowest_s, shape, given), _SHORTEST_WHOLE)
    for each in _shapes(shape, given):
        round_s, work_s = link.round_s(each.wire, each.fragments), link.work_s(each.fragments)
        lengths = [(False, times * (round_s + work_s)) for times in (2, 4, 8, 16)]
        if given.stabiliser:  # a late correction can feed the swings of SGD's momentum
            overlapped = [(True, _OVERLAP_MARGIN * round_s + n * work_s) for n in (0, 4, 16)]
            lengths = overlapped if link.values > _LARGE_VALUES else overlapped + lengths
        for overlaps, seconds in lengths:
            least_s = _least_window_s(link, each.fragments)
            steps = max(_steps_for(max(seconds, least_s), shape, given), shortest)
            yield replace_in(each, steps=steps, overlaps=overlaps)


def _alone(shape: Strategy, given: Conditions) -> Iterator[Strategy]:
    """Its windows only keep the resting ranks' copies fresh."""
    link = given.link
    for each in _shapes(shape, given):
        seconds = (link.latency_s + link.work_s(each.fragments)) / _AGREEMENT_PART
        # However many steps that is, or the rank would wait for the link.
        least = math.ceil(2 * link.round_s(each.wire, each.fragments) / step_s(shape, given))
        yield replace_in(each, steps=max(_steps_for(seconds, shape, given), least), overlaps=True)
