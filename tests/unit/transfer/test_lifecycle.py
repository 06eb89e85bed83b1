import json

import pytest

from cdi_async.api import names
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.core import Pod, Service
from cdi_async.api.storage import Claim
from cdi_async.storage.config import Config
from cdi_async.storage.requests import Request
from cdi_async.transfer.lifecycle import Step, next_step, plan_clean_up
from tests.support.structs import make

ASKS = {names.UPLOAD_TARGET: ""}
BEGUN = {names.UPLOAD_POD_NAME: "worker"}
FILLED = {**ASKS, **BEGUN, names.POD_PHASE: "Succeeded"}
DELETED = {"deletionTimestamp": "2030-01-01T00:00:00Z"}
OWNED = {
    "ownerReferences": [{"apiVersion": "v1", "kind": Claim.kind.name, "name": "disk", "uid": "1", "controller": True}]
}
CONFIG = Config.of(make(CDIConfig, "config", spec={"featureGates": [names.HONOR_WAIT_FOR_FIRST_CONSUMER]}))


def claim(annotations, phase="Bound", **metadata):
    return make(Claim, "disk", metadata={"uid": "1", "annotations": annotations, **metadata}, status={"phase": phase})


def pod(phase, state=None, **metadata):
    status = {"phase": phase, "containerStatuses": [{"name": "it", "state": state or {}}]}
    return make(Pod, "worker", metadata=OWNED | metadata, spec={"containers": [{"name": "it"}]}, status=status)


def exited(code, **outcome):
    return {"terminated": {"exitCode": code, "message": json.dumps(outcome)}}


RUNNING, DONE = pod("Running", {"running": {}}), pod("Succeeded", exited(0, result="complete"))
STEPS = {
    "a new request": (claim(ASKS), None, Step.START_POD),
    "an unbound claim": (claim(ASKS, "Pending"), None, Step.WAIT_FOR_CONSUMER),
    "one that is to bind at once": (claim(ASKS | {names.BIND_IMMEDIATELY: ""}, "Pending"), None, Step.START_POD),
    "a running worker": (claim(ASKS), RUNNING, Step.FOLLOW_POD),
    "one that the kubelet will restart": (claim(ASKS), pod("Running", exited(1, result="retry")), Step.FOLLOW_POD),
    "one that was told to stop": (claim(ASKS), pod("Failed", exited(143), **DELETED), Step.FOLLOW_POD),
    "one that has finished": (claim(ASKS), DONE, Step.RECORD_OUTCOME),
    "one whose pod has failed": (claim(ASKS), pod("Failed"), Step.RECORD_OUTCOME),
    "a filled claim outranks its worker": (claim(FILLED), RUNNING, Step.CLEAN_UP),
    "a claim that has failed for good": (claim(ASKS | {names.FATAL_ERROR: "true"}), None, Step.CLEAN_UP),
    "a claim that is being deleted": (claim(ASKS, **DELETED), RUNNING, Step.CLEAN_UP),
    "another controller's request": (claim({names.IMPORT_SOURCE: "none"}), None, Step.CLEAN_UP),
}


@pytest.mark.parametrize(("given", "worker", "step"), STEPS.values(), ids=STEPS)
def test_the_next_step(given, worker, step):
    assert next_step(Request.UPLOAD, given, worker, CONFIG) is step


RETAINED = FILLED | {names.RETAIN_POD: "true"}
CLEAN_UPS = {
    "a finished worker goes before its Service": (claim(FILLED), DONE, ["worker", "service"], False),
    "a retained one stays": (claim(RETAINED), DONE, ["service"], False),
    "unless it could go on writing": (claim(RETAINED), RUNNING, ["worker", "service"], False),
    "or its claim is being deleted": (claim(RETAINED, **DELETED), DONE, ["worker", "service"], False),
    "nothing is deleted twice": (claim(FILLED), pod("Running", **DELETED), ["service"], False),
    "a request that was taken back": (claim(BEGUN), RUNNING, ["worker", "service"], True),
}


@pytest.mark.parametrize(("given", "worker", "deleted", "cancelled"), CLEAN_UPS.values(), ids=CLEAN_UPS)
def test_what_a_clean_up_deletes(given, worker, deleted, cancelled):
    resources = [make(Service, "service", metadata=OWNED), make(Service, "a stranger's")]
    plan = plan_clean_up(Request.UPLOAD, given, worker, None, resources)
    assert ([each.name for each in plan.delete], plan.forget_pod_name) == (deleted, cancelled)
