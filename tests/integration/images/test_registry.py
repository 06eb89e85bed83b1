"""containerDisks, from a scripted registry."""

import gzip
import json
import tarfile

import pytest
import zstandard
from aiohttp import web

from cdi_async.images import (
    ChecksumError,
    FileTarget,
    HttpStatusError,
    InvalidImageError,
    SettingError,
    Spool,
    TlsError,
    import_image,
)
from cdi_async.images.remote import Login, RegistrySource
from tests.support.archives import ova, zipped
from tests.support.disks import KIB, converted, disk, entry, imported, tar
from tests.support.image_server import QUICK, File, answer, self_signed, serving
from tests.support.registry import blob_path, push, put

DATA, OTHER = disk(256 * KIB), disk(256 * KIB, seed=1)
LAYER = gzip.compress(tar(entry("disk", tarfile.DIRTYPE), ("disk/a.img", DATA)))


def source(server, **options):
    return RegistrySource(
        f"docker://{server.host}/os", **{"insecure_registries": (server.host,), **options}, network=QUICK
    )


def guard(server, authorization, challenge):
    for path, handler in list(server.routes.items()):
        refusal = answer(401, WWW_Authenticate=challenge)
        server.add(
            path, lambda r, h=handler, no=refusal: (h if r.headers.get("Authorization") == authorization else no)(r)
        )


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress, bytes])
@pytest.mark.parametrize("driver", ["raw", "qcow2"])
async def test_a_disk_in_a_layer_needs_no_spool(tmp_path, out, server, pack, driver):
    push(server, pack(tar(("./disk/a", converted(tmp_path, DATA, driver).read_bytes()))), Env=["A=b=c"])
    result = await import_image(source(server), FileTarget(out / "disk"), spool=Spool(tmp_path / "missing"))
    assert ((out / "disk").read_bytes(), result.format, result.environment) == (DATA, driver, {"A": "b=c"})


LAYERS = {
    "the top layer wins": ([("disk/a.img", OTHER)], OTHER),
    "a disk takes the place of a removed one": ([("disk/b.img", OTHER), ("disk/.wh.a.img", b"")], OTHER),
    "other files do not matter": ([("disks/b", OTHER), ("etc/disk/b", OTHER), ("disk/.wh.b", b"")], DATA),
    "an empty layer": ([], DATA),
    "a whiteout hides the file": ([("disk/.wh.a.img", b"")], None),
    "a whiteout hides the directory": ([(".wh.disk", b"")], None),
    "an opaque directory hides what is below": ([("disk/.wh..wh..opq", b"")], None),
    "but not its own files": ([("disk/.wh..wh..opq", b""), ("disk/a.img", OTHER)], OTHER),
    "a link replaces the file": ([entry("disk/a.img", tarfile.SYMTYPE, linkname="x")], None),
}


@pytest.mark.parametrize(("top", "expected"), LAYERS.values(), ids=LAYERS)
async def test_layers_are_searched_from_the_top(out, server, top, expected):
    push(server, LAYER, gzip.compress(tar(*top)))
    if expected:
        assert await imported(source(server), out) == expected
    else:
        with pytest.raises(InvalidImageError, match="Failed to find VM disk image file in the container image"):
            await imported(source(server), out)
        assert not list(out.iterdir())


DISK, SUMS = ("disk/vm.img", DATA), ("disk/SHA256SUMS", b"0123abcd" * 8 + b"  vm.img\n")
COMPANIONS = [SUMS, ("disk/README.gz", gzip.compress(b"Read me")), ("disk/vm.sig", OTHER[:566] + b"\1")]
ZIP = ("disk/drivers.zip", zipped(("setup.exe", OTHER[:1001])))


@pytest.mark.parametrize(
    "layers",
    [[[*COMPANIONS, ZIP, DISK]], [[DISK, ZIP, *COMPANIONS]], [[DISK], COMPANIONS], [COMPANIONS, [DISK]]],
    ids=["before", "after", "above", "below"],
)
async def test_other_files_beside_the_disk_are_passed_over(out, server, layers):
    push(server, *(gzip.compress(tar(*files), 1) for files in layers))
    assert await imported(source(server), out) == DATA
    assert len(paths := [request.path for request in server.requests]) == len(set(paths))


REFUSED = {
    "two disks in a layer": ([[DISK, ("disk/b", OTHER)]], "more than one disk: '/disk/b', '/disk/vm.img'"),
    "two disks far apart": ([[("disk/b", OTHER)], [SUMS], [DISK]], "more than one disk"),
    "one name twice": ([[DISK, (DISK[0], OTHER)]], "more than one disk"),
    "a disk and its changes": ([[DISK, ("disk/delta", b"COWD\1")]], "more than one disk"),
    "only a text": ([[SUMS]], "A text of 73 bytes"),
    "an archive and a text": ([[ZIP], [SUMS]], "archive has no disk"),
    "only texts": ([[SUMS, ("disk/a", b"text")]], "None of these is a disk: '/disk/SHA256SUMS', '/disk/a'"),
}


