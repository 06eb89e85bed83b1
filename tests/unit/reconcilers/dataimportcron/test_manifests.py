from datetime import UTC, datetime

import pytest

from cdi_async.api import names
from cdi_async.reconcilers.dataimportcron import manifests
from cdi_async.reconcilers.dataimportcron.imports import Placement, desired
from cdi_async.runtime import Key
from cdi_async.storage.config import Config
from cdi_async.transfer import one_shot
from cdi_async.transfer.settings import Settings
from tests.support.crons import cron_value, digest
from tests.support.structs import plain
from tests.support.volumes import HTTP, job_of, size

POLLED = {names.POLLED_DIGEST: digest(1)}
S3 = {"s3": HTTP["http"]}


def volume(placement=None, **options):
    cron = cron_value(wanted=1, **options)
    return plain(manifests.data_volume(cron, desired(cron), placement or Placement(), datetime.now(UTC)))


@pytest.mark.parametrize(
    ("given", "pinned"),
    [("host:5000/a/b:tag", "host:5000/a/b"), ("host:5000/b", "host:5000/b"), (f"b:tag@{digest(2)}", "b")],
)
def test_an_image_is_pinned_to_its_digest(given, pinned):
    source = volume(source={"registry": {"url": f"docker://{given}"}})["spec"]["source"]
    assert source == {"registry": {"url": f"docker://{pinned}@{digest(1)}"}}


PINS = {
    "a checksum": (HTTP, POLLED | {names.SOURCE_CHECKSUM: "md5:00"}, "md5:00", None),
    "a validator": (HTTP, POLLED | {names.IMPORT_VALIDATOR: "etag:1"}, None, "etag:1"),
    "an object's version": (S3, POLLED | {names.IMPORT_VALIDATOR: "version:1"}, None, "version:1"),
    "a digest set by hand": (HTTP, {names.POLLED_DIGEST: digest(2), names.IMPORT_VALIDATOR: "etag:2"}, digest(1), None),
}


@pytest.mark.parametrize(("source", "annotations", "checksum", "validator"), PINS.values(), ids=PINS)
def test_a_download_is_pinned_to_what_the_poll_saw(source, annotations, checksum, validator):
    made = volume(source=source, annotations=annotations)
    assert made["spec"]["source"].get("http", {}).get("checksum") == checksum
    assert made["metadata"]["annotations"].get(names.IMPORT_VALIDATOR) == validator


@pytest.mark.parametrize(("given", "expected"), [([], ["ReadWriteOnce"]), (["ReadWriteMany"], ["ReadWriteMany"])])
def test_a_profile_may_choose_the_access_mode(given, expected):
    made = volume(Placement(read_write_once=True), storage={"accessModes": given, **size("1Gi")})
    assert made["spec"]["storage"]["accessModes"] == expected


def test_a_plain_claim_gets_the_default_class_for_virtual_machines():
    made = volume(Placement(storage_class="virt"), template={"spec": {"source": HTTP, "pvc": size("1Gi")}})
    assert made["spec"]["pvc"]["storageClassName"] == "virt"


def poller_pod(cron):
    config = Config.of(None)
    plan = manifests.poller(cron, "", None, config)
    return plain(
        one_shot.manifest(
            Key(cron.namespace, manifests.poller_name(cron)), plan, manifests.as_pod_owner(cron), config, Settings()
        )
    )


def test_a_poller_stands_where_the_importer_will():
    metadata = {"labels": {"egress": "web"}, "annotations": {"k8s.v1.cni.cncf.io/networks": "outside"}}
    template = {"metadata": metadata, "spec": {"source": HTTP, "serviceAccountName": "images"}}
    cron = cron_value(template=template, annotations={names.CHECKSUM_URL: "https://example.com/SUMS\n"})
    pod = poller_pod(cron)
    assert (pod["metadata"]["name"], pod["spec"]["serviceAccountName"]) == ("poller-cron-01234567", "images")
    assert all(pod["metadata"][part].items() >= metadata[part].items() for part in metadata)
    assert job_of(pod)["checksumUrl"] == "https://example.com/SUMS"


@pytest.mark.parametrize(("method", "minutes"), [("pod", 5), ("node", 60)])
def test_a_node_has_time_to_pull_a_whole_disk(method, minutes):
    cron = cron_value(source={"registry": {"url": "docker://example.com/windows", "pullMethod": method}})
    pod = poller_pod(cron)
    assert pod["spec"]["activeDeadlineSeconds"] == minutes * 60
