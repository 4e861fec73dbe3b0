"""Rounds that follow a window's, to agree which tensors there are and how the windows send them."""

import zlib
from functools import partial

import msgspec
import numpy as np

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.connection import run_round
from flodl_py._localsgd.inventory import Amendment
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.pseudo_gradient import Selection
from flodl_py._reduce.dtypes import BY_NAME, U8, Array
from flodl_py.errors import PeerFailedError


async def select(
    local: LocalState, wanted: Selection, grace_s: float | None, *, follows: bool
) -> None:
    """After some rank has frozen, thawed or written to a tensor."""
    state = local.replicated
    names = [name for name, tensor in local.tensors.items() if not tensor.tied_to]
    flags = np.array([[n in each for n in names] for each in (wanted.shared, wanted.written)], bool)
    await run_round(local, a.RunRound("or", [flags], grace_s=grace_s, follows=follows))
    shared, state.written = (
        tuple(name for name, flag in zip(names, row, strict=True) if flag) for row in flags
    )
    state.share(shared)
    local.declared = wanted
    await a.Share(shared, state.written)


async def amend(local: LocalState, proposer: int, grace_s: float | None, *, follows: bool) -> None:
    """After the `proposer`'s script has added, resized or removed a tensor."""
    broadcast = partial(a.RunRound, "broadcast", grace_s=grace_s, follows=follows, root=proposer)
    text, values = np.empty(0, U8), list[Array]()
    if local.rank == proposer:
        amendment, values = await a.ProposeAmendment()
        text = np.frombuffer(zlib.compress(msgspec.msgpack.encode(amendment)), U8)
    try:
        await run_round(local, broadcast([size := np.array([len(text)], np.int64)]))
        text = text if len(text) else np.empty(size[0], U8)
        await run_round(local, broadcast([text]))
        amendment = msgspec.msgpack.decode(zlib.decompress(text.data), type=Amendment)
        tensors = amendment.inventory.tensors
        new = (tensors[name] for name in amendment.new)
        values = values or [np.empty(each.shape, BY_NAME[each.dtype]) for each in new]
        if values:
            await run_round(local, broadcast([each.reshape(-1).view(U8) for each in values]))
    except PeerFailedError:  # any other rank that has made the change proposes it next
        return
    state = local.replicated
    shared = {*state.shared, *amendment.trained}
    state.inventory = amendment.inventory
    state.share(tuple(n for n, tensor in tensors.items() if n in shared and not tensor.tied_to))
    local.declared = Selection(frozenset())
    await a.AmendWeights(dict(zip(amendment.new, values, strict=True)), state.shared)
