"""Where `flodl_py.testing` makes a rank fail. A group on a real cluster is never armed."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Point: TypeAlias = Literal["start", "reserve", "chunk", "send", "receive"]


@dataclass
class _Fault:
    point: Point
    error: Exception
    passes_left: int


class FaultInjector:
    def __init__(self) -> None:
        self._faults: list[_Fault] = []

    def arm(self, point: Point, error: Exception, skip: int) -> None:
        self._faults.append(_Fault(point, error, skip))

    def is_armed(self, point: Point) -> bool:
        return any(fault.point == point for fault in self._faults)

    def check(self, point: Point) -> None:
        """Raises a fault that is due, once."""
        here = [fault for fault in self._faults if fault.point == point]
        for fault in here:
            fault.passes_left -= 1
        for fault in here:
            if fault.passes_left < 0:
                self._faults.remove(fault)
                raise fault.error
