"""The little that a program does to tensors itself. torch is touched only if they are torch's."""

from collections.abc import Sequence

import numpy as np

from flodl_py._client.tensors import Tensor, is_torch
from flodl_py._reduce.dtypes import BY_NAME, NAMES
from flodl_py._reduce.layout import Spec
from flodl_py.errors import ConfigError


def checked_spec(name: str, tensor: Tensor, *, written: bool) -> Spec:
    """Refuses up front whatever a collective would refuse on this rank alone."""
    subject = f"Buffer {name!r}"
    if is_torch(tensor):
        from flodl_py.worker._staging import check_tensor

        try:
            check_tensor(0, tensor, in_place=written)
        except ConfigError as error:
            raise ConfigError(str(error).replace("Tensor 0", subject, 1)) from None
        return Spec(BY_NAME[str(tensor.dtype).removeprefix("torch.")], tuple(tensor.shape))
    if not isinstance(tensor, np.ndarray | np.generic):
        raise ConfigError(
            f"{subject} must be a numpy array or a torch tensor, not {type(tensor).__name__}."
        )
    dtype = tensor.dtype if tensor.dtype.isnative else tensor.dtype.newbyteorder("=")
    if dtype not in NAMES:
        raise ConfigError(f"{subject} has dtype {tensor.dtype}, which a round cannot carry.")
    if written and not tensor.flags.writeable:
        raise ConfigError(f"{subject} is read-only, but a result goes into it. Pass a copy.")
    return Spec(dtype, tensor.shape)


def duplicate(tensor: Tensor) -> Tensor:
    return tensor.detach().clone() if is_torch(tensor) else tensor.copy()


def fill(target: Tensor, parts: Sequence[Tensor]) -> None:
    """Write the elements of `parts` into `target`, in C order. They may overlap it."""
    if not is_torch(target):
        source = np.asarray(parts[0]) if len(parts) == 1 else np.stack(parts)
        np.copyto(target, source.reshape(target.shape))
        return
    import torch

    with torch.inference_mode():  # also writes to parameters, and to tensors made in this mode
        shared = parts[0].untyped_storage().data_ptr() == target.untyped_storage().data_ptr()
        joined = parts[0] if len(parts) == 1 and not shared else torch.stack(list(parts))
        target.copy_(joined.reshape(target.shape))
