"""What each rank says of itself in a recovery, and whose state the others then take."""

from collections import Counter
from collections.abc import Collection, Mapping

import msgspec
import xxhash

from flodl_py._localsgd import actions as a
from flodl_py._localsgd import estimates, rivals, transfer
from flodl_py._localsgd.donor import Donor
from flodl_py._localsgd.local_state import LocalState, Saving
from flodl_py._localsgd.newcomer import Newcomer
from flodl_py._localsgd.profile import RankProfile
from flodl_py._protocol.histories import History

LONGEST_PAUSE_S = 1.0  # for which the ranks that train will wait for a transfer


class ReplicaStatus(msgspec.Struct, frozen=True):
    """A rank's note in a roll call."""

    profile: RankProfile
    current: bool  # it has missed no window
    windows: int  # -1 if it is fresh
    digest: int
    spec: int  # a digest too
    finished: bool
    lacks_optimizer: bool
    lacks_schedule: bool
    wants_optimizer: bool  # the donor's, though its own may be as good
    saving: Saving
    final_model: int  # a digest of its frozen tensors too, once the training has finished
    has_rested: bool  # until the end, so what its script writes to frozen tensors is stale
    spent: bool  # its script has left this epoch, and may have stepped a scheduler for it
    lingers: bool  # its script has yet to do what follows the last epoch's batches
    steps_as_one: bool  # the ranks have one optimizer state, or are to have
    keeps_optimizer: bool  # an older one, since a copy would hold up the others for too long
    anchors: int  # a digest
    values: int  # in its model, and twice more in what it trains
    place: int
    pin: int  # that it holds as a donor, or that it goes on with as a newcomer
    is_loaded: bool  # it has fetched a snapshot while the others trained
    has_given_up: bool  # on that
    has_unsent: bool  # work that is committed, and in its own weights alone
    is_suspect: bool
    history: History


def is_long(transfer_s: float) -> bool:
    return transfer_s > LONGEST_PAUSE_S


async def own_status(local: LocalState, donor: Donor, newcomer: Newcomer) -> ReplicaStatus:
    state, planner = local.replicated, local.replicated.planner
    has_rested = local.lacks_optimizer and state.finished
    local.lacks_optimizer &= not state.finished
    rests = local.rests and not newcomer.is_loaded  # which has an optimizer, and no share as yet
    takes_one = bool(planner and (planner.wants_one_optimizer or rests))
    wants_optimizer = local.lacks_optimizer or (takes_one and not state.finished)
    steps_as_one = state.is_exact or bool(planner and planner.wants_one_optimizer)
    is_slow = bool(planner and is_long(estimates.optimizer_copy_s(planner.link)))
    is_usable = not (steps_as_one or state.wary or local.is_suspect)  # after NaN it may have none
    keeps = wants_optimizer and is_slow and local.is_current and is_usable
    is_in_an_old_epoch = local.epoch is not None and local.epoch < state.ledger.epoch
    anchors = await a.ReadDigest()
    return ReplicaStatus(
        local.counter.profile(),
        local.is_current,
        -1 if local.is_fresh else state.windows,
        state.digest(anchors),
        xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(local.spec)),
        state.finished,
        local.lacks_optimizer,
        local.lacks_schedule,
        wants_optimizer and not keeps,
        local.saving,
        transfer.digest_of_result(await a.Pack(with_optimizer=False)) if state.finished else 0,
        has_rested,
        local.is_spent,
        is_in_an_old_epoch and not (local.has_left_epoch or state.finished),
        steps_as_one,
        keeps,
        anchors,
        sum(each.size for each in local.tensors.values()) + 2 * local.shared_values,
        local.place,
        donor.pinned if local.is_current else newcomer.pin,
        newcomer.is_loaded,
        newcomer.has_given_up,
        bool(local.unsent),
        local.is_suspect,
        rivals.claim(local),
    )


def elect(statuses: Mapping[int, ReplicaStatus]) -> int:
    """The donor: furthest on, and then with the majority, so that only the odd one out changes."""
    statuses = rivals.contenders(statuses)
    best = max((s.current, s.windows) for s in statuses.values())
    able = {rank: s for rank, s in statuses.items() if (s.current, s.windows) == best}
    versions = {rank: s.digest if s.current else s.spec for rank, s in able.items()}
    votes = Counter(versions.values())
    needs = {
        rank: (
            s.lacks_optimizer,
            s.lacks_optimizer and s.is_suspect,
            s.lacks_schedule,
            s.is_suspect,
            s.wants_optimizer or s.keeps_optimizer,
            s.has_rested,
            s.spent,
            s.lingers,
        )
        for rank, s in able.items()
    }
    return min(able, key=lambda rank: (-votes[versions[rank]], needs[rank], rank))


def nearest_donors(
    statuses: Mapping[int, ReplicaStatus], elected: int, newcomers: Collection[int]
) -> dict[int, int]:
    """For each, the one that it broke off with, or else one on its host, or else the least busy."""
    able = [
        rank
        for rank, s in statuses.items()
        if s.current and s.digest == statuses[elected].digest and not s.lacks_optimizer
        if not s.is_suspect
    ] or [elected]
    found: dict[int, int] = {}
    for newcomer in sorted(newcomers):
        own, load = statuses[newcomer], Counter(found.values())
        _, found[newcomer] = min(
            ((not own.pin or s.pin != own.pin, s.place != own.place, load[rank]), rank)
            for rank in able
            for s in [statuses[rank]]
        )
    return found
