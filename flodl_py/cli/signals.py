"""The first signal asks for an orderly stop, and a second one forces the exit."""

import asyncio
import os
import signal


def stop_signal(*numbers: signal.Signals) -> asyncio.Future[int]:
    """Resolves to the number of the first SIGTERM, SIGINT or other named signal."""
    loop = asyncio.get_running_loop()
    received: asyncio.Future[int] = loop.create_future()

    def handle(number: int) -> None:
        if received.done():
            os._exit(128 + number)
        received.set_result(number)

    for number in (signal.SIGTERM, signal.SIGINT, *numbers):
        loop.add_signal_handler(number, handle, number)
    return received
