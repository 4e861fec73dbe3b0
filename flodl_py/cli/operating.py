"""The options of the commands that talk to a running controller."""

from typing import Annotated

import typer

from flodl_py.cli.text import printable

_Controller = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Default: FLODL_CONTROLLER, else 127.0.0.1:1337."),
]


def status(
    controller: _Controller = None,
    as_json: Annotated[bool, typer.Option("--json", help="One line of JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Again every second.")] = False,
) -> None:
    """Show the hosts, the ranks and how the run is going."""
    from flodl_py.cli.settings import controller_address
    from flodl_py.cli.status import show_status

    show_status(controller_address(controller), as_json=as_json, watch=watch)


def doctor(
    controller: _Controller = None,
    parameters: Annotated[
        int,
        typer.Option(metavar="N", min=1, max=10**12, help="Of the model, for the estimates."),
    ] = 124_000_000,
) -> None:
    """Check that this machine can join a run, and measure its link."""
    from flodl_py.cli.doctor import examine
    from flodl_py.cli.settings import controller_address

    raise typer.Exit(0 if examine(controller_address(controller), parameters) else 1)


def drain(
    host: Annotated[str, typer.Argument(metavar="HOST", help="As `flodl status` names it.")],
    controller: _Controller = None,
) -> None:
    """Have a host's ranks finish their window and leave."""
    from flodl_py.cli.requests import ask_to_drain
    from flodl_py.cli.settings import controller_address, host_name

    typer.echo(printable(ask_to_drain(controller_address(controller), host_name(host))))


def checkpoint(controller: _Controller = None) -> None:
    """Store a checkpoint of the running training, and print where it is."""
    from flodl_py.cli.requests import ask_for_checkpoint
    from flodl_py.cli.settings import controller_address

    typer.echo(ask_for_checkpoint(controller_address(controller)))


def stop(controller: _Controller = None) -> None:
    """End the run at its next window. With --state, it can be resumed."""
    from flodl_py.cli.requests import ask_to_drain
    from flodl_py.cli.settings import controller_address

    typer.echo(printable(ask_to_drain(controller_address(controller), None)))
