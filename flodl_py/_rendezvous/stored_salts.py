"""The salts of the controllers that this user has joined or started, in their config folder.

Each is a file that is named after an address. A controller has several names, so one salt may be
in several files, and the newest file among an address's names counts.
"""

import contextlib
import errno
import os
import socket
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from flodl_py._base.salt import Salt, find_salt, read_salt, write_salt
from flodl_py._base.variables import variable
from flodl_py._net.address import Address
from flodl_py._rendezvous.routes import is_here
from flodl_py.errors import ConfigError


def salt_for(controller: Address, configured_file: Path | None = None) -> Salt:
    """The one that the environment or a config file gives, else the stored one."""
    if salt := find_salt(configured_file) or _stored(controller):
        return salt
    raise ConfigError(
        f"No salt is set, and none is stored for {controller}. Start the controller, run `flodl "
        "invite` on its machine as the same user, and paste that line on each other machine. Or "
        "put the salt in FLODL_SALT, or name a file that holds it in FLODL_SALT_FILE."
    )


def store_salt(controller: Address, salt: Salt, aliases: Iterable[Address] = ()) -> Path:
    """An alias may lead to it from another network. One with another controller's salt keeps it."""
    paths = _paths(controller)
    with _writing():
        outdated = {path.read_bytes() for path in paths if path.exists()}
        others = (_path(*alias) for alias in aliases)
        paths += [path for path in others if not path.exists() or path.read_bytes() in outdated]
        for path in paths:
            write_salt(path, salt)
    return paths[0]


def store_own_salt(port: int, salt: Salt) -> None:
    """For a controller on this machine, which commands here may name by any of its addresses."""
    with _writing():
        write_salt(_path(socket.gethostname(), port), salt)


def check_writable() -> None:
    with _writing():
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=_folder()).close()


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        if not _folder().is_absolute():  # or the secret would land in the working directory
            raise OSError(errno.ENOENT, "that is not an absolute path")
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot store the salt in {_folder()}: {error.strerror}. Set XDG_CONFIG_HOME to a "
            "folder that you can write to."
        ) from None


def _stored(controller: Address) -> Salt | None:
    ages = {}
    for path in _paths(controller) if os.access(_folder(), os.X_OK) else ():
        with contextlib.suppress(OSError):
            ages[path] = path.stat().st_mtime_ns
    advice = "Paste a new line from `flodl invite`, or restart the controller if it is here."
    return read_salt(max(ages, key=ages.__getitem__), advice) if ages else None


def _paths(controller: Address) -> list[Path]:
    hosts = [controller.host]
    with contextlib.suppress(OSError):
        found = socket.getaddrinfo(*controller, type=socket.SOCK_STREAM)
        hosts += [str(where[0]) for *_, where in found]
        hosts += [socket.gethostname()] * is_here(controller.host)
    return [_path(host, controller.port) for host in dict.fromkeys(hosts)]


def _path(host: str, port: int) -> Path:
    return _folder() / f"{quote(os.fsencode(host.lower()), safe='')}-{port}"


def _folder() -> Path:
    # Path.home() raises for a container's user who has no home.
    home = variable("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    return Path(home) / "flodl" / "salts"
