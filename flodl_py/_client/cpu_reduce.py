"""flodl's own rank client, for programs that are ported from it or run beside it."""

from collections.abc import Callable, Iterable, MutableSequence
from typing import Self

import numpy as np

from flodl_py._base.arguments import checked_number, checked_rank, checked_weight, checked_whole
from flodl_py._base.logs import get_logger
from flodl_py._base.salt import parse_salt
from flodl_py._client.flodl_link import FlodlLink
from flodl_py._client.flodl_profile import ReduceProfile
from flodl_py._client.flodl_tensors import (
    RoundFrame,
    frame_arrays,
    read_as,
    scaled_pieces,
    zero_pieces,
)
from flodl_py._client.tensors import Stager, Tensor, as_list, as_torch, is_torch
from flodl_py._net.address import Address, parse_address
from flodl_py._protocol.flodl_frames import FrameBody, FrameHead, RoundKind, TensorHead, check_rank
from flodl_py._protocol.parsing import Buffer, Parser
from flodl_py._reduce.dtypes import BF16, F32, U8, Array, Bytes
from flodl_py.errors import ConfigError, PeerFailedError, ProtocolError


def _checked_kind(kind: RoundKind | int | str) -> RoundKind:
    try:
        return RoundKind[kind.upper()] if isinstance(kind, str) else RoundKind(kind)
    except (KeyError, ValueError):
        raise ConfigError(f"kind must be RoundKind.MODEL or CONTROL, but is {kind!r}.") from None


