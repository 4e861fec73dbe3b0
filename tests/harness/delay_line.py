"""`python -m tests.harness.delay_line TAP TAP SECONDS` carries frames both ways, each that late.

Not every kernel has netem, and VDE's wirefilter drops or queues packets at 200 Mbit/s. This keeps
TCP's large segments whole, so it costs almost no CPU. It ends when its stdin closes.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0  # these are from linux/if_tun.h
_TAP_WITH_OFFLOAD_HEADER = 0x0002 | 0x1000 | 0x4000
_CHECKSUMS_AND_SEGMENTS = 0x01 | 0x02 | 0x04


def attach(name):
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH", name.encode(), _TAP_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(tap, _TUNSETOFFLOAD, _CHECKSUMS_AND_SEGMENTS)
    return tap


def carry(one, other, delay_s):
    across, waiting = {one: other, other: one}, deque()
    while True:
        pause_s = max(waiting[0][0] - time.monotonic(), 0) if waiting else None
        for ready in select.select([0, one, other], [], [], pause_s)[0]:
            if ready not in across:
                return
            waiting.append((time.monotonic() + delay_s, across[ready], os.read(ready, 1 << 17)))
        while waiting and waiting[0][0] <= time.monotonic():
            os.write(*waiting.popleft()[1:])


if __name__ == "__main__":
    taps = [attach(name) for name in sys.argv[1:3]]
    print("attached", flush=True)
    carry(*taps, float(sys.argv[3]))
