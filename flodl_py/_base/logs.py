"""Structured logs on stderr, without touching the host program's own structlog settings."""

import logging
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeAlias, cast

from flodl_py._base.variables import choice

if TYPE_CHECKING:
    from structlog.typing import EventDict, FilteringBoundLogger, Processor

Logger: TypeAlias = "FilteringBoundLogger"
Tap: TypeAlias = Callable[[str, str, Mapping[str, object]], None]  # the level, event and fields

_LEVELS = ("debug", "info", "warning", "error")
_FORMATS = ("console", "json")


def log_level() -> int:
    return logging.getLevelNamesMapping()[choice("FLODL_LOG_LEVEL", _LEVELS, "info").upper()]


def get_logger(component: str, tap: Tap | None = None) -> Logger:
    """`tap` is given everything from `info` up, whatever the level of the log."""
    import structlog  # most ranks never log, so they skip its import time

    level = log_level()

    def pass_to_tap(_: object, method: str, record: "EventDict") -> "EventDict":
        if tap and method != "debug":
            own = ("event", "component", "exc_info")
            tap(method, record["event"], {k: v for k, v in record.items() if k not in own})
        if logging.getLevelNamesMapping()[method.upper()] < level:
            raise structlog.DropEvent
        return record

    renderers: list[Processor]
    if choice("FLODL_LOG_FORMAT", _FORMATS, "console") == "json":
        renderers = [
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ]
    else:
        renderers = [
            structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(),
                sort_keys=False,
                repr_native_str=True,  # a peer's text cannot forge a line or drive the terminal
                exception_formatter=structlog.dev.plain_traceback,  # locals could hold the salt
            ),
        ]
    logger = structlog.wrap_logger(
        structlog.WriteLogger(sys.stderr),
        processors=[pass_to_tap, structlog.processors.add_log_level, *renderers],
        wrapper_class=structlog.make_filtering_bound_logger(min(level, logging.INFO)),
    )
    return cast("FilteringBoundLogger", logger.bind(component=component))
