import pytest

from tests.harness.processes import flodl
from tests.test_manual import blocks


@pytest.fixture
def example(tmp_path):
    (code,) = blocks("docs/lightning.md", "python")
    (tmp_path / "train.py").write_text(code)
    return tmp_path / "train.py"


def test_the_example_runs_on_two_ranks(start, pair, example):
    ranks = [start("example", pair, rank, path=str(example)) for rank in range(2)]
    assert ranks[0].result() == ranks[1].result()


@pytest.mark.slow
def test_the_example_runs_under_flodl_run(example, tmp_path):
    result = flodl("run", "-n", 2, example, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    may_have_rested = "rank 1 alone" in result.stderr  # rank 0, whose values the loggers write
    assert len(list(tmp_path.glob("lightning_logs/*/metrics.csv"))) in {1, 1 - may_have_rested}
    assert len(list(tmp_path.rglob("epoch=4-step=320.ckpt"))) == 2
