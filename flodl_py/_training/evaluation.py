"""The means of a function over a loader, of whose batches this rank may take only a part."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, Protocol, TypeAlias

import msgspec
import torch
import xxhash
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from flodl_py._base.limits import MAX_NOTE_BYTES
from flodl_py._localsgd.evaluation_part import Part, Span
from flodl_py._training import accelerate
from flodl_py._training.batch_rows import rows
from flodl_py._training.loaders import options_of
from flodl_py._training.metrics import as_number
from flodl_py.errors import ConfigError

# With their samples. A bare number has no name.
Sums: TypeAlias = dict[str | None, tuple[float, int]]

_GOLDEN = 0.6180339887498949  # whose multiples spread any span's batches evenly over a loader
_read_pairs = msgspec.msgpack.Decoder(list[tuple[str | None, tuple[float, int]]]).decode


class Sharer(Protocol):
    def begin_evaluation(self, key: int) -> Span: ...

    def end_evaluation(self, result: bytes) -> list[Part]: ...


def evaluate(
    models: Sequence[torch.nn.Module],
    loader: Iterable[Any],
    function: Callable[[Any], Any],
    sharer: Sharer | None,
    key: int,
) -> Any:
    span, result = sharer.begin_evaluation(key) if sharer else (0.0, 1.0), b""
    with _evaluating(models):
        try:
            result = _encoded(_sums(loader, function, span))
        finally:  # the other ranks wait
            parts = sharer.end_evaluation(result) if sharer else [Part(span, result)]
        totals: Sums = defaultdict(lambda: (0.0, 0))
        for span, result in parts:
            sums = _read_pairs(result) if result else _sums(loader, function, span).items()
            for name, (total, samples) in sums:
                totals[name] = totals[name][0] + total, totals[name][1] + samples
    if not totals:
        raise ConfigError("run.evaluate() has nothing to average: no batch gave a number.")
    means = {name: total / samples for name, (total, samples) in totals.items()}
    return means.get(None, means)


@contextlib.contextmanager
def _evaluating(models: Sequence[torch.nn.Module]) -> Iterator[None]:
    modes = {module: module.training for model in models for module in model.modules()}
    for model in models:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():  # parents first, since each also sets its children
            if module.training != mode:
                module.train(mode)


def _sums(loader: Iterable[Any], function: Callable[[Any], Any], span: Span) -> Sums:
    totals: dict[str | None, Any] = defaultdict(float)
    counts: dict[str | None, int] = defaultdict(int)
    for batch, samples in _batches(loader, span):
        values = function(batch)
        if values is None or isinstance(values, tuple | list):
            raise ConfigError(
                "The function of run.evaluate() must give a number or a dict of them, but gave a "
                f"{type(values).__name__}."
            )
        for key, value in values.items() if isinstance(values, Mapping) else [(None, values)]:
            name = None if key is None else str(key)
            totals[name] += float(as_number(name or "of run.evaluate()", value)) * samples
            counts[name] += samples
    return {name: (totals[name], counts[name]) for name in totals}


def _encoded(sums: Sums) -> bytes:
    if len(encoded := msgspec.msgpack.encode(list(sums.items()))) > MAX_NOTE_BYTES:
        raise ConfigError(
            f"The {len(sums)} results of run.evaluate() take {len(encoded)} bytes with their "
            f"names, but must fit {MAX_NOTE_BYTES}. Give fewer, or call it twice."
        )
    return encoded


def _batches(loader: Iterable[Any], span: Span) -> Iterator[tuple[Any, int]]:
    def is_own(index: int) -> bool:
        return span[0] <= index * _GOLDEN % 1 < span[1]

    plain = accelerate.plain_loader(loader)
    is_plain = isinstance(plain, DataLoader) and type(plain).__iter__ is DataLoader.__iter__
    if not is_plain or isinstance(plain.dataset, IterableDataset) or plain.batch_sampler is None:
        yield from ((batch, rows(batch) or 1) for i, batch in enumerate(loader) if is_own(i))
        return
    own = [indices for i, indices in enumerate(_alike(plain.batch_sampler)) if is_own(i)]
    ours = DataLoader(plain.dataset, batch_sampler=own, **options_of(plain))
    for batch, indices in zip(ours, own, strict=True):
        yield accelerate.placed(loader, batch), len(indices)


def _alike(batcher: Any) -> list[list[Any]]:
    """The indices of its batches, which a shuffle must not make differ from rank to rank."""
    sampler = batcher.sampler if type(batcher) is BatchSampler else None
    if type(sampler) is RandomSampler and len(sampler) == len(sampler.data_source):
        batcher = BatchSampler(range(len(sampler)), batcher.batch_size, batcher.drop_last)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return list(map(list, batcher))


class CallKeys:
    """Tells evaluations apart, since ranks may come to different ones at the same time."""

    def __init__(self) -> None:
        self._moment: object = None
        self._calls = Counter[tuple[str, int]]()  # by line, as in a loop over several loaders

    def of(self, caller: FrameType, moment: object) -> int:
        """`moment` changes whenever the script has trained."""
        if moment != self._moment:
            self._moment, self._calls = moment, Counter()
        self._calls[line := (caller.f_code.co_name, caller.f_lineno)] += 1
        return xxhash.xxh3_64_intdigest(repr((line, self._calls[line])).encode()) | 1
