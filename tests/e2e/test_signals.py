"""A pod's command is process 1, which the kernel spares every signal that it is not ready for."""

import json

# A subshell signals process 1 as soon as that is Python, long before the program has a handler.
STOPPED_AT_START = """
(until readlink /proc/1/exe | grep -q python; do :; done; kill -TERM 1) &
exec cdi-async worker upload
"""


def test_a_sigterm_while_python_starts_ends_the_pod(cluster, image, namespace):
    security = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    container = {"name": "it", "image": image, "command": ["sh", "-c", STOPPED_AT_START], "securityContext": security}
    overrides = json.dumps({"spec": {"containers": [container]}})
    cluster.kubectl("wait", "serviceaccount/default", "-n", namespace, "--for=create")
    cluster.kubectl("run", "it", "-n", namespace, "--image", image, "--restart=Never", "--overrides", overrides)
    cluster.wait("pod", "it", namespace, ".status.phase", "Failed")
    (status,) = cluster.get("pod", "it", namespace)["status"]["containerStatuses"]
    assert status["state"]["terminated"]["exitCode"] == 143  # Had it run on, it would miss its job and exit with 1.
