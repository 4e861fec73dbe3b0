"""Makes a `lightning.Trainer` one rank of a run: `Trainer(callbacks=[FlodlCallback()])`."""

from flodl_py.lightning._callback import FlodlCallback

__all__ = ["FlodlCallback"]
