"""How a rank finds its relay, or starts one under torchrun or Slurm. It loads no torch."""

from flodl_py._rendezvous.detection import detect

__all__ = ["detect"]
