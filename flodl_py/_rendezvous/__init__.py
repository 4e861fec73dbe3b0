"""How a rank finds its relay, or starts one under torchrun or Slurm. It loads no torch."""
