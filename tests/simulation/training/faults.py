"""What can happen to a training, beyond what can happen to any run."""

from tests.simulation import faults
from tests.simulation.training import histories, wrong_ranks


def _slot(world):
    return world.random.choice(world.slots)


def terminate_rank(world):
    process = _slot(world).process
    process.run(process.terminate)


def terminate_all(world):
    """As a launcher does, or a cloud that takes its machines back."""
    for slot in world.slots:
        slot.process.later(world.random.choice((0.0, 0.0, 0.05)), slot.process.terminate)


def kill_all(world):
    for slot in world.slots:
        if slot.process.alive:
            slot.process.kill()


def _drain(world, name):
    controller = world.controller

    def insist():
        if controller.machine.drain(name, world.clock.now):
            controller.later(0.25, insist)
        controller.flush()

    controller.run(insist)


def drain_host(world):
    _drain(world, world.random.choice(world.hosts).name)


def stop(world):
    _drain(world, None)


def reset_connection(world):
    """Of the rank that it is aimed at, which lives on."""
    for link in world.target.ends:
        link.reset()


def give_nan(world):
    _slot(world).process.next_whim = "NaN"


def give_nan_gradient(world):
    _slot(world).process.next_whim = "NaN gradient"


def skip_a_batch(world):
    _slot(world).process.next_whim = "skip a batch"


def cut_the_epoch_short(world):
    for slot in world.random.choice((world.slots, [_slot(world)])):
        slot.process.next_whim = "break"


def change_speed(world):
    _slot(world).process.next_whim = "change speed"


def drift(world):
    _slot(world).process.next_whim = "drift"


def break_everywhere(world):
    for slot in world.slots:
        slot.process.next_whim = "leave"


def give_up(world):
    _slot(world).process.next_whim = "give up"


def evaluate_alone(world):
    _slot(world).process.next_whim = "evaluate"


def stop_early(world):
    _slot(world).process.next_whim = "stop"


def _for_a_while(world, owner, condition):
    setattr(owner, condition, True)
    seconds = world.disturb(world.random.choice((2.0, 20.0)))
    world.clock.after(seconds, setattr, owner, condition, False)


def fill_controller_disk(world):
    _for_a_while(world, world.store, "is_full")


def fill_every_disk(world):
    fill_controller_disk(world)
    for slot in world.random.choice((world.slots, world.slots[:1])):
        _for_a_while(world, slot, "disk_is_full")


def exhaust_memory(world):
    _for_a_while(world, _slot(world), "lacks_memory")


OF_SAVES = (fill_controller_disk, fill_every_disk, exhaust_memory)
ALL = (
    *faults.ALL,
    *(
        faults.sit_out,
        faults.kill_rank,
        break_everywhere,
        give_nan,
        give_nan,
        give_nan_gradient,
        give_nan_gradient,
        change_speed,
        skip_a_batch,
        cut_the_epoch_short,
        drift,
        give_up,
        evaluate_alone,
        stop_early,
        kill_all,
    ),
    *(terminate_rank, terminate_all, drain_host, stop) * 2,
    *OF_SAVES,
    *histories.FAULTS,
    *[wrong_ranks.go_wrong] * 4,
)
_LOSSES = (faults.kill_rank, faults.kill_relay, faults.kill_host)
# These moments are few or short, so a fault is aimed at the first: the odds, delays and kinds.
AIMED = {
    "a commit": (0.0, (0.0, 0.02, 0.1, 0.3), ALL),
    "a periodic save": (0.2, (0.1, 0.5), histories.FAULTS),
    "a last save": (0.3, (0.0, 0.1, 0.32), ALL),
    "a shared evaluation": (0.3, (0.0,), _LOSSES),
    "an exact step": (0.2, (0.0, 0.3), (skip_a_batch, give_nan_gradient)),
    "an exact step of several batches": (0.4, (0.0, 0.05), (skip_a_batch,)),
    "unsent work": (0.5, (0.0, 0.1, 0.5), (*_LOSSES, faults.sit_out, terminate_rank, stop_early)),
    "a window's later round": (0.2, (0.0,), (*_LOSSES, reset_connection)),
    "catching up": (
        0.7,
        (0.02, 0.05, 0.1, 0.2),
        (*(*_LOSSES, *(reset_connection,) * 4) * 12, *ALL),
    ),
}
