import os
import re
import signal
import socket
import ssl
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from cdi_async.api.datasource import DataSource
from cdi_async.runtime import connect
from cdi_async.sandbox.control_plane import open_sandbox
from cdi_async.sandbox.programs import SandboxError
from tests.support.program import CDI_ASYNC, run, started
from tests.support.waiting import eventually


def processes_of(directory):
    found = []
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [command] if os.fsencode(directory) in command.read_bytes() else []
    return found


@pytest.mark.timeout(300)
async def test_the_first_command_shows_its_samples_and_leaves_nothing_behind(tmp_path):
    (theirs := tmp_path / "kubeconfig").write_text("not even YAML: [")
    command = *CDI_ASYNC, "run", "--sandbox", "--health-address=127.0.0.1:0"
    async with started(*command, env={"TMPDIR": tmp_path, "KUBECONFIG": theirs}) as program:
        await eventually(lambda: "Ctrl-C" in program.output or program.process.returncode, timeout=240)
        assert "DataSource default-os: Ready=True" in program.output
        assert "PersistentVolumeClaim populated: to be filled through prime-" in program.output
        assert "unchanged" not in program.output
        async with connect(re.search(r"export KUBECONFIG=(.*)", program.output)[1]) as client:
            assert "fedora" in [found.name for found in await client.list(DataSource)]
        assert processes_of(tmp_path)
        program.process.send_signal(signal.SIGINT)
        assert await program.ended() == 0
    await eventually(lambda: not processes_of(tmp_path))
    assert (list(tmp_path.iterdir()), theirs.read_text()) == ([theirs], "not even YAML: [")


async def test_no_process_outlives_a_kill(tmp_path):
    async with started(*CDI_ASYNC, "run", "--sandbox", env={"TMPDIR": tmp_path}) as program:
        await eventually(lambda: len(processes_of(tmp_path)) >= 2)
        program.process.kill()
    await eventually(lambda: not processes_of(tmp_path))


def test_its_certificates_pass_the_strict_checks_of_other_clients(sandbox):
    context = ssl.create_default_context(cafile=sandbox.directory / "ca.crt")
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with context.wrap_socket(socket.create_connection(("127.0.0.1", sandbox.port)), server_hostname="127.0.0.1") as tls:
        assert tls.getpeercert()["subject"] == ((("commonName", "kube-apiserver"),),)


@pytest.mark.parametrize(
    ("says", "quoted"),
    [("no room", "no room"), ("$GOGC,$GOMEMLIMIT,$ETCD_DATA_DIR.", "50,1GiB,.")],
    ids=["its last words", "it inherits Go's tuning but not the user's servers"],
)
async def test_a_program_that_fails_is_quoted(tmp_path, monkeypatch, says, quoted):
    for name, does in ("etcd", f"echo {says}; exit 3"), ("kube-apiserver", "exec sleep 600"):
        (tmp_path / name).write_text(f"#!/bin/sh\n{does}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"KUBEBUILDER_ASSETS": str(tmp_path), "GOGC": "50", "GOMEMLIMIT": "1GiB", "ETCD_DATA_DIR": "theirs"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SandboxError, match=re.escape(f"etcd exited with 3: {quoted}")):
        async with open_sandbox():
            pass


async def test_without_programs_or_the_extra_it_says_what_to_install(tmp_path, monkeypatch):
    for name in "PATH", "KUBEBUILDER_ASSETS", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(SandboxError, match=r"\[sandbox\] extra"):
        async with open_sandbox():
            pass


async def test_any_project_has_the_fixture(tmp_path):
    (tmp_path / "test_theirs.py").touch()
    status, output = await run(sys.executable, "-m", "pytest", "--fixtures", cwd=tmp_path)
    assert (status, "kube_sandbox [session scope]" in output) == (0, True), output
