"""One thread that enforces torch's timeouts, which limit a whole call and not just silence."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(eq=False)
class Alarm:
    at: float
    ring: Callable[[], None]


class Watchdog:
    def __init__(self) -> None:
        self._alarms: set[Alarm] = set()
        self._changed = threading.Condition()
        self._wake_at = math.inf  # a cancelled alarm leaves this alone, so most calls wake nobody
        self._stopped = False
        self._thread = threading.Thread(target=self._watch, name="flodl timeouts", daemon=True)
        self._thread.start()

    def set(self, seconds: float, ring: Callable[[], None]) -> Alarm:
        alarm = Alarm(time.monotonic() + seconds, ring)
        with self._changed:
            self._alarms.add(alarm)
            if alarm.at < self._wake_at:
                self._wake_at = alarm.at
                self._changed.notify()
        return alarm

    def cancel(self, alarm: Alarm) -> None:
        with self._changed:
            self._alarms.discard(alarm)
            alarm.ring = lambda: None  # it may refer to whoever holds the alarm, and to tensors

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _watch(self) -> None:
        while True:
            with self._changed:
                while not self._stopped and (left := self._wake_at - time.monotonic()) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
                if self._stopped:
                    return
                due = {alarm for alarm in self._alarms if alarm.at <= self._wake_at}
                self._alarms -= due
                self._wake_at = min((alarm.at for alarm in self._alarms), default=math.inf)
            while due:
                due.pop().ring()
