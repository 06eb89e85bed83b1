"""An NBD client: the few calls that we need of libnbd, whose Python binding is not on PyPI."""

import ctypes
import os
import select
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import anyio

from cdi_async.images.errors import VddkError

_ALLOCATION = b"base:allocation"
_STATE_ZERO = 2  # A hole without this flag may read as anything.
_LONGEST_QUERY = 1 << 31
_STALL_SECONDS = 600
_POLL_MILLISECONDS = 100  # Between checks for cancellation.

_OnExtents = CFUNCTYPE(c_int, c_void_p, c_char_p, c_uint64, POINTER(c_uint32), c_size_t, POINTER(c_int))


class _Callback(ctypes.Structure):
    _fields_ = (("callback", c_void_p), ("user_data", c_void_p), ("free", c_void_p))


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result, then the arguments after the handle.
    "add_meta_context": (c_int, c_char_p),
    "aio_block_status": (c_int64, c_uint64, c_uint64, _Callback, _Callback, c_uint32),
    "aio_command_completed": (c_int, c_uint64),
    "aio_connect_unix": (c_int, c_char_p),
    "aio_disconnect": (c_int, c_uint32),
    "aio_get_fd": (c_int,),
    "aio_is_connecting": (c_int,),
    "aio_pread": (c_int64, c_void_p, c_size_t, c_uint64, _Callback, c_uint32),
    "close": (None,),
    "get_size": (c_int64,),
    "poll": (c_int, c_int),
}


class NbdError(Exception):
    """libnbd's message. The server's log usually has a better one."""


@cache
def _libnbd() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnbd.so.0")
    except OSError:
        raise VddkError("A vddk source needs the library libnbd, which is not installed. Install libnbd0.") from None
    library.nbd_create.restype, library.nbd_get_error.restype = c_void_p, c_char_p
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"nbd_{name}")
        function.restype, function.argtypes = result, (c_void_p, *arguments)
    return library


class Connection:
    """Commands may overlap. Whichever has waited longest receives the replies to all of them, in a thread."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        self._receiving = anyio.Lock()
        self._lent: dict[int, object] = {}  # What libnbd writes to or calls, kept until the command or handle ends.

    def _call(self, name: str, *arguments: object) -> int:
        result: int = getattr(_libnbd(), f"nbd_{name}")(self._handle, *arguments)
        if result == -1:
            raise NbdError((_libnbd().nbd_get_error() or b"libnbd failed").decode(errors="replace"))
        return result

    def _receive(self, is_done: Callable[[], object]) -> bool:
        """Take in what the server sends, until `is_done` or until it falls silent."""
        while not is_done():
            poller = select.poll()  # libnbd's own would keep the handle locked while it waits.
            poller.register(self._call("aio_get_fd"), select.POLLIN)
            if not self._call("poll", 0) and not poller.poll(_POLL_MILLISECONDS):
                return False
        return True

    async def _until(self, is_done: Callable[[], object]) -> None:
        async with self._receiving:
            deadline = time.monotonic() + _STALL_SECONDS
            while not await anyio.to_thread.run_sync(self._receive, is_done):
                if time.monotonic() > deadline:
                    raise NbdError(f"no answer in {_STALL_SECONDS} s")

    async def _complete(self, cookie: int, lent: object) -> None:
        self._lent[cookie] = lent
        await self._until(lambda: self._call("aio_command_completed", cookie))
        del self._lent[cookie]

    async def connect(self, socket: Path) -> None:
        self._call("add_meta_context", _ALLOCATION)
        self._call("aio_connect_unix", os.fsencode(socket))
        await self._until(lambda: not self._call("aio_is_connecting"))

    @property
    def size(self) -> int:
        return self._call("get_size")

    async def read(self, offset: int, size: int) -> memoryview:
        buffer = bytearray(size)
        pointer = (ctypes.c_char * size).from_buffer(buffer)
        await self._complete(self._call("aio_pread", pointer, size, offset, _Callback(), 0), pointer)
        return memoryview(buffer)

    async def allocation(self, offset: int, size: int) -> list[tuple[int, bool]]:
        """The lengths of the runs from `offset` on, and whether each is zeros. They may cover more or less."""
        runs: list[tuple[int, bool]] = []

        @_OnExtents  # type: ignore[untyped-decorator]
        def collect(_data: int, context: bytes, _offset: int, entries: Any, count: int, _error: object) -> int:
            if context == _ALLOCATION:
                runs.extend((entries[at], bool(entries[at + 1] & _STATE_ZERO)) for at in range(0, count, 2))
            return 0

        callback = _Callback(ctypes.cast(collect, c_void_p))
        cookie = self._call("aio_block_status", min(size, _LONGEST_QUERY), offset, callback, _Callback(), 0)
        await self._complete(cookie, collect)
        if not any(length for length, _ in runs):
            raise NbdError("the server told nothing about allocation")
        return runs

    def close(self) -> None:
        _libnbd().nbd_aio_disconnect(self._handle, 0)
        self._call("close")


@asynccontextmanager
async def connected(socket: Path) -> AsyncIterator[Connection]:
    connection = Connection(_libnbd().nbd_create())
    try:
        await connection.connect(socket)
        yield connection
    finally:
        connection.close()
