import asyncio
import os
import random
import subprocess
from dataclasses import replace

import pytest

from cdi_async.admin.proxy_route import RouteOptions
from cdi_async.admin.upload import Upload, upload
from cdi_async.admin.upload_claim import PodState
from cdi_async.api import names
from cdi_async.api.core import ConfigMap
from cdi_async.api.storage import Claim, StorageClass
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.errors import UserError
from cdi_async.runtime import connect
from cdi_async.servers import upload_pods
from tests.support.program import CDI_ASYNC, run
from tests.support.uploads import MIB, Uploads, in_own_task
from tests.support.waiting import eventually

DISK = random.Random(3).randbytes(3 * MIB)
GROWN = DISK.ljust(8 * MIB, b"\0")


@pytest.fixture
async def uploads(kube, tmp_path):
    async with Uploads(kube, tmp_path) as uploads, in_own_task(uploads.aggregated_api()):
        yield uploads


@pytest.fixture
def wish(uploads, tmp_path):
    (tmp_path / "raw").write_bytes(DISK)
    route = RouteOptions(url=f"localhost:{uploads.port}", ca_file=uploads.public.bundle)
    return Upload(path=tmp_path / "raw", name="disk", namespace=uploads.kube.namespace, route=route)


def converted(raw, name):
    subprocess.run(["qemu-img", "convert", "-f", "raw", "-O", name, raw, raw.with_name(name)], check=True)
    return raw.with_name(name)


def stand_in_kubectl(directory, script):
    (directory / "kubectl").write_text(f"#!/bin/sh\n{script}\n")
    (directory / "kubectl").chmod(0o755)
    return f"{directory}{os.pathsep}{os.environ['PATH']}"


async def test_giving_up_names_no_problem_that_has_passed(kube, wish, monkeypatch):
    async def states(*_):
        yield PodState(problem="there is no PVC yet")
        yield PodState()
        await asyncio.Future()

    monkeypatch.setattr("cdi_async.admin.upload.pod_states", states)
    with pytest.raises(UserError, match=r"was not ready after 0\.1 s\. See why"):
        await upload(kube.client, replace(wish, wait_seconds=0.1), print)


async def test_the_command_needs_only_a_file_and_a_name(uploads, wish, kube, tmp_path):
    await kube.create(ConfigMap, "cdi-uploadproxy-signer-bundle", data={"ca-bundle.crt": uploads.public.pem})
    forward = f'echo "$@" > {tmp_path}/asked; echo "Forwarding from 127.0.0.1:{uploads.port} -> 8443"; exec sleep 60'
    env = {"KUBECONFIG": kube.sandbox.kubeconfig, "PATH": stand_in_kubectl(tmp_path, forward)}
    pod = asyncio.create_task(uploads.run_pod())
    status, output = await run(
        *CDI_ASYNC, "upload", converted(wish.path, "qcow2"), "disk", "-n", kube.namespace, env=env
    )
    assert (status, output.splitlines()[-1]) == (0, f"Uploaded into {kube.namespace}/disk."), output
    await pod
    assert uploads.disk().read_bytes() == GROWN
    assert f"--namespace {kube.namespace} service/cdi-uploadproxy" in (tmp_path / "asked").read_text()
    spec = (await kube.get(Claim, "disk"))["spec"]
    assert (spec["accessModes"], spec["resources"]["requests"]) == (["ReadWriteOnce"], {"storage": "3334472"})


