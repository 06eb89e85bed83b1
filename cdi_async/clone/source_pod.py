"""The pod beside a clone's source. It is made for one run of one target's server, and can send to no other."""

import copy
from collections.abc import Sequence

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.clone import temporary_objects
from cdi_async.installation.settings import Settings
from cdi_async.protocol import jobs
from cdi_async.runtime import Json, Key
from cdi_async.storage import object_names
from cdi_async.storage.config import Config
from cdi_async.storage.requests import is_archive
from cdi_async.transfer.pod import Container, Mount, PodPlan, claim_mount
from cdi_async.transfer.pod_status import report
from cdi_async.transfer.upload_server import tls_mount

SENDERS = temporary_objects.TemporaryObjects(Claim, Pod)


def client_name(target: Claim) -> str:
    return f"clone-source-{target.metadata.uid}"


def server_name(target: Claim) -> str:
    """No upload's certificate can have this name, whatever its claim and namespace are called."""
    return f"{target.metadata.uid}.clone-target.{names.GROUP}"


def key_of(target: Claim, source: Key) -> Key:
    """Also that of its Secret."""
    return Key(source.namespace, object_names.clone_source_pod(target.metadata.uid))


def run_of(server: Pod) -> str:
    return f"{server.metadata.uid} {server.status.pod_ip} {report(server).restarts}"


def manifest(
    target: Claim, source: Claim, server: Pod, config: Config, settings: Settings, priority_class: str
) -> Json:
    key = key_of(target, source.key)
    job = jobs.SendJob(
        volume=volume_of(source),
        host=server.status.pod_ip,
        server_name=server_name(target),
        disk_only=target.spec.block,
    )
    plan = reader_plan(source, "send", job, config, [tls_mount(key.name)])
    body = temporary_objects.pod(key, plan, target, config, settings, priority_class)
    body["metadata"]["annotations"][names.CLONE_RECEIVER] = run_of(server)
    return body


def secret_manifest(sender: Pod, target: Claim, files: dict[str, bytes]) -> Json:
    return {"metadata": temporary_objects.metadata(sender.key, target), "data": files}


def volume_of(source: Claim) -> jobs.Volume:
    return jobs.Volume(path=claim_mount(source).path, block=source.spec.block, archive=is_archive(source))


def reader_plan(source: Claim, worker: str, job: jobs.Message, config: Config, more: Sequence[Mount] = ()) -> PodPlan:
    role, mounts = names.CLONE_SOURCE_ROLE, (claim_mount(source, read_only=True), *more)
    container = Container(name=role, command=("cdi-async", "worker", worker), job=job, mounts=mounts)
    labels = {names.CLONE_SOURCE_LABEL: source.metadata.uid}
    # Most volumes attach to one node at a time, so readers on another would have to wait their turn.
    together = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
    affinity = copy.deepcopy(dict(config.cdi.workload.affinity or {}))
    preferred = affinity.setdefault("podAffinity", {}).setdefault("preferredDuringSchedulingIgnoredDuringExecution", [])
    preferred.append({"weight": 100, "podAffinityTerm": together})
    return PodPlan(role=role, containers=(container,), labels=labels, extra={"affinity": affinity})
