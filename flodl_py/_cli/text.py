"""Words and numbers for a terminal."""


def printable(text: str) -> str:
    """Someone else's text can then neither forge a line nor drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def figure(value: float) -> str:
    """To three digits, with no exponent where it is large."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds < 1e-3:  # the event loop's clock is no finer
        return "under 1 ms"
    if seconds < 1:
        return f"{figure(seconds * 1e3)} ms"
    return f"{figure(seconds)} s" if seconds < 180 else f"{figure(seconds / 60)} min"
