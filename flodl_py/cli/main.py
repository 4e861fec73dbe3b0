"""The `flodl` command. Each command imports what it needs only when it runs."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from flodl_py._version import installed_version
from flodl_py.cli import operating
from flodl_py.cli.inspect import inspect
from flodl_py.cli.text import printable
from flodl_py.errors import ConfigError, FlodlError

app = typer.Typer(
    help="Train one model across unequal, unreliable machines.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks show locals, and one of those is the salt
    rich_markup_mode=None,
)

_Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="TOML with these options; flags beat it.")
]
_MaxWait = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="Evict a live rank that is this late. Default: never."),
]
_CheckpointEvery = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="Default: 30 times what one takes, and at least 10."),
]
_Run = Annotated[
    str | None,
    typer.Option(
        "--run", metavar="NAME", help="Of the training. Default: FLODL_RUN, else default."
    ),
]


def _address(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="HOST:PORT", help=text)
    return option


_PeerListen = Annotated[
    str | None,
    _address("For other relays. Default: a free port of the address that reaches the controller."),
]
_Advertise = Annotated[
    str | None, _address("Where other relays dial this host. Default: where it listens.")
]
_DialOnly = Annotated[bool, typer.Option("--dial-only", help="Do not listen for other relays.")]
_Name = Annotated[
    str | None,
    typer.Option("--name", metavar="NAME", help="For the status and logs. Default: the hostname."),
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
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARG...]")] = None,
    ranks: Annotated[
        int | None,
        typer.Option("-n", metavar="RANKS", help="On this host. Default: one per GPU, else one."),
    ] = None,
    controller: Annotated[
        str | None, _address("Join this controller's run. Default: a run on this host alone.")
    ] = None,
    max_restarts: Annotated[
        int, typer.Option(metavar="N", help="Start a rank that fails again, up to N times.")
    ] = 0,
    max_wait: _MaxWait = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep checkpoints here, and resume from them."),
    ] = None,
    checkpoint_every: _CheckpointEvery = None,
    name: _Run = None,
    stop_grace: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="For ranks to finish when stopped. Default: 3."),
    ] = None,
    peer_listen: _PeerListen = None,
    advertise: _Advertise = None,
    dial_only: _DialOnly = False,
    host: _Name = None,
    status: _Status = None,
) -> None:
    """Start a relay and RANKS copies of SCRIPT on this host."""
    from flodl_py.cli.launcher import launch
    from flodl_py.cli.settings import launch_settings

    settings = launch_settings(
        script,
        arguments or [],
        ranks,
        controller,
        max_restarts,
        max_wait,
        state,
        checkpoint_every,
        name,
        stop_grace=stop_grace,
        peer_listen=peer_listen,
        advertise=advertise,
        dial_only=dial_only,
        name=host,
        status=status,
    )
    raise typer.Exit(launch(settings))


@app.command()
def controller(
    world_size: Annotated[
        int | None, typer.Option(metavar="N", help="A run forms when this many ranks have joined.")
    ] = None,
    listen: Annotated[str | None, _address("Default: 0.0.0.0:1337.")] = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Holds checkpoints, and lets a run outlive this process."),
    ] = None,
    max_wait: _MaxWait = None,
    checkpoint_every: _CheckpointEvery = None,
    route: Annotated[
        str | None,
        typer.Option(metavar="auto|star|mesh", help="Between hosts. Default: auto, the quicker."),
    ] = None,
    status: _Status = None,
    config: _Config = None,
) -> None:
    """Run the daemon that owns membership and commits rounds."""
    _keep_blas_on_one_thread()
    from flodl_py.cli.daemons import run_controller
    from flodl_py.cli.settings import controller_settings

    run_controller(
        controller_settings(
            config,
            world_size=world_size,
            listen=listen,
            state=state,
            max_wait=max_wait,
            checkpoint_every=checkpoint_every,
            route=route,
            status=status,
        )
    )


@app.command()
def relay(
    controller: Annotated[str | None, _address("Default: FLODL_CONTROLLER.")] = None,
    listen: Annotated[
        str | None, _address("Default: FLODL_RELAY, else 127.0.0.1 at the controller's port + 4.")
    ] = None,
    name: _Name = None,
    peer_listen: _PeerListen = None,
    advertise: _Advertise = None,
    dial_only: _DialOnly = False,
    status: Annotated[str | None, _address("For /metrics and /healthz. Default: off.")] = None,
    config: _Config = None,
    listen_fd: Annotated[int | None, typer.Option(hidden=True)] = None,  # from `flodl run`
) -> None:
    """Run the daemon that folds this host's ranks."""
    _keep_blas_on_one_thread()
    from flodl_py.cli.daemons import run_relay
    from flodl_py.cli.settings import relay_settings

    settings = relay_settings(
        config,
        controller=controller,
        listen=listen,
        name=name,
        peer_listen=peer_listen,
        advertise=advertise,
        dial_only=dial_only,
        status=status,
    )
    run_relay(settings, listen_fd)


app.command()(operating.status)
app.command()(operating.doctor)
app.command()(operating.drain)
app.command()(operating.checkpoint)
app.command()(operating.stop)


@app.command()
def export(
    state: Annotated[Path, typer.Argument(metavar="STATE_DIR")],
    file: Annotated[Path, typer.Argument(metavar="FILE.safetensors")],
    name: _Run = None,
) -> None:
    """Write the weights of a run's last checkpoint, for load_state_dict."""
    from flodl_py.cli.export import export_weights

    typer.echo(export_weights(state, name, file))


app.command()(inspect)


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
