"""Matches the messages that reach a rank with its `recv` calls, by source and tag."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from flodl_py._client.group import Group
from flodl_py.distributed._collectives import fill
from flodl_py.distributed._errors import timed_out
from flodl_py.distributed._lane import destroyed_error, for_any_thread
from flodl_py.distributed._messages import as_bytes, is_plain, receive_envelope, receive_payload
from flodl_py.distributed._watchdog import Alarm, Watchdog
from flodl_py.distributed._work import Work
from flodl_py.errors import ConfigError, FlodlError


@dataclass(eq=False)
class _Request:
    """A `recv` that has not ended. It is made on the caller's thread, for the caller's streams."""

    tensor: Tensor
    sources: set[int]  # that could still answer it
    tag: int
    work: Work
    alarm: Alarm = field(init=False)

    def __post_init__(self) -> None:
        # Not through `self`: a cycle would keep the tensor until the collector runs.
        self._readers: list[tuple[int, Callable[[Tensor], object]]] = []
        self._write = for_any_thread(partial(_copy_in, self.tensor, self._readers), [self.tensor])

    def take(self, source: int, nbytes: int, read: Callable[[Tensor], object]) -> None:
        """As with gloo, a shorter message fills the front of the tensor."""
        if nbytes > self.tensor.nbytes:
            raise ConfigError(
                f"Rank {source} sent {nbytes} bytes with tag {self.tag}, but the tensor given to "
                f"recv holds {self.tensor.nbytes}. The message is lost."
            )
        self._readers.append((nbytes, read))
        self._write()
        self.work.source = source


def _copy_in(tensor: Tensor, readers: list[tuple[int, Callable[[Tensor], object]]]) -> None:
    (nbytes, read), room = readers.pop(), as_bytes(tensor)
    read(room[:nbytes])
    if not is_plain(tensor):
        fill(tensor, room.view(tensor.dtype))


@dataclass(eq=False)
class _EarlyMessage:
    """A message that came before the one that a `recv` waited for."""

    source: int
    tag: int
    payload: Tensor


class Inbox:
    """A thread for each source reads its messages, but only while a `recv` waits for one."""

    def __init__(
        self, ranks: Sequence[int], open_pair: Callable[[int], Group | None], watchdog: Watchdog
    ) -> None:
        self._ranks = ranks
        self._open_pair = open_pair
        self._watchdog = watchdog
        self._changed = threading.Condition()
        self._requests: list[_Request] = []
        self._early: list[_EarlyMessage] = []
        self._readers: dict[int, tuple[Group, threading.Thread]] = {}
        self._lost: dict[int, Exception] = {}
        self._closed = False

    def post(
        self, work: Work, tensor: Tensor, sources: set[int], tag: int, timeout_s: float
    ) -> None:
        request = _Request(tensor, sources, tag, work)
        with self._changed:
            early = next((x for x in self._early if x.source in sources and x.tag == tag), None)
            error: Exception | None = destroyed_error() if self._closed else None
            if early:
                self._early.remove(early)
            elif not error and (error := self._listen(request)) is None:
                expire = partial(self._expire, request, timeout_s)
                request.alarm = self._watchdog.set(timeout_s, expire)
                self._requests.append(request)
                self._changed.notify_all()
                return
        if early:
            self._hand_over(early, request)
        else:
            work.finish(error)

    def deliver(self, source: int, tag: int, payload: Tensor) -> None:
        early = _EarlyMessage(source, tag, payload)
        with self._changed:
            if (request := self._claim(source, tag)) is None:
                self._early.append(early)
                return
        self._hand_over(early, request)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            requests, self._requests, self._early = self._requests, [], []
            self._changed.notify_all()
        for request in requests:
            self._watchdog.cancel(request.alarm)
            request.work.finish(destroyed_error())
        for pair, thread in self._readers.values():
            pair.close()
            if thread is not threading.current_thread():
                thread.join()

    def _listen(self, request: _Request) -> Exception | None:
        """The error, if none of the request's sources is left."""
        for source in request.sources - self._readers.keys() - self._lost.keys():
            try:
                self._start_reader(source)
            except FlodlError as error:
                self._lost[source] = error
        if request.sources <= self._lost.keys():
            return self._lost[min(request.sources)]
        request.sources -= self._lost.keys()
        return None

    def _start_reader(self, source: int) -> None:
        if pair := self._open_pair(source):
            thread = threading.Thread(
                target=self._read, args=(source, pair), name="flodl inbox", daemon=True
            )
            self._readers[source] = (pair, thread)
            thread.start()

    def _claim(self, source: int, tag: int, size: int = 0) -> _Request | None:
        """The oldest request for such a message, which from now on nothing else can end."""
        for request in self._requests:
            if source in request.sources and request.tag == tag:
                if request.tensor.nbytes < size:
                    return None
                self._requests.remove(request)
                self._watchdog.cancel(request.alarm)
                return request
        return None

    def _hand_over(self, early: _EarlyMessage, request: _Request) -> None:
        error = None
        try:
            payload = early.payload
            request.take(early.source, len(payload), lambda room: room.copy_(payload))
        except Exception as raised:
            error = raised
        request.work.finish(error)

    def _read(self, source: int, pair: Group) -> None:
        def is_wanted() -> bool:
            return self._closed or any(source in request.sources for request in self._requests)

        try:
            while not self._closed:
                self._read_one(source, pair)
                with self._changed:
                    self._changed.wait_for(is_wanted)
        except Exception as error:
            pair.close()  # so that a sender who is still there does not wait
            self._lose(source, error)

    def _read_one(self, source: int, pair: Group) -> None:
        sender = self._ranks[source]
        envelope = receive_envelope(pair)
        with self._changed:
            request = self._claim(source, envelope.tag, envelope.nbytes)
        if request is None:
            payload = torch.empty(envelope.nbytes, dtype=torch.uint8, device="cpu")
            receive_payload(pair, sender, envelope, payload)
            self.deliver(source, envelope.tag, payload)
            return
        try:
            request.take(source, envelope.nbytes, partial(receive_payload, pair, sender, envelope))
        except Exception as error:
            request.work.finish(error)
            raise
        request.work.finish()

    def _lose(self, source: int, error: Exception) -> None:
        with self._changed:
            self._lost[source] = error
            for request in self._requests:
                request.sources.discard(source)
            hopeless = [request for request in self._requests if not request.sources]
            self._requests = [request for request in self._requests if request.sources]
        for request in hopeless:
            self._watchdog.cancel(request.alarm)
            request.work.finish(error)

    def _expire(self, request: _Request, timeout_s: float) -> None:
        with self._changed:
            if request not in self._requests:
                return
            self._requests.remove(request)
        request.work.finish(timed_out(request.work.name, timeout_s))
