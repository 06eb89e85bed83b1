"""What programs and `kubectl get` are told: JSON, exit statuses, receipts and columns."""

import json

import pytest

from cdi_async.admin import descendants
from cdi_async.admin.explain import draw
from cdi_async.api import names
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datasource import DataSource
from cdi_async.errors import UserError
from tests.integration.admin.test_explain import HOSTILE, chain, printed
from tests.support.crons import cron_spec
from tests.support.program import CDI_ASYNC, run

DIGEST = f"sha256:{'ab' * 32}"
RECEIPT = {
    names.SOURCE_DIGEST: DIGEST,
    names.SOURCE_ORIGIN: "https://example.com/a",
    names.SOURCE_FORMAT: "qcow2",
    names.SOURCE_SIZE: str(5 << 30),
}


async def command(kube, *words):
    return await run(*CDI_ASYNC, *words, "-n", kube.namespace, "--kubeconfig", kube.sandbox.kubeconfig)


async def test_json_says_what_blocks_and_check_fails_only_then(volumes):
    kube = volumes.kube
    async with volumes.running():
        await volumes.data_volume("disk", {"http": {"url": "https://me:hidden@example.com/a?token=hidden"}})
        await kube.bind("disk")
        await volumes.kubelet.crash("importer-disk", HOSTILE)
        await volumes.says("disk", "Running", "Error")
        code, output = await command(kube, "explain", "dv/disk", "--check", "-o", "json")
        answer = json.loads(output)
        assert (code, "hidden" in output, answer["blocked"], answer["blocker"]["kind"]) == (3, False, True, "Source")
        assert answer["blocker"]["problem"].startswith(HOSTILE)
        (row,) = json.loads((await command(kube, "status", "-o", "json"))[1])["items"]
        assert (row["name"], row["blocked"], row["reason"]) == ("dv/disk", True, answer["blocker"]["problem"])

        await volumes.kubelet.finish("importer-disk", {"result": "complete", "receipt": {"digest": DIGEST}})
        await volumes.phase("disk", "Succeeded")
    code, output = await command(kube, "explain", "dv/disk", "--check", "-o", "json")
    assert (code, json.loads(output)["chain"]["needs"][0]["receipt"]["digest"]) == (0, DIGEST)


async def test_the_descendants_of_an_image_are_the_filled_claims_with_its_digest(volumes):
    kube, parent = volumes.kube, {names.SOURCE_PARENT: "pvc golden/os"}
    await kube.claim("child", annotations=RECEIPT | parent, bound=True)
    await kube.claim("other", annotations=RECEIPT | {names.SOURCE_DIGEST: f"sha256:{'c' * 64}"})
    await kube.claim("copied-manifest", annotations=RECEIPT | {names.UPLOAD_TARGET: ""})
    code, output = await command(kube, "status", "-A", "--from", "AB" * 6)
    assert (code, [line.split()[:4] for line in output.splitlines()[1:]]) == (
        0,
        [[kube.namespace, "pvc/child", "pvc", "golden/os"]],
    )
    text = printed(draw(await chain(kube, "pvc/child")))
    assert all(line in text for line in (f"Digest: {DIGEST}", "Disk:   qcow2, 5Gi", "Parent: pvc golden/os"))
    assert DIGEST not in printed(draw(await chain(kube, "pvc/copied-manifest")))


def test_a_digest_is_taken_as_people_paste_it():
    assert descendants.parse_digest(f" quay.io/disks/os@{DIGEST.upper()}\r\n") == DIGEST
    for text in ("", "sha256:abc", f"version:{'a' * 64}", f"{DIGEST}0"):
        with pytest.raises(UserError, match="is not a digest"):
            descendants.parse_digest(text)


async def test_kubectl_get_shows_whether_a_data_source_and_a_cron_are_current(volumes):
    async def row(kind, name):
        accept = "application/json;as=Table;v=v1;g=meta.k8s.io"
        table = json.loads(
            await kube.client.transport.request("GET", kind.kind.path(kube.namespace, name), accept=accept)
        )
        return dict(zip((each["name"] for each in table["columnDefinitions"]), table["rows"][0]["cells"], strict=True))

    kube, reference = volumes.kube, {"namespace": "", "name": "os-1"}
    conditions = [
        {"type": "Progressing", "status": "False"},
        *({"type": it, "status": "True"} for it in ("Ready", "UpToDate")),
    ]
    for member in ("pvc", "snapshot"):
        await kube.create(DataSource, member, spec={"source": {member: reference}}, status={"conditions": conditions})
        assert list((await row(DataSource, member)).items())[2:] == [("Ready", "True"), ("Target", "os-1")]
        await kube.delete(DataSource, member)
    status = {"sourceFormat": "pvc", "conditions": conditions, "lastImportedPVC": reference}
    await kube.create(DataImportCron, "cron", spec=cron_spec(), status=status)
    assert list((await row(DataImportCron, "cron")).values()) == ["cron", "pvc", "True", "os-1", None]
