"""Where a rank stands in its queue, from which its loader can tell the batches to come."""

from msgspec import Struct

from flodl_py._localsgd.lease import Lease
from flodl_py._localsgd.ranges import Ranges, part


class Cursor(Struct, frozen=True, array_like=True):
    queue: Ranges = ()
    skip: int = 0  # positions that it has taken
    slices: tuple[int, ...] | None = None  # of the batches to come, if they are divided
    # These are of a stream.
    lease: Lease = Lease()
    batches: int = 0  # that it has taken and not committed
    left_at: Ranges = ()  # the last position of each shard that the epoch before read

    def batch(self, index: int, size: int) -> Ranges | None:
        """The positions of the one `index` ahead, if the rank has it. A slice may be empty."""
        if self.slices is None:
            return part(self.queue, self.skip + index * size, size) or None
        if index >= len(self.slices):
            return None
        return part(self.queue, self.skip + sum(self.slices[:index]), self.slices[index])
