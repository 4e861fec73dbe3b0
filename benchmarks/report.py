"""Figures beside their targets, as a Markdown table."""


class Table:
    def __init__(self, *columns: str) -> None:
        self.missed = False
        print("\n| " + " | ".join([*columns, "Met"]) + " |")
        print("|" + "---|" * (len(columns) + 1), flush=True)

    def row(self, *cells: str, met: bool | None = None) -> None:
        self.missed |= met is False
        verdict = {True: "yes", False: "NO", None: ""}[met]
        print("| " + " | ".join([*cells, verdict]) + " |", flush=True)


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds < 0.01 else f"{seconds * 1e3:.0f} ms"
