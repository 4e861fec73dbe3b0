"""`env://` under `flodl run`, which sets no MASTER_ADDR."""

from collections.abc import Iterator
from typing import NoReturn
from urllib.parse import parse_qsl, urlparse

from torch._C._distributed_c10d import Store

from flodl_py._base.variables import variable
from flodl_py.errors import ConfigError


class _NoStore(Store):
    """A store of this process alone would make gloo or NCCL wait for peers that never come."""

    def _refuse(self, *_: object) -> NoReturn:
        raise ConfigError(
            "This needs torch's store, but MASTER_ADDR is not set, and only the flodl backend can "
            "do without one. Set MASTER_ADDR and MASTER_PORT."
        )

    set = get = add = wait = check = compare_set = delete_key = num_keys = _refuse  # type: ignore[assignment]

    def clone(self) -> Store:
        return self


_NO_STORE = _NoStore()  # C++ does not keep the Python half of a store alive


def meet_without_a_store(url: str) -> Iterator[tuple[Store, int, int]]:
    given = dict(parse_qsl(urlparse(url).query))
    yield _NO_STORE, _number("rank", given), _number("world_size", given)


def _number(name: str, given: dict[str, str]) -> int:
    text = given.get(name) or variable(name.upper())
    if not text.isdecimal():
        raise ConfigError(
            f"{name.upper()} must be a whole number, but is {text!r}. Set it, or pass {name}= to "
            "init_process_group."
        )
    return int(text)
