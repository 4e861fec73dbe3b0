"""A TCP proxy on loopback that can record, alter, hold back and cut what passes through it."""

import contextlib
import socket
import struct
import threading


def split_address(address):
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


class Direction:
    def __init__(self):
        self.seen = bytearray()
        self.recording = True
        self.flowing = threading.Event()
        self.flowing.set()
        self.tripped = threading.Event()
        self._trap = None

    def hold(self):
        """As a dead link does: nothing is lost, and nothing is told."""
        self.flowing.clear()

    def release(self):
        self.flowing.set()

    def after(self, count, action):
        """Once `count` more bytes have passed, replace the rest of that read by `action(rest)`."""
        self.tripped.clear()
        self._trap = (len(self.seen) + count, action)

    def hold_after(self, count):
        self.after(count, lambda rest: self.hold() or rest)

    def flip_a_bit_after(self, count):
        self.after(count, lambda rest: bytes([rest[0] ^ 1]) + rest[1:])

    def carry(self, data, target):
        start = len(self.seen)
        if self.recording:
            self.seen += data
        if self._trap and self._trap[0] < len(self.seen):
            (position, action), self._trap = self._trap, None
            cut = max(position - start, 0)
            target.sendall(data[:cut])
            data = action(data[cut:])
            self.tripped.set()
        self.flowing.wait()
        target.sendall(data)


class Proxy:
    def __init__(self, target):
        self.up, self.down = Direction(), Direction()
        self._target = target and split_address(target)  # without one, it hangs up on all
        self._is_aimed = threading.Event()
        self._is_aimed.set()
        self._sockets = []
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def hold_until_aimed(self):
        """For a target with no port yet. A caller that was hung up on would back off for long."""
        self._is_aimed.clear()

    def aim_at(self, target):
        self._target = target and split_address(target)
        self._is_aimed.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._server.accept()
                self._is_aimed.wait()
                try:
                    if not self._target:
                        raise ConnectionRefusedError
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self._sockets += [near, far]
                for pump in ((near, far, self.up), (far, near, self.down)):
                    pump[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=pump, daemon=True).start()

    def _pump(self, source, target, direction):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                direction.carry(data, target)
        direction.flowing.wait()
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def cut(self):
        """End every connection so far."""
        for sock in list(self._sockets):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def reset(self):
        """End every connection so far with a reset, which a close with no linger sends."""
        sockets, self._sockets = self._sockets, []
        for sock in sockets:
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                with socket.socket(fileno=sock.detach()) as ours:  # so no pump sends a FIN
                    ours.shutdown(socket.SHUT_RD)  # which wakes the pump that reads it

    def close(self):
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self.aim_at(None)
        self.cut()
        self.up.release()
        self.down.release()
        for sock in self._sockets:
            sock.close()
