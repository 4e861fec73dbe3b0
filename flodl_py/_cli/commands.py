"""Every command of `flodl`, with its flags. Each imports what it needs only when it runs."""

import io
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from flodl_py._base.text import printable
from flodl_py._base.version import installed_version
from flodl_py.errors import ConfigError, FlodlError

app = typer.Typer(
    help="Train one model across unequal, unreliable machines.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks show locals, and one of those is the salt
    rich_markup_mode=None,
)


def _option(metavar: str, text: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=text)


def _address(text: str) -> Any:
    return _option("HOST:PORT", text)


_Config = Annotated[Path | None, _option("FILE", "TOML with these options; flags beat it.")]
_MaxWait = Annotated[
    float | None, _option("SECONDS", "Evict a live rank that is this late. Default: never.")
]
_CheckpointEvery = Annotated[
    float | None, _option("SECONDS", "Default: 30 times what one takes, and at least 10.")
]
_Run = Annotated[
    str | None, _option("NAME", "Of the training. Default: FLODL_RUN, else default.", "--run")
]


_Controller = Annotated[str | None, _address("Default: FLODL_CONTROLLER, else 127.0.0.1:1337.")]
_PeerListen = Annotated[
    str | None,
    _address("For other relays. Default: a free port of the address that reaches the controller."),
]
_Advertise = Annotated[
    str | None, _address("Where other relays dial this host. Default: where it listens.")
]
_DialOnly = Annotated[bool, typer.Option("--dial-only", help="Do not listen for other relays.")]
_Name = Annotated[
    str | None, _option("NAME", "For the status and logs. Default: the hostname.", "--name")
]
_Status = Annotated[
    str | None,
    _address("For the page, /metrics and /healthz, or off. Default: a free loopback port."),
]


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"flodl-py {installed_version()}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARG...]")] = None,
    ranks: Annotated[
        int | None, _option("RANKS", "On this host. Default: one per GPU, else one.", "-n")
    ] = None,
    controller: Annotated[
        str | None, _address("Join this controller's run. Default: a run on this host alone.")
    ] = None,
    max_restarts: Annotated[int, _option("N", "Start a rank that fails again, up to N times.")] = 0,
    max_wait: _MaxWait = None,
    state: Annotated[
        Path | None,
        _option("DIR", "Keep checkpoints here, and resume from them. With --controller, stand by."),
    ] = None,
    checkpoint_every: _CheckpointEvery = None,
    run: _Run = None,
    origin: Annotated[
        str | None,
        _option(
            "RUN[:N]",
            "Start from that run's last checkpoint, or number N. Default: FLODL_FROM.",
            "--from",
        ),
    ] = None,
    stop_grace: Annotated[
        float | None, _option("SECONDS", "For ranks to finish when stopped. Default: as needed.")
    ] = None,
    peer_listen: _PeerListen = None,
    advertise: _Advertise = None,
    dial_only: _DialOnly = False,
    name: _Name = None,
    status: _Status = None,
) -> None:
    """Start a relay and RANKS copies of SCRIPT on this host."""
    from flodl_py._cli.launcher import launch
    from flodl_py._cli.settings import launch_settings

    raise typer.Exit(launch(launch_settings(**context.params)))


@app.command()
def controller(
    context: typer.Context,
    world_size: Annotated[
        int | None, _option("N", "A run forms when this many ranks have joined.")
    ] = None,
    listen: Annotated[str | None, _address("Default: 0.0.0.0:1337.")] = None,
    state: Annotated[
        Path | None, _option("DIR", "Holds checkpoints, and lets a run outlive this process.")
    ] = None,
    max_wait: _MaxWait = None,
    checkpoint_every: _CheckpointEvery = None,
    route: Annotated[
        str | None, _option("auto|star|mesh", "Between hosts. Default: auto, the quicker.")
    ] = None,
    status: _Status = None,
    config: _Config = None,
) -> None:
    """Run the daemon that owns membership and commits rounds."""
    _keep_blas_on_one_thread()
    from flodl_py._cli.daemons import run_controller
    from flodl_py._cli.settings import controller_settings

    run_controller(controller_settings(**context.params))


@app.command()
def relay(
    context: typer.Context,
    controller: Annotated[str | None, _address("Default: FLODL_CONTROLLER.")] = None,
    listen: Annotated[
        str | None, _address("Default: FLODL_RELAY, else 127.0.0.1 at the controller's port + 4.")
    ] = None,
    name: _Name = None,
    peer_listen: _PeerListen = None,
    advertise: _Advertise = None,
    dial_only: _DialOnly = False,
    state: Annotated[
        Path | None,
        _option("DIR", "Stand by: copy checkpoints here, and replace a lost controller."),
    ] = None,
    status: Annotated[str | None, _address("For /metrics and /healthz. Default: off.")] = None,
    config: _Config = None,
    listen_fd: Annotated[int | None, typer.Option(hidden=True)] = None,  # from `flodl run`
) -> None:
    """Run the daemon that folds this host's ranks."""
    _keep_blas_on_one_thread()
    from flodl_py._cli.daemons import run_relay
    from flodl_py._cli.settings import relay_settings

    run_relay(relay_settings(**context.params), listen_fd)


@app.command()
def invite(controller: _Controller = None) -> None:
    """Print one line that lets another machine in. It works once, for ten minutes."""
    from flodl_py._base.variables import variable
    from flodl_py._cli import invitation
    from flodl_py._cli.settings import controller_address

    is_named = bool(controller or variable("FLODL_CONTROLLER"))
    line, warning = invitation.invite(controller_address(controller), is_named=is_named)
    typer.echo(line)
    if warning:
        typer.echo(warning, err=True)


