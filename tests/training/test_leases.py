"""The ledger and the ranks' readers together, in one process, through faults in any order."""

import itertools
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

import flodl_py
from flodl_py._localsgd.lease import SPAN, pack, unpack
from flodl_py._localsgd.ranges import positions, union, within, without
from flodl_py._training import lane
from flodl_py._training.batches import batches_of
from tests.training import streams
from tests.training.lease_kit import Training
from tests.training.streams import Plain, Sharded, Stateful, cut, hugging_face, numbers


def any_stream(rng):
    """A maker of it, and its size."""
    kind = rng.choice([Plain, Stateful, streams.WithStatefulIterator, streams.WithLargeState])
    if rng.random() < 0.4:
        size = rng.choice([0, 1, 9, 64, 301])
        return lambda _: kind(range(size)), size
    count = rng.choice([1, 2, 3, 7, 100])
    sizes = [rng.choice([0, 1, 5, rng.randrange(1000 // count)]) for _ in range(count)]
    return lambda _: Sharded(cut(sizes), kind), sum(sizes)


def check_faults(seed, **options):
    rng = random.Random(seed)
    make, size = any_stream(rng)
    speeds = [rng.randint(1, 6) for _ in range(rng.randint(1, 4))]
    training = Training(make, speeds, batch_size=rng.choice([1, 4, 32]), **options)
    for _ in range(2):
        assert sorted(training.epoch(rng)) == list(range(size)), seed
    assert not training.ledger.notice


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.slow)])
def test_each_sample_is_committed_once_through_any_faults(seeds):
    for seed in seeds:
        check_faults(seed)


@pytest.mark.parametrize(
    "seed", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 20))]
)
def test_so_it_is_with_data_workers(seed):
    check_faults(seed, num_workers=2, persistent_workers=seed % 2 == 0)


def test_so_it_is_if_every_seek_is_interrupted(monkeypatch, capsys):
    clock = itertools.count(step=0.3)
    monkeypatch.setattr("flodl_py._training.shard_reader.time", Clock(clock))
    monkeypatch.setattr(lane, "time", Clock(clock))
    for seed in range(10):
        check_faults(seed)
    assert "give it state_dict" in capsys.readouterr().err


class Clock:
    def __init__(self, times):
        self.monotonic = times.__next__


def _in_pairs(batch):
    return {"row": batch["row"][::2]}


PIPELINES = {
    "plain": lambda rows: rows,
    "filter and map": lambda rows: rows.filter(lambda x: x["row"] % 3).map(dict, batched=True),
    "shuffle": lambda rows: rows.shuffle(seed=1, buffer_size=16),
    "skip": lambda rows: rows.shuffle(seed=1, buffer_size=16).skip(25),
    "take": lambda rows: rows.take(111).map(_in_pairs, batched=True, batch_size=6),
    "arrow": lambda _: _arrow().to_iterable_dataset(num_shards=5).map(dict),
}


def _arrow():
    import datasets

    return datasets.Dataset.from_dict({"row": list(range(200))})


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_hugging_face_stream_gives_the_samples_that_it_gives_alone(name, workers):
    def make(_):
        dataset = PIPELINES[name](hugging_face(cut([20, 0, 45, 9] * 3)))
        dataset.set_epoch(workers or len(name) % 2)
        return dataset

    training = Training(make, [3, 1], num_workers=workers)
    alone = sorted(itertools.chain(*training.make(0)))
    for seed in range(3):
        assert sorted(training.epoch(random.Random(seed))) == alone


