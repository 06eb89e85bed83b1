"""A transfer that cannot go on says why, and goes on once the cause is removed."""

from functools import partial
from urllib.parse import urlsplit

import pytest

from tests.e2e.harness.cluster import eventually
from tests.e2e.harness.disks import make_disk
from tests.e2e.harness.imports import backing, container_disk, http, pvc
from tests.e2e.harness.sources import LOGIN
from tests.e2e.harness.volumes import MIB, STORAGE_CLASS

LOGIN_PAGE = b"<!DOCTYPE html><html><body>Please log in</body></html>"


def test_trouble_with_the_source(imports, cluster, namespace, web, registry, authority, tmp_path):
    _, raw = make_disk(tmp_path)
    url, secure, private = web.put("disk", raw), web.url("disk", "https"), web.put("private/disk", raw)
    host = f"images.{namespace}.svc.cluster.local"
    sources = {
        "no-secret": http(private, secretRef="login"),
        "no-authority": http(secure, certConfigMap="ca"),
        "password": http(private, secretRef="mistyped"),
        "dns": http(url.replace(cluster.address, host)),
        "not-found": http(web.url(f"{namespace}/late") + "?signature=hidden"),
        "web-page": http(web.put("page", LOGIN_PAGE)),
        "no-image": container_disk(f"{registry.local}/{namespace}/late:1", pullMethod="node"),
    }
    cluster.apply(
        imports.secret("mistyped", LOGIN | {"secretKey": "wrong"}),
        *(imports.data_volume(name, source) for name, source in sources.items()),
        imports.data_volume("checksum", http(url, checksum="md5:" + "0" * 32)),
    )

    imports.says("no-secret", "FailedMount", f"Secret login does not exist in namespace {namespace}")
    imports.says("no-authority", "FailedMount", f"ConfigMap ca does not exist in namespace {namespace}")
    assert f"Blocked at Secret {namespace}/login." in imports.command("explain", "dv/no-secret")
    cluster.apply(imports.secret("login", LOGIN), imports.authorities("ca", authority))
    imports.says("no-image", "ImagePullFailed", f"{namespace}/late:1")
    registry.push(f"{namespace}/late:1", raw)
    imports.says("password", "Error", "HTTP 401", "Check the credentials")
    cluster.apply(imports.secret("mistyped", LOGIN))
    assert "hidden" not in str(imports.says("not-found", "Error", "HTTP 404")["status"])
    web.put(f"{namespace}/late", raw)
    imports.says("web-page", "Error", "web page", f"{len(LOGIN_PAGE)} bytes")
    cluster.patch("datavolume", "web-page", {"spec": {"source": http(url)}}, namespace)
    imports.says("dns", "Error", f"Cannot resolve the host name {host}")
    subsets = [{"addresses": [{"ip": cluster.address}], "ports": [{"port": urlsplit(url).port}]}]
    cluster.apply(
        imports.manifest("Service", "images", spec={"clusterIP": "None"}),
        imports.manifest("Endpoints", "images", subsets=subsets),
    )
    assert imports.says("checksum", "ChecksumError", "checksum mismatch")["status"]["phase"] == "Failed"

    for name in sources:
        imports.holds(name, raw)
    assert imports.get("checksum")["status"]["phase"] == "Failed"
    assert "importer-checksum" not in imports.names("pods")
    cluster.patch("datavolume", "checksum", {"spec": {"source": {"http": {"checksum": None}}}}, namespace)
    imports.until("checksum", lambda it: it["status"]["phase"] != "Failed", "to start over")
    imports.holds("checksum", raw)


def test_trouble_with_the_volume(imports, cluster, namespace, volumes, web, tmp_path):
    path, raw = make_disk(tmp_path, "qcow2")
    cluster.apply(STORAGE_CLASS | {"metadata": {"name": "growing"}, "allowVolumeExpansion": True})
    filling = imports.data_volume("filling", http(web.put("slow/filling", raw)))
    small = imports.data_volume("small", http(web.put("large", path)), mib=4, volume_mib=32, storage_class="growing")
    cluster.apply(filling, small)

    directory = volumes.path(volume := backing(filling))
    imports.until("filling", lambda _: "disk.img" in cluster.run("ls", "-A", directory).stdout, "to be written")
    ballast = volumes.fill(volume)
    imports.says("filling", "Error", "DataVolume too small to contain image")
    cluster.run("rm", ballast)
    imports.says("small", "Error", "DataVolume too small to contain image", "at least 8Mi")
    cluster.patch(
        "datavolume", "small", {"spec": {"storage": {"resources": {"requests": {"storage": "8Mi"}}}}}, namespace
    )

    for name in ("small", "filling"):
        imports.holds(name, raw)


