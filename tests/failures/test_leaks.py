import psutil

from tests.harness.remote import everywhere

# Every other round is aborted halfway, and run again without the rank that had the NaN.
ROUNDS = """
for number in range(150):
    x = np.ones(500_000, np.float32)
    x[300_000] = np.nan if number % 2 and number % 3 == g.rank else 1
    assert len(g.average([x]).rejected) == number % 2 and (x == 1).all()
"""


def test_memory_threads_and_descriptors_level_off_in_every_role(cluster):
    started = cluster([2, 1], scale=4)
    ranks = started.remotes()
    processes = [psutil.Process(p.pid) for p in (started.controller, *started.relays, *ranks)]

    def usage():
        everywhere(ranks, ROUNDS)
        return [(p.memory_info().rss, p.num_threads(), p.num_fds()) for p in processes]

    for before, after in zip(usage(), usage(), strict=True):
        assert after[0] < before[0] + (40 << 20)  # one leaked payload a retry would be 150 MB
        assert after[1] <= before[1]
        assert after[2] <= before[2] + 2  # a segment that was just replaced
    assert len(started.controller.events("retrying the round")) >= 140
