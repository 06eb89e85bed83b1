import pytest

from cdi_async.api.cdi import CDI, CDISpec, CDIStatus, ComponentFlags, CustomizeComponents
from cdi_async.api.cdiconfig import CDIConfigSpec
from cdi_async.installation import IMPLEMENTATION
from cdi_async.reconcilers.operator.readiness import is_rolled_out, rollout_problem
from cdi_async.reconcilers.operator.status import ignored_settings, is_downgrade, rollout_phase
from cdi_async.runtime import ObjectMeta

# The phase, the version in the status, whether we deployed it, and what version 1.0.0 makes of that.
CASES = {
    "new": ("", "", False, "Deploying"),
    "still deploying": ("Deploying", "", False, "Deploying"),
    "ours and current": ("Deployed", "1.0.0", True, "Deployed"),
    "ours and older": ("Deployed", "0.9.0", True, "Upgrading"),
    "ours and newer": ("Deployed", "v1.10.0", True, "refused"),
    "back from an unfinished upgrade": ("Upgrading", "1.0.0", True, "Upgrading"),
    "upstream's higher number": ("Deployed", "v1.62.0", False, "Upgrading"),
    "upstream's equal number": ("Deployed", "1.0.0", False, "Upgrading"),
    "no version": ("Deployed", "", False, "Upgrading"),
    "an unreadable version": ("Deployed", "latest", True, "Upgrading"),
}


@pytest.mark.parametrize(("phase", "observed", "ours", "result"), CASES.values(), ids=CASES)
def test_the_phase_of_a_rollout(phase, observed, ours, result):
    metadata = ObjectMeta(annotations={IMPLEMENTATION: "cdi-async"} if ours else {})
    resource = CDI(metadata=metadata, status=CDIStatus(phase=phase, observed_version=observed))
    assert ("refused" if is_downgrade(resource, "1.0.0") else rollout_phase(resource, "1.0.0")) == result


def deployment(**status):
    whole = {"observedGeneration": 2, "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1}
    return {"metadata": {"generation": 2}, "spec": {"replicas": 1}, "status": whole | status}


@pytest.mark.parametrize("status", [{"observedGeneration": 1}, {"updatedReplicas": 0}, {"replicas": 2}])
def test_old_pods_do_not_make_a_deployment_ready(status):
    assert is_rolled_out(deployment())
    assert not is_rolled_out(deployment(**status))


def test_a_refused_pod_is_the_reason():
    refusal = {"type": "ReplicaFailure", "status": "True", "reason": "FailedCreate", "message": "exceeded quota"}
    why = rollout_problem("cdi-apiserver", deployment(conditions=[refusal]), [])
    assert why == "Deployment cdi-apiserver is not ready: FailedCreate: exceeded quota."


def test_settings_without_effect_are_listed():
    config = CDIConfigSpec(feature_gates=("HonorWaitForFirstConsumer", "Teleport"), data_volume_ttl_seconds=0)
    assert ignored_settings(CDISpec(config=config), []) == ("the feature gate Teleport", "config.dataVolumeTTLSeconds")
    assert ignored_settings(CDISpec(), []) == ()


def test_only_the_api_server_heeds_a_token_lifetime():
    flags = ComponentFlags(api={"token-lifetime": "60"}, controller={"token-lifetime": "60", "v": "3"})
    spec = CDISpec(customize_components=CustomizeComponents(flags=flags))
    assert ignored_settings(spec, []) == ("customizeComponents.flags.controller.token-lifetime",)
