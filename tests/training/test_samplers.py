"""Any sampler gives every rank, and a checkpoint, the same order of an epoch."""

import random
import tracemalloc
from contextlib import closing
from itertools import islice

import msgspec
import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.utils import data
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

import flodl_py
from flodl_py._localsgd.cursor import Cursor
from flodl_py._localsgd.spec import RunSpec, check_spec
from flodl_py._training import custom_order
from flodl_py._training.batches import Place, batches_of
from flodl_py._training.order import order_of
from flodl_py._training.permutation import shuffled
from tests.harness.cluster import each, errors_of
from tests.training.kit import Tallying, fit, mlp, regression


def weighted(weights=(1, 2, 3, 4), replacement=True):
    return WeightedRandomSampler(weights, 4, replacement)


@pytest.mark.parametrize(
    ("odd", "usual", "words"),
    [
        (weighted((4, 3, 2, 1)), [weighted(), weighted((10, 20, 30, 40))], "digest"),
        (weighted(replacement=False), [weighted()] * 2, "order with replacement"),
        (RandomSampler(range(9), False, 4), [RandomSampler(range(8), False, 4)] * 2, "out of 9"),
        (RandomSampler(range(4), True, 4), [RandomSampler(range(8), True, 4)] * 2, "out of 8"),
    ],
)
def test_a_rank_whose_sampler_draws_otherwise_is_refused(world, odd, usual, words):
    def train(sampler):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        run = flodl_py.join(model, optimizer, DataLoader(regression(9), sampler=sampler))
        for _ in run.epochs(1):
            for batch in run.loader:
                fit(model, optimizer, batch)

    world(3)
    refused, *others = errors_of([odd, *usual], train)
    assert isinstance(refused, flodl_py.ConfigError)
    assert words in str(refused)
    assert others == [None, None]


@pytest.mark.parametrize(
    ("kind", "sampler"), [("weighted", weighted()), ("resampled", RandomSampler(range(8), True, 4))]
)
def test_a_checkpoint_without_weights_or_population_is_compared_in_what_it_has(kind, sampler):
    def check(size):
        ours = RunSpec("run", {}, order_of(sampler).sampling, "SGD", "none", {})
        stored = msgspec.to_builtins(ours) | {"sampling": {"kind": kind, "size": size, "digest": 0}}
        check_spec(ours, msgspec.convert(stored, RunSpec), "the checkpoint", "")

    check(4)
    with pytest.raises(flodl_py.ConfigError, match="the checkpoint has 5 samples"):
        check(5)


def opened(loader, epoch=0, seed=7, place=None):
    batches = batches_of(loader, place)
    batches.begin_epoch(seed, epoch)
    batches.refresh()
    return batches


def taken(batches, start=0, stop=None):
    """The batches of these positions, as lists."""
    cursor, found = Cursor(((start, batches.sampling.size if stop is None else stop),)), []
    while batch := batches.take(cursor):
        found.append(torch.as_tensor(batch.value).tolist())
        cursor = Cursor(cursor.queue, cursor.skip + batch.samples)
    return found


def next_epoch(batches, epoch, change=lambda: None):
    batches.begin_epoch(7, epoch)
    change()
    batches.refresh()
    return taken(batches)


def flat(batches):
    return [index for batch in batches for index in batch]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_an_epoch_uses_the_loader_as_it_is_when_it_opens(options):
    rows = list(range(6))
    loader = DataLoader(rows, 2, shuffle=True, **options)
    batches = opened(loader)
    batches.profile = replace(batches.profile, least=2, accumulation=3)
    assert sorted(flat(taken(batches))) == list(range(6))
    assert sorted(flat(next_epoch(batches, 1, lambda: rows.extend([6, 7, 8])))) == list(range(9))
    vars(loader.batch_sampler).update(batch_size=4, drop_last=True)
    loader.collate_fn = sorted
    assert all(batch == sorted(batch) for batch in next_epoch(batches, 2))
    assert (batches.rhythm, batches.epoch_size) == ((4, 2), 8)
    assert (batches.profile.batch, batches.profile.least, batches.profile.accumulation) == (4, 2, 3)
    vars(loader)["dataset"] = list(range(10, 19))
    assert sorted(flat(next_epoch(batches, 3))) == list(range(10, 19))
    batches.close()


