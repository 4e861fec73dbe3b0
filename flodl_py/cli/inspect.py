"""`flodl inspect`: what a checkpoint holds, and what each rank of a plan would load."""

import json
from pathlib import Path
from typing import Annotated

import typer

from flodl_py.errors import ConfigError


def inspect(
    checkpoint: Annotated[
        Path,
        typer.Argument(
            metavar="CHECKPOINT",
            readable=False,
            help="A safetensors file, an index of shards, or a folder that holds either.",
        ),
    ],
    plan: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="A placement plan in TOML."),
    ] = None,
    world_size: Annotated[
        int | None, typer.Option(metavar="N", help="The number of ranks that share the plan.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show a checkpoint's tensors, or what each rank of a plan would hold. Reads only headers."""
    if (plan is None) != (world_size is None):
        raise ConfigError("--plan and --world-size go together: give both or neither")
    if world_size is not None and world_size < 1:
        raise ConfigError(f"--world-size must be at least 1, not {world_size}")

    # Imported here so that the other commands start without numpy.
    import msgspec

    from flodl_py.placement._report import build_report, render

    report = build_report(checkpoint, plan, world_size or 1)
    # The standard encoder escapes all but ASCII, so no name can carry a control character.
    typer.echo(json.dumps(msgspec.to_builtins(report)) if as_json else "\n".join(render(report)))
