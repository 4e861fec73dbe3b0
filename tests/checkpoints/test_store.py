"""The store on its own: which checkpoints it keeps, of one history and of two."""

import shutil
from itertools import pairwise

import numpy as np
import pytest

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.salt import parse_salt
from flodl_py._controller import retention
from flodl_py._controller.checkpoints import CheckpointStore
from flodl_py._controller.mirror import sync_run
from flodl_py._net.address import parse_address
from flodl_py._net.control_client import ControlClient
from flodl_py._protocol.handshake import Service
from flodl_py._protocol.histories import History, branched
from flodl_py._protocol.records import Manifest
from flodl_py.errors import ConfigError
from tests.checkpoints.kit import describe

FIRST = (("a", 0),)


def put(store, samples, branches=FIRST, lineage="x", *, finished=False, nbytes=10, run="run"):
    data = bytes([samples % 256]) * nbytes
    files = {"f.bin": describe(data)}
    manifest = Manifest(run, lineage, samples, finished, files, samples, branches)
    return store.take_in(manifest, lambda _: [np.frombuffer(data, np.uint8)]).name


def names(store):
    return sorted(path.name for path in store.folder("run").iterdir())


@pytest.fixture
def store(tmp_path):
    return CheckpointStore(tmp_path)


def kept_after(count, most=None):
    numbers = []
    for number in range(1, count + 1):
        numbers.append(number)
        while removed := retention.next_to_remove(
            numbers, lacks_room=len(numbers) > (most or count)
        ):
            numbers.remove(removed)
    return numbers


@pytest.mark.parametrize("count", [10, 100, 5000])
def test_there_is_a_checkpoint_within_twice_any_age(count):
    numbers = kept_after(count)
    ages = [count - number + 1 for number in (0, *numbers)]
    assert ages[-2:] == [2, 1]
    assert all(older <= 2 * newer for older, newer in pairwise(ages))
    assert len(numbers) <= 2 * np.log2(count) + 1


def test_a_tight_budget_widens_the_intervals_and_keeps_the_reach():
    for count in range(900, 1000, 7):
        ages = [count - number for number in kept_after(count, most=6)]
        assert len(ages) == 6
        assert ages[0] > count / 10 and 2 < ages[2] < ages[1] < ages[0]


@pytest.mark.parametrize(("budget", "kept"), [("0", 2), ("25 kB", 4), ("0.03MiB", 5)])
def test_older_checkpoints_stay_within_the_budget(store, monkeypatch, budget, kept):
    monkeypatch.setenv("FLODL_CHECKPOINT_BUDGET", budget)
    for samples in range(1, 21):
        put(store, samples, nbytes=10_000)
    assert len(names(store)) == kept
    assert names(store)[-2:] == ["checkpoint-000019", "checkpoint-000020"]


def test_older_checkpoints_give_way_to_the_next_on_a_full_disk(store, monkeypatch):
    for samples in range(1, 9):
        put(store, samples)
    assert len(names(store)) > 3
    full = shutil.disk_usage(store.folder("run"))._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    put(store, 9)
    assert names(store) == ["checkpoint-000008", "checkpoint-000009"]


@pytest.mark.parametrize("budget", ["20", "-1GB", "lots", "1e9"])
def test_a_bad_budget_is_refused_as_the_controller_starts(store, monkeypatch, budget):
    monkeypatch.setenv("FLODL_CHECKPOINT_BUDGET", budget)
    with pytest.raises(ConfigError, match=f"FLODL_CHECKPOINT_BUDGET must be a size.*'{budget}'"):
        store.sweep()


@pytest.mark.parametrize("lineage", ["x", "fresh"])
def test_a_history_with_less_work_is_kept_aside_until_it_has_more(store, lineage):
    put(store, 50)
    trained = put(store, 100)
    other = (*FIRST, ("b", 50)) if lineage == "x" else (("b", 0),)
    for samples in (60, 70):
        assert put(store, samples, other, lineage) == trained
    assert names(store) == ["checkpoint-000001", trained, "displaced-000004"]
    assert store.find("run:4").manifest.samples == 70
    assert put(store, 101, other, lineage) == "checkpoint-000005"
    shared = ["checkpoint-000001"] * (lineage == "x")
    assert names(store) == [*shared, "checkpoint-000005", "displaced-000002"]
    for samples in range(102, 110):
        put(store, samples, other, lineage)
    assert store.find("run:2").manifest.samples == 100


def test_nothing_displaces_a_finished_run_and_an_earlier_state_adds_nothing(store):
    final = put(store, 100, finished=True)
    assert put(store, 90) == put(store, 500, (("b", 0),), "other", finished=True) == final
    assert names(store) == [final, "displaced-000002"]


def test_a_resumed_run_is_one_history_however_often_it_is_resumed(store):
    branches = ()
    for samples in range(0, 400, 10):
        branches = branched(branched(branches, "failed at once", samples), str(samples), samples)
        put(store, samples + 10, branches)
    assert not list(store.folder("run").glob("displaced-*"))
    assert len(branches) < 40


def test_work_is_counted_in_samples_but_in_steps_against_an_earlier_release():
    short_windows, long_windows = History("x", False, 100, 50), History("x", False, 200, 5)
    assert long_windows.outranks(short_windows) and not short_windows.outranks(long_windows)
    assert not long_windows.outranks(long_windows)  # the later may hold more of `extra_state`
    assert short_windows.supersedes(History("x", False, None, 49))
    assert History("x", True, 1, 1).outranks(long_windows)


def test_a_controller_takes_in_what_ranks_saved_in_its_folder(store, tmp_path):
    put(store, 50)
    for name, samples in [("a", 80), ("b", 70), ("in use", 90)]:
        put(CheckpointStore(tmp_path / f"flodl-rescue-{name}"), samples)
    (tmp_path / "flodl-rescue-in use" / "controller.lock").touch()
    store.sweep()
    assert store.newest("run").manifest.samples == 80
    assert sorted(path.name for path in tmp_path.iterdir()) == ["flodl-rescue-in use", "runs"]


def test_a_mirror_goes_to_the_side_with_less_work_and_keeps_what_it_displaces(runs, store):
    theirs, other = CheckpointStore(runs.state), (("b", 0),)
    address, salt = parse_address(runs.daemons.address, ""), parse_salt(runs.daemons.salt, "")

    def sync():
        with ControlClient(address, salt, Deadlines(), Service.CONTROLLER) as client:
            return bool(sync_run(client, store, "run"))

    assert not sync()
    put(theirs, 10, nbytes=5_000_000)
    assert (sync(), sync()) == (True, False)
    put(store, 20, other, "other")
    assert not sync()
    for each in (store, theirs):
        assert names(each) == ["checkpoint-000002", "displaced-000001"]
        assert each.newest("run").manifest.samples == 20
