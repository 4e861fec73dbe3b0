"""A daemon's config file, as people save it and get it wrong."""

import re
from functools import partial

import pytest

from flodl_py import ConfigError
from flodl_py._cli.settings import controller_settings, relay_settings
from flodl_py._net.address import Address
from flodl_py.placement import read_plan


@pytest.mark.parametrize(
    "line",
    [
        "status = 5",
        'status = "nope"',
        'route = "fast"',
        "listen = 0.0.0.0:1337",
        "max_wait = -1",
        "checkpoint_every = 5",
        'state = "a\\u0000b"',
        'salt_file = "~no-such-user/salt"',
        "salt = 00ff11aa22bb33cc44dd55ee66ff7788",
        'listen = "unclosed',
    ],
)
def test_a_bad_value_is_one_line_that_names_the_file_and_the_key(tmp_path, line):
    (tmp_path / "c.toml").write_text(f"world_size = 2\n{line}")
    with pytest.raises(ConfigError) as refused:
        controller_settings(tmp_path / "c.toml")
    text = str(refused.value)
    assert str(tmp_path / "c.toml") in text
    assert line.split()[0] in text.replace(str(tmp_path), "")
    assert "\n" not in text
    assert "00ff11aa" not in text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("name =\u00a0'a'", "U+00A0 there (no-break space)"),
        ("name = \u201ca\u201d", "quotation"),
        ("```toml", "code fence"),
    ],
)
@pytest.mark.parametrize("read", [relay_settings, partial(read_plan, rank=0, world_size=1)])
def test_what_came_along_with_pasted_text_is_named_here_and_in_a_plan(tmp_path, read, line, cause):
    (tmp_path / "c.toml").write_text(f"# pasted\n{line}\n", "utf-8")
    with pytest.raises(ConfigError, match=f"line 2.*{re.escape(cause)}"):
        read(tmp_path / "c.toml")


@pytest.mark.parametrize(
    ("read", "key"), [(controller_settings, "world_size"), (relay_settings, "controller")]
)
def test_an_empty_file_is_named_with_the_key_that_it_lacks(tmp_path, read, key):
    (tmp_path / "c.toml").touch()
    with pytest.raises(ConfigError, match=rf"{key} in .*c\.toml"):
        read(tmp_path / "c.toml")


def test_for_the_status_a_flag_beats_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    config = tmp_path / "r.toml"
    config.write_bytes(b'\xef\xbb\xbfcontroller = "a:1"\r\nstatus = " 127.0.0.1:7 "\r\n')
    assert relay_settings(None, controller="a:1").status is None
    assert relay_settings(config).status == Address("127.0.0.1", 7)
    monkeypatch.setenv("FLODL_STATUS", "OFF")
    assert relay_settings(config).status is None
    assert relay_settings(config, status="[::1]:8").status == Address("::1", 8)
