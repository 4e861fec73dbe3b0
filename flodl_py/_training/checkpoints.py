"""A parcel as the files of a checkpoint, and their way to the controller and back."""

import json
import threading
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec
import safetensors.torch
from msgspec.structs import replace

from flodl_py._base.logs import get_logger
from flodl_py._base.run_name import finished_error
from flodl_py._localsgd.spec import check_spec
from flodl_py._net.control_client import ControlClient, describe_files
from flodl_py._protocol import messages as m
from flodl_py._protocol.records import Manifest
from flodl_py._training.link import Link, RunOverError
from flodl_py._training.replica import MODEL
from flodl_py._training.state import Header, Parcel, State
from flodl_py.errors import (
    ConfigError,
    ConnectionLostError,
    DeadlineError,
    FlodlError,
)
from flodl_py.worker._staging import as_array, as_tensor

T = TypeVar("T")

_VERSION = 1
_WEIGHTS, _TENSORS, _HEADER = "model.safetensors", "training.safetensors", "training.json"


class _Versioned(msgspec.Struct):
    version: int
    header: msgspec.Raw


def encode(parcel: Parcel) -> dict[str, bytes]:
    terms = replace(parcel.header.terms, options={})
    header = replace(parcel.header, terms=terms, progress=parcel.header.progress.at_rest())
    tensors = {name: as_tensor(array) for name, array in parcel.arrays.items()}
    weights = {n.removeprefix(MODEL): tensors.pop(n) for n in parcel.arrays if n.startswith(MODEL)}
    tied = {name: found.tied_to for name, found in terms.tensors.items() if found.tied_to}
    return {
        _WEIGHTS: safetensors.torch.save(weights, {"format": "pt", "tied": json.dumps(tied)}),
        _TENSORS: safetensors.torch.save(tensors),
        _HEADER: msgspec.json.encode(
            _Versioned(_VERSION, msgspec.Raw(msgspec.json.encode(header)))
        ),
    }


def decode(files: Mapping[str, bytes], path: str) -> Parcel:
    stored = msgspec.json.decode(files[_HEADER], type=_Versioned)
    if stored.version != _VERSION:
        raise ConfigError(
            f"{path} has version {stored.version}, but this flodl-py reads version {_VERSION}. "
            "Install the release that wrote it, or a later one."
        )
    tensors = {MODEL + name: t for name, t in safetensors.torch.load(files[_WEIGHTS]).items()}
    tensors |= safetensors.torch.load(files[_TENSORS])
    arrays = {name: as_array(tensor) for name, tensor in tensors.items()}
    return Parcel(msgspec.json.decode(stored.header, type=Header), arrays)


class Archive:
    """A failure to store is logged and never raised: the weights are still in this process."""

    def __init__(self, link: Link, state: State) -> None:
        self._link = link
        self._state = state
        self._log = get_logger("training")
        self._upload: threading.Thread | None = None
        self._asked_at = float("-inf")

    def refuse_if_finished(self) -> None:
        """For a rank that waits to join. It asks at once, and then now and then."""
        if not self._state.is_fresh or time.monotonic() - self._asked_at < 1:
            return
        self._asked_at = time.monotonic()
        try:
            with self._link.control() as control:
                info = control.ask(m.Inquire(self._state.terms.run), m.CheckpointInfo)
        except (ConnectionLostError, DeadlineError):
            return  # the controller may not be up yet
        if info.finished:
            raise finished_error(self._state.terms.run, info.path)

    def resume(self) -> None:
        """Load the run's checkpoint if it is ahead of this rank."""
        state = self._state
        info, files = self._persistently(self._fetch_if_ahead)
        if files is None:
            if info.finished and not state.progress.finished:
                raise RunOverError("The run finished while this rank was out of it.")
            return
        parcel = decode(files, info.path)
        advice = "Run the same script as before, or start another run with --run."
        check_spec(state.terms, parcel.header.terms, f"the checkpoint {info.path}", advice)
        state.lacks_optimizer = True
        state.unpack(parcel)
        ledger = state.progress.ledger
        self._log.info(
            "resumed from a checkpoint", path=info.path, epoch=ledger.epoch, samples=ledger.done
        )

    def _fetch_if_ahead(
        self, control: ControlClient
    ) -> tuple[m.CheckpointInfo, dict[str, bytes] | None]:
        state, progress = self._state, self._state.progress
        info = control.ask(m.Inquire(state.terms.run, progress.lineage), m.CheckpointInfo)
        if (manifest := info.manifest) is None:
            return info, None
        ours = manifest.lineage == progress.lineage
        if manifest.finished and not ours:
            raise finished_error(state.terms.run, info.path)
        ahead = state.is_fresh or (ours and manifest.step > progress.windows)
        return info, control.fetch(manifest) if ahead else None

    @property
    def is_storing(self) -> bool:
        return self._upload is not None and self._upload.is_alive()

    def store_in_background(self) -> None:
        if self.is_storing:
            return
        if deposit := self._prepare():
            self._upload = threading.Thread(target=self._try, args=(deposit, 0.0), daemon=True)
            self._upload.start()

    def store_last(self, *, insists: bool) -> bool:
        """Before this rank goes. It waits for a controller only if it `insists`."""
        self.wait()
        progress, run = self._state.progress, self._state.terms.run

        def store(control: ControlClient) -> None:
            if progress.finished:
                control.ask(m.Finish(progress.lineage), m.Receipt)
            if control.ask(m.Inquire(run), m.CheckpointInfo).keeps_checkpoints:
                if (deposit := self._prepare()) is None:
                    raise ConfigError("It could not be made.")
                deposit(control)

        return self._try(store, None if insists else 0.0)

    def wait(self) -> None:
        if self._upload:
            self._upload.join()

    def _prepare(self) -> Callable[[ControlClient], object] | None:
        progress, run = self._state.progress, self._state.terms.run
        lineage, step, finished = progress.lineage, progress.windows, progress.finished
        try:
            files = encode(self._state.pack(with_optimizer=True))
        except (ConfigError, KeyError, RuntimeError) as error:  # the last two are safetensors'
            self._log.error("cannot make a checkpoint", why=repr(error))
            return None
        return lambda control: control.deposit(
            Manifest(run, lineage, step, finished, describe_files(files)), files
        )

    def _try(self, errand: Callable[[ControlClient], object], patience_s: float | None) -> bool:
        try:
            self._persistently(errand, patience_s)
        except FlodlError as error:
            self._log.error("cannot store the checkpoint", why=str(error))
            return False
        return True

    def _persistently(
        self, errand: Callable[[ControlClient], T], patience_s: float | None = None
    ) -> T:
        deadlines = self._link.deadlines
        give_up = time.monotonic() + (deadlines.patience_s if patience_s is None else patience_s)
        while True:
            try:
                with self._link.control() as control:
                    return errand(control)
            except (ConnectionLostError, DeadlineError):
                if time.monotonic() >= give_up:
                    raise
            time.sleep(deadlines.heartbeat_s)
