import asyncio
import signal
import subprocess
import sys

from cdi_async.cli.process import report_loop_error


async def test_only_an_abandoned_handshake_goes_unreported(caplog):
    for cause in "unable to perform operation on <TCPTransport>; the handler is closed", "something else":
        context = {"message": "Fatal error on SSL protocol", "exception": RuntimeError(cause)}
        report_loop_error(asyncio.get_running_loop(), context)
    assert [str(record.exc_info[1]) for record in caplog.records] == ["something else"]


IDLE_SERVER = """
import asyncio, gc, weakref
from cdi_async.cli import process

class Connection: ...

async def main():
    for _ in range(2):
        freed, broken = asyncio.Event(), Connection()
        broken.error = broken
        weakref.finalize(broken, freed.set)
        del broken
        await freed.wait()
    print("freed")

gc.disable()
process.TRIM_SECONDS = 0.01
process.serve(main)
"""


def test_a_server_frees_cycles_that_python_would_never_look_at():
    assert subprocess.check_output([sys.executable, "-c", IDLE_SERVER], text=True, timeout=60) == "freed\n"


# As in the image, which starts the command with SIGTERM blocked.
STOPPED_WHILE_LOADING = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
signal.raise_signal(signal.SIGTERM)
from cdi_async.cli import main
main()
"""


def test_a_sigterm_from_before_the_start_ends_the_command_through_a_handler():
    ended = subprocess.run([sys.executable, "-c", STOPPED_WHILE_LOADING, "--version"], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout, ended.stderr) == (128 + signal.SIGTERM, b"", b"")
