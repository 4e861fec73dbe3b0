"""A script under plain `python`, whose variables suggest a run, says that it is no part of one."""

import pytest

from tests.harness.remote import Remote

ASK_TWICE = """
import sys
from flodl_py._client.connecting import find_training_destination
sys.argv = ["my script.py"]
[find_training_destination(), find_training_destination()]
"""


def warnings_of(code, env):
    with Remote(env) as process:
        process.do(code)
        return [record for record in process.records if record.get("level") == "warning"]


def test_a_script_with_a_controller_says_once_that_it_trains_alone_and_how_to_join():
    (warning,) = warnings_of(ASK_TWICE, {"FLODL_CONTROLLER": "127.0.0.1:9"})
    assert warning["event"] == "this process is training alone"
    assert "`flodl run --controller 127.0.0.1:9 'my script.py'`" in warning["advice"]


@pytest.mark.parametrize(
    ("code", "env", "events"),
    [
        (ASK_TWICE, {}, []),
        (
            ASK_TWICE,
            {"FLODL_FROM": "old"},
            ["this process is training alone, so FLODL_FROM has no effect"],
        ),
        (
            "flodl_py.connect().close()",
            {"FLODL_CONTROLLER": "127.0.0.1:9"},
            ["this process is running alone"],
        ),
    ],
    ids=["plain", "an origin", "connect"],
)
def test_other_processes_that_are_alone(code, env, events):
    assert [warning["event"] for warning in warnings_of(code, env)] == events
