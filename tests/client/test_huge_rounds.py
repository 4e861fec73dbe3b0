import psutil
import pytest

from tests.harness.remote import everywhere

GIB = 1 << 30

# Tensors just over 2 GiB, and a round of over 4 GiB. The rows repeat a pattern of prime length,
# so a byte that lands 2^31 or 2^32 from its place shows.
FILL = """
row = np.arange(1_000_003, dtype=np.float32)
tensors = [np.empty((537, len(row)), np.float32) for _ in range(2)]
for index, tensor in enumerate(tensors):
    np.add(row, np.arange(537, dtype=np.float32)[:, None] * (index + 1) + 2 * g.rank, out=tensor)
tensors[0].nbytes, sum(tensor.nbytes for tensor in tensors)
"""
CHECK = """
done = g.average(tensors)
rows = ((tensor[i], i * (index + 1)) for index, tensor in enumerate(tensors) for i in range(537))
done.ranks, all([np.array_equal(values, row + np.float32(offset + 1)) for values, offset in rows])
"""


@pytest.mark.timeout(600)
@pytest.mark.slow
@pytest.mark.parametrize(("ranks_on", "needed_gib"), [([2], 14), ([1, 1], 18)])
def test_a_round_over_4_gib_is_exact_and_nobody_is_taken_for_dead(cluster, ranks_on, needed_gib):
    if psutil.virtual_memory().available < needed_gib * GIB:
        pytest.skip(f"needs {needed_gib} GiB of memory")
    started = cluster(ranks_on)
    ranks = started.remotes()
    for rank in ranks:
        rank.patience_s = 280
    tensor_bytes, round_bytes = everywhere(ranks, FILL)[0]
    assert tensor_bytes > 2 * GIB
    assert round_bytes > 4 * GIB
    assert everywhere(ranks, CHECK) == [[[0, 1], True]] * 2
    assert not started.controller.events("retrying the round")
