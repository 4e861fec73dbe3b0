"""Every bound on what a peer can make us hold. Each is checked before anything is allocated."""

from dataclasses import dataclass

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

MAX_ROUND_BYTES = 64 * GIB  # 17 billion f32 parameters
MAX_TENSORS = 65_536  # the same as flodl's frames
MAX_DIMENSIONS = 64  # numpy's own limit
MAX_RANKS = 4096
MAX_SUBGROUPS = 4096  # that one rank has open
MAX_NOTE_BYTES = 3 * KIB  # every rank's note still fits one message
MAX_SCHEMA_BYTES = 4 * MIB
MAX_MESSAGE_BYTES = 32 * MIB
MAX_PAYLOAD_BYTES = 4 * MIB
MAX_DIRECT_BYTES = 16 * KIB  # of a message that passes between two ranks with no round
MAX_KNOWN_PLANS = 64  # of one group; DDP has a call for each size of bucket
MAX_FEEDBACK_KEYS = 1024
MAX_FEEDBACK_BYTES = 16 * GIB  # of all keys but the last one used
MAX_UNPROVED_CONNECTIONS = 256
MAX_UNVERIFIED_BYTES = 16 * GIB  # four of flodl's largest frames; never over half the memory


@dataclass(frozen=True)
class Sizing:
    """How a payload is cut up. The simulator shrinks these to reach every path with few bytes."""

    block_bytes: int = MIB  # on the socket from a rank, and the chunk of a round on one host
    queue_blocks: int = 4  # that a rank may send ahead of the fold
    eager_bytes: int = 128 * KIB  # up to here, a socket copy is quicker than a turn in the ring
    ring_bytes: int = 12 * MIB  # of the host's fold; it should fit the last-level cache
    lead_bytes: int = 64 * MIB  # by which one rank may run ahead of another, in a fold in place
    chunk_bytes: int = 512 * KIB  # between hosts; divides a block
    min_chunk_bytes: int = 16 * KIB
    stripe_bytes: int = 256 * KIB  # of one slice at a time, in a reduce_scatter
    host_window_bytes: int = 16 * MIB  # fills 1 Gbit/s over a 100 ms round trip
    total_window_bytes: int = 32 * MIB  # of all hosts together, which bounds an owner's memory
    probe_bytes: int = 32 * KIB  # of one piece, when a link's speed is measured
    probe_pieces: int = 256  # in flight to one helper, at most
    brief_bytes: int = 64 * KIB  # a round up to here is bound by latency, and barely loads a link
    fan_out: int = 16  # hosts to which one daemon sends a plan
