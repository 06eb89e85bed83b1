"""Every kind of worker does its job with the least resources that the manual states, and leaves a receipt."""

import hashlib

from tests.e2e.harness.disks import make_disk
from tests.e2e.harness.imports import container_disk, http, pvc
from tests.e2e.test_cron import Crons

DIGEST = "cdi.kubevirt.io/storage.source.digest"


def test_workers_fit_a_limit_range_down_to_the_least(imports, cluster, namespace, volumes, web, registry, tmp_path):
    def limit_range(memory):
        container = {"type": "Container", "max": {"cpu": "100m", "memory": memory}, "maxLimitRequestRatio": {"cpu": 2}}
        pod = {"type": "Pod", "max": {"cpu": "110m", "memory": "192Mi"}}
        return imports.manifest("LimitRange", "small", spec={"limits": [container, pod]})

    def digest_of(claim):
        return imports.get(claim, "pvc")["metadata"]["annotations"][DIGEST]

    crons, (path, raw) = Crons(imports, cluster, namespace, volumes), make_disk(tmp_path, "qcow2", mib=4)
    image_digest = registry.push(f"{namespace}/disk:1", path.read_bytes())
    pulled = container_disk(f"{registry.local}/{namespace}/disk:1", pullMethod="node")
    cluster.apply(limit_range("128Mi"))
    cluster.apply(imports.data_volume("pulled", pulled, mode="Block", mib=8, volume_mib=8))
    imports.says("pulled", "ErrStartingPod", f"LimitRange small in namespace {namespace}", "max.memory", "160Mi")

    cluster.apply(
        limit_range("160Mi"),
        crons.manifest("web", http(web.put("small.qcow2", path)), versions=1),
        imports.data_volume("copy", pvc(namespace, "pulled"), mode="Block", mib=8, volume_mib=8),
    )
    polled = crons.offers("web", raw)
    for name in ("pulled", "copy"):
        imports.holds(name, raw)
    assert digest_of(polled) == f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"
    listed = imports.command("status", "--from", image_digest).splitlines()[1:]
    assert [line.split()[:2] for line in listed] == [["pvc/copy", "pvc"], ["pvc/pulled", "-"]]
