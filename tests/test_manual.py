"""The manual's examples run. Those of the worker and of placement have their own tests."""

import re

import pytest

from flodl_py.cli.settings import controller_settings, relay_settings
from tests.harness.processes import ROOT, flodl


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/training.md", "docs/api.md", "docs/failures.md"]
)
def test_the_python_examples_run_on_two_ranks(tmp_path, page):
    examples = blocks(page, "python")
    assert examples
    (tmp_path / "example.py").write_text("\n".join(examples))
    result = flodl("run", "-n", 2, tmp_path / "example.py")
    assert result.returncode == 0, result.stderr


def test_the_sample_configs_load_with_every_option_switched_on(tmp_path):
    for role in ("controller", "relay"):
        text = (ROOT / "services" / role / f"{role}.toml").read_text()
        (tmp_path / role).write_text(re.sub(r"^# (\w+ = )", r"\1", text, flags=re.M))
    controller = controller_settings(tmp_path / "controller")
    relay = relay_settings(tmp_path / "relay")
    assert (controller.world_size, controller.max_wait_s, relay.name) == (4, 600, "north")
    assert controller.salt_file == relay.salt_file
