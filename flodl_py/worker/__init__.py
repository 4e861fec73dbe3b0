"""Everything that touches a device: the accelerator and its kernels. Needs torch."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "flodl_py.worker needs PyTorch. Install the `torch` extra: pip install 'flodl-py[torch]'",
        name="torch",
    ) from None
