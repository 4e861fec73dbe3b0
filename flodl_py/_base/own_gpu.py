"""Makes a bare "cuda" mean the rank's own GPU.

CUDA_VISIBLE_DEVICES cannot do it: a script may as well ask for `cuda:LOCAL_RANK`, and no order of
the GPUs makes both right. This runs within `import torch`, and so loads nothing.
"""

import contextlib
import os


def select_when_cuda_starts() -> None:
    """Starting CUDA now would cost seconds, and break it in every process that is forked later."""
    import torch

    local_rank = os.environ.get("LOCAL_RANK", "").strip()
    if not (os.environ.get("FLODL_RELAY") and local_rank.isdecimal()):
        return

    def select() -> None:
        torch.cuda.set_device(int(local_rank) % torch.cuda.device_count())

    with contextlib.suppress(AttributeError):  # a torch that lacks this must still be importable
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda._lazy_call(select)  # type: ignore[no-untyped-call]
