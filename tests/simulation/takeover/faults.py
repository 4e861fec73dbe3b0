"""What the simulator can do to a cluster with standbys."""

from flodl_py._protocol import messages as m

_SECONDS = (0.3, 2.5, 6.0, 9.0, 12.0)


def _processes(world, machine):
    hosts = [host for host in world.addresses.values() if host.machine == machine]
    daemons = [p for h in hosts for p in (h.relay, getattr(h.relay, "controller", None)) if p]
    return daemons + [slot.process for slot in world.slots if slot.host.machine == machine]


def _cut(world, pairs):
    until = world.clock.now + world.disturb(world.random.choice(_SECONDS))
    for pair in pairs:
        world.wires[pair].up_at = max(world.wires[pair].up_at, until)


def split(world):
    """Into any two or three parts."""
    parts = [world.random.randrange(world.random.choice((2, 2, 3))) for _ in world.machines]
    _cut(world, [(a, b) for a in world.machines for b in world.machines if parts[a] != parts[b]])


def cut_any_links(world):
    """Each direction on its own, so that two may reach a third and not each other."""
    pairs = [(a, b) for a in world.machines for b in world.machines if a != b]
    _cut(world, [pair for pair in pairs if world.random.random() < 0.35])


def cut_off_the_controller(world):
    own = world.leader().host.machine
    others = [other for other in world.machines if other != own]
    _cut(world, [pair for other in others for pair in ((own, other), (other, own))])


def kill_controller(world):
    leader = world.leader()
    leader.fuse = min(leader.fuse, world.random.randrange(6))


def kill_relay(world):
    relay = world.random.choice(world.hosts).relay
    relay.fuse = min(relay.fuse, world.random.randrange(6))


def cut_power(world):
    rng = world.random
    machine = rng.choice((world.leader().host.machine, rng.choice(world.machines)))
    silently = rng.random() < 0.5
    for process in _processes(world, machine):
        if process.alive:
            process.kill(silently=silently)


def freeze_controller(world):
    leader, seconds = world.leader(), world.disturb(world.random.choice(_SECONDS))
    for process in (leader, getattr(leader, "relay", None)):
        if process and not process.frozen:
            process.frozen = True
            world.clock.after(seconds, process.thaw)


def shut_down_relay(world):
    relay = world.random.choice(world.hosts).relay
    relay.run(relay.shut_down)


def reset_a_connection(world):
    if ends := world.random.choice(world.hosts).relay.ends:
        world.random.choice(ends).reset()


def rank_has_a_whim(world):
    """Each is stored: a leave, the admission that follows, and a round with a rank absent."""
    world.random.choice(world.slots).process.next_whim = world.random.choice(("leave", "sit out"))


def part_in_mid_announcement(world):
    """One host hears of a commit or a change, and the controller is then parted from the rest."""
    leader, kind = world.leader(), world.random.choice((m.Commit, m.Decided, m.Replicate))
    perform = leader.perform

    def perform_until_it_is_heard(action):
        perform(action)
        if isinstance(getattr(action, "message", None), kind):
            leader.perform = perform
            near = {leader.host.machine, action.peer.other.process.host.machine}
            far = [machine for machine in world.machines if machine not in near]
            _cut(world, [pair for a in sorted(near) for b in far for pair in ((a, b), (b, a))])

    leader.perform = perform_until_it_is_heard
    if kind is m.Replicate:
        rank_has_a_whim(world)


FAULTS = (
    *(split, split, cut_any_links, cut_any_links, cut_off_the_controller),
    *(kill_controller, kill_controller, kill_relay, cut_power, freeze_controller),
    *(shut_down_relay, reset_a_connection, rank_has_a_whim, part_in_mid_announcement),
)
