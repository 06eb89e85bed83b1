"""What `nox -s dist` has built works without the checkout."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cdi_async.version import __version__
from tests.support.program import started
from tests.support.waiting import eventually

DIST = Path(__file__).parents[2] / "dist"


@pytest.mark.timeout(900)
async def test_the_wheel_runs_the_sandbox(tmp_path):
    wheel, environment = DIST / f"cdi_async-{__version__}-py3-none-any.whl", tmp_path / "venv"
    subprocess.run(["uv", "venv", "--python", sys.executable, environment], check=True, cwd=tmp_path)
    subprocess.run(["uv", "pip", "install", "--python", environment, f"{wheel}[sandbox]"], check=True, cwd=tmp_path)

    command = environment / "bin/cdi-async", "run", "--sandbox", "--health-address=127.0.0.1:0"
    async with started(*command, cwd=tmp_path, env={"PYTHONPATH": None}) as program:
        await eventually(lambda: "Ctrl-C" in program.output or program.process.returncode is not None, timeout=600)
        assert "DataSource default-os: Ready=True" in program.output
        program.process.send_signal(signal.SIGINT)
        assert await program.ended() == 0


def test_the_packaged_chart_renders_this_version(tmp_path):
    command = ["helm", "template", "--kube-version=1.30.0", DIST / f"cdi-async-{__version__}.tgz"]
    manifests = subprocess.run(command, check=True, cwd=tmp_path, capture_output=True, text=True).stdout
    assert f':{__version__}"' in manifests
    assert "customresourcedefinitions" in manifests, "the operator's rights are in a file beside the templates"
