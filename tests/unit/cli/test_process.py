import asyncio
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from cdi_async.cli.process import report_loop_error
from cdi_async.pki.certificates import issue_authority, new_ec_key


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


COUNT_AUTHORITIES = """
import ssl
from cdi_async.net import footprint

footprint.import_aiohttp()
from aiohttp.connector import _SSL_CONTEXT_VERIFIED
print(len(_SSL_CONTEXT_VERIFIED.get_ca_certs()), len(ssl.create_default_context().get_ca_certs()))
"""


def test_aiohttp_keeps_no_authorities_but_our_own_contexts_still_find_them(tmp_path, monkeypatch):
    authority = issue_authority("ours", new_ec_key(), timedelta(days=1), datetime.now(UTC))
    (tmp_path / "bundle").write_bytes(authority.files()["tls.crt"])
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "bundle"))
    assert subprocess.check_output([sys.executable, "-c", COUNT_AUTHORITIES], text=True, timeout=60) == "0 1\n"


AUTHORITIES_AT_EXIT = """
import atexit, sys
from cdi_async.cli import main

atexit.register(lambda: print(len(sys.modules["aiohttp.connector"]._SSL_CONTEXT_VERIFIED.get_ca_certs())))
main()
"""


@pytest.mark.parametrize("line", ["worker upload", "worker send", "worker poll", "import http:// disk"])
def test_a_short_lived_command_does_not_wait_for_authorities_that_it_never_uses(line, tmp_path, monkeypatch):
    authority = issue_authority("ours", new_ec_key(), timedelta(days=1), datetime.now(UTC))
    (tmp_path / "bundle").write_bytes(authority.files()["tls.crt"])
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "bundle"))
    arguments = [*line.split(), *(["--termination-log=outcome"] if line.startswith("worker") else [])]
    ended = subprocess.run([sys.executable, "-c", AUTHORITIES_AT_EXIT, *arguments], cwd=tmp_path, capture_output=True)
    assert ended.stdout == b"0\n", ended.stderr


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
