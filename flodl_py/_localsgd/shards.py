"""The shards of a stream: who holds each, and how far it has been read."""

from msgspec import Struct


class StreamReport(Struct, frozen=True):
    """How far a rank has read the shards that it holds."""


class Shards(Struct):
    """Part of the ledger, and stored in checkpoints."""
