"""A temporary file for a copy of a model's state, which memory has no room for."""

import math
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from flodl_py._base.limits import MIB
from flodl_py._base.variables import variable
from flodl_py._localsgd.lazy_array import PIECE_BYTES, LazyArray
from flodl_py._reduce.dtypes import U8, Bytes, DType
from flodl_py.errors import ConfigError, FlodlError

_ON_DISK = "/var/tmp"  # where /tmp is often memory


class Spool:
    """It has no name, so it goes with the process, or with the last of its arrays.

    One thread appends, and any may read. It is not mapped, since those pages count as memory.
    """

    def __init__(self, folder: str = "", setting: str = "TMPDIR") -> None:
        """`setting` is the variable by which the user chooses another folder."""
        self.size = 0
        self._setting = setting
        usual = _ON_DISK if os.access(_ON_DISK, os.W_OK) else None
        self._folder = folder or variable("TMPDIR") or usual or tempfile.gettempdir()
        self._reading = threading.Lock()
        try:
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise self._cannot_write(error) from None
        weakref.finalize(self, self._file.close)

    def append(self, pieces: Iterable[Bytes | bytes | memoryview]) -> int:
        """Returns their offset. If it fails, the spool is as it was."""
        start = self.size
        try:
            with open(self._file.fileno(), "wb", buffering=MIB, closefd=False) as writer:
                writer.seek(start)
                for piece in pieces:
                    writer.write(piece)  # type: ignore[arg-type]
                end = writer.tell()
        except OSError as error:
            self._file.truncate(start)
            if isinstance(error, FlodlError):  # the source's, such as a lost connection
                raise
            raise self._cannot_write(error) from None
        self.size = end
        return start

    def reserve(self, nbytes: int) -> int:
        """Append zeros, which take no room until they are overwritten. Returns their offset."""
        try:
            self._file.truncate(self.size + nbytes)
        except OSError as error:
            raise self._cannot_write(error) from None
        self.size += nbytes
        return self.size - nbytes

    def overwrite(self, offset: int, data: Bytes) -> None:
        done = 0
        try:
            while done < len(data):
                done += os.pwrite(self._file.fileno(), data[done:].data, offset + done)
        except OSError as error:
            raise self._cannot_write(error) from None

    def read(self, offset: int, nbytes: int) -> Bytes:
        if offset + nbytes > self.size:
            raise ValueError(f"A spool of {self.size} bytes has no {nbytes} at {offset}.")
        data, done = np.empty(nbytes, U8), 0
        with self._reading:
            while done < nbytes:  # one call gives at most 2 GiB
                done += os.preadv(self._file.fileno(), [data[done:].data], offset + done)
        return data

    def pieces(self, offset: int, nbytes: int) -> Iterator[Bytes]:
        for done in range(0, nbytes, PIECE_BYTES):
            yield self.read(offset + done, min(PIECE_BYTES, nbytes - done))

    def array(self, offset: int, dtype: DType, shape: tuple[int, ...]) -> LazyArray:
        nbytes = math.prod(shape) * dtype.itemsize
        return LazyArray(dtype, shape, lambda: (x.view(dtype) for x in self.pieces(offset, nbytes)))

    def close(self) -> None:
        with self._reading:
            self._file.close()

    def _cannot_write(self, error: OSError) -> ConfigError:
        return ConfigError(
            f"Cannot write a copy of the training's state under {self._folder}: {error.strerror}. "
            f"Make room there, or set {self._setting} to a folder on a larger disk."
        )
