"""The salt that rank 0 makes, on its way through the store."""

import base64
import json

import pytest
from cryptography.hazmat.primitives import hpke

from flodl_py import AuthenticationError, ConfigError
from flodl_py._rendezvous.participant import ControllerEndpoint, Participant
from flodl_py._rendezvous.typed_store import TypedStore
from tests.harness.cluster import in_background


class Store(dict):
    """It lets `alter` change each note that has `field`."""

    def __init__(self, field, alter):
        self.field, self.alter = field, alter

    def set(self, key, value):
        if isinstance(note := json.loads(value), dict) and self.field in note:
            self.alter(note)
        self[key] = json.dumps(note).encode()

    def check(self, keys):
        return all(key in self for key in keys)


def meet(store):
    """Rank 0's salt, rank 1, and what it gets."""
    first, second = (
        Participant(TypedStore(store, None, 30), r, None, None, connects=True) for r in (0, 1)
    )
    waiting = in_background(second.await_result)
    infos = first.collect_infos(2)
    try:
        salt = first.agree_on_salt(infos)
    except ConfigError as error:
        first.refuse(infos, error)
        return None, second, waiting
    first.post_results(infos, ControllerEndpoint("127.0.0.1", 1, False, 2, True), salt)
    return salt, second, waiting


def test_the_salt_is_sealed_by_standard_hpke():
    seen = []
    salt, second, waiting = meet(Store("sealed_salt", seen.append))
    assert waiting.result(30)[2] == salt
    suite = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)
    sealed = base64.b64decode(seen[0]["sealed_salt"])
    assert suite.decrypt(sealed, second._key, b"flodl salt") == salt.secret


@pytest.mark.parametrize("sealed", [b"", bytes(64), bytes(range(64))], ids=len)
def test_an_altered_salt_is_refused(sealed):
    text = base64.b64encode(sealed).decode()
    *_, waiting = meet(Store("sealed_salt", lambda note: note.update(sealed_salt=text)))
    with pytest.raises(AuthenticationError, match="altered in the store"):
        waiting.result(30)


@pytest.mark.parametrize(("field", "older"), [("sealed_salt", 0), ("public_key", 1)])
def test_a_rank_that_seals_in_the_older_way_is_named_with_both_versions(field, older):
    *_, waiting = meet(Store(field, lambda note: note.pop("seal_version", None)))
    with pytest.raises(ConfigError, match=f"Rank {older} uses version 1 .* version 2"):
        waiting.result(30)
