"""Results that were pickled when their classes lived in other modules."""

import base64
import pickle
import subprocess
import sys

from flodl_py import Round, RoundFrame, RoundKind

VALUES = [Round(3, 2.0, (0, 1), ()), RoundFrame([], RoundKind.CONTROL, 1.5)]
OLDER = base64.b64decode(
    "gASV/AAAAAAAAABdlCiMFWZsb2RsX3B5LmNsaWVudC5ncm91cJSMBVJvdW5klJOUKYGUfZQojAZudW1iZXKUSwOMBG1h"
    "c3OUR0AAAAAAAAAAjAVyYW5rc5RLAEsBhpSMCHJlamVjdGVklCmMBl9ub3Rlc5R9lHVijB1mbG9kbF9weS5jbGllbnQu"
    "ZmxvZGxfdGVuc29yc5SMClJvdW5kRnJhbWWUk5QpgZR9lCiMB3RlbnNvcnOUXZSMBGtpbmSUjBpmbG9kbF9weS53aXJl"
    "LmZsb2RsX2ZyYW1lc5SMCVJvdW5kS2luZJSTlEsBhZRSlIwGd2VpZ2h0lEc/+AAAAAAAAHViZS4="
)


def test_an_older_pickle_loads_before_the_package_is_imported_and_is_saved_by_public_names():
    again = "import pickle, sys; pickle.dump(pickle.load(sys.stdin.buffer), sys.stdout.buffer)"
    saved = subprocess.check_output([sys.executable, "-c", again], input=OLDER)
    assert b"flodl_py.wire" in OLDER and b"flodl_py." not in saved
    assert pickle.loads(saved) == VALUES
