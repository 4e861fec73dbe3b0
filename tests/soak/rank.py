"""A rank of the soak: it checks and reports every round, and comes back after any loss."""

import json
import signal
import time
import zlib

import numpy as np

import flodl_py

PATTERN = (np.arange(3_500_000) % 251).astype(np.float32)
SIZES = (256, 256, 256, 262_144, 262_144, 262_144, len(PATTERN))
WIRES = ("f32", "int8", "f32", "ternary", "f32")
ERRORS = {"f32": 0, "int8": 0.05, "ternary": 0.5}  # as a share of the mean's norm
LOSSES = (flodl_py.EvictedError, flodl_py.ConnectionLostError, flodl_py.DeadlineError)


def run_round(group, number):
    if number % 4 == 0:
        return group.admit(), 0
    pattern, offset = PATTERN[: SIZES[number % len(SIZES)]], number % 97
    mine = pattern * (group.rank + 1) + offset
    values, wire = mine.copy(), WIRES[number % len(WIRES)]
    try:
        done = group.average([values], group.rank + 1, wire, "soak" if wire == "int8" else None)
    except LOSSES:
        assert np.array_equal(values, mine), "a round that failed changed the tensor"
        raise
    # Every term is a small whole number, so f32 has only one right answer.
    weights = [rank + 1 for rank in done.ranks]
    total = pattern * sum(weight**2 for weight in weights) + offset * sum(weights)
    assert done.mass == sum(weights)
    mean = total / sum(weights)
    assert np.linalg.norm(values - mean) <= ERRORS[wire] * np.linalg.norm(mean), "the mean is wrong"
    return done, zlib.crc32(values)


def main():
    asked_to_leave = []
    signal.signal(signal.SIGUSR1, lambda *_: asked_to_leave.append(True))
    print(json.dumps({"event": "started"}), flush=True)
    while True:
        asked_to_leave.clear()
        try:
            with flodl_py.connect() as group:
                run, number = group._session.last.run, group._session.last.number
                while not asked_to_leave:
                    number, began = number + 1, time.monotonic()
                    done, digest = run_round(group, number)
                    assert done.number == number, "a round was skipped or applied twice"
                    report = {"run": run, "number": number, "ranks": done.ranks, "digest": digest}
                    print(json.dumps({"event": "round", "began": began} | report), flush=True)
        except LOSSES:
            continue
        except flodl_py.ConfigError as error:
            # Its last connection is on a host that the controller has not yet given up on.
            assert "already taken" in str(error)
            time.sleep(0.1)


if __name__ == "__main__":
    main()
