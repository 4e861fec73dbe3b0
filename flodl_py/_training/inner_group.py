"""`join(inner_group=)`: which kind of group it is, and this process's part in it."""

from flodl_py._localsgd.spec import TrainingOptions
from flodl_py._training.ddp_channel import DdpChannel
from flodl_py._training.ddp_group import Follower, MemberObjects, Primary
from flodl_py._training.fsdp_group import ShardedFollower, ShardedObjects, ShardedPrimary
from flodl_py._training.fsdp_layout import fsdp_modules
from flodl_py._training.metrics import Metrics
from flodl_py._training.user_objects import Given
from flodl_py.worker._shards import is_sharded


def join_as_group(
    group: object, given: Given, options: TrainingOptions, metrics: Metrics
) -> Primary | Follower:
    channel = DdpChannel(group)
    has_shards = fsdp_modules(given.model) or any(map(is_sharded, given.model.parameters()))
    objects = (ShardedObjects if has_shards else MemberObjects)(given, options, channel)
    if channel.is_primary:
        return (ShardedPrimary if has_shards else Primary)(objects, options, metrics)
    return (ShardedFollower if has_shards else Follower)(objects)
