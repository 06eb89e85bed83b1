"""A TCP link to a server that can be cut, or fall silent."""

import asyncio
from contextlib import asynccontextmanager, suppress

from tests.support.waiting import eventually


def _abort(writer):
    if not writer.is_closing():  # Early releases of Python 3.11 cannot abort a TLS connection that is closed.
        writer.transport.abort()


class Link:
    def __init__(self, target_port):
        self._target_port = target_port
        self._open, self._muted = set(), set()
        self.refusing = self.silent = False
        self.server = ""
        self.carried = 0  # Bytes, towards the server.
        self.faults = {}  # What to call when `carried` has passed each number.

    def cut(self):
        """Reset every connection, and all new ones until `mend`."""
        self.refusing = True
        self.reset()

    def reset(self):
        for writer in self._open:
            _abort(writer)

    def mute(self, *, new_ones_too=False):
        """Connections that are open now stay open, and never carry another byte."""
        self._muted |= self._open
        self.silent = new_ones_too

    def lose_answers(self):
        """Connections that are open now carry nothing more towards the client."""
        self._muted |= {each for each in self._open if each.get_extra_info("peername")[1] != self._target_port}

    def mend(self):
        self.refusing = self.silent = False

    def _count(self, chunk):
        self.carried += len(chunk)
        for mark in [mark for mark in self.faults if mark <= self.carried]:
            self.faults.pop(mark)()

    async def _carry(self, reader, writer, count=len):
        with suppress(OSError):
            while not writer.is_closing() and (chunk := await reader.read(65536)):
                if writer not in self._muted:
                    writer.write(chunk)
                    count(chunk)
                    await writer.drain()
        if writer not in self._muted:
            writer.close()

    async def accept(self, near_reader, near_writer):
        writers = {near_writer}
        try:
            if self.refusing:
                return
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target_port)
            writers.add(far_writer)
            self._open |= writers
            if self.silent:
                self._muted |= writers
            if not self.refusing:
                up, down = self._carry(near_reader, far_writer, self._count), self._carry(far_reader, near_writer)
                await asyncio.gather(up, down)
        except OSError:
            pass
        finally:
            self._open -= writers
            for writer in writers:
                _abort(writer)


@asynccontextmanager
async def link_to(port):
    link = Link(port)
    listener = await asyncio.start_server(link.accept, "127.0.0.1", 0)
    link.server = f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    try:
        yield link
    finally:
        listener.close()
        link.cut()
        await eventually(lambda: not link._open)
