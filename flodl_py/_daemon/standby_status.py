"""A standby's view of the status: the controller's, asked for on a thread."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import msgspec

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.salt import Salt
from flodl_py._controller.history import History
from flodl_py._net.address import Address
from flodl_py._net.control_client import ControlClient
from flodl_py._protocol import control_messages as c
from flodl_py._protocol import messages as m
from flodl_py._protocol.handshake import Service
from flodl_py._protocol.overview import Overview
from flodl_py.errors import FlodlError

_Answer = TypeVar("_Answer", bound=m.Message)


class StandbyStatus:
    def __init__(
        self, controller: Callable[[], Address | None], salt: Salt, deadlines: Deadlines
    ) -> None:
        """`controller` gives None while there is none, or it is in this process."""
        self._controller = controller
        self._salt = salt
        self._deadlines = replace(
            deadlines,
            connect_s=deadlines.redial_s,
            handshake_s=deadlines.peer_s,
            patience_s=deadlines.peer_s,
        )
        self._history = b""

    async def overview(self) -> Overview | None:
        answer = await self._ask(c.AskStatus(), c.Status)
        return answer.overview if answer else None

    def take_history(self) -> History | None:
        """For a take-over, after which this host's own is the newer one."""
        encoded, self._history = self._history, b""
        return msgspec.json.decode(encoded, type=History) if encoded else None

    async def copy_history_forever(self) -> None:
        while True:
            if not self._controller():
                await asyncio.sleep(self._deadlines.heartbeat_s)
                continue
            if answer := await self._ask(c.AskHistory(), c.HistoryCopy):
                self._history = answer.encoded
            await asyncio.sleep(self._deadlines.late_notice_s)

    async def _ask(self, request: c.Request, kind: type[_Answer]) -> _Answer | None:
        if (address := self._controller()) is None:
            return None
        client = ControlClient(address, self._salt, self._deadlines, Service.CONTROLLER)

        def ask() -> _Answer | None:
            try:
                with client:
                    return client.ask(request, kind)
            except FlodlError:
                return None

        try:
            return await asyncio.to_thread(ask)
        except asyncio.CancelledError:
            client.interrupt()
            raise