def test_weights_that_are_set_at_the_top_of_an_epoch_count():
    sampler = WeightedRandomSampler(torch.ones(8), 64)
    batches = opened(DataLoader(range(8), 4, sampler=sampler))
    assert max(flat(taken(batches))) == 7
    assert max(flat(next_epoch(batches, 1, sampler.weights[4:].zero_))) == 3
    with pytest.raises(flodl_py.ConfigError, match="at least 1 of them above 0"):
        next_epoch(batches, 2, sampler.weights.zero_)


class Wrapped(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        raise AssertionError("a sample was loaded")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda part: part,
        lambda part: data.Subset(part, range(8)),
        lambda part: data.ConcatDataset([Wrapped(range(3)), part]),
        Wrapped,
    ],
)
def test_the_digest_tells_splits_apart(wrap):
    def digest(seed):
        generator = torch.Generator().manual_seed(seed)
        part, _ = data.random_split(Wrapped(range(20)), [15, 5], generator)
        return opened(DataLoader(wrap(part), 2, shuffle=True)).digest

    assert digest(0) == digest(0) != digest(1)


def test_the_digest_tells_hugging_faces_splits_apart():
    import datasets

    def digest(seed):
        parts = datasets.Dataset.from_dict({"row": range(20)}).train_test_split(5, seed=seed)
        return opened(DataLoader(parts["train"])).digest

    assert digest(0) == digest(0) != digest(1)


@pytest.mark.parametrize(("drop_last", "size"), [(False, 10), (True, 8)])
def test_positions_may_run_on_into_later_epochs(drop_last, size):
    loader = DataLoader(range(10), 4, shuffle=True, drop_last=drop_last)
    epochs = [flat(taken(opened(loader, epoch)))[:size] for epoch in (2, 3, 4)]
    assert sorted(opened(loader).indices(list(range(10)))) == list(range(10))
    batches = opened(loader, 2)
    batches.is_endless = True
    assert flat(taken(batches, 0, 3 * size)) == flat(epochs)
    assert batches.indices([2 * size, 1]) == [epochs[2][0], epochs[0][1]]


def _worker_seed(_):
    return data.get_worker_info().seed


def test_equally_seeded_loaders_do_not_give_their_workers_equal_seeds():
    def seed(of_rank):
        torch.manual_seed(of_rank)
        options = {"generator": torch.Generator().manual_seed(0), "collate_fn": _worker_seed}
        with closing(opened(DataLoader(range(1), num_workers=1, **options))) as batches:
            return taken(batches)

    assert seed(0) != seed(1)


class Sampler:
    """Of 23 samples, by `draw(self)`."""

    def __init__(self, draw, **fields):
        vars(self).update(fields, draw=draw)

    def __len__(self):
        return 23

    def __iter__(self):
        return iter(self.draw(self))


class ByEpoch(Sampler):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Unsized:
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return self.draw()


def _in_place(self):
    random.shuffle(self.rows)
    return self.rows


def _counting(self):
    yield from random.Random(self.calls).sample(range(23), 23)
    self.calls += 1


def _for_ever():
    while True:
        yield from random.sample(range(23), 23)


def _for_ddp(self):
    order = random.Random(self.epoch).sample(range(23), 23)
    return (order + order[:1])[self.rank :: self.num_replicas]


SAMPLERS = {
    "torch": lambda _: Sampler(lambda _: torch.randperm(23).tolist()),
    "numpy": lambda _: Sampler(lambda _: np.random.permutation(23)),
    "own Generator": lambda _: Sampler(lambda s: s.g.permutation(23), g=np.random.default_rng()),
    "own RandomState": lambda _: Sampler(lambda s: s.g.permutation(23), g=np.random.RandomState()),
    "own Random": lambda _: Sampler(lambda s: s.g[0].sample(range(23), 23), g=[random.Random()]),
    "wraps torch's": lambda rank: Sampler(
        lambda s: s.inner,
        inner=RandomSampler(range(23), generator=torch.Generator().manual_seed(rank)),
    ),
    "set_epoch": lambda _: ByEpoch(lambda s: random.Random(s.epoch).sample(range(23), 23)),
    "in place": lambda _: Sampler(_in_place, rows=list(range(23))),
    "counts its draws": lambda _: Sampler(_counting, calls=0),
    "no length": lambda _: Unsized(lambda: iter(random.sample(range(23), 23))),
    "no end": lambda _: Unsized(_for_ever),
    "DistributedSampler": lambda rank: data.DistributedSampler(range(23), 2, rank),
    "for DDP": lambda rank: ByEpoch(_for_ddp, rank=rank, num_replicas=2),
}


