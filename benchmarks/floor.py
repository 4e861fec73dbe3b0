"""What the socket transport's authentication and socket copies cost with nothing else.

Each of four processes signs and sends a payload in 1 MiB blocks. A hub verifies each block, and
signs and sends one back, which is verified too. The hub has a thread each, to use all cores.
"""

import multiprocessing
import socket
import statistics
import threading
import time
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

BLOCK_BYTES = 1 << 20
_CIPHER, _NONCE = AESGCM(bytes(16)), bytes(12)
_TAG_BYTES = 16


def _send(sock: socket.socket, block: memoryview) -> None:
    sock.sendall(block)
    sock.sendall(_CIPHER.encrypt(_NONCE, b"", block))


def _receive(sock: socket.socket, record: memoryview) -> None:
    sock.recv_into(record, len(record), socket.MSG_WAITALL)
    _CIPHER.decrypt(_NONCE, record[-_TAG_BYTES:], record[:-_TAG_BYTES])


def _echo(sock: socket.socket, blocks: int) -> None:
    record = memoryview(bytearray(BLOCK_BYTES + _TAG_BYTES))
    with sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(blocks):
            _receive(sock, record)
            _send(sock, record[:-_TAG_BYTES])


def _rank(
    port: int, nbytes: int, rounds: int, barrier: Barrier, results: "SimpleQueue[list[float]]"
) -> None:
    payload = memoryview(bytearray(b"\1") * nbytes)
    record = memoryview(bytearray(BLOCK_BYTES + _TAG_BYTES))
    seconds = []
    with socket.create_connection(("127.0.0.1", port)) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(rounds):
            barrier.wait()
            started = time.perf_counter()
            for start in range(0, nbytes, BLOCK_BYTES):
                _send(sock, payload[start : start + BLOCK_BYTES])
                _receive(sock, record)
            seconds.append(time.perf_counter() - started)
    results.put(seconds)


def floor_seconds(ranks: int, nbytes: int, rounds: int) -> float:
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(ranks), context.SimpleQueue()
    with socket.create_server(("127.0.0.1", 0)) as server:
        arguments = (server.getsockname()[1], nbytes, rounds, barrier, results)
        processes = [context.Process(target=_rank, args=arguments) for _ in range(ranks)]
        for process in processes:
            process.start()
        for _ in range(ranks):
            blocks = rounds * nbytes // BLOCK_BYTES
            threading.Thread(target=_echo, args=(server.accept()[0], blocks), daemon=True).start()
    timed = [results.get() for _ in processes]
    for process in processes:
        process.join()
    return statistics.median(map(max, zip(*timed, strict=True)))
