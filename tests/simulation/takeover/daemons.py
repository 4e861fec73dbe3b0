"""Controllers and relays that may replace each other, on machines that a split can part."""

from flodl_py._controller.config import ControllerConfig
from flodl_py._controller.machine import Arrival, Controller
from flodl_py._controller.replication import StartAfresh, StepDown
from flodl_py._controller.snapshot import SaveSnapshot, Snapshot, decode_replica
from flodl_py._protocol import messages as m
from flodl_py._protocol.actions import Close, Send
from flodl_py._protocol.election import Mandate, Voter
from flodl_py._relay.ballot import Ballot, SaveBallot
from flodl_py._relay.machine import Relay
from flodl_py._relay.search import DialStandby
from flodl_py._relay.succession import SELF, Follow, Footing, StopLeading, TakeOver
from tests.simulation.daemons import DEADLINES, HOST_LATENCY_S, SIZING, Daemon
from tests.simulation.network import connect

ORIGIN = "origin"  # the first controller's address
_UNMEASURED = Arrival(is_local=True)  # probes would be half of all messages


class ControllerProcess(Daemon):
    """The first one, or with a `relay` one in that relay's process."""

    def __init__(self, world, host, stored, relay=None, absent_s=None):
        super().__init__(world)
        self.host, self.relay = host, relay
        config = ControllerConfig(len(world.slots), None, DEADLINES, SIZING, "star")
        now, new_id = world.clock.now, lambda: world.new_id("run")
        self.machine = Controller(config, stored, now, new_id, lambda _: _UNMEASURED, absent_s)
        self.later(0.0, self.flush)

    def on_message(self, end, message, payload):
        super().on_message(end, message, payload)
        if type(message) is m.Replicated and self.alive and not self.machine.replication.is_waiting:
            self.world.on_confirmed(self.machine.replication.mandate)

    def perform(self, action):
        if type(action) is Send and action.payload is None:
            action.peer.send(action.message)
        elif isinstance(action, SaveSnapshot):
            if not self.relay:
                self.host.snapshot = action.snapshot
        elif isinstance(action, StepDown | StartAfresh):
            self._end(action)
        else:
            super().perform(action)

    def _end(self, order):
        self.world.reach("a controller steps down" if type(order) is StepDown else "started afresh")
        self.stop()
        if self.relay:
            self.relay.machine.succession.stop_leading(self.world.clock.now)
            self.relay.flush()
            return
        self.host.snapshot, hints = None, ()
        if isinstance(order, StepDown):
            cluster, hints = order.replica.mandate.cluster, order.addresses
            voter = Voter(cluster or self.world.new_id("voter"), cluster, votes=False)
            self.host.ballot = Ballot(voter, order.replica)
        start_first_controller(self.world, self.host, hints)

    def stop(self):
        self.machine.outbox.clear()
        Daemon.kill(self)

    def kill(self, *, silently=False):
        super().kill(silently=silently)
        if not self.relay:
            self.world.on_death(self)
        elif self.relay.alive:
            self.relay.kill(silently=silently)


def start_first_controller(world, host, hints=()):
    if host.ballot:
        host.relay = RelayProcess(world, host, hints)
    else:
        stored = host.snapshot or Snapshot(mandate=Mandate(world.new_id("cluster")))
        host.relay = ControllerProcess(world, host, stored)


class RelayProcess(Daemon):
    def __init__(self, world, host, hints=()):
        super().__init__(world)
        self.host, self.controller = host, None
        self._dialling = False
        self._is_leaving = False
        origin = "" if host.name == ORIGIN else ORIGIN
        footing = Footing(origin, hints or host.standbys, host.stands_by, host.ballot)
        name, now = world.new_id("host"), world.clock.now
        self.machine = Relay(name, host.name, DEADLINES, SIZING, None, now, footing)
        self.machine.succession.address = self._address = host.name if host.listens else None
        self.later(0.0, self.flush)

    def on_message(self, end, message, payload):
        if isinstance(message, m.Hello):
            self.machine.attach(end, message.request, False, self.world.clock.now)
            self.flush()
        elif isinstance(message, m.HostHello):  # it has not taken over, or not yet
            end.send(m.Located(None, self.machine.succession.addresses()))
            end.close()
        else:
            super().on_message(end, message, payload)

    def on_close(self, end):
        super().on_close(end)
        self._dial()

    def before_tick(self):
        self._dial()
        if self.host.name == ORIGIN and self.machine.succession.has_no_prospect(
            self.world.clock.now
        ):
            self.world.reach("started afresh")
            self.shut_down()

    def perform(self, action):
        if type(action) is Send and action.payload is None:
            action.peer.send(action.message)
            return
        match action:
            case Close(peer):
                peer.close()
            case SaveBallot(ballot):
                self.host.ballot = ballot if self.host.stands_by else None
                if ballot:
                    self.host.standbys = ballot.replica.mandate.addresses()
            case DialStandby(address):
                self.later(3 * HOST_LATENCY_S, self._standby_answered, address)
            case Follow():
                self._dial()
            case TakeOver(replica, absent_s):
                self.world.on_take_over(self.host, replica.mandate)
                stored = decode_replica(replica)[1]
                self.controller = ControllerProcess(self.world, self.host, stored, self, absent_s)
            case StopLeading():
                if self.controller.alive:
                    self.controller.stop()
            case _:
                super().perform(action)

    def _connect(self, address, *, for_controller):
        host = self.host if address == SELF else self.world.addresses[address]
        routes, process = self.world.routes_between(self.host, host), host.relay
        if for_controller and (own := getattr(process, "controller", None)) and own.alive:
            process = own
        is_open = max(routes[0].up_at, routes[1].up_at) <= self.world.clock.now
        if is_open and process.alive and not process.frozen:
            return connect(self, process, HOST_LATENCY_S, routes)
        return None

    def _standby_answered(self, address):
        end = self._connect(address, for_controller=False)
        self.machine.succession.dialled(address, end, self.world.clock.now)
        self.flush()

    def _dial(self):
        if not self._dialling and self.machine.uplink.wants_dial(self.world.clock.now):
            self._dialling = True
            self.later(3 * HOST_LATENCY_S, self._answered)

    def _answered(self):
        self._dialling, now = False, self.world.clock.now
        target = self.machine.succession.target
        is_wanted = target and not self._is_leaving and self.machine.uplink.wants_dial(now)
        if is_wanted and (end := self._connect(target, for_controller=True)):
            self.machine.link(end, self._address, now)
            self.flush()

    def shut_down(self):
        """A controller in it stays for a moment, to hand over."""
        if self._is_leaving:
            return
        self._is_leaving = True
        self.machine.shut_down()
        self.flush()
        self.later(0.1, self.kill)

    def kill(self, *, silently=False):
        super().kill(silently=silently)
        if self.controller and self.controller.alive:
            self.controller.kill(silently=silently)
        self.world.on_death(self)