def _random_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.parametrize("name", SAMPLERS)
def test_any_sampler_gives_a_late_joiner_the_same_order(name, monkeypatch):
    monkeypatch.setattr(custom_order, "_ENDLESS_SAMPLES", 100)
    first, late = (DataLoader(range(23), 4, sampler=SAMPLERS[name](rank)) for rank in (0, 1))
    batches = opened(first)
    epochs = [flat(next_epoch(batches, epoch)) for epoch in range(4)]
    assert all(sorted(epoch) == list(range(23)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4
    before = _random_states()
    joiner = opened(late, 3)
    assert _random_states() == before
    assert (flat(taken(joiner)), joiner.digest) == (epochs[3], batches.digest)
    stepping = opened(DataLoader(range(23), 4, sampler=SAMPLERS[name](0)))
    assert stepping.indices([70, 24, 47]) == [epochs[3][1], epochs[1][1], epochs[2][1]]


def test_a_samplers_generator_is_left_as_it_was_and_the_scripts_set_epoch_wins():
    sampler = ByEpoch(lambda s: [s.epoch, s.g.randrange(9)], g=random.Random(1))
    batches = opened(DataLoader(range(9), 2, sampler=sampler))
    assert next_epoch(batches, 1, lambda: sampler.set_epoch(5))[0][0] == 5
    assert sampler.g.getstate() == random.Random(1).getstate()


def test_the_digest_shows_an_order_that_cannot_be_seeded():
    sampler = Sampler(lambda _: np.random.default_rng().permutation(23))
    assert len({opened(DataLoader(range(23), sampler=sampler)).digest for _ in range(2)}) == 2


def test_length_grouping_keeps_its_groups():
    from transformers.trainer_pt_utils import DistributedLengthGroupedSampler, LengthGroupedSampler

    lengths = list(range(65))
    for samplers in (
        [LengthGroupedSampler(4, lengths=lengths) for _ in range(2)],
        [DistributedLengthGroupedSampler(4, None, 2, rank, lengths=lengths) for rank in range(2)],
    ):
        one, other = (taken(opened(DataLoader(lengths, 4, sampler=own), 1)) for own in samplers)
        assert one == other
        assert sorted(flat(one)) == lengths
        assert sum(batch == sorted(batch, reverse=True) for batch in one) >= len(one) - 1


def _ragged():
    rows, batch = random.sample(range(40), 40), []
    while rows:
        batch[:] = [rows.pop() for _ in range(min(random.randint(1, 7), len(rows)))]
        yield batch


def test_a_batch_samplers_batches_are_kept_whole_however_many_they_are():
    loader, counts = DataLoader(range(40), batch_sampler=Unsized(_ragged)), set()
    for epoch in range(6):
        batches = opened(loader, epoch)
        found = taken(batches)
        assert sorted(flat(found)) == list(range(40))
        assert (batches.is_divisible, batches.rhythm) == (False, (1, len(found)))
        counts.add(len(found))
        pair = [taken(opened(loader, epoch, place=Place(member, 2)), 0, 4) for member in (0, 1)]
        assert pair == [found[0:4:2], found[1:4:2]]
    assert len(counts) > 1


class Ragged:
    def __init__(self):
        self.rng = random.Random()

    def __iter__(self):
        rows = self.rng.sample(range(300), 300)
        while rows:
            yield [rows.pop() for _ in range(min(self.rng.randint(1, 7), len(rows)))]


def test_ranks_count_each_sample_of_a_batch_sampler_once(world, capsys):
    def train(_):
        rank = Tallying(300, 3, policy="auto")
        rank.loader = DataLoader(range(300), batch_sampler=Ragged())
        return rank.train()

    world(2)
    each([0, 1], train)[0].assert_each_counted_once()
    assert "warning" not in capsys.readouterr().err


def test_a_distributed_sampler_is_shared_out_whole(world):
    options = [
        {"shuffle": False, "sampler": data.DistributedSampler(range(101), 2, n)} for n in (0, 1)
    ]
    world(2)
    ranks = each([Tallying(101, 2, loader=own) for own in options], Tallying.train)
    ranks[0].assert_each_counted_once()


def test_ranks_share_a_shuffle_that_is_too_long_to_list(world):
    def train(_):
        model, seen = torch.nn.Linear(1, 1), []
        optimizer = torch.optim.SGD(model.parameters())
        run = flodl_py.join(model, optimizer, DataLoader(BILLION, 8, shuffle=True))
        for _ in run.steps(100):
            seen += run.next_batch().tolist()
            optimizer.step()
        return seen

    world(2)
    seen = flat(each([0, 1], train))
    assert len(set(seen)) == len(seen) == 800
    assert max(seen) - min(seen) > 9 * 10**8


def test_indices_may_be_keys_of_any_kind():
    rows = {("a", 1): 5, ("b", 2): 6}
    assert taken(opened(DataLoader(rows, 2, sampler=list(rows)))) == [[5, 6]]
    whole = data.BatchSampler(range(5), 2, False)
    assert taken(opened(DataLoader(torch.arange(5), None, sampler=whole))) == [[0, 1], [2, 3], [4]]


class Backwards(data.SequentialSampler):
    def __iter__(self):
        return reversed(range(len(self)))


BILLION = range(10**9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"sampler": RandomSampler(BILLION, True)},
        {"sampler": WeightedRandomSampler([1, 0, 3], 10**9)},
        {"sampler": Backwards(BILLION)},
    ],
)
def test_a_billion_samples_take_no_memory(options):
    tracemalloc.start()
    try:
        loader = DataLoader(BILLION, 500, **options)
        batches = opened(loader, seed=batches_of(loader).seed)
        found = flat(taken(batches, 1000, 3000))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**24
    if isinstance(loader.sampler, WeightedRandomSampler):
        assert (found.count(1), found.count(2)) == (0, pytest.approx(1500, abs=120))
    elif isinstance(loader.sampler, RandomSampler):
        assert np.histogram(found, 4, (0, 10**9))[0].tolist() == pytest.approx([500] * 4, abs=120)
    else:
        assert found == list(islice(loader.sampler, 1000, 3000))


