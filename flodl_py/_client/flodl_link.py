"""A blocking connection that connects version 2 of flodl's rank protocol."""

from collections.abc import Callable, Iterable

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.forks import disown_in_children
from flodl_py._base.salt import Salt
from flodl_py._net.address import Address
from flodl_py._net.blocking import BlockingSocket
from flodl_py._net.control_client import ControlClient
from flodl_py._protocol import flodl_frames as frames
from flodl_py._protocol.messages import AskLastRound, LastRound
from flodl_py._protocol.parsing import Buffer, Parser, T, read
from flodl_py._reduce.dtypes import Array
from flodl_py.errors import ConnectionLostError, ProtocolError

_VERSION = 2
_MAX_BUFFERS_A_WRITE = 512


class FlodlLink:
    def __init__(self, address: Address, salt: Salt) -> None:
        self._socket = BlockingSocket(address, Deadlines.from_environment())
        self._salt = salt
        disown_in_children(self)

    def connect(self, rank: int, world_size: int) -> None:
        try:
            self._socket.connect()
            self._socket.write(frames.HELLO_MAGIC + frames.HELLO.pack(_VERSION, rank, world_size))
            expected = frames.ACK_MAGIC + frames.U32.pack(_VERSION)
            if (ack := bytes(self._parse(read(len(expected))))) != expected:
                raise ProtocolError(
                    f"Expected the acknowledgement {expected.hex()} of flodl protocol {_VERSION}, "
                    f"but got {ack.hex()}. Is {self._socket.address} a relay?"
                )
            self._socket.handshake_done()
        except BaseException as error:
            self._fail(error, "a wrong world size, a rank that is taken, or not a relay")
            raise

    def last_round(self, rank: int) -> tuple[int, ...]:
        """The ranks that took part, which only flodl-py's own protocol can tell."""
        deadlines = Deadlines.from_environment()
        with ControlClient(self._socket.address, self._salt, deadlines) as client:
            return client.ask(AskLastRound(rank), LastRound).ranks

    def exchange(
        self,
        head: frames.FrameHead,
        pieces_of: Callable[[int], Iterable[Buffer]],
        read_tensor: frames.TensorReader,
    ) -> tuple[frames.FrameHead, list[Array]]:
        if self._socket.closed:
            raise ConnectionLostError("This client is closed. Connect a new one.")
        head.length()  # a frame that cannot be sent leaves the connection usable
        try:
            self._write(frames.encode_frame(head, pieces_of, self._salt))
            (length,) = frames.U32.unpack(self._parse(read(frames.U32.size)))
            return self._parse(frames.read_frame(length, self._salt, _VERSION, read_tensor))
        except BaseException as error:
            self._fail(error, "a wrong salt, tensors that differ between ranks, or a lost relay")
            raise

    def _write(self, pieces: Iterable[Buffer]) -> None:
        batch: list[Buffer] = []
        size = 0
        for piece in pieces:
            batch.append(piece)
            size += len(piece)
            if size >= frames.PIECE_BYTES // 2 or len(batch) == _MAX_BUFFERS_A_WRITE:
                self._socket.write(*batch)
                batch, size = [], 0
        self._socket.write(*batch)

    def _parse(self, parser: Parser[T]) -> T:
        try:
            wanted = next(parser)
            while True:
                rest = whole = memoryview(bytearray(wanted)) if isinstance(wanted, int) else wanted
                while rest:
                    rest = rest[self._socket.read_into(rest) :]
                wanted = parser.send(whole)
        except StopIteration as stop:
            result: T = stop.value
            return result

    def _fail(self, error: BaseException, likely_causes: str) -> None:
        self.close()
        if isinstance(error, ConnectionLostError):
            raise ConnectionLostError(
                f"{error} flodl's protocol carries no reason; likely ones are {likely_causes}."
            ) from None

    def close(self) -> None:
        self._socket.close()

    disown = close