@app.command()
def accept(
    controller: Annotated[str, typer.Argument(metavar="HOST:PORT")],
    code: Annotated[list[str], typer.Argument(metavar="CODE", help="From `flodl invite`.")],
) -> None:
    """Fetch a controller's salt and store it, so that commands here need no variable."""
    from flodl_py._cli import invitation
    from flodl_py._cli.settings import controller_addresses

    typer.echo(invitation.accept(controller_addresses(controller, "The address"), " ".join(code)))


@app.command()
def status(
    controller: _Controller = None,
    as_json: Annotated[bool, typer.Option("--json", help="One line of JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Again every second.")] = False,
) -> None:
    """Show the hosts, the ranks and how the run is going."""
    from flodl_py._cli.settings import controller_address
    from flodl_py._cli.status import show_status

    show_status(controller_address(controller), as_json=as_json, watch=watch)


@app.command()
def doctor(
    controller: Annotated[
        str | None,
        _address("Or several to try, with commas. Default: FLODL_CONTROLLER, else 127.0.0.1:1337."),
    ] = None,
    parameters: Annotated[
        int, typer.Option(metavar="N", min=1, max=10**12, help="Of the model, less frozen ones.")
    ] = 124_000_000,
    step_time: Annotated[
        list[float] | None,
        _option("SECONDS", "Of one optimizer step alone. Once for each machine, or once for all."),
    ] = None,
    batch_size: Annotated[int | None, _option("N", "Samples in a step. Default: 32.")] = None,
    steps: Annotated[int | None, _option("N", "In the whole run. Default: 10000.")] = None,
) -> None:
    """Check that this machine can join a run, measure its link, and predict the gain."""
    from flodl_py._cli.doctor import examine
    from flodl_py._cli.prediction import checked_training
    from flodl_py._cli.settings import controller_addresses

    training = checked_training(step_time or (), batch_size, steps)
    raise typer.Exit(0 if examine(controller_addresses(controller), parameters, training) else 1)


@app.command()
def drain(
    host: Annotated[str, typer.Argument(metavar="HOST", help="As `flodl status` names it.")],
    controller: _Controller = None,
) -> None:
    """Have a host's ranks finish their window and leave."""
    from flodl_py._cli.requests import ask_to_drain
    from flodl_py._cli.settings import controller_address
    from flodl_py._net.address import host_name

    typer.echo(printable(ask_to_drain(controller_address(controller), host_name(host))))


@app.command()
def checkpoint(controller: _Controller = None) -> None:
    """Store a checkpoint of the running training, and print where it is."""
    from flodl_py._cli.requests import ask_for_checkpoint
    from flodl_py._cli.settings import controller_address

    typer.echo(ask_for_checkpoint(controller_address(controller)))


@app.command()
def stop(controller: _Controller = None) -> None:
    """End the run at its next window. With --state, it can be resumed."""
    from flodl_py._cli.requests import ask_to_drain
    from flodl_py._cli.settings import controller_address

    typer.echo(printable(ask_to_drain(controller_address(controller), None)))


@app.command()
def checkpoints(
    state: Annotated[Path, typer.Argument(metavar="STATE_DIR")],
    name: Annotated[str | None, _option("NAME", "Of one training. Default: all.", "--run")] = None,
) -> None:
    """List the stored checkpoints, with the numbers that export and --from take."""
    from flodl_py._cli.checkpoint_list import list_checkpoints

    typer.echo(list_checkpoints(state, name))


@app.command()
def export(
    state: Annotated[Path, typer.Argument(metavar="STATE_DIR")],
    file: Annotated[Path, typer.Argument(metavar="FILE.safetensors")],
    name: _Run = None,
    trainable: Annotated[
        bool, typer.Option("--trainable", help="Only what was trained, such as an adapter.")
    ] = False,
    part: Annotated[
        str | None, _option("NAME", "A module of extra_state or of the model, such as an average.")
    ] = None,
    number: Annotated[
        int | None, _option("N", "From `flodl checkpoints`. Default: the last.", "--checkpoint")
    ] = None,
) -> None:
    """Write the weights of a run's checkpoint, for load_state_dict."""
    from flodl_py._cli.export import export_weights

    typer.echo(export_weights(state, name, file, trainable=trainable, part=part, number=number))


@app.command()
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
        Path | None, typer.Option(metavar="FILE", readable=False, help="A placement plan in TOML.")
    ] = None,
    world_size: Annotated[
        int | None, _option("N", "The number of ranks that share the plan.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show a checkpoint's tensors, or what each rank of a plan would hold. Reads only headers."""
    if (plan is None) != (world_size is None):
        raise ConfigError("--plan and --world-size go together: give both or neither")
    if world_size is not None and world_size < 1:
        raise ConfigError(f"--world-size must be at least 1, not {world_size}")

    import msgspec

    from flodl_py.placement._report import build_report, render

    report = build_report(checkpoint, plan, world_size or 1)
    # The standard encoder escapes all but ASCII, so no name can carry a control character.
    typer.echo(json.dumps(msgspec.to_builtins(report)) if as_json else "\n".join(render(report)))


def _keep_blas_on_one_thread() -> None:
    """A chunk is too small to share out, and spinning threads would take the ranks' cores."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a host's name need not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="flodl")
    except FlodlError as error:
        text = "\n".join(map(printable, str(error).split("\n")))
        print(f"flodl: {text}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
