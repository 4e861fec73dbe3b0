import contextlib
import random
import stat

import pytest

from flodl_py import ConfigError
from flodl_py._base.deadlines import Deadlines
from flodl_py._base.log_backoff import LogBackoff
from flodl_py._base.salt import find_salt, parse_salt, read_or_create_salt, read_salt
from flodl_py._base.textfile import read_text
from flodl_py._net.address import Address, parse_address
from tests.harness.parsing import mutations

HEX = "00112233445566778899aabbccddeeff"


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("node-1.lan:1337", ("node-1.lan", 1337)),
        ("  10.0.0.5:80\n", ("10.0.0.5", 80)),
        ("[::1]:65535", ("::1", 65535)),
        ("[fe80::1%eth0]:9", ("fe80::1%eth0", 9)),
    ],
)
def test_addresses_parse_and_print(text, address):
    assert parse_address(text, "--x") == address
    assert str(Address(*address)) == text.strip()


@pytest.mark.parametrize(
    "text", ["", "a", "a:", ":1", "a:0", "a:65536", "::1:5", "a b:1", "a..b:1"]
)
def test_a_bad_address_names_its_setting(text):
    with pytest.raises(ConfigError, match="--x must be HOST:PORT"):
        parse_address(text, "--x")


def test_mangled_addresses_and_salts_raise_only_config_errors():
    rng = random.Random(4)
    for text in mutations(b"[::1]:1337", rng, 2000):
        with contextlib.suppress(ConfigError):
            assert 0 < parse_address(text.decode("latin-1"), "--x").port < 65536
    for text in mutations(HEX.encode(), rng, 2000):
        with contextlib.suppress(ConfigError):
            assert len(parse_salt(text.decode("latin-1"), "salt").secret) == 16


@pytest.mark.parametrize(
    "data",
    [
        f"{HEX}\r\n".encode("utf-8-sig"),
        HEX.upper().encode("utf-16"),
        f"  {HEX[:16]} {HEX[16:]}\n\n".encode(),
    ],
)
def test_salt_files_as_people_save_them(tmp_path, data):
    (tmp_path / "salt").write_bytes(data)
    assert read_salt(tmp_path / "salt").secret.hex() == HEX


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_is_read_in_every_unicode_encoding_with_a_mark_or_without(tmp_path, encoding):
    for mark in ("\ufeff", ""):
        for saved, read in (("a = 'é'\r\nb\rc\n", "a = 'é'\nb\nc\n"), ("a", "a"), ("", "")):
            (tmp_path / "file").write_bytes((mark + saved).encode(encoding))
            assert read_text(tmp_path / "file", "file") == read


def test_neither_an_error_nor_a_repr_shows_the_salt():
    with pytest.raises(ConfigError, match="has 31 characters") as caught:
        parse_salt(HEX[:-1], "FLODL_SALT")
    assert HEX[:8] not in str(caught.value)
    assert repr(parse_salt(HEX, "salt")) == "Salt()"


def test_a_new_salt_is_private_and_is_kept(tmp_path, monkeypatch):
    path = tmp_path / "new" / "salt"
    made = read_or_create_salt(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert read_or_create_salt(path) == made != read_or_create_salt(tmp_path / "other")
    assert find_salt() is None
    monkeypatch.setenv("FLODL_SALT_FILE", str(path))
    assert find_salt() == made


def test_one_scale_multiplies_every_deadline(monkeypatch):
    monkeypatch.setenv("FLODL_NET_TIMEOUT_SCALE", " 2 ")
    scaled = Deadlines.from_environment()
    assert (scaled.connect_s, scaled.handshake_s, scaled.write_s) == (60, 20, 60)
    assert (scaled.silence_s, scaled.patience_s) == (10, 240)


@pytest.mark.parametrize("text", ["0.09", "-1", "nan", "inf", "fast"])
def test_a_bad_scale_is_refused(monkeypatch, text):
    monkeypatch.setenv("FLODL_NET_TIMEOUT_SCALE", text)
    with pytest.raises(ConfigError, match="FLODL_NET_TIMEOUT_SCALE"):
        Deadlines.from_environment()


def test_a_long_wait_is_logged_ever_less_often():
    log_backoff = LogBackoff(10)
    assert [now for now in range(270) if log_backoff.due(0, now)] == [10, 20, 40, 80, 140, 200, 260]
