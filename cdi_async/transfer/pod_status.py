"""What a worker pod's status means."""

import re
from datetime import datetime, timedelta
from typing import NamedTuple, TypeVar

import msgspec

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import ContainerStatus, Event, Pod, Terminated
from cdi_async.protocol.outcomes import Outcome, Result
from cdi_async.runtime import find_condition
from cdi_async.transfer.pod import SCRATCH_VOLUME

RUNNING = Reason("Pod is running")
NEEDS_SCRATCH = Reason("Scratch space required", "scratch space required and none found")
QUEUED = "CloneQueued"
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "RegistryUnavailable")
_PULL_REMEDY = "Check its name, and that the node may pull it (config.imagePullSecrets in the CDI resource)."
_MISSING = re.compile(r'(secret|configmap) "([^"]+)" not found')
_UNSEEN_CLAIM = re.compile(r'persistentvolumeclaim "[^"]+" not found')
_PATIENCE = timedelta(seconds=30)  # After a failed start, the kubelet rests for up to 15 s.
_LONGEST_MESSAGE = 1000
_AFTER_SIGTERM = 143
_Message = TypeVar("_Message")


class PodReport(NamedTuple):
    reason: Reason  # RUNNING, or what keeps the worker from it.
    ready: bool = False
    restarts: int = 0
    outcome: Outcome | None = None  # Set once the worker has ended and will not be run again.

    @property
    def trouble(self) -> bool:
        return is_trouble(self.reason)

    @property
    def complete(self) -> bool:
        return self.outcome is not None and self.outcome.result is Result.COMPLETE


def retry_delay(failures: int) -> int:
    """The seconds from a failed pod's creation to its replacement."""
    return min(5 << min(failures, 10), 300)


def is_trouble(reason: Reason) -> bool:
    """Whether the reason deserves a warning. Routine ones have no message, or are named here."""
    return bool(reason.message) and reason.name not in ("Completed", NEEDS_SCRATCH.name, QUEUED)


def awaits_volume(reason: Reason) -> bool:
    """Whether the scheduler holds a pod back until a provisioner has served one of its claims."""
    return reason.name == "Unschedulable" and "unbound immediate" in reason.message


class _TerminationMessage(msgspec.Struct, rename="camel"):
    """The fields that we read from a JSON termination message that is not an `Outcome`, such as CDI's."""

    result: str = ""
    message: str = ""
    deadline_passed: bool = False
    preallocation_applied: bool = False


def report(
    pod: Pod, *, trust_exit_status: bool = False, warning: Event | None = None, now: datetime | None = None
) -> PodReport:
    """Interpret a worker pod's status.

    With `trust_exit_status`, a worker that exits with 0 and names no result is complete. With `now`, a failure that
    Kubernetes usually fixes by retrying is reported only once it has lasted.
    """
    statuses = pod.status.container_statuses
    worker = _worker(pod)
    ended = worker.state.terminated
    if pod.terminating and ended and ended.exit_code == _AFTER_SIGTERM and not pod.status.reason:
        return PodReport(Reason(), restarts=worker.restart_count)  # It was told to stop, which is no failure.
    outcome = _outcome(pod, ended, trust_exit_status=trust_exit_status)
    return PodReport(
        reason=_reason_of_outcome(outcome) if outcome else _reason(pod, worker, warning, now),
        ready=bool(statuses) and all(each.ready for each in statuses) and not (pod.terminating or pod.finished),
        restarts=worker.restart_count,
        outcome=outcome,
    )


def last_failure(pod: Pod) -> Reason:
    """Why the kubelet last had to restart the worker, if it did."""
    ended = _worker(pod).last_state.terminated
    return _reason_of_failure(ended) if ended else Reason()


def _worker(pod: Pod) -> ContainerStatus:
    name = pod.spec.containers[0].name if pod.spec.containers else ""
    return next((each for each in pod.status.container_statuses if each.name == name), ContainerStatus())


def _outcome(pod: Pod, ended: Terminated | None, *, trust_exit_status: bool) -> Outcome | None:
    # The container's end is enough: the pod's phase follows only when its sandbox has been torn down.
    if (ended and ended.exit_code == 0) or (pod.status.phase == "Succeeded" and not ended):
        text = ended.message if ended else ""
        if outcome := _decode(text, Outcome):
            return outcome
        parsed = _decode(text, _TerminationMessage) or _TerminationMessage(message=text)
        if parsed.deadline_passed:
            return Outcome(result=Result.DEADLINE, message="Deadline Passed")
        interrupted = pod.terminating or pod.status.reason or pod.status.phase != "Succeeded"
        if trust_exit_status and not (interrupted or parsed.result) and parsed.message in ("", "Upload Complete"):
            return Outcome(
                result=Result.COMPLETE, message=parsed.message, preallocation_applied=parsed.preallocation_applied
            )
        if not pod.finished and trust_exit_status:
            return None
        return Outcome(result=Result.RETRY, message="The worker ended without saying that the disk is whole.")
    if pod.status.phase != "Failed":
        return None
    if pod.status.reason == "Evicted" and re.search(f"{SCRATCH_VOLUME}|ephemeral", pod.status.message):
        return Outcome(result=Result.NEEDS_SCRATCH)
    reason = (
        _reason_of_failure(ended) if ended and not pod.status.reason else Reason(pod.status.reason, pod.status.message)
    )
    return Outcome(result=Result.RETRY, reason=reason.name, message=reason.message or "The worker pod failed.")


