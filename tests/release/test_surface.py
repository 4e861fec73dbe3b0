"""Every name, parameter, command and flag of the release is still there. More may be."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import flodl_py
from tests.release.processes import SAMPLES, output_of, python
from tests.release.surface import parameters

RELEASED = json.loads((SAMPLES / "surface.json").read_text())
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
BY_NAME = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


@pytest.fixture(scope="module")
def present():
    return json.loads(output_of(python(Path(__file__).with_name("surface.py"))))


def broken_calls(old, new):
    """Why a call that fitted the `old` parameters would fail or mean something else."""
    added = list(new)
    for place, (name, kind, default) in enumerate(old):
        if kind in BY_POSITION:
            heirs = [each for each in new[place : place + 1] if each[1] in BY_POSITION]
        else:
            heirs = [each for each in new if kind == "KEYWORD_ONLY" or each[1] == kind]
        if kind in BY_NAME:
            heirs = [each for each in heirs if each[0] == name and each[1] in BY_NAME]
        if not heirs:
            yield f"{name} is gone, or cannot be passed as before"
            continue
        added.remove(heirs[0])
        if default not in (None, heirs[0][2]):
            yield f"{name} defaults to {heirs[0][2]}, not {default}"
    for name, kind, default in added:
        if default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


def broken_facts(old, new):
    for key, was in old.items():
        now = new.get(key)
        if key == "parameters":
            # A class with only private parameters is not for users to make.
            yield from broken_calls(was, now or []) if was or old["kind"] != "class" else ()
        elif key in ("bases", "of"):
            yield from (f"{key} lacks {name}" for name in was if name not in (now or []))
        elif now != was and (key, now) != ("required", False):
            yield f"{key} is {now!r}, not {was!r}"


@pytest.mark.parametrize("part", ["names", "commands", "backends"])
def test_all_that_was_released_is_still_offered(present, part):
    broken = [
        f"{path}: {why}"
        for path, old in RELEASED[part].items()
        for why in (broken_facts(old, present[part][path]) if path in present[part] else ["gone"])
    ]
    assert broken == []


def test_no_released_command_asks_for_more(present):
    released = RELEASED["commands"]
    required = [path for path, facts in present["commands"].items() if facts.get("required")]
    added = [path for path in required if path not in released]
    assert [path for path in added if " ".join(path.split()[:2]) in released] == []


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, d=3, c=2, *, e=4, **rest: 0, True),
        (lambda a, b=1: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, b=1, *, c: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_the_comparison_allows_additions_and_nothing_else(function, is_compatible):
    old = parameters(lambda a, b=1, *, c=2: 0)
    assert is_compatible != any(broken_calls(old, parameters(function)))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("policy", ["sync", "cadence", "async"]),
        ("outer", ["nesterov", "average", flodl_py.Nesterov(), flodl_py.SlowMo()]),
        ("wire", ["f32", "bf16", "int8", "ternary"]),
    ],
)
def test_join_takes_every_released_choice(name, values):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for value in values:
        run = flodl_py.join(model, optimizer, DataLoader(range(4), 2), **{name: value})
        assert [len(list(run.loader)) for _ in run.epochs(1)] == [2]


@pytest.mark.parametrize("op", ["sum", "prod", "min", "max", "and", "or", "xor"])
def test_all_reduce_takes_every_released_op(op):
    with flodl_py.connect() as group:
        assert group.all_reduce([np.ones(1, int)], op).ranks == (0,)
