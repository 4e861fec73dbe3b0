"""Carries out the machine's actions on the script's model, optimizer, scheduler and loader."""

from typing import Any

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.machine import TrainingMachine
from flodl_py._localsgd.snapshot import OPTIMIZER, Header, TrainingSnapshot
from flodl_py._localsgd.weights import Weights
from flodl_py._reduce.dtypes import Array
from flodl_py._training.extra_state import extra_state, load_extra
from flodl_py._training.gradients import Gradients
from flodl_py._training.metrics import Metrics
from flodl_py._training.optimizer_settings import load_settings, settings_of
from flodl_py._training.schedule import seek
from flodl_py._training.state_codec import flatten, rebuild
from flodl_py._training.user_objects import UserObjects
from flodl_py.worker._values import are_finite


class Replica:
    def __init__(self, objects: UserObjects, machine: TrainingMachine, metrics: Metrics) -> None:
        self._local = local = machine.local
        lossy = local.options.wire != "f32"
        self.weights = Weights(objects.tensors, local.replicated.shared, lossy=lossy)
        self.resets = 0  # times that more than a window's result was written
        self._gradients = Gradients(objects.tensors)
        self._objects = objects
        self._machine = machine
        self._metrics = metrics
        self._batch: Any = None
        self._has_thawed = False  # a weight, since the machine last asked
        self._settings: tuple[list[dict[str, Any]], bool] | None = None  # a donor's, and in_epoch
        self._header({}, with_optimizer=False)  # so that what cannot be sent is refused now

    def pop_batch(self) -> Any:
        batch, self._batch = self._batch, None
        return batch

    def watch_for_thaws(self) -> None:
        self._has_thawed |= self.weights.watch_for_thaws()

    def perform(self, action: a.ScriptAction[Any]) -> object:
        objects = self._objects
        match action:
            case a.SeekSchedule(moment):
                self._seek(moment)
            case a.TakeBatch(cursor):
                self._batch, samples = objects.batches.take(cursor) or (None, None)
                self._gradients.keep_only(self._machine.gradients.buckets)
                self.watch_for_thaws()
                return samples
            case a.ReadStream(batches):
                return objects.batches.stream_report(batches)
            case a.ReadGradients(names, fetch):
                return self._gradients.read(names, fetch=fetch)
            case a.WriteGradients(buckets, is_spoiled):
                self._gradients.write(buckets, is_spoiled=is_spoiled)
            case a.Inspect("a weight has thawed"):
                self.watch_for_thaws()
                has_thawed, self._has_thawed = self._has_thawed, False
                return has_thawed
            case a.Inspect("the scheduler needs every epoch"):
                return objects.schedule is not None and objects.schedule.needs_every_epoch
            case a.NameSamples(positions):
                return objects.batches.indices(positions)
            case a.Inspect("weights are finite"):
                averaged = (item.name for item in self.weights.shared if item.is_averaged)
                return are_finite(objects.tensors.named(averaged))
            case a.Inspect("weights have changed"):
                return self.weights.has_changed()
            case a.Inspect("gradients hold no work"):
                return objects.inner.holds_no_work()
            case a.DropWork():
                self.resets += 1
                self.weights.drop_work()
                objects.inner.drop_gradients()
                if objects.schedule:
                    objects.schedule.drop_work(self._local.replicated.period)
            case a.ScrubOptimizer():
                return objects.inner.cleanse()
            case a.ReadRates():
                own: list[Any] = [group.get("lr") for group in objects.optimizer.param_groups]
                is_replayed = objects.schedule and not objects.schedule.needs_every_epoch
                return () if is_replayed or None in own else tuple(map(float, own))
            case a.AdoptRates(rates):
                load_settings(objects.optimizer, [{"lr": rate} for rate in rates])
            case a.Observe(unsent):
                self._metrics.put_back(unsent)
                return objects.schedule.period if objects.schedule else 0, self._metrics.drain()
            case a.ShowMetrics(by_rank, epoch) if self._metrics.is_due():
                self._metrics.show(by_rank, epoch=epoch, ranks=len(by_rank))
            case a.Pack(with_optimizer):
                arrays = self.weights.arrays()
                return TrainingSnapshot(self._header(arrays, with_optimizer=with_optimizer), arrays)
            case a.Unpack():
                self._unpack(action)
        return None

    def _seek(self, moment: a.Moment) -> None:
        if self._objects.schedule:
            seek(self._objects.schedule, moment, self._machine)
        elif self._settings and moment in ("epoch", "loader"):
            self._take_up_settings(*self._settings)

    def _take_up_settings(self, settings: list[dict[str, Any]], in_epoch: bool) -> None:
        """A script may set its rate by hand as an epoch starts, and a donor's may include that."""
        load_settings(self._objects.optimizer, settings)
        if self._local.epoch is not None or not in_epoch:
            self._settings = None

    def _header(self, arrays: dict[str, Array], *, with_optimizer: bool) -> Header:
        objects, local, state = self._objects, self._local, self._local.replicated
        schedule = objects.schedule.state(state.period) if objects.schedule else None
        return Header(
            local.spec,
            state,
            flatten(settings_of(objects.optimizer), "param_groups", arrays, lenient=True),
            flatten(schedule, "scheduler", arrays, lenient=True),
            flatten(extra_state(objects.extra), "extra_state", arrays),
            flatten(objects.inner.state(), OPTIMIZER, arrays) if with_optimizer else None,
            local.epoch == state.ledger.epoch,
        )

    def _unpack(self, action: a.Unpack) -> None:
        objects, header, arrays = self._objects, action.snapshot.header, action.snapshot.arrays
        self.resets += 1
        if objects.extra is not None:
            load_extra(objects.extra, rebuild(header.extra, arrays))
        # Before the first window each rank's own are as good, unless ranks are to step as one.
        has_begun = header.replicated.windows > 0
        wants_optimizer = action.with_optimizer and (has_begun or self._local.options.is_planned)
        if wants_optimizer and header.optimizer is not None:
            objects.inner.load(rebuild(header.optimizer, arrays))
        if has_begun:
            if objects.schedule:
                objects.schedule.load_later(rebuild(header.schedule, arrays))
            elif action.with_settings:
                self._settings = rebuild(header.settings, arrays), header.in_epoch
