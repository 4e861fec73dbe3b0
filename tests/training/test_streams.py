"""Streams in real trainings. test_leases.py has their finer points."""

import itertools
import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import flodl_py
from tests.harness.cluster import each, errors_of
from tests.harness.processes import flodl
from tests.training.kit import Tallying, counted_once
from tests.training.streams import Plain, Sharded, Stateful, cut
from tests.training.test_faults import RESULT, assert_whole, next_window, prepared

SIZES = [20 + 37 * shard % 61 for shard in range(100)]
STREAMS = {
    "shards": "Sharded(cut(sizes), Stateful)",
    "hugging face": "hugging_face(cut(sizes)).shuffle(seed=3, buffer_size=50)",
    "plain": "Plain(range(sum(sizes)))",
}


def train_until_one_is_killed(begin, killed, steady):
    for rank in (killed, steady):
        begin(rank)
    for _ in range(2):
        next_window(killed, [0, 1])
    killed.kill()
    next_window(steady, [1])


@pytest.mark.parametrize(
    ("kind", "policy", "workers"),
    [
        ("shards", "cadence", 0),
        pytest.param("shards", "cadence", 2, marks=pytest.mark.slow),
        pytest.param("shards", "auto", 0, marks=pytest.mark.slow),
        pytest.param("hugging face", "async", 2, marks=pytest.mark.slow),
        pytest.param("plain", "cadence", 0, marks=pytest.mark.slow),
    ],
)
def test_100_shards_through_a_kill_a_join_and_a_resume(
    cluster, gate, tmp_path, kind, policy, workers
):
    def begin(rank):
        rank.begin(
            f"from tests.training.streams import *; sizes = {SIZES}\n"
            f"r = Tallying(sum(sizes), policy={policy!r})\n"
            f"r.loader = DataLoader({STREAMS[kind]}, 4, collate_fn=array, num_workers={workers})\n"
            f"r.train(report_windows(Gate({str(gate.path)!r}))); {RESULT}"
        )

    flags = ["--state", tmp_path / "state"]
    hosts = cluster([1, 1], flags=flags)
    killed, steady, late = prepared(hosts, [0, 1, 0])
    train_until_one_is_killed(begin, killed, steady)
    begin(late)
    next_window(late, [1, 2])
    assert flodl("checkpoint", "--controller", hosts.address, env=hosts.env).returncode == 0
    next_window(late, [1, 2])  # which is lost
    hosts.close()

    resumed = prepared(cluster([1, 1], flags=flags), [0, 1])
    gate.open()
    for rank in resumed:
        begin(rank)
    assert_whole(resumed, sum(SIZES))
    assert 0 < sum(rank.do("sum(map(len, r.batches))") for rank in resumed) < sum(SIZES)


@pytest.mark.slow
def test_a_run_of_steps_neither_repeats_nor_skips_through_a_kill_and_a_resume(
    cluster, gate, tmp_path
):
    def begin(rank):
        rank.begin(
            "from tests.training.streams import *; r = Tallying(8000)\n"
            "loader = DataLoader(Sharded(cut([80] * 100), Stateful), 4)\n"
            "r.run = flodl_py.join(r.model, r.optimizer, loader, outer='average')\n"
            f"after_batch = report_windows(Gate({str(gate.path)!r}))\n"
            "for _ in r.run.steps(1500):\n"
            "    r.batches.append(r.run.next_batch()); r.optimizer.zero_grad()\n"
            "    r.model(r.batches[-1]).backward(); r.optimizer.step(); after_batch(r)\n"
            f"{RESULT}"
        )

    flags = ["--state", tmp_path / "state"]
    hosts = cluster([1, 1], flags=flags)
    killed, steady = prepared(hosts, [0, 1])
    train_until_one_is_killed(begin, killed, steady)
    assert flodl("checkpoint", "--controller", hosts.address, env=hosts.env).returncode == 0
    hosts.close()
    resumed = prepared(cluster([1, 1], flags=flags), [0, 1])
    gate.open()
    for rank in resumed:
        begin(rank)
    sums, _ = (rank.finish() for rank in resumed)
    once, repeated = counted_once(sums)
    assert (len(once), repeated) == (6000, [])
    assert once[:3000] == list(range(3000))
    assert sum(rank.do("len(r.batches)") for rank in resumed) < 1500


def streaming(dataset, size, epochs=1, **options):
    rank = Tallying(size, epochs, **options)
    rank.loader = DataLoader(dataset, rank.loader.batch_size)
    return rank


@pytest.mark.parametrize(
    "policy",
    ["auto", *(pytest.param(p, marks=pytest.mark.slow) for p in ("cadence", "sync", "async"))],
)
@pytest.mark.parametrize(
    "make", [lambda _: Plain(range(403)), lambda rank: Stateful(range(rank, 403, 2))]
)
def test_a_stream_is_shared_out_unless_the_script_has_sharded_it(world, policy, make, capsys):
    world(2)
    ranks = each([streaming(make(rank), 403, 2, policy=policy) for rank in (0, 1)], Tallying.train)
    ranks[0].assert_each_counted_once()
    assert all(len(rank.batches) > 10 for rank in ranks)
    assert "warning" not in capsys.readouterr().err


def test_a_rank_that_leaves_the_loader_early_leaves_its_shards_to_the_others(world):
    def train(batches):
        model = torch.nn.Linear(1, 1)
        optimizer, seen = torch.optim.SGD(model.parameters()), []
        run = flodl_py.join(model, optimizer, DataLoader(Sharded(cut([50] * 8)), 4))
        for _ in run.epochs(1):
            for batch in itertools.islice(run.loader, batches):
                seen += batch.tolist()
                optimizer.step()
        return seen

    world(2)
    early, other = each([3, None], train)
    assert (len(early), sorted(early + other)) == (12, list(range(400)))


class Shuffling(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(200).tolist())


def test_ranks_that_each_shuffle_the_whole_stream_are_told(world, capsys):
    world(2)
    each([streaming(Shuffling(), 200) for _ in range(2)], Tallying.train)
    assert capsys.readouterr().err.count("have the same samples") == 1


def test_a_sample_that_gives_nan_every_time_ends_the_training(world):
    def train(_):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        run = flodl_py.join(model, optimizer, DataLoader(Plain(range(-9, 400))))
        for _ in run.epochs(1):
            for batch in run.loader:
                optimizer.zero_grad()
                model(1 / batch).sum().backward()
                optimizer.step()

    world(2)
    errors = [error for error in errors_of([0, 1], train) if error]
    assert errors
    assert all("NaN or infinity" in str(error) for error in errors)


@pytest.mark.parametrize("policy", ["cadence", "auto"])
@pytest.mark.parametrize("dataset", [Sharded(cut([30] * 100)), Plain(range(3000))])
def test_a_run_of_steps_reads_a_stream_once_before_it_starts_over(world, dataset, policy):
    def train(pause_s):
        rank = streaming(dataset, 3000, batch=12)
        run = flodl_py.join(rank.model, rank.optimizer, rank.loader, policy=policy, outer="average")
        for _ in run.steps(80):
            rank.optimizer.zero_grad()
            for _ in range(2):
                rank.model(run.next_batch()).backward()
            rank.optimizer.step()
            time.sleep(pause_s)
        return rank.model.sums.detach()

    world(2)
    once, repeated = counted_once(each([0.001, 0.003], train)[0])
    assert (len(once), repeated) == (80 * 2 * 12, [])
