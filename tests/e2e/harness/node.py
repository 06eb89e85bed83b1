"""The built-in cluster: real kubelets in namespaces of their own, and images built for them."""

import os
import shutil
import signal
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.e2e.harness.cluster import Cluster, run

ROOT = Path(__file__).parents[3]
SCRIPTS = ROOT / "tests/e2e/node"
CACHE = Path(
    os.environ.get("CDI_E2E_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cdi-async-e2e")
)
os.environ["PATH"] += f":/usr/sbin:/sbin:{CACHE / 'tools/bin'}"  # Where install-tools.sh puts programs.


class Node(Cluster):
    """Its network is its own, so whatever talks to it goes through `run` or `background`. It sees the host's files."""

    name = "node"
    address = "10.244.0.1"  # Where pods reach a program that runs on the node.

    def __init__(self, directory):
        self.directory = Path(directory).resolve()
        super().__init__(self.directory / "etc/super-admin.conf")

    def command(self, *command):
        return [str(word) for word in (SCRIPTS / "node.sh", "exec", self.directory, *command)]

    def _stop(self, process):
        # nsenter passes no signal on to the program that it started.
        with suppress(FileNotFoundError, ProcessLookupError):
            for child in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
                os.kill(int(child), signal.SIGTERM)
                return
        process.terminate()

    @contextmanager
    def reach(self, namespace, service, port):
        yield f"{self.get('service', service, namespace)['spec']['clusterIP']}:{port}"

    def build(self, context=ROOT):
        """Build the Containerfile of a directory, put the image on the node, and return its name."""
        with tempfile.TemporaryDirectory() as layout:
            script = SCRIPTS / "build-image.sh"
            image = run(script, CACHE / "images", context, "localhost/cdi-async", layout, timeout=1800).stdout.strip()
            if image not in self.images():
                self.load(layout)
        return image

    def build_version(self, version):
        """An image of this source tree that calls itself another version."""
        with tempfile.TemporaryDirectory() as context:
            shutil.copytree(ROOT / "cdi_async", Path(context, "cdi_async"))
            for name in ("Containerfile", ".containerignore", "pyproject.toml", "README.md", "LICENSE"):
                shutil.copy2(ROOT / name, context)
            Path(context, "cdi_async/version.py").write_text(f'__version__ = "{version}"\n')
            return self.build(context)

    def load(self, layout):
        """Import the image in an OCI layout directory."""
        run(SCRIPTS / "node.sh", "load", self.directory, layout)

    def images(self):
        return self.run("ctr", "-n", "k8s.io", "images", "list", "-q").stdout.split()

    def ensure_running(self, *start):
        """Unless the node runs, clear what an earlier one left and call node.sh with these arguments."""
        if self.run("true", check=False).returncode:
            if (self.directory / "cgroups").exists():
                run(SCRIPTS / "node.sh", "down", self.directory)
            run(SCRIPTS / "node.sh", *start)


class SecondNode(Node):
    """It takes only the pods that cannot run on the first node, and stops with that one."""

    name = "second"
    address = "10.244.1.1"

    def __init__(self, first):
        super().__init__(first.directory / self.name)
        self._first = first

    def join(self, image):
        """Start it, cordoned, with an image of the first node."""
        self.ensure_running("join", self._first.directory)
        self.kubectl("cordon", self.name)
        if image not in self.images():
            with tempfile.NamedTemporaryFile() as archive:
                self._first.run("ctr", "-n", "k8s.io", "images", "export", archive.name, image)
                self.run("ctr", "-n", "k8s.io", "images", "import", archive.name)

    @contextmanager
    def schedulable(self):
        self.kubectl("uncordon", self.name)
        try:
            yield self
        finally:
            self.kubectl("cordon", self.name)


@contextmanager
def running_node(keep_in=None):
    """Start a node, and stop it afterwards. One in `keep_in` is reused if it runs, and is left running."""
    # Not under $TMPDIR: the directory holds a socket, whose path must be short.
    node = Node(keep_in or tempfile.mkdtemp(prefix="cdi-async-node-", dir="/tmp"))
    try:
        node.ensure_running("up", node.directory)
        yield node
    finally:
        if not keep_in and (node.directory / "cgroups").exists():
            run(SCRIPTS / "node.sh", "down", node.directory)
        elif not keep_in:
            node.directory.rmdir()
