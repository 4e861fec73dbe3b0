"""What a rank offers to a window: its change since the anchors, and its buffers."""

from dataclasses import dataclass

from flodl_py._reduce.dtypes import Array


def as_real(flat: Array) -> Array:
    return flat.view(flat.real.dtype)


@dataclass
class PseudoGradient:
    """The round's result replaces the values of `means` and `maxima`."""

    means: dict[str, Array]  # a weight's change, or a float buffer's value
    maxima: dict[str, Array]  # an integer or boolean buffer's value
    agreed_maxima: dict[str, Array]  # their anchors
    wanted: frozenset[str]  # what this rank would have the windows send
    moved: float  # the square of the length of the weights' change
    sent: dict[str, Array] | None  # the model's values, if it trains on meanwhile

    def floats(self) -> list[Array]:
        return [as_real(array) for array in self.means.values()]

    def withdraw_maxima(self) -> None:
        """This rank's window does not count, so neither does what its buffers counted."""
        for name, values in self.maxima.items():
            values[:] = self.agreed_maxima[name]


@dataclass(frozen=True)
class Spread:
    """Of the ranks' changes."""

    divergence: float  # their root-mean-square distance from the mean, over the weights' length
    gain: float  # their mean square over the square of their mean, or 0 if that says nothing
