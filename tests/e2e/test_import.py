"""Imports from real servers into a `restricted` namespace, judged by the bytes on the volume."""

import hashlib
import lzma
import tarfile

import pytest

from tests.e2e.harness.cluster import eventually
from tests.e2e.harness.disks import assert_holds, make_disk
from tests.e2e.harness.imports import backing, condition, container_disk, http, pvc
from tests.e2e.harness.sources import LOGIN, PASSWORD, SECRET_HEADER, Authority
from tests.e2e.harness.volumes import MIB
from tests.support.archives import ova, zipped
from tests.support.disks import entry, tar

STORAGE = "cdi.kubevirt.io/storage."
PREFERENCE = ["INSTANCETYPE_KUBEVIRT_IO_DEFAULT_PREFERENCE=fedora"]


def images(directory, *formats, **options):
    """The same disk in each format, and then the bytes that a guest would see."""
    made = [make_disk(directory, each, **options) for each in formats]
    return *(path.read_bytes() for path, _ in made), made[0][1]


def test_a_web_server(imports, cluster, namespace, volumes, uploads, web, authority, tmp_path):
    qcow2, vmdk, raw = images(tmp_path, "qcow2", "vmdk")
    checksum = f"sha256:{hashlib.sha256(qcow2).hexdigest()}"
    sources = {
        "raw": http(web.put("disk.raw", raw)),
        "qcow2": http(web.put("disk.qcow2", qcow2), checksum=checksum),
        "xz": http(web.put("disk.qcow2.xz", lzma.compress(qcow2, preset=0))),
    }
    disks = [
        *(imports.data_volume(name, source) for name, source in sources.items()),
        *(imports.data_volume(f"{name}-block", source, mode="Block") for name, source in sources.items()),
        imports.data_volume("vmdk", http(web.put("disk.vmdk", vmdk)), api="pvc"),
        imports.data_volume(
            "private", http(web.put("private/disk", raw, "https"), secretRef="login", certConfigMap="ca")
        ),
        imports.data_volume("sealed", http(web.put("sealed/disk", raw), secretExtraHeaders=["header"])),
    ]
    archive = http(web.put("files.tar.xz", lzma.compress(tar(("folder/file", b"unpacked")))))
    bare = {f"{STORAGE}import.endpoint": web.url("disk.qcow2")}
    cluster.apply(
        imports.secret("login", LOGIN),
        imports.secret("header", {"token": SECRET_HEADER}),
        imports.authorities("ca", authority),
        *disks,
        imports.data_volume("archive", archive, spec={"contentType": "archive"}),
        imports.data_volume("blank", {"blank": {}}),
        imports.manifest("PersistentVolumeClaim", "bare", annotations=bare, spec=imports.claim_spec()),
    )

    for disk in disks:
        imports.holds(disk["metadata"]["name"], raw)
    imports.succeed("archive", "blank")
    assert volumes.read(namespace, "archive", "folder/file") == b"unpacked"
    assert volumes.read(namespace, "blank") == bytes(16 * MIB)
    assert len(volumes.read(namespace, "qcow2")) == 16 * MIB
    assert len(volumes.read(namespace, "vmdk")) == 15 * MIB
    disk_file = f"{volumes.path(backing(disks[0]))}/disk.img"
    assert cluster.run("stat", "--format=%u:%g %a", disk_file).stdout == "107:107 660\n"
    uploads.wait_until_done("bare")
    assert_holds(volumes.read(namespace, "bare"), raw)

    done = imports.get("qcow2")
    assert (done["status"]["phase"], done["status"]["progress"]) == ("Succeeded", "100.0%")
    assert condition(done, "Running")["message"] == "Import Complete"
    assert ("ImportSucceeded", "Successfully imported into PVC qcow2") in imports.events("qcow2")
    warnings = cluster.list("events", "-n", namespace, "--field-selector=type=Warning,involvedObject.kind=DataVolume")
    assert not [event["message"] for event in warnings]
    eventually(lambda: not imports.names("pods"), "the importers to go")
    said = cluster.kubectl("get", "datavolumes,pvc,events", "-n", namespace, "-o", "json")
    assert not any(text in said for text in (PASSWORD, SECRET_HEADER, '-scratch"'))


