"""Coroutines in virtual time, which stop while their process is frozen and end with it."""

from flodl_py.errors import FlodlError


class Future:
    def __init__(self):
        self.is_done = False
        self._callbacks = []

    def settle(self, result=None, error=None):
        if not self.is_done:
            self.is_done, self._result, self._error = True, result, error
            for callback in self._callbacks:
                callback()

    def __await__(self):
        if not self.is_done:
            yield self._callbacks
        if self._error:
            raise self._error
        return self._result


def spawn(process, coroutine):
    """Runs it up to its first wait. Any but the product's own errors ends the whole simulation."""
    future = Future()

    def step():
        try:
            coroutine.send(None).append(lambda: process.run(step))
        except StopIteration as end:
            future.settle(end.value)
        except FlodlError as error:
            future.settle(error=error)

    step()
    return future


def sleep(process, seconds):
    future = Future()
    process.later(seconds, future.settle)
    return future
