"""The controller's part in direct messages: it forwards them, and says when a peer has gone."""

from collections.abc import Mapping

from flodl_py._base.limits import MAX_SUBGROUPS
from flodl_py._controller.hosts import Hosts
from flodl_py._controller.subgroup import Subgroup
from flodl_py._controller.validation import missing_rank
from flodl_py._protocol.messages import Direct, PeerGone, Taken
from flodl_py._reduce.dtypes import Bytes


class Pairs:
    def __init__(self, subgroups: Mapping[int, Subgroup], hosts: Hosts) -> None:
        self._changed: dict[int, None] = {}  # subgroups that a rank has entered or left
        self._subgroups = subgroups
        self._hosts = hosts
        self._last_taken: dict[int, Taken] = {}  # by group, which may be yet to open

    def note_change(self, group: int) -> None:
        self._changed[group] = None

    def forward(self, message: Direct | Taken, payload: Bytes | None = None) -> None:
        if isinstance(message, Taken):
            self._last_taken.pop(message.group, None)
            self._last_taken[message.group] = message
            if len(self._last_taken) > MAX_SUBGROUPS:
                del self._last_taken[next(iter(self._last_taken))]
        if (pair := self._subgroups.get(message.group)) and message.to in pair.members:
            self._hosts.send(pair.members[message.to].session.host, message, payload)

    def tell_who_is_left(self) -> None:
        """A wait for a message is no round, so no round's failure would end it.

        Call only while every member's host is connected, so that all that was taken is known.
        """
        changed, self._changed = self._changed, {}
        for group in changed:
            pair = self._subgroups.get(group)
            if pair and len(pair.members) == len(pair.departed) == 1:
                host = pair.hosts().pop()
                if taken := self._last_taken.get(group):  # or a send that has succeeded could fail
                    self._hosts.send(host, taken)
                failure = missing_rank("A message", min(pair.departed), pair)
                self._hosts.send(host, PeerGone(group, failure))