@pytest.mark.parametrize(("layers", "cause"), REFUSED.values(), ids=REFUSED)
async def test_an_image_must_hold_exactly_one_disk(out, server, layers, cause):
    push(server, *(tar(*files) for files in layers))
    with pytest.raises(InvalidImageError, match=cause):
        await imported(source(server), out)
    assert not list(out.iterdir())


@pytest.mark.parametrize("driver", ["qcow2", "vmdk"])
async def test_a_second_disk_is_seen_after_a_converted_one(tmp_path, out, server, driver):
    push(server, LAYER, tar(("disk/b", converted(tmp_path, DATA, driver).read_bytes())))
    with pytest.raises(InvalidImageError, match="more than one disk"):
        await imported(source(server), out)
    assert not list(out.iterdir())


async def test_verbatim_takes_the_likeliest_file(out, server):
    push(server, tar(SUMS, ZIP))
    await import_image(source(server), FileTarget(out / "disk", verbatim=True))
    assert (out / "disk").read_bytes() == ZIP[1]


def link(name, target, kind=tarfile.SYMTYPE):
    return entry(name, kind, linkname=target)


STORED = ("images/vm.img", DATA)
LINKED = {
    "in the same layer": [[STORED, ("images/other.img", OTHER), link("disk/a", "../images/vm.img")]],
    "in a layer above": [[link("disk/a", "/images/vm.img"), (STORED[0], OTHER)], [STORED, SUMS]],
    "through more links": [[STORED, link("latest", "images"), link("disk/a", "/latest/vm.img")]],
    "the directory itself": [[STORED, link("disk", "/images")]],
    "a hard link": [[STORED, link("disk/a", STORED[0], tarfile.LNKTYPE)], [(STORED[0], OTHER)]],
    "in an archive": [[SUMS, ("disk/vm.ova", ova(("vm.img", DATA)))]],
}


@pytest.mark.parametrize("layers", LINKED.values(), ids=LINKED)
async def test_the_disk_may_lie_behind_a_link_or_in_an_archive(out, server, layers):
    push(server, *(tar(*files) for files in layers))
    assert await imported(source(server), out) == DATA


@pytest.mark.parametrize("top", [("images/.wh.vm.img", b""), link("images", "/images/loop"), ("disk/.wh.a", b"")])
async def test_a_link_may_lead_nowhere(out, server, top):
    push(server, tar(STORED, link("disk/a", "/images/vm.img")), tar(top))
    with pytest.raises(InvalidImageError, match="Failed to find VM disk image file"):
        await imported(source(server), out)


def push_artifact(server, *files):
    title = "org.opencontainers.image.title"
    layers = [put(server, "blobs", data) | ({"annotations": {title: name}} if name else {}) for name, data in files]
    return put(server, "manifests", {"config": put(server, "blobs", b"{}"), "layers": layers}, "latest")


async def test_an_artifacts_layers_are_its_files(tmp_path, out, server):
    qcow2 = converted(tmp_path, DATA, "qcow2").read_bytes()
    for files in (
        [("", qcow2)],
        [("", LAYER)],
        [("vm.ova", ova(("vm.qcow2", qcow2)))],
        [SUMS, ("vm.raw.zst", zstandard.compress(DATA)), ("", b"Read me")],
    ):
        pushed = push_artifact(server, *files)
        result = await import_image(source(server), FileTarget(out / "disk", "replace"))
        assert ((out / "disk").read_bytes(), result.digest) == (DATA, pushed["digest"])
        assert result.received_bytes == sum(len(data) for _, data in files)
    push_artifact(server, ("a.qcow2", qcow2), ("b.raw", OTHER))
    with pytest.raises(InvalidImageError, match=r"more than one disk: 'a\.qcow2', 'b\.raw'"):
        await imported(source(server), out)


async def test_a_layer_must_match_its_digest(out, server):
    push(server, LAYER)
    server.add(blob_path(LAYER), gzip.compress(tar(("disk/a.img", OTHER))))
    with pytest.raises(ChecksumError):
        await imported(source(server), out)
    assert not list(out.iterdir())