def test_object_stores_and_registries(imports, cluster, web, object_store, registry, authority, tmp_path):
    qcow2, raw = images(tmp_path, "qcow2")
    imports.configure(config={"insecureRegistries": [registry.plain]})
    other_raw = images(tmp_path, "raw", seed=1)[1]
    registry.push("disks/single:1", qcow2, PREFERENCE)
    registry.push("disks/multi:1", {"s390x": other_raw, registry.architecture(): qcow2})
    trusted = {"certConfigMap": "ca"}
    sources = {
        "s3": {"s3": {"url": object_store.put("disk", qcow2, scheme="https"), "secretRef": "login", **trusted}},
        "s3-anonymous": {"s3": {"url": object_store.put("disk", raw, "public")}},
        "gcs": {"gcs": {"url": web.put("bucket/disk", qcow2)}},
        "plain": container_disk(f"{registry.plain}/disks/single:1"),
        "login": container_disk(f"{registry.secure}/disks/multi:1", secretRef="login", **trusted),
        "pull-secret": container_disk(f"{registry.secure}/disks/single:1", secretRef="pull", **trusted),
        "by-node": container_disk(f"{registry.local}/disks/single:1", pullMethod="node"),
    }
    cluster.apply(
        imports.secret("login", LOGIN),
        imports.secret("pull", {".dockerconfigjson": registry.docker_config()}, type="kubernetes.io/dockerconfigjson"),
        imports.authorities("ca", authority),
        *(imports.data_volume(name, source) for name, source in sources.items()),
        imports.data_volume(
            "s390x", container_disk(f"{registry.plain}/disks/multi:1", platform={"architecture": "s390x"})
        ),
    )

    for name in sources:
        imports.holds(name, raw)
    imports.holds("s390x", other_raw)
    for name in ("plain", "by-node"):
        assert imports.get(name)["metadata"]["labels"]["instancetype.kubevirt.io/default-preference"] == "fedora"
    eventually(lambda: not imports.names("pods"), "the importers to go")


def test_only_a_disk_is_taken_unless_raw_is_asked_for(imports, cluster, namespace, web, registry, tmp_path):
    qcow2, raw = images(tmp_path, "qcow2")
    imports.configure(config={"insecureRegistries": [registry.plain]})
    xva = tar(("ova.xml", b"<value/>"), ("Ref:1/00000000", qcow2))
    url, sums = web.put("vm.xva", xva), b"0123abcd  vm disk.qcow2\n"
    link = entry("disk/latest", tarfile.SYMTYPE, linkname="vm disk.qcow2")
    layers = {
        "summed": [tar(("disk/vm disk.qcow2", qcow2), link), tar(("disk/SHA256SUMS", sums), ("disk/.keep", b""))],
        "double": [tar(("disk/a.qcow2", qcow2)), tar(("disk/b.raw", raw))],
    }
    for name, its_layers in layers.items():
        registry.push_layers(f"disks/{name}", its_layers)
        cluster.apply(
            imports.data_volume(f"{name}-pod", container_disk(f"{registry.plain}/disks/{name}:1")),
            imports.data_volume(f"{name}-node", container_disk(f"{registry.local}/disks/{name}:1", pullMethod="node")),
        )
    cluster.apply(
        imports.data_volume("xva", http(url)),
        imports.data_volume("as-is", http(url), annotations={f"{STORAGE}import.format": "raw"}),
        imports.data_volume("misspelt", http(url), annotations={f"{STORAGE}import.format": "rwa"}),
    )

    imports.holds("as-is", xva)
    imports.says("xva", "Error", "Invalid format xva", "import.format: raw")
    imports.says("misspelt", "Error", "cannot be 'rwa'")
    for method in ("pod", "node"):
        imports.holds(f"summed-{method}", raw)
        imports.says(f"double-{method}", "Error", "more than one disk", "a.qcow2", "b.raw")
    cluster.kubectl("annotate", "pvc", "xva", "-n", namespace, f"{STORAGE}import.format=raw")
    imports.holds("xva", xva)


