"""What an epoch of a loader is made of."""

from msgspec import Struct


class Sampling(Struct, frozen=True):
    """What the ranks of a run must agree on. Stored in checkpoints."""

    kind: str
    size: int | None = None  # samples in an epoch
    digest: int = 0  # of the indices or the weights, where the sampler lists them
    population: int | None = None  # that a random sampler draws from
    replacement: bool = False

    def as_told_by(self, other: "Sampling") -> "Sampling":
        """Without what `other` lacks, if it is from a checkpoint that has no population."""
        is_older = other.population is None and self.population is not None
        return Sampling(self.kind, self.size) if is_older else self

    def __str__(self) -> str:
        if self.size is None:
            return "an iterable dataset"
        which = f" (digest {self.digest:016x})" if self.digest else ""
        among = "" if self.population in (None, self.size) else f" out of {self.population}"
        again = " with replacement" if self.replacement else ""
        return f"{self.size} samples an epoch{among}{which} in {self.kind} order{again}"