async def test_the_architecture_is_picked_from_an_index(out, server):
    images = [push(server, LAYER, tag=None), push(server, tar(("disk/b", OTHER)), architecture="s390x", tag=None)]
    put(server, "manifests", {"manifests": images}, "latest")
    assert await imported(source(server, architecture="amd64"), out) == DATA
    assert await imported(source(server, architecture="s390x"), out) == OTHER
    with pytest.raises(InvalidImageError, match=r'index for architecture "arm64"\)\. It is for: amd64, s390x'):
        await imported(source(server, architecture="arm64"), out)


async def test_the_wrong_kind_of_image_is_refused(out, server):
    push(server, LAYER, architecture="s390x")
    with pytest.raises(InvalidImageError, match="It is for: s390x"):
        await imported(source(server, architecture="amd64"), out)
    push(server, LAYER, Labels={"containers.bootc": "1"})
    with pytest.raises(InvalidImageError, match="bootc"):
        await imported(source(server), out)


async def test_a_token_is_fetched_once_and_kept_from_the_blob_store(out, server, other_server):
    async def issue(request):
        assert dict(request.query) == {"service": "a,b", "scope": "repository:os:pull"}
        return web.json_response(
            {"token": "t"}, status=200 if request.headers["Authorization"] == "Basic dTpw" else 401
        )

    push(server, LAYER)
    stored = File(LAYER, {}, faults=[("cut", 1000)])
    server.add(blob_path(LAYER), answer(307, Location=other_server.add("/blob", stored)))
    guard(server, "Bearer t", f'Bearer realm="{other_server.add("/token", issue)}",service="a,b"')
    assert await imported(source(server, login=Login("u", "p")), out) == DATA
    seen = [(request.path, "Authorization" in request.headers) for request in other_server.requests]
    assert seen == [("/token", True), ("/blob", False), ("/blob", False)]
    assert stored.sent == len(LAYER)


async def test_an_identity_token_is_traded_for_an_access_token(out, server, other_server):
    async def issue(request):
        form = dict(await request.post())
        valid = form.pop("refresh_token") == "fresh+secret"
        assert (request.method, "Authorization" in request.headers) == ("POST", False)
        assert form == {
            "grant_type": "refresh_token",
            "client_id": "cdi-async",
            "service": "images",
            "scope": "repository:os:pull",
        }
        return web.json_response({"access_token": "t"}) if valid else web.Response(status=400)

    def holding(token):
        entry = {"auth": "dTo=", "identitytoken": token}  # A user with no password, as `docker login` leaves it.
        return source(server, docker_config=json.dumps({"auths": {server.host: entry}}))

    push(server, LAYER)
    guard(server, "Bearer t", f'Bearer realm="{other_server.add("/token", issue)}",service="images"')
    assert await imported(holding("fresh+secret"), out) == DATA
    with pytest.raises(HttpStatusError, match=r"identitytoken \(HTTP 400\). Log in again") as refusal:
        await imported(holding("stale+secret"), out)
    assert "secret" not in str(refusal.value)
    guard(server, "Basic dTpw", 'Basic realm="registry"')
    with pytest.raises(SettingError, match="takes no identitytoken"):
        await imported(holding("fresh+secret"), out)


async def test_only_a_matching_entry_of_a_docker_config_is_sent(out, server):
    push(server, LAYER)
    guard(server, "Basic dTpw", 'Basic realm="registry"')
    auths = {"other.test": {"auth": "dTpw"}}
    with pytest.raises(HttpStatusError, match=f"no entry for the registry {server.host}"):
        await imported(source(server, docker_config=json.dumps({"auths": auths})), out)
    assert not any("Authorization" in request.headers for request in server.requests)
    auths[server.host] = {"username": "u", "password": "p"}
    assert await imported(source(server, docker_config=json.dumps({"auths": auths})), out) == DATA


async def test_only_a_listed_registry_may_be_insecure(tmp_path, out, server):
    async with serving(self_signed(tmp_path)[0]) as untrusted:
        for each in (server, untrusted):
            push(each, LAYER)
            with pytest.raises(TlsError, match="insecure registry"):
                await imported(source(each, insecure_registries=("127.0.0.1",)), out)
            assert await imported(source(each), out) == DATA


async def test_a_digest_pins_the_image(out, server):
    index = put(server, "manifests", {"manifests": [push(server, LAYER, tag=None)]}, "latest")
    assert (await source(server).version()).digest == index["digest"]
    push(server, tar(("disk/b", OTHER)))
    result = await import_image(source(server, pin=index["digest"], architecture="amd64"), FileTarget(out / "pinned"))
    assert ((out / "pinned").read_bytes(), result.digest) == (DATA, index["digest"])
    server.routes[f"/v2/os/manifests/{index['digest']}"] = server.routes["/v2/os/manifests/latest"]
    with pytest.raises(ChecksumError):
        await imported(source(server, pin=index["digest"]), out)
