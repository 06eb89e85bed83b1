"""What the image promises to the pods that run it."""

import json

from cdi_async.version import __version__

CHECKS = """
set -e
id -u
cdi-async --version
qemu-img --version >/dev/null
[ "$(uname -m)" != x86_64 ] || nbdkit --filter=retry vddk --dump-plugin >/dev/null
ldd /usr/bin/busybox 2>&1 | xargs
python -c 'import os, asyncio, cdi_async as us; print(all(os.path.exists(m.__cached__) for m in (asyncio, us)))'
"""

# A subshell signals process 1 as soon as that is Python, long before the program has a handler.
STOPPED_AT_START = """
(until readlink /proc/1/exe | grep -q python; do :; done; kill -TERM 1) &
exec cdi-async worker upload
"""


def start_pod(cluster, image, namespace, script):
    security = {
        "runAsNonRoot": True,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    container = {"name": "check", "image": image, "command": ["sh", "-c", script], "securityContext": security}
    overrides = json.dumps({"spec": {"containers": [container]}})
    cluster.kubectl("wait", "serviceaccount/default", "-n", namespace, "--for=create")
    cluster.kubectl("run", "check", "-n", namespace, "--image", image, "--restart=Never", "--overrides", overrides)


def test_the_image_runs_unprivileged_on_a_read_only_root(cluster, image, namespace):
    start_pod(cluster, image, namespace, CHECKS)
    cluster.wait("pod", "check", namespace, ".status.phase", "Succeeded")

    lines = cluster.kubectl("logs", "-n", namespace, "check").splitlines()
    assert lines == ["107", f"cdi-async {__version__}", "not a dynamic executable", "True"]


def test_a_sigterm_while_python_starts_ends_the_pod(cluster, image, namespace):
    start_pod(cluster, image, namespace, STOPPED_AT_START)
    cluster.wait("pod", "check", namespace, ".status.phase", "Failed")
    (status,) = cluster.get("pod", "check", namespace)["status"]["containerStatuses"]
    assert status["state"]["terminated"]["exitCode"] == 143  # Had it run on, it would miss its job and exit with 1.
