"""Carries out the machine's actions on the script's model, optimizer, scheduler and loader."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from flodl_py._localsgd import actions as a
from flodl_py._localsgd.cursor import Cursor
from flodl_py._localsgd.evaluation_part import Part
from flodl_py._localsgd.machine import TrainingMachine
from flodl_py._localsgd.snapshot import TrainingSnapshot
from flodl_py._localsgd.weights import Weights
from flodl_py._training.extra_state import load_objects, tensors_in
from flodl_py._training.gauges import Gauges
from flodl_py._training.gradients import Gradients
from flodl_py._training.metrics import Metrics
from flodl_py._training.optimizer_settings import load_settings
from flodl_py._training.script_state import ScriptState
from flodl_py._training.state_codec import rebuild
from flodl_py._training.step_feed import StepFeed
from flodl_py._training.user_objects import UserObjects


class Replica:
    def __init__(self, objects: UserObjects, machine: TrainingMachine, metrics: Metrics) -> None:
        self._local = local = machine.local
        lossy = local.options.wire != "f32"
        self.model = objects.flat_model
        self.weights = Weights(self.model, local.replicated.shared, lossy=lossy)
        self.script = ScriptState(objects, local)
        self.feed: StepFeed | None = None  # in a loop that counts steps
        self.overhear: Callable[[list[Part]], None] = lambda _: None
        self.resets = 0  # times that more than a window's result was written
        self.gauges = Gauges(objects.optimizers)
        self._gradients = Gradients(objects.tensors)
        self._objects = objects
        self._machine = machine
        self._metrics = metrics
        self._batch: Any = None
        self._wrote_between_epochs = False

    def pop_batch(self) -> Any:
        batch, self._batch = self._batch, None
        return batch

    def hand_back(self) -> None:
        """To the script. Only now is a checksum due, after however many windows it has rested."""
        if self._wrote_between_epochs:
            self._wrote_between_epochs = False
            self._objects.tensors.writes.after_window(is_between_epochs=True)

    def perform_on_weights(self, action: a.WeightsAction[Any]) -> object:
        tensors = self._objects.tensors
        match action:
            case a.Capture():
                tensors.writes.look()
                self._gradients.make_room()
            case a.OuterStep() | a.AmendWeights() | a.AdoptWeights():
                if (
                    inventory := self._local.replicated.inventory or tensors.as_joined
                ) is not tensors.inventory:
                    tensors.adopt(inventory)
                    self.resets += 1
                with self._writing():
                    return self.weights.perform(action)
        return self.weights.perform(action)

    def perform(self, action: a.ScriptAction[Any]) -> object:
        objects, schedules = self._objects, self._objects.schedules
        match action:
            case a.SeekSchedule(moment):
                if moment in ("epoch", "loader"):
                    self.script.take_up_settings()
                if schedules:
                    schedules.seek(moment, self._machine)
            case a.TakeBatch(cursor):
                return self._take(cursor)
            case a.ReadLoader():
                objects.follow_loader(self._local.replicated.ledger.epoch)
                return (
                    objects.batches.sampling.size,
                    objects.batches.profile,
                    objects.batches.digest,
                )
            case a.ReadStepShape() if self.feed:
                return self.feed.shape()
            case a.ReadStream(batches):
                return objects.batches.stream_report(
                    self.feed.draws_in(batches) if self.feed else batches
                )
            case a.ReadGradients(names, fetch):
                return self._gradients.read(names, fetch=fetch)
            case a.MeasureGradients(names):
                return self._gradients.length(names)
            case a.MeasureStep():
                return self.gauges.step_length(objects.tensors.weights)
            case a.ReadGauges():
                return len(self.model.trainable), self.gauges.gradient_sizes()
            case a.WriteGradients(buckets, is_spoiled):
                self._gradients.write(buckets, is_spoiled=is_spoiled)
            case a.Inspect():
                return self._inspect(action)
            case a.NameSamples(positions):
                return positions if self.feed else objects.batches.indices(positions)
            case a.ProposeAmendment():
                return objects.tensors.propose()
            case a.ReadHabits():
                return objects.inner.outside.candidate, self.feed.first_input if self.feed else 0
            case a.SampleExtraState():
                return self.script.sample_extra()
            case a.ShareOutside(signature):
                objects.inner.outside.share(signature)
            case a.FindOddTensors():
                objects.inner.warn_of_unclaimed_states()
                return objects.tensors.odd_names()
            case a.DropWork():
                self.resets += 1
                with self._writing():
                    self.weights.drop_work()
                objects.inner.drop_gradients()
                if schedules:
                    schedules.drop_work(self._local.replicated.period)
            case a.ScrubOptimizer():
                return objects.inner.cleanse()
            case a.ReadRates():
                own: list[Any] = [group.get("lr") for group in objects.inner.param_groups]
                is_replayed = schedules and not schedules.needs_every_epoch
                return () if is_replayed or None in own else tuple(map(float, own))
            case a.AdoptRates(rates):
                load_settings(objects.inner, [{"lr": rate} for rate in rates])
            case a.Observe(unsent):
                self._metrics.put_back(unsent)
                return schedules.period if schedules else 0, self._metrics.drain()
            case a.Overhear(parts):
                self.overhear(parts)
            case a.ShowMetrics(by_rank, epoch) if self._metrics.is_due():
                self._metrics.show(by_rank, epoch=epoch, ranks=len(by_rank))
            case a.Pack(with_optimizer):
                arrays = self.weights.anchors.arrays()
                return TrainingSnapshot(
                    self.script.header(arrays, with_optimizer=with_optimizer), arrays
                )
            case a.Unpack():
                self.resets += 1
                self.script.unpack(action)
                if self._local.is_suspect:
                    self.gauges.forget()
                    objects.tensors.writes.forget()
            case a.UnpackFinal(snapshot):
                self.resets += 1
                theirs = rebuild(snapshot.header.extra, snapshot.arrays, tensors_in(objects.extra))
                load_objects(objects.extra, theirs)
        return None

    def _take(self, cursor: Cursor) -> int | None:
        taken = (self.feed or self._objects.batches).take(cursor)
        self._batch, samples = taken or (None, None)
        self._gradients.keep_only(self._machine.gradients.buckets)
        self._gradients.follow_the_model()
        self.weights.watch_for_thaws()
        return samples

    def _inspect(self, action: a.Inspect) -> bool:
        objects = self._objects
        match action.question:
            case "a weight has thawed":
                return self.weights.watch_for_thaws() or objects.tensors.is_amended
            case "the model has other tensors":
                return objects.tensors.look_again()
            case "the scheduler needs every epoch":
                return objects.schedules is not None and objects.schedules.needs_every_epoch
            case "weights are finite":
                return objects.tensors.are_finite(self.weights.must_be_finite)
            case "weights have changed":
                return self.weights.has_changed()
            case "weights were written between epochs":
                return objects.tensors.writes.pop_between_epochs()
            case "gradients hold no work":
                return objects.inner.holds_no_work()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """To the model, which no optimizer must undo, and which is not the script's doing."""
        writes, local = self._objects.tensors.writes, self._local
        writes.look()
        with self._objects.inner.following_the_model():
            yield
        writes.after_window(is_between_epochs=False)
        self._wrote_between_epochs = local.epoch != local.replicated.ledger.epoch
        self._gradients.follow_the_model()