def test_a_device_that_may_not_be_opened(imports, cluster, namespace, volumes, web, tmp_path):
    path, _ = make_disk(tmp_path)
    source = http(web.put("disk", path))
    sources = {"import": source, "upload": {"upload": {}}, "clone": pvc(namespace, "golden")}
    made = [imports.data_volume(name, each, mode="Block", forbidden=True) for name, each in sources.items()]
    cluster.apply(imports.data_volume("golden", source, mib=8), *made)

    for name in sources:
        imports.says(name, "Error", "No permission to open the block device", "device_ownership_from_security_context")
        assert not volumes.read(namespace, name).strip(b"\xa5")
    for pod in ("importer-import", "cdi-upload-upload"):
        log = eventually(partial(cluster.kubectl, "logs", "-n", namespace, pod, check=False), f"the log of {pod}")
        assert "Traceback" not in log


def test_a_volume_or_scratch_that_fills_under_an_upload_or_a_clone(
    imports, cluster, namespace, volumes, uploads, web, tmp_path
):
    (vmdk, raw), (plain, _) = (make_disk(tmp_path, each) for each in ("vmdk", "raw"))
    scratch = volumes.add(mib=64, storage_class="spooled")
    wants_scratch = {"cdi.kubevirt.io/storage.import.requiresScratch": "true"}
    made = {
        "streamed": imports.data_volume("streamed", {"upload": {}}),
        "converted": imports.data_volume("converted", {"upload": {}}),
        "spooled": imports.data_volume("spooled", {"upload": {}}, annotations=wants_scratch, storage_class="spooled"),
        "clone": imports.data_volume("clone", pvc(namespace, "golden")),
    }
    volume = {name: backing(each) for name, each in made.items()}
    ballast = [volumes.fill(volume["clone"])]
    cluster.apply(imports.data_volume("golden", http(web.put("disk", plain)), mib=8), *made.values())

    def upload_while_filling(name, image, filled, route="upload"):
        content = image.read_bytes()
        uploads.wait_until_ready(name)
        with uploads.streaming(name, route=route) as body:
            body.write(content[:MIB])
            eventually(lambda: "disk.img" in cluster.run("ls", "-A", volumes.path(volume[name])).stdout, "the upload")
            ballast.append(volumes.fill(filled))
            body.write(content[MIB:])

    with pytest.raises(AssertionError, match="No space left"):
        upload_while_filling("streamed", plain, volume["streamed"])
    upload_while_filling("converted", vmdk, volume["converted"], "upload-async")  # It is answered before it fails.
    with pytest.raises(AssertionError, match="scratchSize"):
        upload_while_filling("spooled", vmdk, scratch)
    imports.says("clone", "Error", "DataVolume too small to contain image", "Delete the other files")
    for name in ("streamed", "converted"):
        imports.has_said(name, "Error", "DataVolume too small to contain image", "No space left")
    imports.has_said("spooled", "Error", "spool", "scratchSize")
    for name in made:
        assert imports.get(name)["status"]["phase"] != "Succeeded"
        assert "disk.img" not in cluster.run("ls", volumes.path(volume[name])).stdout

    cluster.run("rm", *ballast)
    for name in ("streamed", "converted", "spooled"):
        imports.until(name, lambda it: it["status"].get("restartCount"), "to be restarted")
        uploads.wait_until_ready(name)
        assert "The upload failed: " in imports.command("explain", f"dv/{name}")  # From the log of the previous run.
        uploads.send(name, vmdk)
    for name in made:
        imports.holds(name, raw)


def test_a_refused_upload_is_explained_until_another_begins(imports, cluster, uploads, tmp_path):
    path, raw = make_disk(tmp_path, mib=32)
    cluster.apply(imports.data_volume("disk", {"upload": {}}, mib=32))
    uploads.wait_until_ready("disk")
    assert "Nothing blocks it." in imports.command("explain", "dv/disk")
    with pytest.raises(AssertionError, match="web page"), uploads.streaming("disk") as body:
        body.write(LOGIN_PAGE)
    for command in (("explain", "dv/disk"), ("status",)):
        assert "web page" in imports.command(*command)

    with uploads.streaming("disk") as body, path.open("rb") as image:

        def shows_a_rate():
            body.write(image.read(MIB))
            return "B/s" in imports.command("status")

        eventually(shows_a_rate, "the second upload to show")
        assert "Nothing blocks it." in imports.command("explain", "dv/disk")
        body.write(image.read())
    imports.holds("disk", raw)


def test_trouble_with_the_pod(imports, cluster, web, tmp_path):
    def memory(amount):
        return {"podResourceRequirements": {"requests": {"memory": amount}, "limits": {"memory": amount}}}

    path, raw = make_disk(tmp_path)
    imports.configure(workload={"nodeSelector": {"disks": "welcome"}}, config=memory("20Mi"))
    quota = imports.manifest("ResourceQuota", "pods", spec={"hard": {"pods": "0"}})
    cluster.apply(quota, imports.data_volume("disk", http(web.put("disk", path))))

    imports.says("disk", "ErrExceededQuota", "Pod importer-disk", "Raise the ResourceQuota")
    cluster.apply(quota | {"spec": {"hard": {"pods": "5"}}})
    imports.says("disk", "Unschedulable", "node affinity/selector")
    imports.configure(workload={"nodeSelector": {"disks": None}})
    imports.says("disk", "OOMKilled", "podResourceRequirements.limits.memory")
    imports.configure(config=memory("200Mi"))
    imports.holds("disk", raw)
