"""All of a script's state but the weights, to and from the header of a snapshot."""

from typing import Any

import xxhash

from flodl_py._base.limits import KIB
from flodl_py._base.logs import get_logger
from flodl_py._localsgd import actions as a
from flodl_py._localsgd.lazy_array import Values, byte_pieces
from flodl_py._localsgd.local_state import LocalState
from flodl_py._localsgd.snapshot import EXTRA, OPTIMIZER, RANDOM, UNLISTED, Header
from flodl_py._training.extra_state import extra_state, load_extra, tensors_in
from flodl_py._training.model_survey import load_unlisted, state_dict_keys, unlisted_buffers
from flodl_py._training.optimizer_settings import load_settings, settings_of
from flodl_py._training.random_state import RandomState
from flodl_py._training.state_codec import flatten, rebuild
from flodl_py._training.user_objects import UserObjects

_SAMPLED_BYTES = 64 * KIB


class ScriptState:
    def __init__(self, objects: UserObjects, local: LocalState) -> None:
        self.random = RandomState()
        self._objects = objects
        self._local = local
        self._seed = local.replicated.seed
        self._trainable = self._read_trainable()  # as of `join`
        self._keys = -1, dict[str, str]()  # as of a generation of the tensors
        self._settings: tuple[list[dict[str, Any]], bool] | None = None  # a donor's, and in_epoch
        self.header({}, with_optimizer=False)  # so that what cannot be sent is refused now

    def header(self, arrays: dict[str, Values], *, with_optimizer: bool) -> Header:
        objects, local, state = self._objects, self._local, self._local.replicated
        tensors, in_epoch = objects.tensors, local.epoch == state.ledger.epoch
        schedule = objects.schedules and objects.schedules.state(
            state.ledger, state.period, is_spent=local.is_spent
        )
        random = self.random.state(in_epoch=in_epoch) if state.windows else None
        if self._keys[0] != tensors.generation:
            self._keys = tensors.generation, state_dict_keys(tensors.model)
        trainable = self._read_trainable()
        return Header(
            local.spec,
            state,
            flatten(settings_of(objects.inner), "param_groups", arrays, lenient=True),
            flatten(schedule, "scheduler", arrays, lenient=True),
            flatten(extra_state(objects.extra), EXTRA, arrays),
            flatten(objects.inner.state(), OPTIMIZER, arrays) if with_optimizer else None,
            in_epoch,
            keys=self._keys[1],
            trained=tuple(n for n in (*state.shared, *state.once_shared) if n in tensors.items),
            trainable={n: x for n, x in trainable.items() if self._trainable.get(n, x) != x},
            unlisted=flatten(unlisted_buffers(tensors.model), UNLISTED, arrays),
            random_state=flatten(random, RANDOM, arrays),
        )

    def sample_extra(self) -> dict[str, int]:
        arrays: dict[str, Values] = {}
        flatten(extra_state(self._objects.extra), EXTRA, arrays)
        return {
            name: xxhash.xxh3_64_intdigest(next(byte_pieces(values))[:_SAMPLED_BYTES].data)
            for name, values in arrays.items()
            if values.nbytes
        }

    def unpack(self, action: a.Unpack) -> None:
        objects, header, arrays = self._objects, action.snapshot.header, action.snapshot.arrays
        state = self._local.replicated
        state.once_shared = tuple(sorted({*state.once_shared, *header.trained} - {*state.shared}))
        if state.seed != self._seed and self._local.epoch is not None:  # another history has won
            objects.batches.begin_epoch(state.seed, self._local.epoch)
        self._seed = state.seed
        if objects.extra is not None:
            load_extra(objects.extra, rebuild(header.extra, arrays, tensors_in(objects.extra)))
        # Before the first window each rank's own are as good, unless ranks are to step as one.
        is_repair = self._local.is_suspect
        has_begun = header.replicated.windows > 0 or is_repair
        wants_optimizer = action.with_optimizer and (has_begun or self._local.options.is_planned)
        if wants_optimizer and header.optimizer is not None:
            objects.inner.load_stored(header.optimizer, arrays)
        if any(name.startswith(UNLISTED) for name in arrays):  # which only a newcomer is sent
            load_unlisted(objects.tensors.model, rebuild(header.unlisted, arrays))
        if any(name.startswith(RANDOM) for name in arrays):
            self.random.load_later(rebuild(header.random_state, arrays))
        settings = rebuild(header.settings, arrays)
        if not has_begun:
            self._compare_rates(settings)
            return
        if objects.schedules:
            objects.schedules.load_later(rebuild(header.schedule, arrays))
        if action.with_settings or self._local.lacks_schedule or is_repair:
            self._settings = settings, header.in_epoch
            for name, is_trainable in header.trainable.items():
                if (item := objects.tensors.items[name]).is_present:
                    item.tensor.requires_grad_(is_trainable)

    def take_up_settings(self) -> None:
        """A script may set its rate by hand as an epoch starts, and a donor's may include that."""
        if not self._settings:
            return
        objects, (settings, in_epoch) = self._objects, self._settings
        for optimizer in objects.optimizers:
            if not (objects.schedules and objects.schedules.sets_the_rate_of(optimizer)):
                load_settings(optimizer, settings)
            settings = settings[len(optimizer.param_groups) :]
        if self._local.epoch is not None or not in_epoch:
            self._settings = None

    def _read_trainable(self) -> dict[str, bool]:
        items = self._objects.tensors.items.values()
        return {
            item.name: item.is_trainable for item in items if item.is_weight and item.is_present
        }

    def _compare_rates(self, theirs: list[dict[str, Any]]) -> None:
        ours, run = (
            [float(group["lr"]) for group in groups if group.get("lr") is not None]
            for groups in (self._objects.inner.param_groups, theirs)
        )
        if ours != run and self._local.epoch is None:
            get_logger("training").warning(
                "this rank's learning rate is not the others', and each keeps its own",
                here=str(ours),
                there=str(run),
                fix="Start every rank with the rate that is best on one machine.",
            )
