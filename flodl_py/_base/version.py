"""The installed release."""

from functools import cache


@cache
def installed_version() -> str:
    from importlib import metadata  # slow to import, and seldom needed

    try:
        return metadata.version("flodl-py")
    except metadata.PackageNotFoundError:  # run from a checkout
        return "unknown"
