"""Carries out the machine's rounds, on a connection that it makes again when it is told to."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import msgspec
import xxhash

from flodl_py._client.connecting import Destination
from flodl_py._client.group import Group
from flodl_py._client.session import closed_error, group_number
from flodl_py._localsgd import actions as a
from flodl_py._localsgd.connection import LOST
from flodl_py._net.process import namespace
from flodl_py._protocol.records import Outcome
from flodl_py._training.signals import Sigterm
from flodl_py.errors import FlodlError


class ReconnectingGroup:
    def __init__(
        self, destination: Destination, sigterm: Sigterm, refuse_if_finished: Callable[[], None]
    ) -> None:
        self._destination = destination
        self._sigterm = sigterm
        self._refuse_if_finished = refuse_if_finished
        self._group: Group | None = None

    def perform(self, action: a.GroupAction[Any]) -> object:
        match action:
            case a.RunRound():
                with self._sigterm.interrupting() if action.follows else contextlib.nullcontext():
                    return self._run(action)
            case a.Connect():
                with self._sigterm.interrupting():
                    return self._connect(action)
            case a.SitOut(away) if group := self._group:
                with contextlib.suppress(FlodlError):
                    group._sit_out(away)
            case a.OpenPair(ranks, after):
                if self._group is None:
                    raise closed_error()
                return Group(self._group._session.subgroup(group_number(after, ranks), ranks))
            case a.ClosePair(pair):
                cast(Group, pair).close()
            case a.Disconnect():
                self.close()
        return None

    @property
    def place(self) -> int:
        """A digest, which the ranks of one relay share."""
        return xxhash.xxh3_64_intdigest(f"{namespace('net')} {self._destination.relay}".encode())

    def hang_up(self) -> None:
        """From any thread: make the round that is under way, or else the next, fail."""
        if group := self._group:
            group._session.interrupt()

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()

    def _connect(self, action: a.Connect) -> tuple[int, Outcome]:
        destination = self._destination
        if action.rejoins:
            request = msgspec.structs.replace(
                destination.request,
                rank=action.rank,
                restarted=False,
                carries_on=True,
                flexible=False,
            )
            destination = replace(destination, request=request)
        session = destination.session()
        session.open(self._refuse_if_finished if action.is_fresh else None)
        self._group = Group(session)
        return session.rank, session.last

    def _run(self, action: a.RunRound) -> Outcome:
        if (group := cast(Group | None, action.pair) or self._group) is None:
            raise closed_error()
        own = action.contribution(group.rank)
        try:
            call = action.wire, action.root, *action.feedback, action.always_rounds
            group._in_place(action.op, action.arrays, own, *call)
        except LOST:
            if not action.pair:
                self.close()
            raise
        return group._session.last