def test_a_disk_is_taken_out_of_its_archive(imports, cluster, namespace, web, tmp_path):
    qcow2, vmdk, raw = images(tmp_path, "qcow2", "vmdk")
    both = http(web.put("both.zip", zipped(("data.img", bytes(MIB)), ("vm/boot.qcow2", qcow2), streamed=True)))
    member = f"{STORAGE}import.member"
    cluster.apply(
        imports.data_volume("ova", http(web.put("vm.ova", ova(("vm-disk1.vmdk", vmdk))))),
        imports.data_volume("chosen", both, mode="Block", annotations={member: "vm/boot.qcow2"}),
        imports.data_volume("undecided", both),
    )

    imports.holds("ova", raw)
    imports.holds("chosen", raw)
    imports.says("undecided", "Error", "more than one disk: 'data.img', 'vm/boot.qcow2'", member)
    cluster.kubectl("annotate", "datavolume", "undecided", "-n", namespace, f"{member}=vm/boot.qcow2")
    imports.holds("undecided", raw)


def test_one_authority_for_the_cluster(imports, cdi, cluster, web, object_store, registry, authority, tmp_path):
    qcow2, raw = images(tmp_path, "qcow2")
    registry.push("disks/trusted:1", qcow2)
    sources = {
        "https": http(web.put("trusted.qcow2", qcow2, "https")),
        "s3": {"s3": {"url": object_store.put("trusted", qcow2, scheme="https"), "secretRef": "login"}},
        "registry": container_disk(f"{registry.secure}/disks/trusted:1", secretRef="login"),
    }

    def trust(authority, key):
        bundle = imports.authorities("cluster-ca", authority, key)
        cluster.apply(bundle | {"metadata": {"name": "cluster-ca", "namespace": cdi.namespace}})

    def start(prefix):
        cluster.apply(*(imports.data_volume(f"{prefix}-{kind}", source) for kind, source in sources.items()))
        return [f"{prefix}-{kind}" for kind in sources]

    cluster.apply(imports.secret("login", LOGIN))
    trust(Authority(tmp_path), "ca.pem")
    imports.configure(config={"importProxy": {"trustedCAProxy": "cluster-ca"}})
    for name in (refused := start("refused")):
        imports.says(name, "ImagePullFailed" if "registry" in name else "Error", "certificate", "not trusted")
    for key in ("ca.pem", "ca.crt"):
        trust(authority, key)
        for name in start(key):
            imports.holds(name, raw)
    for name in refused:
        imports.holds(name, raw)
    eventually(lambda: imports.names("configmaps,pods") == {"kube-root-ca.crt"}, "the clean-up")


def test_long_names_work_for_imports_uploads_and_clones(imports, cluster, namespace, uploads, web, tmp_path):
    def long_names(letter):
        return [letter * 63, letter * 64, "with.dots." + letter * 243, letter * 252 + "1", letter * 252 + "2"]

    path, raw = make_disk(tmp_path, "qcow2", mib=4)
    source = http(web.put("named.qcow2", path))
    imported, uploaded, cloned = map(long_names, "iuc")
    cluster.apply(
        *(imports.data_volume(name, source, mib=4) for name in imported),
        *(imports.data_volume(name, {"upload": {}}, mib=4) for name in uploaded),
        *(imports.data_volume(name, pvc(namespace, of), mib=4) for name, of in zip(cloned, imported, strict=True)),
    )
    for name in uploaded:
        cluster.wait("datavolume", name, namespace, ".status.phase", "UploadReady")
        with uploads.streaming(name) as body:
            body.write(path.read_bytes())

    for name in (*imported, *uploaded, *cloned):
        imports.holds(name, raw)
    eventually(lambda: not imports.names("pods,secrets,services"), "the clean-up")


def test_a_quota_with_little_to_spare_is_enough_for_a_device(imports, cluster, web, tmp_path):
    qcow2, vmdk, raw = images(tmp_path, "qcow2", "vmdk")
    fitting = {"raw": raw, "xz": lzma.compress(raw, preset=0), "qcow2": qcow2}
    sources = {name: http(web.put(f"quota/{name}", image)) for name, image in (fitting | {"vmdk": vmdk}).items()}
    # A class for each gives each a quota of its own. The smallest scratch claim is larger than that.
    hard = {f"{name}.storageclass.storage.k8s.io/requests.storage": "25Mi" for name in sources}
    device = {"mode": "Block", "mib": 20, "annotations": {f"{STORAGE}spoolLimit": "1Mi"}}
    cluster.apply(
        imports.manifest("ResourceQuota", "storage", spec={"hard": hard}),
        *(imports.data_volume(name, source, storage_class=name, **device) for name, source in sources.items()),
    )

    for name in fitting:
        imports.holds(name, raw)
    imports.says("vmdk", "ErrExceededQuota", "vmdk-scratch", "Mi more is needed")
    assert imports.names("pvc") == set(sources)


