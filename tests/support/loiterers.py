"""Clients that connect to one of our servers on loopback, never finish, and stay."""

import asyncio
import re
import resource
import socket
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from tests.support.waiting import PATIENCE

MIB = 1 << 20


def _unfinished_body(method, path):
    return f"{method} {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {8 * MIB}\r\n\r\n".encode() + bytes(MIB)


def habits(route):
    """For each: whether it finishes the TLS handshake, and what it sends. `route` takes a POST."""
    return {
        "handshake": (False, b"\x16\x03\x01\x40\x00\x01\x01\x00\x00" + bytes(16000)),
        "idle": (True, b""),
        "headers": (True, b"GET /healthz HTTP/1.1\r\n" + b"X-Filler: %s\r\n" % (b"x" * 8000) * 100),
        "probe body": (True, _unfinished_body("GET", "/healthz")),
        "no token": (True, _unfinished_body("POST", route)),
    }


@asynccontextmanager
async def loitering(port, trust, kinds, count=1000):
    """`count` connections, which take turns at the `kinds` of `habits`."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def connect():
        for number in range(count):
            secured, data = kinds[number % len(kinds)]
            client = sockets.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
            if secured:
                client = sockets.enter_context(trust.wrap_socket(client, server_hostname="localhost"))
            client.setblocking(False)
            with suppress(OSError):  # The server has stopped reading, or has closed the connection.
                client.sendall(data)

    with ExitStack() as sockets:
        await asyncio.to_thread(connect)
        yield


def peak_mib(process):
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024