def test_a_long_custom_order_is_the_same_wherever_it_is_entered(monkeypatch):
    monkeypatch.setattr(custom_order, "HELD_SAMPLES", 8)
    monkeypatch.setattr(custom_order, "_CHUNK_SAMPLES", 4)
    sampler = Sampler(lambda _: (random.randrange(99) for _ in range(23)))
    loader = DataLoader(range(99), 2, sampler=sampler)
    order, places = flat(taken(opened(loader))), [22, 0, 13, 5]
    assert opened(loader).indices(places) == [order[place] for place in places]
    sampler.draw = lambda _: range(9)
    with pytest.raises(flodl_py.FlodlError, match="length of 23, but ended after 9"):
        taken(opened(loader))


@pytest.mark.parametrize("population", [1, 2, 5, 64, 65, 1000])
def test_a_computed_shuffle_has_each_sample_once_a_pass(population):
    passes = shuffled(np.arange(2 * population), population, np.uint64(3)).reshape(2, -1)
    assert (np.sort(passes) == np.arange(population)).all()
    assert population < 64 or (passes[0] == passes[1]).mean() < 0.2


def test_a_stored_seed_keeps_its_order_at_any_size():
    size = custom_order.HELD_SAMPLES + 1
    released = np.random.RandomState([7, 0, 2]).permutation(size)[:4].tolist()
    assert taken(opened(DataLoader(range(size), 4, shuffle=True), 2), 0, 4) == [released]
    assert order_of(range(3, 10**5, 2)).sampling == order_of(list(range(3, 10**5, 2))).sampling
