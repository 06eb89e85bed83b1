import json
from datetime import UTC, datetime, timedelta

import pytest

from cdi_async.api.core import Event, Pod
from cdi_async.protocol.outcomes import Result
from cdi_async.transfer.pod_status import report
from tests.support.structs import make


def pod(phase, state=None, *, last=None, others=(), terminating=False, **status):
    worker = {"name": "importer", "image": "worker:1", "state": state, "lastState": last or {}}
    return make(
        Pod,
        "importer-disk",
        metadata={"namespace": "team", "deletionTimestamp": "2030-01-01T00:00:00Z" if terminating else ""},
        spec={"containers": [{"name": "importer"}]},
        status={"phase": phase, "containerStatuses": [*others, worker] if state else [], **status},
    )


def ended(code, message="", reason="Error"):
    text = message if isinstance(message, str) else json.dumps(message)
    return {"terminated": {"exitCode": code, "reason": reason, "message": text}}


def waiting(reason, message=""):
    return {"waiting": {"reason": reason, "message": message}}


NO_NODE = {"type": "PodScheduled", "status": "False", "message": "0/3 nodes are available. preemption: none."}
NO_IMAGE = {"name": "server", "image": "disk:1", "state": waiting("ErrImagePull", "denied")}
WHY = {
    "not begun": (pod("Pending"), "", ""),
    "being created": (pod("Pending", waiting("ContainerCreating")), "ContainerCreating", ""),
    "no node": (pod("Pending", conditions=[NO_NODE]), "Unschedulable", "Importer pod cannot be scheduled: 0/3 nodes"),
    "our image": (pod("Pending", waiting("ImagePullBackOff")), "ImagePullFailed", "failed to pull image: worker:1"),
    "the disk's image": (pod("Pending", {"running": {}}, others=[NO_IMAGE]), "ImagePullFailed", "image: disk:1"),
    "running": (pod("Running", {"running": {}}, last=ended(1)), "Pod is running", ""),
    "backing off keeps the last error": (
        pod("Running", waiting("CrashLoopBackOff", "back-off"), last=ended(1, {"result": "retry", "message": "404"})),
        "Error",
        "404",
    ),
    "out of memory": (pod("Running", ended(137, reason="OOMKilled")), "OOMKilled", "limits.memory"),
    "out of space": (pod("Running", ended(1, "write: no space left on device")), "Error", "too small to contain image"),
    "killed amid its log": (pod("Running", ended(137, '{"progress": 3}\n')), "Error", "exit status 137"),
    "stopped by a delete": (pod("Failed", ended(143), terminating=True), "", ""),
    "a missing key": (pod("Pending", waiting("X", 'configmap "ca" not found')), "X", "ConfigMap ca does not exist"),
}


@pytest.mark.parametrize(("given", "reason", "text"), WHY.values(), ids=WHY)
def test_a_pod_says_why_it_is_not_running(given, reason, text):
    seen = report(given)
    assert (seen.reason.name, seen.outcome) == (reason, None)
    assert text in seen.reason.message
    assert seen.trouble == bool(text)


PLACED = datetime(2030, 1, 1, tzinfo=UTC)


def scheduled(status, **more):
    return [{"type": "PodScheduled", "status": status, "lastTransitionTime": PLACED.isoformat(), **more}]


def warned(reason, message):
    starting = pod("Pending", waiting("ContainerCreating"), conditions=scheduled("True"))
    return starting, make(Event, reason=reason, message=message)


def refused(reason, message):
    return pod("Pending", conditions=scheduled("False", reason=reason, message=message)), None


NOT_YET_ALLOWED = (
    "Unable to attach or mount volumes: unmounted volumes=[cdi-data-vol], unattached volumes=[]: "
    "persistentvolumeclaims \"disk\" is forbidden: no relationship found between node 'node' and this object"
)
STUMBLES = {  # Whether each is told at once, and once it has lasted.
    "the node's rights lag": (*warned("FailedMount", NOT_YET_ALLOWED), False, True),
    "the kubelet's cache lags": (*warned("FailedMount", "failed to sync secret cache: timed out"), False, True),
    "the volume leaves another node": (*warned("FailedAttachVolume", "Multi-Attach error for volume"), False, True),
    "the network is not up": (*warned("FailedCreatePodSandBox", "failed to setup network"), False, True),
    "our own Secret is late": (*warned("FailedMount", 'secret "importer-disk" not found'), False, True),
    "the user's Secret is missing": (*warned("FailedMount", 'secret "login" not found'), True, True),
    "it once had no node": (*warned("FailedScheduling", "0/3 nodes are available"), False, False),
    "the scheduler lost a race": (*refused("SchedulerError", "the object has been modified"), False, True),
    "the scheduler's cache lags": (*refused("Unschedulable", 'persistentvolumeclaim "disk" not found'), False, True),
    "no node has room": (*refused("Unschedulable", "1 Insufficient cpu"), True, True),
}


@pytest.mark.parametrize(("given", "warning", "at_once", "later"), STUMBLES.values(), ids=STUMBLES)
def test_what_may_mend_itself_is_trouble_only_if_it_lasts(given, warning, at_once, later):
    told = [report(given, warning=warning, now=PLACED + timedelta(seconds=wait)).trouble for wait in (20, 30)]
    assert told == [at_once, later]


COMPLETE = {"result": "complete"}
OUTCOMES = {
    "complete, before the pod's phase follows": (pod("Running", ended(0, COMPLETE)), "complete", "complete"),
    "complete while being deleted": (pod("Succeeded", ended(0, COMPLETE), terminating=True), "complete", "complete"),
    "complete, but then killed": (pod("Failed", ended(137, COMPLETE)), "retry", "retry"),
    "silent": (pod("Succeeded", ended(0)), "retry", "complete"),
    "silent while being deleted": (pod("Succeeded", ended(0), terminating=True), "retry", "retry"),
    "silent at a node's shutdown": (pod("Succeeded", ended(0), reason="Terminated"), "retry", "retry"),
    "a message that was lost": (pod("Succeeded", ended(0, "Error on reading termination log")), "retry", "retry"),
    "a result from a later version": (pod("Succeeded", ended(0, {"result": "later"})), "retry", "retry"),
    "the deadline": (pod("Succeeded", ended(0, {"deadlinePassed": True})), "deadline", "deadline"),
    "evicted": (pod("Failed", reason="Evicted", message="low on memory"), "retry", "retry"),
}


@pytest.mark.parametrize(("given", "strictly", "trusting"), OUTCOMES.values(), ids=OUTCOMES)
def test_only_a_clean_end_is_a_success(given, strictly, trusting):
    assert report(given).outcome.result is Result(strictly)
    assert report(given, trust_exit_status=True).outcome.result is Result(trusting)
