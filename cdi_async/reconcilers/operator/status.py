"""Computes the phase and conditions of the CDI resource from the result of a rollout. It does no I/O."""

from datetime import datetime
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.cdi import CDI, CDISpec, CDIStatus
from cdi_async.api.conditions import set_condition
from cdi_async.installation.ownership import is_newer

IGNORED = "SettingsIgnored"

_GATES = (names.HONOR_WAIT_FOR_FIRST_CONSUMER, names.CLAIM_ADOPTION_GATE, "WebhookPvcRendering")
_FLAGS = ("v", "kubeconfig", "server")
_API_FLAGS = (*_FLAGS, "token-lifetime")


class Fault(NamedTuple):
    """A problem of the rollout that waiting will not solve."""

    reason: str
    message: str


class Findings(msgspec.Struct, frozen=True, kw_only=True):
    """The result of one rollout."""

    waiting: tuple[str, ...] = ()  # One sentence for each thing that is not ready.
    faults: tuple[Fault, ...] = ()
    ignored: tuple[str, ...] = ()

    @property
    def ready(self) -> bool:
        return not self.waiting and not self.faults


def is_ours(resource: CDI) -> bool:
    """Whether cdi-async, and not upstream CDI, last deployed it."""
    return resource.annotations.get(installation.IMPLEMENTATION) == installation.OURS


def is_downgrade(resource: CDI, version: str) -> bool:
    return is_ours(resource) and is_newer(resource.status.observed_version, version)


def rollout_phase(resource: CDI, version: str) -> str:
    """The phase for as long as something is not ready."""
    status = resource.status
    if status.phase not in ("Deployed", "Upgrading") and not status.observed_version:
        return "Deploying"
    settled = status.phase == "Deployed" and status.observed_version == version and is_ours(resource)
    return "Deployed" if settled else "Upgrading"


def rolling_out(resource: CDI, version: str, findings: Findings, now: datetime) -> CDIStatus:
    status = replace(resource.status, operator_version=version, target_version=version)
    phase, waiting = rollout_phase(resource, version), " ".join(findings.waiting)
    no: tuple[bool, str, str] = (False, "", "")
    available, progressing, degraded = (True, "DeployCompleted", "Deployment Completed"), no, no
    if findings.ready:
        phase = "Deployed"
        status = replace(status, observed_version=version, observed_generation=resource.metadata.generation)
    elif phase == "Deploying":
        available, progressing = no, (True, "DeployStarted", waiting)
    elif phase == "Upgrading":
        upgrade = f"Upgrading from {status.observed_version or 'an unknown version'} to {version}."
        progressing, degraded = (True, "UpgradeStarted", waiting), (True, "UpgradeStarted", upgrade)
    else:
        degraded = (True, "ComponentNotReady", waiting)
    if findings.faults:
        messages = [fault.message for fault in findings.faults] + ([waiting] if phase == "Deployed" and waiting else [])
        degraded = (True, findings.faults[0].reason, " ".join(messages))

    conditions = status.conditions
    for type_, state in (("Available", available), ("Progressing", progressing), ("Degraded", degraded)):
        conditions = set_condition(conditions, type_, *state, now=now)
    if findings.ignored:
        message = f"These have no effect: {'; '.join(findings.ignored)}."
        conditions = set_condition(conditions, IGNORED, True, IGNORED, message, now=now)
    else:
        conditions = tuple(condition for condition in conditions if condition.type != IGNORED)
    return replace(status, phase=phase, conditions=conditions)


def downgrade_refused(resource: CDI, version: str, now: datetime) -> CDIStatus:
    installed = resource.status.observed_version
    message = f"Version {installed} is installed, and the operator is the older {version}. Run {installed} or later."
    conditions = set_condition(resource.status.conditions, "Degraded", True, "DowngradeRefused", message, now=now)
    return replace(resource.status, operator_version=version, target_version=version, conditions=conditions)


def deleting(resource: CDI, obstacle: str, now: datetime) -> CDIStatus:
    conditions = set_condition(resource.status.conditions, "Progressing", True, "Deleting", obstacle, now=now)
    return replace(resource.status, conditions=conditions)


def inactive(resource: CDI, now: datetime) -> CDIStatus:
    message = (
        "Another CDI resource was there first, and a cluster can have only one. Delete this one; "
        "if the other is gone, create it again."
    )
    conditions = resource.status.conditions
    for type_ in ("Available", "Progressing"):
        conditions = set_condition(conditions, type_, False, now=now)
    conditions = set_condition(conditions, "Degraded", True, "ConfigError", message, now=now)
    return replace(resource.status, phase="Error", conditions=conditions)


def ignored_settings(spec: CDISpec, unused_patches: list[int]) -> tuple[str, ...]:
    """The fields that are accepted and not acted on."""
    found = [f"customizeComponents.patches[{index}], which names none of our objects" for index in unused_patches]
    for component, flags in msgspec.to_builtins(spec.customize_components.flags).items():
        known = _API_FLAGS if component == "api" else _FLAGS
        unknown = sorted(flag for flag in flags if flag.lower().lstrip("-") not in known)
        found += [f"customizeComponents.flags.{component}.{flag}" for flag in unknown]
    if config := spec.config:
        found += [f"the feature gate {gate}" for gate in config.feature_gates if gate not in _GATES]
        if config.data_volume_ttl_seconds is not None and config.data_volume_ttl_seconds >= 0:
            found.append("config.dataVolumeTTLSeconds")
        if config.pod_resource_requirements and config.pod_resource_requirements.claims:
            found.append("config.podResourceRequirements.claims")
    return tuple(found)
