"""A checkpoint's files to and from the controller, a piece at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from flodl_py._net.control_client import ControlClient
from flodl_py._protocol import control_messages as c
from flodl_py._protocol.records import Manifest
from flodl_py._reduce.dtypes import Bytes

# Gives the file of that name, in pieces that each fit a message.
FileReader: TypeAlias = Callable[[str], Iterable[Bytes]]


def fetch(client: ControlClient, manifest: Manifest, name: str) -> Iterator[Bytes]:
    """A file of the checkpoint that the client's last inquiry found."""
    offset = 0
    while offset < manifest.files[name].nbytes:
        yield (piece := client.fetch_piece(name, offset))
        offset += len(piece)


def deposit(client: ControlClient, manifest: Manifest, read: FileReader) -> c.Receipt:
    """Sends the files that the controller lacks."""
    receipt = client.ask(c.Deposit(manifest), c.Receipt)
    while receipt.wanted:
        for piece in read(receipt.wanted):
            receipt = client.ask(c.Piece(), c.Receipt, piece)
    return receipt