def _reason_of_outcome(outcome: Outcome) -> Reason:
    if outcome.result is Result.NEEDS_SCRATCH:
        return NEEDS_SCRATCH
    fine = outcome.result in (Result.COMPLETE, Result.DEADLINE)
    return Reason(outcome.reason or ("Completed" if fine else "Error"), outcome.message[:_LONGEST_MESSAGE])


def _reason(pod: Pod, worker: ContainerStatus, warning: Event | None, now: datetime | None) -> Reason:
    statuses = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    for status in statuses:
        if (waiting := status.state.waiting) and waiting.reason in _PULL_FAILURES:
            # The kubelet words this differently at each step of its retries, and each wording would be a write.
            image = status.image or next((each.image for each in pod.spec.containers if each.name == status.name), "")
            return Reason("ImagePullFailed", f"failed to pull image: {image}. {_PULL_REMEDY}")
    for status in (worker, *statuses):
        waiting, ended = status.state.waiting, status.state.terminated
        if waiting and waiting.reason == "CrashLoopBackOff":
            ended = status.last_state.terminated
        if ended and ended.exit_code:
            return _reason_of_failure(ended)
    if worker.state.running:
        return RUNNING
    if ended := worker.state.terminated:
        return Reason(ended.reason)
    scheduled = find_condition(pod.status.conditions, "PodScheduled")
    since = (scheduled and scheduled.last_transition_time) or pod.metadata.creation_timestamp
    early = bool(now and since and now - datetime.fromisoformat(since) < _PATIENCE)
    if gates := [gate.name for gate in pod.spec.scheduling_gates if gate.name != names.SCHEDULING_GATE]:
        message = f"Worker pod is held by the scheduling gate {gates[0]}. Ask the controller that set it."
        return Reason() if early else Reason("Unschedulable", message)
    if scheduled and scheduled.status == "False" and scheduled.reason != "SchedulingGated":
        if early and (scheduled.reason == "SchedulerError" or _UNSEEN_CLAIM.search(scheduled.message)):
            return Reason()  # The scheduler lost a race, or its cache is behind.
        who = "Importer" if pod.name.startswith("importer") else "Worker"
        cause = scheduled.message.partition(" preemption:")[0].strip(" .")[:700]
        remedy = "Check the nodes against the volume and spec.workload of the CDI resource."
        return Reason("Unschedulable", f"{who} pod cannot be scheduled: {cause}. {remedy}")
    waiting = worker.state.waiting
    if warning and not (waiting and waiting.message) and _should_report(warning, pod, early=early):
        return Reason(warning.reason, _with_remedy(warning.message, pod.namespace))
    return Reason(waiting.reason, _with_remedy(waiting.message, pod.namespace)) if waiting else Reason()


def _should_report(warning: Event, pod: Pod, *, early: bool) -> bool:
    """Whether to report a warning. Most early ones pass, except those about a missing object of the user's."""
    if warning.reason == "FailedScheduling":  # The pod has a node by now.
        return False
    missing = _MISSING.search(warning.message)
    return not early or bool(missing and not missing[2].startswith(pod.name))  # What is named after the pod is ours.


def _reason_of_failure(ended: Terminated) -> Reason:
    if ended.reason == "OOMKilled":
        return Reason(
            ended.reason,
            "The worker ran out of memory. Raise config.podResourceRequirements.limits.memory in the CDI resource. "
            "If a LimitRange holds the pod below that, have it raised, and delete the pod.",
        )
    if outcome := _decode(ended.message, Outcome):
        return Reason(outcome.reason or "Error", outcome.message[:_LONGEST_MESSAGE])
    if "no space left" in ended.message.lower():
        return Reason("Error", "DataVolume too small to contain image")
    # Without an outcome this is the end of the log, which is of use only if it is not one of our JSON lines.
    last = ended.message.strip().rpartition("\n")[2][-_LONGEST_MESSAGE:]
    plain = "" if last.startswith("{") else last
    return Reason(
        ended.reason or "Error", plain or f"The worker ended with exit status {ended.exit_code}; it is run again."
    )


def _with_remedy(message: str, namespace: str) -> str:
    if missing := _MISSING.search(message):
        kind = "Secret" if missing[1] == "secret" else "ConfigMap"
        return (
            f"{kind} {missing[2]} does not exist in namespace {namespace}. Create it, and the work goes on by itself."
        )
    return message[:_LONGEST_MESSAGE]


def _decode(text: str, kind: type[_Message]) -> _Message | None:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        return None
