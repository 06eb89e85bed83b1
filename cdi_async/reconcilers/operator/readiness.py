"""Whether a component is rolled out, and if not, why."""

from collections.abc import Iterable

from cdi_async.api.core import Pod
from cdi_async.runtime import find_condition
from cdi_async.runtime.objects import Json

_LONGEST_DETAIL = 400


def is_rolled_out(deployment: Json) -> bool:
    """Whether every replica is of the current template and ready, and no older one is left."""
    status = deployment.get("status", {})
    counts = {status.get(field, 0) for field in ("replicas", "updatedReplicas", "readyReplicas")}
    observed = status.get("observedGeneration") == deployment["metadata"]["generation"]
    return observed and counts == {deployment["spec"]["replicas"]}


def rollout_problem(name: str, deployment: Json, pods: Iterable[Pod]) -> str:
    """A sentence that says why a Deployment is not rolled out."""
    status = deployment.get("status", {})
    problems = (_pod_problem(pod) for pod in pods if not pod.terminating and not pod.finished)
    refused = condition(deployment, "ReplicaFailure")
    cause = next(filter(None, problems), _detail(refused) if refused.get("status") == "True" else "")
    ready = min(status.get("readyReplicas", 0), status.get("updatedReplicas", 0))
    count = f"{ready} of {deployment['spec']['replicas']} new replicas are up"
    return f"Deployment {name} is not ready: {cause or count}."


def availability_problem(api_service: Json) -> str:
    """Why the cluster's API server cannot reach ours; empty if it can."""
    available = condition(api_service, "Available")
    if available.get("status") == "True":
        return ""
    return f"The upload APIService is not available: {_detail(available) or 'it has not been checked yet'}."


def condition(manifest: Json, type_: str) -> Json:
    return next((each for each in manifest.get("status", {}).get("conditions") or () if each["type"] == type_), {})


def _detail(state: Json) -> str:
    return _join(state.get("reason", ""), state.get("message", ""))


def _join(*parts: str) -> str:
    return ": ".join(filter(None, parts))[:_LONGEST_DETAIL].rstrip(". \n")


def _pod_problem(pod: Pod) -> str:
    scheduled = find_condition(pod.status.conditions, "PodScheduled")
    if scheduled and not scheduled.holds:
        return _join(f"pod {pod.name}", scheduled.reason, scheduled.message)
    for container in (*pod.status.init_container_statuses, *pod.status.container_statuses):
        ended, waiting = container.state.terminated or container.last_state.terminated, container.state.waiting
        if ended and ended.exit_code and not container.ready:
            last_line = ended.message.strip().rpartition("\n")[2]
            return _join(f"pod {pod.name}", f"{ended.reason} (exit code {ended.exit_code})", last_line)
        if waiting:
            return _join(f"pod {pod.name}", waiting.reason, waiting.message)
    return ""
