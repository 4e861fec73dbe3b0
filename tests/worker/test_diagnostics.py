import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_py import ConfigError
from flodl_py.worker import _diagnostics, sanitize_diagnostic

KEYS = "token password secret api_key access_key secret_key credential authorization salt"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("load failed module=/home/ada/k.ptx InvalidPtx", "load failed module=<path> InvalidPtx"),
        ("/usr/lib/libcuda.so.1: cannot open", "<path>: cannot open"),
        ("nvcc -I/home/ada/inc -L/opt/lib -lm", "nvcc -I<path> -L<path> -lm"),
        ("-isystem/opt/a -Wl,-rpath/opt/b", "-isystem<path> -Wl,-rpath<path>"),
        ("['gcc', '-I/home/Ada Byron/inc']", "['gcc', '-I<path>']"),
        (r"cl -IC:\Users\ada", "cl -I<path>"),
        ("see /tmp.", "see <path>."),
        ("run 2>/home/ada/log", "run 2><path>"),
        ("at (/opt/a/b.cu:12), [/x], {/y}", "at (<path>), [<path>], {<path>}"),
        ("path:/srv/a,/srv/b", "path:<path>,<path>"),
        ("PATH=/usr/bin:/home/ada/bin", "PATH=<path>"),
        ("/a/b (copy)/c", "<path> (copy)/c"),
        ('File "/home/Ada Byron/train.py", line 3', 'File "<path>", line 3'),
        ("open '/mnt/my data/x' or `/a b`", "open '<path>' or `<path>`"),
        ('cut off at "/home/ada/x', 'cut off at "<path>'),
        (r"C:\Users\ada\k.ptx and d:/data/x", "<path> and <path>"),
        (r"C:\Program", "<path>"),
        (r'"C:\Program Files (x86)\CUDA\" next', '"<path>" next'),
        (r"\\server\share\ada and '\\host\my share'", "<path> and '<path>'"),
        ("//server/share/x", "<path>"),
        ("file:///home/ada/model.bin", "<path>"),
        ("one\n/home/ada\ntwo", "one\n<path>\ntwo"),
        ("/home/åda/模型", "<path>"),
    ],
)
def test_absolute_paths_are_hidden(text, expected):
    assert sanitize_diagnostic(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("HF_TOKEN=abc next", "HF_TOKEN=<redacted> next"),
        ("password = abc", "password = <redacted>"),
        ("X-Api-Key: abc", "X-Api-Key: <redacted>"),
        ("run --salt 00ff --verbose", "run --salt <redacted> --verbose"),
        ("['run', '--token', 'abc']", "['run', '--token', '<redacted>']"),
        ('{"secret":"a b\\"c","n":1}', '{"secret":"<redacted>","n":1}'),
        ('{"token":123,"n":1}', '{"token":<redacted>,"n":1}'),
        ('{"credential": {"user": "a"}, "n": 1}', '{"credential": <redacted>, "n": 1}'),
        ('{"token": ["a", "b"]}', '{"token": <redacted>}'),
        (r"{\"token\": \"a b\"}", r"{\"token\": \"<redacted>\"}"),
        ("Config(salt=b'a b', n=1)", "Config(salt='<redacted>', n=1)"),
        ('{"secret": {"a": {}, "b": "c"}}\nnext', '{"secret": <redacted>\nnext'),
        ('{"token":\n  "abc"}', '{"token":\n  "<redacted>"}'),
        ("Authorization: token abc", "Authorization: token <redacted>"),
        ("password='a b\nnext", "password='<redacted>\nnext"),
        ("password=a,b;c)d next", "password=<redacted> next"),
        ("(token=a), secret=b;n=1", "(token=<redacted>), secret=<redacted>;n=1"),
        ("token=/ab/c+d== next", "token=<redacted> next"),
        ("Authorization: Bearer a.b.c", "Authorization: Bearer <redacted>"),
        ('"authorization": "Basic YQ=="', '"authorization": "Basic <redacted>"'),
        ("sent bearer abc twice", "sent bearer <redacted> twice"),
        ('header "Bearer abc" refused', 'header "Bearer <redacted>" refused'),
        ("https://h.test/a?token=abc&n=1", "https://h.test/a?token=<redacted>&n=1"),
        ("https://ada:abc@h.test/a", "https://ada:<redacted>@h.test/a"),
    ],
)
def test_secrets_are_redacted(text, expected):
    assert sanitize_diagnostic(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "see https://pytorch.org/get-started/locally/ or tcp://[::1]:1337/a",
        "src/kernel.cu ./a/b ../c ~/d and/or 3/4 a / b 10 MB/s",
        "tokens=12 max_tokens: 5 secretary=ada token_count=3 FLODL_SALT_FILE=salt.hex",
        "-Isrc/include -I../a -h/--help --on/--off read-only/x",
        "the token expired",
        "--token --verbose",
        "Token::parse failed",
    ],
)
def test_harmless_text_stays(text):
    assert sanitize_diagnostic(text) == text


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    prefix=st.sampled_from(["", "my_", "FLODL_", "x-"]),
    key=st.sampled_from(KEYS.split()),
    spell=st.sampled_from([str.lower, str.upper, str.title, lambda key: key.replace("_", "-")]),
    form=st.sampled_from(["{}={}", "{}: {}", "--{} {}", "--{}={}", '{{"{}": "{}"}}', "{}='{}'"]),
    value=st.text("ab09+/=._-@#!", min_size=1).map(lambda tail: "Z" + tail),
)
def test_every_key_is_redacted_in_every_form(prefix, key, spell, form, value):
    name = prefix + spell(key)
    clean = sanitize_diagnostic(f"bad {form.format(name, value)} given")
    assert clean == f"bad {form.format(name, '<redacted>')} given"
    assert sanitize_diagnostic(clean) == clean


@pytest.mark.parametrize(
    "unit", ["a", "a-", "--", "-a ", "token", "token=[", "=,", " ", "'/", "/.", "'-a"]
)
def test_long_repetitive_text_does_not_stall_the_patterns(unit):
    text = f"token=a{unit * 50_000}\ntoken=abc"
    assert sanitize_diagnostic(text).endswith("\ntoken=<redacted>")


def test_only_text_is_accepted():
    with pytest.raises(ConfigError, match="takes a str, got bytes"):
        sanitize_diagnostic(b"token=abc")


def test_the_module_itself_does_not_need_torch():
    script = "import runpy, sys; runpy.run_path(sys.argv[1]); print('torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, _diagnostics.__file__])
    assert printed.strip() == b"False"


@pytest.mark.parametrize("sign", ["=>", ":="])
def test_a_two_character_sign_is_not_taken_for_the_secret(sign):
    assert sanitize_diagnostic(f"token {sign} abc") == f"token {sign} <redacted>"
