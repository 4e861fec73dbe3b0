"""The lines of the controller's log as sentences. Their names stay, since programs read those."""

from collections.abc import Mapping

from flodl_py._base.text import figure

_SENTENCES = {
    "serving the status": "The controller started.",
    "relay connected": "Host {host} connected.",
    "relay reconnected": "Host {host} connected again.",
    "relay gone": "Host {host} {why}.",
    "relay stands by": "Host {host} stands by, to replace the controller if that is lost.",
    "waiting for a standby's checkpoint": "Ranks wait for the checkpoint of {run} on {hosts}.",
    "took over": "Host {host} took over as the controller.",
    "waiting for a majority": "Too few hosts are in touch, so the run stands still.",
    "a majority is back": "Enough hosts are in touch again, and the run goes on.",
    "link measured": "The link of {host} carries {mbit_per_s} Mbit/s.",
    "waiting for the run to form": "Waiting for more ranks: {joined} of {needed} have joined.",
    "run formed": "The run started with {noun} {ranks}.",
    "run resumed": "The controller took up the run again, with {noun} {ranks}.",
    "run ended": "The last rank is gone.",
    "run finished": "The training finished.",
    "run stopped": "The training stopped before its end.",
    "run failed": "The training failed. {why}",
    "rank waits for admit()": "A rank waits to be let in.",
    "rank waits to join": "A rank waits to join, at the end of this window.",
    "rank admitted": "Rank {rank} joined.",
    "rank refused": "A rank was turned away: {why}",
    "rank left": "Rank {rank} on {host} left.",
    "rank lost": "Rank {rank} on {host} was lost: {why}.",
    "rank is stopped": "The process of rank {rank} on {host} is frozen.",
    "rank raised an error": "Rank {rank} failed: {why}",
    "window rejected": "A window of rank {rank} was rejected: {why}.",
    "waiting for late ranks": "The others have waited {seconds} s for {noun} {ranks}.",
    "retrying the round": "Round {round} is done again, because {why}.",
    "round failed": "Round {round} failed: {why}",
    "draining": "The ranks on {host} were asked to leave.",
    "checkpoint stored": "A checkpoint was stored.",
    "checkpoint set aside": "This training's checkpoint was set aside. {why}",
    "cannot store the checkpoint": "A checkpoint could not be stored: {why}",
    "cannot store the state; a restart would end the run": (
        "The controller cannot store its state, so a restart would end the run: {why}"
    ),
    "the state is stored again": "The controller stores its state again.",
    "cannot read the history": "The earlier curves and events cannot be read: {why}",
    "cannot store the history": "The curves and events cannot be stored: {why}.",
    "invitation accepted": "The machine at {peer} accepted an invitation.",
    "invitation refused": "Refused the invitation code from {peer}.",
    "connection refused": "Refused a connection from {peer}: {reason}",
}
_NAMED = 16


def in_words(event: str, fields: Mapping[str, object]) -> str:
    words = {key: _text(value) for key, value in fields.items() if value != []}
    if event == "route chosen":
        is_star = words.get("route") == "star"
        return f"Hosts exchange data {'through the controller' if is_star else 'directly'}."
    try:
        noun = "ranks" if "," in words.get("ranks", "") else "rank"
        return _SENTENCES[event].format_map(words | {"noun": noun})
    except KeyError:  # it has no sentence, or lacks a field
        details = ", ".join(f"{key.replace('_', ' ')} {text}" for key, text in words.items())
        return event[:1].upper() + event[1:] + (f": {details}" if details else ".")


def _text(value: object) -> str:
    if isinstance(value, list):
        more = f" and {len(value) - _NAMED} more" * (len(value) > _NAMED)
        return ", ".join(map(str, value[:_NAMED])) + more
    return figure(value) if isinstance(value, float) else str(value)
