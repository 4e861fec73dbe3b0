"""A callback that makes a Hugging Face `Trainer` one rank of a run.

Import it before building `TrainingArguments`, which would otherwise start DDP.
"""

try:
    import accelerate  # type: ignore[import-untyped]  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f'flodl_py.huggingface needs {error.name}. Run `pip install "flodl-py[huggingface]"`.'
    ) from error

from flodl_py.huggingface import _devices
from flodl_py.huggingface._callback import FlodlCallback

__all__ = ["FlodlCallback"]

_devices.keep_ranks_apart()
_devices.require(FlodlCallback)
