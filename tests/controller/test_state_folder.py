import random
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from flodl_py import ConfigError
from flodl_py._controller.roster import Departure, Member, SessionId
from flodl_py._controller.snapshot import Settings, Snapshot, decode_replica
from flodl_py._controller.state_folder import StateFolder
from flodl_py._daemon.standby import load_standby
from flodl_py._protocol.election import Electorate, Mandate, Standby, Voter
from flodl_py._protocol.records import AttemptId, Failure, Outcome
from tests.harness.parsing import mutations
from tests.harness.processes import flodl
from tests.release.processes import SAMPLES

VERSION_1 = SAMPLES / "state_version_1.json"
SNAPSHOT = Snapshot(
    incarnation=3,
    host_names={"a1": "north", "b2": "süd"},
    members={0: Member(SessionId("a1", 1), False), 2: Member(SessionId("b2", 4), True)},
    departed={1: Departure(False, "its connection closed")},
    outcomes=(
        Outcome(
            "run",
            0,
            17,
            (0, 2, 3),
            (0,),
            2.5,
            (3,),
            (2,),
            {0: b"\0note"},
            AttemptId("run", 0, 17, 3, 2),
        ),
        Outcome("run", 1, 4, (0, 2), failure=Failure("peer", "rank 1 is gone", 1)),
    ),
)


ELECTORATE = Electorate(
    ("a1", "b2"), (Standby("b2", "süd", "10.0.0.2:1337"), Standby("c0", "", ""))
)
LATER = replace(SNAPSHOT, draining=("b2",), mandate=Mandate("c0", 2, 9, (ELECTORATE,)))
SETTINGS = Settings(3, 60.0, "mesh", 30.0)


@pytest.fixture
def folder(tmp_path):
    opened = StateFolder(tmp_path)
    yield opened
    opened.close()


def test_a_snapshot_comes_back_whole(folder):
    assert folder.load() == Snapshot()
    folder.save(SNAPSHOT)
    assert folder.load() == SNAPSHOT


def test_version_1_opens_whole(folder):
    shutil.copy(VERSION_1, folder.path / "controller.json")
    assert folder.load() == SNAPSHOT


def test_version_2_opens_whole(folder):
    shutil.copy(Path(__file__).with_name("state_version_2.json"), folder.path / "controller.json")
    assert folder.load() == LATER


def test_version_1_of_a_standbys_state_opens_whole(folder):
    shutil.copy(Path(__file__).with_name("standby_version_1.json"), folder.path / "standby.json")
    stored = load_standby(folder)
    assert (stored.ballot.voter, stored.address) == (Voter("b2", "c0", 3), "10.0.0.2:1337")
    assert decode_replica(stored.ballot.replica) == (SETTINGS, LATER)


def test_a_save_that_fails_midway_leaves_the_last_one(folder, monkeypatch):
    def fail(_):
        raise OSError("disk full")

    folder.save(SNAPSHOT)
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        folder.save(Snapshot())
    assert folder.load() == SNAPSHOT


def test_no_damage_goes_unnoticed(folder):
    for mutant in mutations(VERSION_1.read_bytes(), random.Random(7), 1000):
        (folder.path / "controller.json").write_bytes(mutant)
        try:
            assert folder.load() == SNAPSHOT
        except ConfigError as error:
            assert "controller.json" in str(error)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:100], "cut off"),
        (lambda data: b'{"name": "something else"}', "not a controller's state"),
        (lambda data: data.replace(b'"version":1', b'"version":99'), "version 99"),
        (lambda data: data.replace(b"north", b"south"), "checksum"),
    ],
    ids=["torn", "foreign", "newer", "altered"],
)
def test_a_bad_file_stops_the_controller_and_is_not_overwritten(tmp_path, damage, cause):
    file, data = tmp_path / "controller.json", damage(VERSION_1.read_bytes())
    file.write_bytes(data)
    result = flodl("controller", "--world-size", 1, "--listen", "127.0.0.1:0", "--state", tmp_path)
    assert result.returncode == 2
    assert cause in result.stderr.splitlines()[-1]
    assert file.read_bytes() == data


def test_a_second_controller_on_one_folder_is_refused(cluster, tmp_path):
    cluster([1], flags=["--state", tmp_path])
    result = flodl("controller", "--world-size", 1, "--listen", "127.0.0.1:0", "--state", tmp_path)
    assert result.returncode == 2
    assert "another controller is using it" in result.stderr