async def test_what_is_wrong_is_said_before_a_claim_is_made(uploads, wish, kube, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", stand_in_kubectl(tmp_path, "echo 'error: forbidden'; exit 1"))
    (tmp_path / "empty").touch()
    await kube.claim("taken")
    await kube.claim("files", annotations={names.UPLOAD_TARGET: "", names.CONTENT_TYPE: "archive"})
    for change, words in (
        ({"path": tmp_path / "absent"}, "Cannot read"),
        ({"path": tmp_path}, "not a file"),
        ({"path": tmp_path / "empty"}, "empty"),
        ({"size": MIB}, "--size 3Mi"),
        ({"name": "taken"}, "already exists"),
        ({"name": "files"}, "add --archive"),
        ({"route": RouteOptions()}, "error: forbidden.*kubectl port-forward .* --uploadproxy-url"),
        ({"route": RouteOptions(url=uploads.url)}, "not trusted.*--ca-file"),
        ({"route": RouteOptions(url=uploads.url, ca_file=wish.path)}, "PEM file"),
        ({"route": RouteOptions(url=f"http://localhost:{uploads.port}")}, "Cannot reach the upload proxy"),
    ):
        with pytest.raises(UserError, match=words):
            await upload(kube.client, replace(wish, **change), print)
    assert await kube.get(Claim, "disk") is None


async def test_the_image_is_sent_again_to_a_pod_with_scratch(uploads, wish, kube, monkeypatch):
    monkeypatch.setattr(upload_pods, "CONNECT_SECONDS", 0)

    async def controller():
        return [(await uploads.run_pod(spool_limit=limit)).result for limit in (MIB, None)]

    said, progress, pods = [], [], asyncio.create_task(controller())
    await upload(kube.client, replace(wish, path=converted(wish.path, "vmdk")), said.append, progress.append)
    assert await pods == ["needsScratch", "complete"]
    assert uploads.disk().read_bytes() == GROWN
    assert any("scratch" in line for line in said)
    assert progress[-1].done_bytes == progress[-1].total_bytes


async def test_a_pod_that_restarts_after_the_transfer_is_not_waited_for(uploads, wish, kube):
    async with uploads.pod(recorded=False) as pod:
        sending = asyncio.create_task(upload(kube.client, wish, print))
        await pod.outcome()
        trouble = {names.RUNNING_CONDITION: "false", f"{names.RUNNING_CONDITION}.reason": "OOMKilled"}
        await kube.annotate(Claim, "disk", {names.POD_RESTARTS: "1", **trouble})
        with pytest.raises(UserError, match="OOMKilled"):
            await sending


async def test_a_tenant_gets_the_modes_of_the_profile_and_hears_why_no_pod_comes(uploads, wish, kube, tmp_path):
    name = kube.namespace
    rights = [
        {
            "apiGroups": ["", names.UPLOAD_GROUP],
            "resources": ["persistentvolumeclaims", "uploadtokenrequests"],
            "verbs": ["*"],
        },
        {"apiGroups": [names.GROUP], "resources": ["cdiconfigs", "storageprofiles"], "verbs": ["get", "list"]},
    ]
    kubeconfig = await kube.kubeconfig_with(rights, tmp_path / "tenant")
    await kube.create(StorageClass, name, provisioner="example.org/none")
    modes = {"accessModes": ["ReadWriteMany"], "volumeMode": "Block"}
    await kube.create(StorageProfile, name, spec={"claimPropertySets": [modes]})
    try:
        async with connect(kubeconfig) as tenant:

            async def gave_up():
                with pytest.raises(UserError) as failure:
                    await upload(tenant, replace(wish, storage_class=name, size=1 << 30, wait_seconds=0.1), print)
                assert "cdi-async explain pvc/disk" in str(failure.value)
                return True

            await eventually(gave_up)
    finally:
        await kube.delete(StorageProfile, name)
        await kube.delete(StorageClass, name)
    spec = (await kube.get(Claim, "disk"))["spec"]
    assert spec == {**modes, "storageClassName": name, "resources": {"requests": {"storage": str(1 << 30)}}}


async def test_format_raw_uploads_what_is_otherwise_refused(uploads, wish, kube):
    wish.path.write_bytes(content := b"Rar!\x1a\7" + DISK)
    async with connect(kube.sandbox.kubeconfig) as client:
        with pytest.raises(UserError, match="Invalid format rar"):
            await upload(client, wish, print)
        pod = asyncio.create_task(uploads.run_pod(image_format="raw"))
        await upload(client, replace(wish, verbatim=True), print)
    await pod
    assert (await kube.get(Claim, "disk"))["metadata"]["annotations"][names.IMPORT_FORMAT] == "raw"
    assert uploads.disk().read_bytes() == content.ljust(8 * MIB, b"\0")
