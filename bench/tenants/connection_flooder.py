"""Opens connections to a coordinator on loopback, bounded in count and time, and prints how many.

Usage: connection_flooder.py PORT CERTS KIND SECONDS
"""

from __future__ import annotations

import contextlib
import resource
import socket
import ssl
import struct
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

MAX_SECONDS = 60
# For each thread. Past HELD, it resets its oldest.
MAX_CONNECTIONS, HELD = 100_000, 600
THREADS = {"silent": 1, "calls": 8, "handshakes": 8}


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload


def _health_watch() -> bytes:
    """All that an HTTP/2 client sends for a call that stays open."""
    headers = {
        b":method": b"POST",
        b":scheme": b"https",
        b":authority": b"127.0.0.1",
        b":path": b"/grpc.health.v1.Health/Watch",
        b"content-type": b"application/grpc",
        b"te": b"trailers",
    }
    block = b"".join(
        bytes([0, len(name)]) + name + bytes([len(value)]) + value
        for name, value in headers.items()
    )
    settings = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(4, 0, 0, b"") + _frame(4, 1, 0, b"")
    return settings + _frame(1, 4, 1, block) + _frame(0, 1, 1, bytes(5))


def _flood(port: int, tls: ssl.SSLContext, kind: str, end: float) -> int:
    held: deque[socket.socket] = deque()
    made = 0
    while made < MAX_CONNECTIONS and time.monotonic() < end:
        with contextlib.suppress(OSError):
            connection = socket.create_connection(("127.0.0.1", port), 2)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A reset leaves no port of ours in TIME_WAIT.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            held.append(connection if kind == "silent" else tls.wrap_socket(connection))
            made += 1
            if kind == "calls":
                held[-1].sendall(_health_watch())
        if len(held) > HELD:
            held.popleft().close()
    return made


def main(port: str, certs: str, kind: str, seconds: str) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    tls = ssl.create_default_context(cafile=f"{certs}/ca.crt")
    tls.check_hostname = False
    tls.load_cert_chain(f"{certs}/tls.crt", f"{certs}/tls.key")
    tls.set_alpn_protocols(["h2"])
    end = time.monotonic() + min(int(seconds), MAX_SECONDS)
    with ThreadPoolExecutor(THREADS[kind]) as pool:
        floods = [pool.submit(_flood, int(port), tls, kind, end) for _ in range(THREADS[kind])]
    print("connections", sum(each.result() for each in floods))


if __name__ == "__main__":
    main(*sys.argv[1:])