class CpuReduceClient:
    """One rank on version 2 of flodl's data channel. Not for use from several threads at once.

    Results are new float32 tensors on the CPU: torch tensors where torch tensors were passed, and
    else numpy arrays. The inputs are never changed.
    """

    # Slots are named by the caller, since a model's buffers can have its parameters' shapes.
    DECODE_SLOT_PARAMS = 0
    DECODE_SLOT_BUFFERS = 1

    def __init__(self, _link: FlodlLink, _rank: int, _world_size: int) -> None:
        self._link = _link
        self._rank = _rank
        self._world_size = _world_size
        self._stager = Stager()
        self._profile = ReduceProfile()
        self._model_dtype = F32
        self._reuse_slots = False
        self._armed_slot: int | None = None
        self._numpy_slots: dict[int, Bytes] = {}

    @classmethod
    def connect(
        cls, address: str | tuple[str, int], rank: int, world_size: int, salt: str | bytes
    ) -> Self:
        """Dial the relay on this host. The rank joins the run with its first frame."""
        check_rank(checked_rank(rank, "rank"), checked_whole(world_size, "world_size"))
        text = str(Address(*address)) if isinstance(address, tuple) else address
        link = FlodlLink(parse_address(text, "address"), parse_salt(salt, "salt"))
        link.connect(rank, world_size)
        return cls(link, rank, world_size)

    def world_size(self) -> int:
        return self._world_size

    def set_bf16_wire(self, on: bool) -> None:
        """Send model frames as bf16. All ranks must agree. Control frames stay f32."""
        self._model_dtype = BF16 if on else F32

    def set_pinned_decode(self, on: bool) -> None:
        """Let `arm_pinned_decode` take effect."""
        self._reuse_slots = on

    def arm_pinned_decode(self, slot: int) -> None:
        """Decode the next reply into this slot's memory, which is pinned for torch if it can be.

        That overwrites the last result from the same slot, even if the round then fails, so finish
        every use of it first, device copies included.
        """
        if self._reuse_slots:
            self._armed_slot = slot

    def all_reduce(self, frame: RoundFrame) -> RoundFrame:
        """Send a frame as it is, and return the reply in the same dtypes."""
        arrays = frame_arrays(self._stager, as_list(frame.tensors))
        heads = [TensorHead(array.dtype, array.shape) for array in arrays]
        outs = [np.empty(array.size, array.dtype) for array in arrays]
        head = FrameHead(_checked_kind(frame.kind), checked_weight(frame.weight), heads)
        reply, results = self._exchange(
            head, lambda i: scaled_pieces(arrays[i], 1.0, arrays[i].dtype), outs
        )
        return RoundFrame(results, reply.kind, reply.weight)

    def all_reduce_scaled(
        self, tensors: Iterable[Tensor], scale: float, kind: RoundKind | int | str, weight: float
    ) -> tuple[list[Tensor], float]:
        """Send `scale` x `tensors`, with no scaled copy of them. Returns the result and its mass.

        A model round divides the sum by the mass. If that is 0, nothing was realized: the tensors
        are zeros, and the caller should keep its own. A control round is a plain sum.
        """
        scale = checked_number(scale, "scale")
        return self._reduce(as_list(tensors), scale, _checked_kind(kind), checked_weight(weight))

    def all_reduce_weighted(
        self, tensors: Iterable[Tensor], kind: RoundKind | int | str, weight: float
    ) -> tuple[list[Tensor], float]:
        """`all_reduce_scaled` for tensors that are already multiplied by their weight."""
        return self.all_reduce_scaled(tensors, 1.0, kind, weight)

    def all_reduce_tensors(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """The plain mean over the ranks."""
        return self.all_reduce_weighted(tensors, RoundKind.MODEL, 1.0)[0]

    def broadcast_from_root(self, tensors: Iterable[Tensor], root: int) -> list[Tensor]:
        """The root's tensors, as an f32 sum to which the other ranks stream zeros.

        Raises `PeerFailedError` if the root was not in the round.
        """
        if checked_rank(root, "root") >= self._world_size:
            raise ConfigError(f"root must be below the world size {self._world_size}, not {root}.")
        scale = 1.0 if root == self._rank else None
        results = self._reduce(as_list(tensors), scale, RoundKind.CONTROL, 0.0)[0]
        is_in_doubt = root != self._rank and not any(result.any() for result in results)
        if is_in_doubt and root not in self._link.last_round(self._rank):
            raise PeerFailedError(
                f"The broadcast's root, rank {root}, has left the run. Broadcast from another.",
                root,
            )
        return results

    def all_reduce_per_rank_f64(self, local: MutableSequence[float] | Array) -> None:
        """Sum `local` over the ranks, in place and at f32 precision.

        If each rank fills only its own slot, this gathers them. A lost rank's slot stays 0.
        """
        if len(local) != self._world_size:
            raise ConfigError(f"Expected {self._world_size} values, one a rank, not {len(local)}.")
        summed = self.all_reduce(RoundFrame([np.array(local, F32)], RoundKind.CONTROL))
        for index, value in enumerate(summed.tensors[0].tolist()):
            local[index] = value

    def log_profile_summary(self) -> None:
        """Log the time spent in each phase so far, if any round has run."""
        if self._profile.reduces:
            get_logger("client").info("reduce profile", rank=self._rank, **self._profile.summary())

    def close(self) -> None:
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reduce(
        self, tensors: list[Tensor], scale: float | None, kind: RoundKind, weight: float
    ) -> tuple[list[Tensor], float]:
        """With no `scale`, zeros of the tensors' shapes are sent."""
        slot, self._armed_slot = self._armed_slot, None
        arrays = frame_arrays(self._stager, tensors, fetch=scale is not None)
        dtype = self._model_dtype if kind is RoundKind.MODEL else F32
        head = FrameHead(kind, weight, [TensorHead(dtype, array.shape) for array in arrays])
        head.length()  # before memory is taken for the reply

        def pieces_of(index: int) -> Iterable[Buffer]:
            if scale is None:
                return zero_pieces(head.tensors[index].nbytes)
            return scaled_pieces(arrays[index], scale, dtype)

        with_torch = any(map(is_torch, tensors))
        with self._profile.deserializing():
            outs = self._destinations([array.size for array in arrays], slot, with_torch)
        reply, results = self._exchange(head, pieces_of, outs)
        pairs = zip(results, tensors, strict=True)
        return [as_torch(r) if is_torch(t) else r for r, t in pairs], reply.weight

    def _destinations(self, sizes: list[int], slot: int | None, with_torch: bool) -> list[Array]:
        if slot is None or not sizes:
            return [np.empty(size, F32) for size in sizes]
        nbytes = sum(sizes) * F32.itemsize
        if with_torch:
            memory = self._stager.staging.slot(slot, nbytes).numpy()
        else:
            if slot not in self._numpy_slots or len(self._numpy_slots[slot]) < nbytes:
                self._numpy_slots[slot] = np.empty(nbytes, U8)
            memory = self._numpy_slots[slot][:nbytes]
        return np.split(memory.view(F32), np.cumsum(sizes[:-1], dtype=np.int64))

    def _exchange(
        self, head: FrameHead, pieces_of: Callable[[int], Iterable[Buffer]], outs: list[Array]
    ) -> tuple[FrameHead, list[Array]]:
        profile = self._profile

        def read_tensor(index: int, tensor: TensorHead, body: FrameBody) -> Parser[Array]:
            if index >= len(outs) or tensor != head.tensors[index]:
                raise ProtocolError(
                    f"Tensor {index} of the reply is not like the one that was sent."
                )
            return read_as(tensor, body, outs[index], profile)

        with profile.reducing(sum(tensor.nbytes for tensor in head.tensors)):
            reply, results = self._link.exchange(
                head, lambda index: profile.serializing(pieces_of(index)), read_tensor
            )
        if len(results) != len(outs):
            raise ProtocolError(f"Sent {len(outs)} tensors, but the reply has {len(results)}.")
        return reply, results
