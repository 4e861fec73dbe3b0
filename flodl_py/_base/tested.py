"""The frameworks' releases that the tests run with. `pyproject.toml` has the same bounds."""

from functools import cache

from flodl_py._base.logs import get_logger

# We drive private members of these, which any minor release may change.
TESTED = {
    "accelerate": "1.16",
    "lightning": "2.6",
    "peft": "0.22",
    "transformers": "5.27",
    "trl": "1.20",
}


@cache  # so that it warns once
def warn_if_untested(name: str, version: str) -> None:
    if version.split(".")[:2] != TESTED[name].split("."):
        get_logger("training").warning(
            "this release of a framework is untested, and may train wrongly",
            framework=name,
            installed=version,
            fix=f'pip install "{name}=={TESTED[name]}.*"',
        )
