"""Running the sans-I/O parsers on bytes at hand."""

from flodl_py._protocol.parsing import Feeder, read


class Parsed:
    """Feeds one parser. `done` turns true, and `value` is set, when it returns."""

    def __init__(self, parser):
        self.done = False
        self.value = None
        self.feed = Feeder(self._run(parser)).feed

    def _run(self, parser):
        self.value = yield from parser
        self.done = True
        while True:
            yield from read(1)


def mutations(data, rng, count):
    """Copies of `data` with bytes flipped, overwritten, dropped, added or cut off."""
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(rng.choice((1, 1, 2, 5))):
            at = rng.randrange(max(len(mutant), 1))
            span = slice(at, at + rng.choice((1, 1, 4, 8)))
            mutant[span] = rng.choice(
                [
                    bytes(byte ^ 1 << rng.randrange(8) for byte in mutant[span]),
                    b"\xff" * len(mutant[span]),
                    bytes(len(mutant[span])),
                    rng.randbytes(rng.randrange(9)),
                ]
            )
        if rng.random() < 0.1:
            del mutant[rng.randrange(len(mutant) + 1) :]
        yield bytes(mutant)
