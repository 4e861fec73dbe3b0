"""Everything that the simulator can do to a run."""

from flodl_py._protocol.messages import Commit, Decided

SHORT_S = (0.05, 0.6, 1.5)  # inside every deadline
ANY_S = (0.05, 1.5, 3.5, 4.9, 7.0, 9.0)


def _duration(world):
    return world.disturb(world.random.choice(SHORT_S if world.gentle else ANY_S))


def _host(world):
    host = world.random.choice(world.hosts)
    world.touch(host)
    return host


def _rank(world):
    slot = world.random.choice(world.slots)
    world.touched.add(slot.rank)
    return slot.process


def _processes(world, host):
    return [host.relay, *(slot.process for slot in world.slots if slot.host is host)]


def _freeze(world, processes, seconds):
    for process in processes:
        if not process.frozen:
            process.frozen = True
            world.clock.after(seconds, process.thaw)


def _kill(processes, silently=False):
    for process in processes:
        if process.alive:
            process.kill(silently=silently)


def kill_controller(world):
    world.controller.fuse = min(world.controller.fuse, world.random.randrange(6))
    world.disturb(0.0)


def freeze_controller(world):
    _freeze(world, [world.controller], world.disturb(world.random.choice(ANY_S)))


def freeze_rank(world):
    _freeze(world, [_rank(world)], _duration(world))


def freeze_relay(world):
    _freeze(world, [_host(world).relay], _duration(world))


def freeze_host(world):
    _freeze(world, _processes(world, _host(world)), _duration(world))


def partition(world):
    out, back = _host(world).routes
    until = world.clock.now + _duration(world)
    for route in world.random.choice(([out], [back], [out, back])):
        route.up_at = max(route.up_at, until)


def isolate_controller(world):
    until = world.clock.now + world.disturb(world.random.choice(ANY_S))
    for route in (route for host in world.hosts for route in host.routes):
        route.up_at = max(route.up_at, until)


def reset_link(world):
    if link := _host(world).relay.machine.uplink.peer:
        link.reset()


def _peer_link(world):
    links = list(world.random.choice(world.hosts).relay.machine.peers.by_peer)
    return world.random.choice(links) if links else None


def reset_peer_link(world):
    if link := _peer_link(world):
        link.reset()


def block_peer_link(world):
    """One way, and for as long as it likes: it may cost nobody a place."""
    if link := _peer_link(world):
        wire = world.wires[link.process.host.name, link.other.process.host.name]
        wire.up_at = max(wire.up_at, world.clock.now + world.random.choice((*ANY_S, 1000.0)))


def dawdle(world):
    _rank(world).next_whim = "dawdle"
    world.disturb(8.0)


def sit_out(world):
    _rank(world).next_whim = "sit out"
    world.disturb(0.8)


def leave(world):
    _rank(world).next_whim = "leave"


def kill_rank(world):
    _kill([_rank(world)])


def kill_relay(world):
    relay = _host(world).relay
    relay.fuse = min(relay.fuse, world.random.randrange(4))


def kill_host(world):
    _kill(_processes(world, _host(world)), silently=world.random.random() < 0.5)


def cut_controller_power(world):
    _kill([world.controller], silently=True)


def lose_the_only_witness(world):
    """The controller dies with a commit half announced, and so does every host that heard it."""
    controller = world.controller
    perform = controller.perform

    def perform_until_a_commit(action):
        perform(action)
        if isinstance(getattr(action, "message", None), Commit | Decided):
            controller.perform, controller.fuse = perform, 0
            relay = action.peer.other.process
            world.touch(relay.host)
            world.clock.after(world.disturb(0.008), _kill, _processes(world, relay.host))

    controller.perform = perform_until_a_commit


GENTLE = (
    kill_controller,
    freeze_controller,
    isolate_controller,
    freeze_rank,
    freeze_host,
    partition,
    reset_link,
    reset_peer_link,
    block_peer_link,
)
ALL = (
    *GENTLE,
    *(freeze_relay, dawdle, sit_out, leave, kill_rank, kill_relay, kill_host),
    *(kill_controller, cut_controller_power, lose_the_only_witness),
)


def strike(world):
    # Faults that overlap can add up past a deadline, so gentle ones take turns.
    if not world.gentle or world.clock.now >= world.calm_at:
        world.random.choice(GENTLE if world.gentle else ALL)(world)
        if world.gentle:
            world.disturb(max(world.calm_at - world.clock.now, 2.0) + 1.0)
