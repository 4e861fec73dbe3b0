"""Prints the public names, the commands and the entry points as JSON.

It runs as a process of its own, since importing `flodl_py.huggingface` changes transformers.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import os
import tomllib
import typing
from importlib.metadata import EntryPoint
from pathlib import Path
from unittest import mock

import typer

SUBPACKAGES = "worker placement program distributed testing huggingface lightning"
FRAMEWORKS = ("transformers", "lightning")
PROTOCOLS = "__enter__ __exit__ __aenter__ __aexit__ __iter__ __len__ __getitem__ __contains__"

# An installed copy of the entry points is as old as the last `pip install`.
PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def package_of(kind):
    return kind.__module__.partition(".")[0]


def parameters(function, skip=0):
    """Each is its name, its kind and the `repr` of its default, if it has one."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in list(inspect.signature(function).parameters.values())[skip:]
        if not each.name.startswith("_") or each.kind.name.startswith("VAR_")
    ]


def describe_function(function, kind="function", skip=0):
    prefix = "async " if inspect.iscoroutinefunction(function) else ""
    return {"kind": prefix + kind, "parameters": parameters(function, skip)}


def describe_class(kind, public):
    bases = [
        public[base] if base in public else f"{package_of(base)}.{base.__name__}"
        for base in kind.__mro__[1:]
        if base in public or package_of(base) not in ("flodl_py", "typing", "enum")
    ]
    found = {"kind": "class", "bases": [base for base in bases if base != "builtins.object"]}
    if inspect.isfunction(kind.__init__) and not issubclass(kind, enum.Enum):
        found["parameters"] = parameters(kind.__init__, skip=1)
    return found


def describe_members(kind):
    if issubclass(kind, enum.Enum):
        for name, member in kind.__members__.items():
            yield name, {"kind": "member", "value": member.value}
        return
    names = {name for base in kind.__mro__ if package_of(base) == "flodl_py" for name in vars(base)}
    fields = {f.name for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    # Only its framework calls a callback's hooks, so which of them it overrides is private.
    hooks = {name for base in kind.__mro__ if package_of(base) in FRAMEWORKS for name in vars(base)}
    for name in sorted((names | fields) - hooks):
        member = None if name in fields else inspect.getattr_static(kind, name)
        if name.startswith("_"):
            if name in PROTOCOLS.split():
                yield name, {"kind": "protocol"}
        elif isinstance(member, staticmethod | classmethod):
            yield name, describe_function(getattr(kind, name))
        elif inspect.isfunction(member):
            yield name, describe_function(member, "method", skip=1)
        else:
            yield name, {"kind": "attribute"}


def describe_names():
    found, values = {}, {}
    for path in ("flodl_py", *(f"flodl_py.{name}" for name in SUBPACKAGES.split())):
        module = importlib.import_module(path)
        found[path] = {"kind": "module"}
        values |= {f"{path}.{name}": getattr(module, name) for name in module.__all__}
    public = {value: path for path, value in reversed(values.items()) if inspect.isclass(value)}
    for path, value in values.items():
        if inspect.isclass(value):
            found[path] = describe_class(value, public)
            found |= {f"{path}.{name}": member for name, member in describe_members(value)}
        elif options := typing.get_args(value):
            found[path] = {"kind": "union", "of": [public.get(option) for option in options]}
        elif callable(value):
            found[path] = describe_function(value)
        else:
            found[path] = {"kind": "attribute"}
    return found


def describe_commands():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as start:
        EntryPoint("flodl", PROJECT["scripts"]["flodl"], "console_scripts").load()()
    top = typer.main.get_command(start.call_args.args[0])
    found = {}
    for path, command in {
        "flodl": top,
        **{f"flodl {n}": c for n, c in top.commands.items()},
    }.items():
        is_mixed = command.context_settings.get("allow_interspersed_args", True)
        found[path] = {"options_follow_arguments": is_mixed}
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            facts = {"required": each.required, "values": each.nargs}
            if not each.required:
                facts["default"] = each.default
            if each in arguments:
                found[f"{path} <argument {arguments.index(each)}>"] = facts
            elif not each.hidden:
                facts |= {"values": 0} if each.is_flag else {}
                found |= {f"{path} {flag}": facts for flag in each.opts}
    return found


def describe_torch_backends():
    """What the entry point that `import torch` calls adds to torch's backends."""
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    from torch.distributed import Backend

    before = set(Backend.backend_list)
    for name, target in PROJECT["entry-points"]["torch.backends"].items():
        EntryPoint(name, target, "torch.backends").load()()
    return {name: {} for name in Backend.backend_list if name not in before}


if __name__ == "__main__":
    backends = describe_torch_backends()  # before anything imports `flodl_py.distributed`
    print(
        json.dumps(
            {"backends": backends, "commands": describe_commands(), "names": describe_names()}
        )
    )
