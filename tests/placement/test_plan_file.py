import random

import pytest

from flodl_py.placement import (
    Indices,
    Local,
    Omit,
    OnRank,
    PlacementError,
    Range,
    Replicated,
    Shard,
    read_plan,
)

PLAN = """\
# Für zwei Rechner
default = "replicated"

[[rule]]
match = ["h.*.weight", "h.*.scales"]
placement = "shard"
axis = 1

[[rule]]
match = "wte"
placement = "range"
ranks = [1]
axis = 0
start = 3
end = 8
expected_shape = [8, 6]

[[rule]]
match = "experts"
placement = "indices"
axis = 0
indices = [2, 0]

[[rule]]
match = "head"
placement = "on_rank"
rank = 0

[[rule]]
match = "*.mask"
placement = "omit"
"""


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, rank=1, world_size=2):
        path = tmp_path / "plan.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_plan(path, rank, world_size)

    return write_and_read


def rule(**keys):
    keys = {"match": "w", **keys}
    return "[[rule]]\n" + "".join(f"{key} = {value!r}\n" for key, value in keys.items())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_plan_reads_the_same_however_it_was_saved(read, encoding, newline):
    plan = read(PLAN.replace("\n", newline).encode(encoding))
    assert plan.placement("h.3.weight") == plan.placement("h.3.scales") == Shard(1, 1, 2)
    assert plan.placement("wte") == Range(0, 3, 8)
    assert plan.placement("experts") == Indices(0, [2, 0])
    assert plan.placement("head") == OnRank(0)
    assert plan.placement("h.3.mask") == Omit()
    assert plan.resolve("anything", (1,)) == Local()
    with pytest.raises(PlacementError, match=r"expects shape \(8, 6\)"):
        plan.resolve("wte", (9, 6))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [Shard(0, index, 4) for index in range(4)]),
        ({"parts": 2}, [Shard(0, index, 2) for index in (0, 1, 0, 1)]),
        ({"parts": 8, "index": 5}, [Shard(0, 5, 8)] * 4),
        ({"ranks": [3, 1]}, [None, Shard(0, 1, 2), None, Shard(0, 0, 2)]),
    ],
)
def test_shards_are_dealt_to_the_rules_ranks(read, keys, expected):
    text = rule(placement="shard", axis=0, **keys)
    assert [read(text, rank, 4).placement("w") for rank in range(4)] == expected


def test_ranks_can_place_one_tensor_differently(read):
    text = rule(placement="local", ranks=[0]) + rule(placement="replicated", ranks=[1])
    assert [read(text, rank).placement("w") for rank in (0, 1)] == [Local(), Replicated()]


def test_a_file_without_a_default_is_strict(read):
    with pytest.raises(PlacementError, match="unexpected: 'v'"):
        read(rule(placement="local")).check_coverage(["v", "w"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\ndefault = replicated", "not valid TOML.*line 2"),
        ("a = " + "[" * 5000, "not valid TOML"),
        (PLAN.encode("cp1252"), "line 1 is not utf-8"),
        ('default = "shard"', 'default = "replicated"'),
        ("[[rules]]", r"unknown field `rules`.*\[\[rule\]\]"),
        ("[rule]", r"\[\[rule\]\]"),
        ('"\\u001b[2J" = 1', r"\\x1b\[2J"),
        (rule(), r"rule 1 \('w'\).*'shard'.*it is missing"),
        (rule(placement="shrad"), "it is 'shrad'"),
        (rule(placement="shard"), "missing required field `axis`"),
        (rule(placement="shard", axis="0"), "Expected `int`.*axis"),
        (rule(placement="shard", axis=-1), ">= 0.*axis"),
        (rule(placement="shard", axis=0, parts=3), "3 parts cannot be dealt evenly to 2"),
        (rule(placement="omit", axis=0), "unknown field `axis`"),
        (rule(placement="omit", default="omit"), "before the first"),
        (rule(placement="omit", match=[]), "length >= 1"),
        (rule(placement="omit", ranks=[2]), "below the world size, 2"),
        (rule(placement="omit", ranks=[0, 0]), "distinct"),
        (rule(placement="on_rank", rank=2), "not in a world of 2"),
        (rule(placement="range", axis=0, start=0, end=5, expected_shape=[4]), "runs past"),
        (rule(placement="omit") + rule(placement="local"), "rule 2 .*placed twice"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_plan_is_named_with_its_fault(read, content, message):
    with pytest.raises(PlacementError, match=f"plan.toml: .*{message}"):
        read(content)


def test_a_missing_plan_is_named(tmp_path):
    with pytest.raises(PlacementError, match=r"absent.toml: cannot be read"):
        read_plan(tmp_path / "absent.toml", 0, 1)


@pytest.mark.parametrize("seed", range(3))
def test_a_fuzzed_plan_is_read_or_refused_in_one_line(tmp_path, seed):
    rng = random.Random(seed)
    values = [
        "0",
        "-1",
        "9" * 30,
        "nan",
        "true",
        "[]",
        "[[1]]",
        "{}",
        '"[z-a"',
        '"omit"',
        "12:00:00",
    ]
    accepted = 0
    for attempt in range(300):
        lines = PLAN.encode().splitlines()
        at = rng.randrange(len(lines))
        key = lines[at].partition(b"=")[0]
        noise = lines[at][: rng.randrange(20)] + rng.randbytes(2)
        lines[at] = rng.choice(
            [key + b"= " + rng.choice(values).encode(), rng.choice(lines), noise]
        )
        (path := tmp_path / f"{attempt}.toml").write_bytes(b"\n".join(lines))
        try:
            plan = read_plan(path, 1, 2)
            for name in ("h.0.weight", "wte", "experts", "head"):
                plan.resolve(name, (8, 6))
            accepted += 1
        except PlacementError as error:
            assert str(error).isprintable()
    assert 0 < accepted < 300