def test_a_hugging_face_shuffle_still_mixes_its_files_and_follows_set_epoch():
    dataset = hugging_face(cut([10] * 100)).shuffle(seed=0, buffer_size=20)
    training = Training(lambda _: dataset, [2], batch_size=10)
    first = training.epoch()
    assert len({row // 10 for row in first[:10]}) > 3
    assert training.epoch() == first
    dataset.set_epoch(1)
    assert {row // 10 for row in training.epoch()[:100]} != {row // 10 for row in first[:100]}


@pytest.mark.parametrize("sizes", [[40] * 100, [1000] * 4, [2000] * 2, [4000]])
def test_ranks_take_shards_by_speed_and_end_together(sizes):
    training = Training(lambda _: Sharded(cut(sizes)), [16, 4, 20])
    training.epoch()
    assert [rank.trained for rank in training.ranks.values()] == pytest.approx(
        [400, 100, 500], abs=60
    )
    assert training.windows <= 25 + 8
    assert training.sizes[4] >= 997


def test_drop_last_loses_less_than_a_batch_a_rank_however_many_the_shards():
    training = Training(lambda _: Sharded(cut([7] * 100)), [3, 2], drop_last=True)
    samples = training.epoch()
    assert 700 - 6 <= len(set(samples)) == len(samples) == 4 * training.sizes[4]


@pytest.mark.parametrize("kind", [Stateful, streams.WithStatefulIterator])
def test_a_resume_goes_on_from_the_state_and_reads_nothing_again(kind):
    training = Training(lambda _: kind(range(400)), [10])
    for _ in range(6):
        training.window()
    training.resume()
    assert training.epoch() == list(range(400))
    assert training.ranks[0].batches._loader.dataset.reads == [0, 1, 2, 3, *range(200, 400)]


def test_a_hugging_face_stream_resumes_from_its_state():
    mapped = []
    training = Training(
        lambda _: hugging_face(cut([400])).map(lambda x: mapped.append(x) or x), [10]
    )
    for _ in range(6):
        training.window()
    training.resume()
    mapped.clear()
    assert training.epoch() == list(range(400))
    assert numbers(mapped) == [*range(8), *range(200, 400)]


def _by_node(rank):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(hugging_face(cut([50] * 6)), rank, 2)


class ByRank(Plain):
    num_shards = 2

    def shard(self, rank, world):
        return ByRank(self.rows[rank::world])


class InPlace(Plain):
    num_shards = 3

    def shard(self, num_shards, index):
        self.rows = self.rows[index::num_shards]


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: ByRank(range(300)).shard(rank, 2),
        lambda rank: InPlace(range(rank, 300, 2)),
        lambda rank: Plain(range(rank, 300, 2)),
        lambda rank: Stateful(range(rank, 300, 2)),
        lambda rank: hugging_face(cut([50] * 6)).shard(2, rank),
        _by_node,
    ],
)
def test_a_stream_that_the_script_has_sharded_loses_nothing_and_resumes(make):
    training = Training(make, [5, 2])
    for _ in range(4):
        training.window()
    training.take(0, 3)
    training.drop(0)
    training.window()
    training.resume()
    assert sorted(training.epoch()) == list(range(300))
    assert not training.ledger.notice


class Given(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows())


def test_a_stream_that_cannot_start_over_goes_on_after_a_dropped_window():
    rows = iter(range(100))
    training = Training(lambda _: Given(lambda: rows), [5])
    training.window()
    training.window()
    training.take(0, 2)
    training.drop(0)
    assert training.epoch() == [*range(20), *range(28, 100)]


def test_ranks_that_read_the_same_samples_apart_are_told():
    shuffled = Training(lambda _: Given(lambda: random.sample(range(999), 999)), [3, 3])
    assert len(shuffled.epoch()) == 2 * 999
    assert "same samples" in shuffled.ledger.notice
    unlike = Training(lambda rank: Plain(range(9)), [3], batch_size=2)
    unlike.make = lambda _: DataLoader(Plain(range(9)), 3, collate_fn=numbers)
    unlike.join(1, 3)
    unlike.window()
    assert "batch size and num_workers" in unlike.ledger.notice


def test_a_stream_that_keeps_its_place_goes_on_there_after_an_epoch_cut_short():
    training = Training(lambda _: Stateful(range(10**6)), [3, 1])
    for _ in range(2):
        for _ in range(4):
            training.window()
        training.ledger.end_epoch()
    samples = training.drain()
    assert len(set(samples)) == len(samples) == 2 * 3 * 16


def test_a_loader_with_a_way_of_its_own_is_shared_by_the_batch():
    class Doubling(DataLoader):
        def __iter__(self):
            return ([2 * row for row in batch] for batch in super().__iter__())

    training = Training(None, [])
    training.make = lambda _: Doubling(Plain(range(201)), 4, collate_fn=numbers)
    training.join(0, 3)
    training.join(1, 2)
    assert sorted(training.epoch(random.Random(0))) == list(range(0, 402, 2))


def test_a_stateful_data_loader_is_taken_as_a_plain_one():
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    training = Training(None, [])
    training.make = lambda _: loaders.StatefulDataLoader(Stateful(range(99)), 4, collate_fn=numbers)
    training.join(0, 3)
    assert sorted(training.epoch(random.Random(1))) == list(range(99))
    indexed = batches_of(loaders.StatefulDataLoader(range(9), 4, shuffle=True))
    assert (indexed.sampling.kind, indexed.is_divisible) == ("random", True)


@pytest.mark.parametrize(
    ("make", "spread"),
    [
        (lambda _: Sharded(cut([24] * 100)), 1),
        (lambda _: Sharded(cut([1200] * 2)), 3),
        (lambda _: Plain(range(2400)), 2),
        (lambda _: Stateful(range(2400)), 2),
        (lambda _: hugging_face(cut([240] * 10)), 2),
        (lambda _: Sharded(cut([3, 0, 2397]), Stateful), 6),  # each rank is in a pass of its own
    ],
)
def test_in_a_run_of_steps_the_stream_starts_over_and_all_of_it_is_read(make, spread):
    training = Training(make, [8, 2, 5], is_endless=True)
    for window in range(130):
        training.window(overlaps=[0])
        if window in (20, 70):
            training.resume()
    counts = Counter(training.drain())
    assert set(training.sizes) == {4}
    assert sorted(counts) == list(range(2400))
    assert counts.total() > 3 * 2400
    assert max(counts.values()) - min(counts.values()) <= spread


@pytest.mark.parametrize("dataset", [Sharded(cut([20] * 100)), Plain(range(2000))])
def test_a_pass_is_all_but_read_before_the_next_begins(dataset):
    training = Training(lambda _: dataset, [30, 3, 10], is_endless=True)
    while sum(map(len, training.committed)) < 2000 - 4 * 43:
        training.window()
    samples = training.drain()
    assert len(set(samples)) > 0.95 * len(samples)


@pytest.mark.parametrize("size", [1, 3, 50])
def test_a_step_gets_its_batch_from_the_shortest_stream(size):
    training = Training(lambda _: Plain(range(size)), [40, 9], is_endless=True)
    for _ in range(5):
        training.window()
    assert set(training.drain()) == set(range(size))
    assert set(training.sizes) == {4}


def test_a_run_of_steps_on_an_empty_stream_is_an_error():
    training = Training(lambda _: Plain([]), [1], is_endless=True)
    training.window()
    with pytest.raises(flodl_py.ConfigError, match="gives no batch"):
        training.window()


@pytest.mark.parametrize("is_endless", [False, True])
def test_a_stream_without_an_end_is_read_once_at_the_summed_speed(is_endless):
    training = Training(lambda _: Given(itertools.count), [8, 2], is_endless=is_endless)
    for window in range(41):
        training.window()
        if window == 20:
            training.join(2, 5)
    samples = training.drain()
    assert len(set(samples)) == len(samples) >= 4 * (40 * 10 + 18 * 5)
    assert set(range(len(samples) // 2)) <= set(samples)


def test_an_error_in_the_dataset_is_not_taken_for_its_end():
    training = Training(lambda _: Given(lambda: (1 // (9 - row) for row in range(20))), [5])
    training.window()
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            training.window()


RANGES = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=5).map(union)


@given(RANGES, RANGES)
def test_ranges_behave_as_sets(one, other):
    ours, theirs = set(positions(one)), set(positions(other))
    assert positions(union(one, other)) == sorted(ours | theirs)
    assert positions(without(one, other)) == sorted(ours - theirs)
    assert positions(within(one, other)) == sorted(ours & theirs)
    far = tuple((start * SPAN // 4, stop * SPAN // 4) for start, stop in one)
    assert unpack(pack(far)) == far
