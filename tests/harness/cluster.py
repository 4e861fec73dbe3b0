"""A controller and relays as real processes on loopback."""

import secrets
import threading
from concurrent.futures import Future

import flodl_py
from tests.harness.forkserver import FRESH, NO_TORCH
from tests.harness.processes import FLODL, PATIENCE_S, Process
from tests.harness.proxy import Proxy
from tests.harness.remote import Remote, everywhere

# A `scale` for tests that count a link's bytes. Measuring the link sends megabytes over it, and
# begins at the controller's second heartbeat, which this puts off past any test's patience.
UNMEASURED = 4 * PATIENCE_S


def in_background(call, *arguments, **options):
    future = Future()

    def run():
        try:
            future.set_result(call(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def each(items, call):
    """`call(item)` for all items at once, as ranks do."""
    futures = [in_background(call, item) for item in items]
    return [future.result(PATIENCE_S) for future in futures]


def errors_of(items, call):
    futures = [in_background(call, item) for item in items]
    return [future.exception(PATIENCE_S) for future in futures]


class Cluster:
    def __init__(
        self,
        ranks_on,
        *,
        flags=(),
        scale=1,
        proxied=False,
        relay_prefix=(),
        reach=None,
        states=None,
    ):
        """`ranks_on` counts the ranks that each host has when the run forms.

        `reach` says for each host how other relays get to it: "direct", "proxy", "dial-only" or
        "nowhere". Without it, a proxied cluster is a star, so that all passes through its proxies.
        The hosts in `states` stand by, each with that folder.
        """
        self.homes = [host for host, count in enumerate(ranks_on) for _ in range(count)]
        self.salt = secrets.token_hex(16)
        self.env = {"FLODL_SALT": self.salt, "FLODL_NET_TIMEOUT_SCALE": str(scale)}
        self.env["FLODL_STATUS"] = "off"  # it starts sooner, and a flag still beats this
        self.states = states or {}
        for state in self.states.values():  # where commands read of the standbys
            self.env["XDG_STATE_HOME"] = str(state.parent)
        self.address = "127.0.0.1:0"
        self.relays = [None] * len(ranks_on)
        self.relay_addresses = ["127.0.0.1:0"] * len(ranks_on)
        self.proxies = []  # between each relay and the controller
        self.peer_proxies = {}  # by the host that they lead to
        self._flags = ["--route", "star", *flags] if proxied and not reach else flags
        self._reach = reach or ["direct"] * len(ranks_on)
        self._proxied = proxied
        self._relay_prefix = relay_prefix
        self._processes = []
        self._closeable = []

    def start(self):
        self.start_controller()
        if self._proxied:
            self.proxies = [self.own(Proxy(self.address)) for _ in self.relays]
        each(range(len(self.relays)), self.start_relay)
        return self

    def own(self, resource):
        (self._processes if isinstance(resource, Process) else self._closeable).append(resource)
        return resource

    def start_controller(self, *more):
        flags = ["--world-size", len(self.homes), "--listen", self.address, *self._flags, *more]
        self.controller = self.own(Process([*FLODL, "controller", *flags], self.env, NO_TORCH))
        self.address = self.controller.wait_for("listening")["address"]

    def start_relay(self, host, *, waits=True):
        target = self.proxies[host].address if self.proxies else self.address
        flags = [
            "--controller",
            target,
            "--listen",
            self.relay_addresses[host],
            "--name",
            f"h{host}",
            *self._peer_flags(host),
            *(["--state", self.states[host]] if host in self.states else []),
        ]
        server = FRESH if self._relay_prefix else NO_TORCH  # a prefix may act before the imports
        relay = self.own(Process([*self._relay_prefix, *FLODL, "relay", *flags], self.env, server))
        self.relays[host] = relay
        self.relay_addresses[host] = relay.wait_for("listening")["address"]
        if self._reach[host] == "proxy":
            self.peer_proxies[host].aim_at(relay.wait_for("listening for relays")["address"])
        if waits:
            relay.wait_for("controller connected")

    def _peer_flags(self, host):
        if self._reach[host] in ("direct", "dial-only"):
            return ["--dial-only"] * (self._reach[host] == "dial-only")
        if host not in self.peer_proxies:
            self.peer_proxies[host] = self.own(Proxy(None))
        if self._reach[host] == "proxy":
            self.peer_proxies[host].hold_until_aimed()
        return ["--peer-listen", "127.0.0.1:0", "--advertise", self.peer_proxies[host].address]

    def relay_of(self, rank):
        return self.relay_addresses[self.homes[rank]]

    def connect(self, rank=None, host=None, **options):
        """A rank in this process."""
        relay = self.relay_of(rank) if host is None else self.relay_addresses[host]
        return self.own(flodl_py.connect(relay, rank, self.salt, **options))

    def connect_all(self, **options):
        return each(range(len(self.homes)), lambda rank: self.connect(rank, **options))

    def flodl_client(self, rank):
        connect = flodl_py.CpuReduceClient.connect
        return self.own(connect(self.relay_of(rank), rank, len(self.homes), self.salt))

    def remote(self, rank, env=None, prefix=()):
        """A process for this rank, not yet connected."""
        own = {"FLODL_RELAY": self.relay_of(rank), "RANK": str(rank)}
        return self.own(Remote(self.env | own | (env or {}), prefix))

    def remotes(self, env=None):
        """A process for every rank, each with its group in `g`."""
        remotes = [self.remote(rank, env) for rank in range(len(self.homes))]
        everywhere(remotes, "g = flodl_py.connect()")
        return remotes

    def assert_no_internal_errors(self):
        for process in self._processes:
            assert not [line for line in process.lines if "Traceback" in line], process.lines

    def close(self):
        for process in self._processes:
            process.kill()
        for resource in self._closeable:
            resource.close()