def test_scratch_is_claimed_only_for_what_must_be_spooled(imports, cluster, volumes, web, tmp_path):
    qcow2, vmdk, raw = images(tmp_path, "qcow2", "vmdk")
    little = {f"{STORAGE}spoolLimit": "1Mi"}
    sources = {"qcow2": web.put("streamed", qcow2), "vmdk": web.put("spooled", vmdk), "cramped": web.url("spooled")}
    volumes.add(mib=64, storage_class="vmdk")
    ballast = f"{volumes.path(volumes.add(mib=64, storage_class='cramped'))}/ballast"
    cluster.run("fallocate", "--length=62M", ballast)
    quota = imports.manifest("ResourceQuota", "claims", spec={"hard": {"persistentvolumeclaims": "3"}})
    cluster.apply(
        quota,
        *(
            imports.data_volume(name, http(url), annotations=little, storage_class=name)
            for name, url in sources.items()
        ),
    )

    imports.holds("qcow2", raw)
    imports.says("vmdk", "ErrExceededQuota", "vmdk-scratch", "Raise the ResourceQuota")
    cluster.apply(quota | {"spec": {"hard": {"persistentvolumeclaims": "5"}}})
    imports.holds("vmdk", raw)
    assert imports.get("vmdk")["status"].get("restartCount", 0) == 0
    imports.says("cramped", "Error", "spool", "scratchSize")
    cluster.run("rm", ballast)
    imports.holds("cramped", raw)
    eventually(lambda: imports.names("pvc,pods") == set(sources), "the scratch claims to go")


@pytest.fixture
def isolated_controller(cdi, node):
    """The controller's pod, which can open no connection to another pod."""
    (pod,) = (pod for pod in cdi.pods() if pod["metadata"]["name"].startswith("cdi-deployment"))
    rule = ("FORWARD", "--source", pod["status"]["podIP"], "--jump", "DROP")
    node.run("iptables", "--insert", *rule)
    yield pod
    node.run("iptables", "--delete", *rule)


def test_progress_needs_no_route_to_workers_and_kills_lose_nothing(
    imports, cdi, cluster, namespace, web, isolated_controller, tmp_path
):
    def progress(volume):
        return float(volume.get("status", {}).get("progress", "").removesuffix("%").replace("N/A", "") or 0)

    (proxy,) = (pod for pod in cdi.pods() if pod["metadata"]["name"].startswith("cdi-uploadproxy"))
    dial = f"import socket; socket.create_connection(({proxy['status']['podIP']!r}, 8443), 1)"
    inside = ("kubectl", "exec", "-n", cdi.namespace, isolated_controller["metadata"]["name"], "--")
    assert "timed out" in cluster.run(*inside, "python3", "-c", dial, check=False).stderr
    raw, _ = images(tmp_path, "raw", mib=16)
    url = web.put("slow/disk", raw)
    # With so little to spare, a second try fits only if the first one's file is removed.
    cluster.apply(
        imports.data_volume("killed", http(url), volume_mib=18),
        imports.data_volume("evicted", http(url), mode="Block"),
        imports.data_volume("spared", http(url)),
    )
    first = progress(imports.until("killed", progress, "to show progress"))
    imports.until("killed", lambda volume: first < progress(volume) < 100, "to advance")
    imports.until("evicted", progress, "to show progress")
    imports.kill(imports.get("importer-killed", "pod"))
    cluster.kubectl("delete", "pod", "importer-evicted", "-n", namespace, "--wait=false")
    imports.kill(isolated_controller)

    for name in ("killed", "evicted", "spared"):
        imports.holds(name, raw)
    assert imports.get("killed")["status"]["restartCount"] == 1
    assert len(web.requests("slow/disk")) == 5
    # Other tests take a restart for a fault.
    cluster.kubectl("delete", "pod", isolated_controller["metadata"]["name"], "-n", cdi.namespace)
