"""This rank's place in a run, from `init_process_group` until its default group is destroyed."""

import atexit
import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence

from flodl_py._base.deadlines import Deadlines
from flodl_py._base.salt import find_salt
from flodl_py._client.connecting import strict_destination
from flodl_py._client.group import Group
from flodl_py._client.solo import SoloSession
from flodl_py._rendezvous import detect
from flodl_py._rendezvous.daemon_spec import Extras
from flodl_py._rendezvous.daemons import start_daemons
from flodl_py._rendezvous.finding import named_relay
from flodl_py._rendezvous.relays import RelaySource
from flodl_py._rendezvous.typed_store import TypedStore
from flodl_py.distributed._interface import named_address
from flodl_py.distributed._links import Links, subgroup
from flodl_py.distributed._watchdog import Watchdog
from flodl_py.errors import ConfigError, DeadlineError


class World:
    def __init__(self, store: TypedStore, rank: int, size: int, *, is_default: bool) -> None:
        """With no relay for them, the ranks meet on `store` and start daemons of their own."""
        self._drain_s = Deadlines.from_environment().write_s
        with contextlib.ExitStack() as stack:
            if size == 1:
                self._root = root = stack.enter_context(Group(SoloSession()))
            else:
                # A configured relay serves one run, which is the default group's.
                relay = named_relay(detect(), lasts=False) if is_default else None
                relay = relay or start_daemons(
                    store, rank, size, find_salt(), Extras(), address=named_address()
                )
                stack.callback(relay.close)
                self._root = root = stack.enter_context(_join(relay, rank, store))
                if root.members != tuple(range(size)):
                    raise ConfigError(
                        f"torch's world size is {size}, but the run at {relay.locate().address} "
                        f"has ranks {list(root.members)}. Give the controller --world-size {size}."
                    )
            self._watchdog = Watchdog()
            stack.callback(self._watchdog.stop)
            self._held = stack.pop_all()
        self.links = Links(root, root, range(size), "torch", self._watchdog)
        self._subgroups: list[Links] = []
        self._made: Counter[tuple[int, ...]] = Counter()
        self._pid = os.getpid()
        # A thread that is inside torch when the interpreter ends would abort the process.
        atexit.register(self._close_at_exit)

    def subgroup(self, ranks: Sequence[int]) -> Links:
        """torch has every member make its groups in the same order, so a count names one."""
        members = tuple(sorted(ranks))
        self._made[members] += 1
        label = f"torch group {self._made[members]} of {members}"
        group = subgroup(self._root, members, label)
        self._subgroups = [links for links in self._subgroups if not links.closed]
        self._subgroups.append(Links(self._root, group, ranks, label, self._watchdog))
        return self._subgroups[-1]

    def close(self, links: Links, *, drain: bool) -> None:
        """The world's own links take all others with them."""
        if os.getpid() != self._pid:  # a forked child has none of the threads
            return
        give_up = time.monotonic() + (self._drain_s if drain else 0)
        if links is not self.links:
            links.close(give_up)
            return
        atexit.unregister(self._close_at_exit)
        with self._held:
            for each in (*self._subgroups, links):
                each.close(give_up)

    def _close_at_exit(self) -> None:
        self.close(self.links, drain=not hasattr(sys, "last_value"))  # set by an uncaught exception


def _join(source: RelaySource, rank: int, store: TypedStore) -> Group:
    relay = source.locate().address

    def check_the_time() -> None:
        if time.monotonic() > store.give_up:
            raise DeadlineError(
                f"The run at {relay} did not form within the timeout of {store.timeout_s:g} s. "
                "Check that every rank has started, and that each host reaches the controller."
            )

    session = strict_destination(source, rank).session()
    session.open(check_the_time)
    return Group(session)
