"""FLODL_SIGTERM_STATUS, by which a supervisor tells a stopped rank from a finished one."""

import signal

import pytest

from flodl_py import ConfigError
from flodl_py._training.signals import Sigterm


def test_only_a_rank_that_sigterm_ends_in_good_order_has_that_status(monkeypatch):
    monkeypatch.setenv("FLODL_SIGTERM_STATUS", "143")
    with (sigterm := Sigterm()).listening():
        assert sigterm.exit(0).code == 0
        signal.raise_signal(signal.SIGTERM)
        assert (sigterm.exit(0).code, sigterm.exit(1).code) == (143, 1)


@pytest.mark.parametrize("text", ["256", "-1", "failed"])
def test_a_status_that_no_process_can_have_is_refused(monkeypatch, text):
    monkeypatch.setenv("FLODL_SIGTERM_STATUS", text)
    with pytest.raises(ConfigError, match="FLODL_SIGTERM_STATUS must be"):
        Sigterm()
