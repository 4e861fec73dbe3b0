"""Passes a child's output on a line at a time, with a prefix that says whose it is."""

import contextlib
import os
import re
import select
import threading
from collections.abc import Callable, Iterator
from typing import IO

_LINE = re.compile(rb"([^\r\n]*)(\r\n|\n|\r)")
_MAX_LINE_BYTES = 1 << 20
_MAX_PIPE_BYTES = 1 << 20  # so one read empties a pipe
_POLL_MS = 200
_ERASE_LINE = b"\x1b[K"
_lock = threading.Lock()  # stdout and stderr are often one terminal


def forward(
    source: IO[bytes],
    target: int,
    prefix: bytes,
    exited: threading.Event,
    on_line: Callable[[bytes], None] | None = None,
) -> None:
    """A progress bar redraws on a terminal, and gives lines in a file."""
    terminal = os.isatty(target)
    pending = b""
    drawn = b""  # the last line, if it ended in a carriage return

    def render(line: re.Match[bytes]) -> bytes:
        nonlocal drawn
        text, redraws = line[1], line[2] == b"\r"
        if on_line and text.strip():
            on_line(text)
        if not text and redraws:
            return b""
        if not text and drawn:  # the newline that keeps a bar's last state
            drawn = b""
            return b"\n" if terminal else b""
        drawn = text if redraws else b""
        if terminal:
            return prefix + text + _ERASE_LINE + (b"\r" if redraws else b"\n")
        return prefix + text + b"\n"

    with source:
        for data in _reads(source.fileno(), exited):
            pending += data
            end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
            if not end and len(pending) >= _MAX_LINE_BYTES:
                pending += b"\n"
                end = len(pending)
            _write(target, b"".join(map(render, _LINE.finditer(pending, 0, end))))
            pending = pending[end:]
    if pending:
        _write(target, prefix + pending + b"\n")


def _reads(source: int, exited: threading.Event) -> Iterator[bytes]:
    """All that the child wrote and no more, since a stray process may hold the pipe open."""
    poll = select.poll()
    poll.register(source, select.POLLIN)
    last = False
    while not last:
        last = exited.is_set()
        if poll.poll(0 if last else _POLL_MS):
            if not (data := os.read(source, _MAX_PIPE_BYTES)):
                return
            yield data


def _write(target: int, data: bytes) -> None:
    with _lock, contextlib.suppress(OSError):  # a reader that has gone is no reason to stop a run
        while data:
            data = data[os.write(target, data) :]
