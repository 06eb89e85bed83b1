"""oVirt disks, from the real imageio daemon behind a scripted engine."""

import asyncio
import json
import socket

import msgspec
import pytest
from aiohttp import web

from cdi_async.images import DeviceTarget, FileTarget, SourceError, TooLargeError, errors
from cdi_async.images.extents import import_extents
from cdi_async.images.sources.client import connect
from cdi_async.images.sources.imageio.daemon import Daemon
from cdi_async.images.sources.imageio.source import ImageioSource, Pauses
from cdi_async.images.sources.network import Login
from tests.support import migrations, ovirt
from tests.support.chains import two_snapshots
from tests.support.disks import KIB, MIB, allocated, converted
from tests.support.image_server import QUICK, File, answer
from tests.support.waiting import eventually

FIRST, SECOND = {"current": "snapshot-0"}, {"current": "snapshot-1", "previous": "snapshot-0"}
OLD = b"\xff" * 8 * MIB

daemon, tls = migrations.daemon, migrations.tls  # Fixtures.


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    return two_snapshots(tmp_path_factory.mktemp("chain"))


@pytest.fixture
async def engine(daemon, chain):
    async with ovirt.running_engine(daemon, [each.layer for each in chain.snapshots]) as running:
        yield running
        assert not running.open_transfers, "The disk was left locked"


@pytest.fixture
def path(out):
    return out / "disk.img"


@pytest.fixture
def copy(engine, tls, path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "/dev/null")  # The system's roots are slow to load.

    async def copy(target=None, **changes):
        settings = {
            "url": engine.url,
            "login": Login(ovirt.USER, ovirt.PASSWORD),
            "disk_id": ovirt.DISK,
            "network": msgspec.structs.replace(QUICK, ca_paths=tls[:1]),
            "pauses": Pauses(locked=0.01, phase=0.001),
        }
        return await import_extents(ImageioSource(**settings | changes), target or FileTarget(path, "discard"))

    return copy


def holds(path, snapshot):
    return path.read_bytes() == snapshot.content


async def test_a_disk_comes_without_its_zeros_and_all_is_closed(copy, engine, chain, path):
    imported = await copy()
    assert holds(path, chain["snapshot-1"])
    assert await engine.sent_bytes() == imported.received_bytes == 3 * MIB // 2
    assert allocated(path) <= 2 * MIB
    assert (engine.transfers[0].actions, engine.tokens) == (["finalize"], set())


async def test_a_delta_fetches_only_its_own_clusters(copy, chain, path):
    await copy(**FIRST)
    assert holds(path, chain["snapshot-0"])
    assert (await copy(**SECOND)).received_bytes == 576 * KIB
    assert holds(path, chain["snapshot-1"])
    assert allocated(path) <= 2 * MIB


async def test_a_qcow2_file_from_an_old_engine_is_converted(copy, engine, chain, path):
    engine.serves_files = True
    assert (await copy(**FIRST)).format == "qcow2"
    assert holds(path, chain["snapshot-0"])
    with pytest.raises(errors.InvalidImageError, match="backing file"):
        await copy()


async def test_a_guest_disk_that_looks_like_qcow2_is_copied_as_it_is(copy, engine, chain, path, tmp_path):
    content = chain["snapshot-0"].layer.read_bytes().ljust(4 * MIB, b"\0")
    engine.layers = [converted(tmp_path, content, "qcow2")]
    await copy()
    assert hash(path.read_bytes()) == hash(content)


async def test_a_download_goes_on_from_where_it_was_cut(copy, engine, chain, path):
    async with ovirt.faulty_link(engine, after=200 * KIB) as cuts:
        await copy(**FIRST)
        await copy(**SECOND)
    assert len(cuts) > 10
    assert holds(path, chain["snapshot-1"])


async def test_the_engines_proxy_serves_when_the_host_cannot_be_reached(copy, engine, chain, path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        engine.ports = {"transfer_url": deaf.getsockname()[1], "proxy_url": engine.daemon.port}
        await copy()
    assert holds(path, chain["snapshot-1"])


async def test_a_stalled_transfer_is_kept_alive_past_its_token_and_closed_when_cancelled(copy, engine, path):
    async with ovirt.faulty_link(engine, after=200 * KIB, stall=True) as stalls:
        task = asyncio.create_task(copy(pauses=Pauses(phase=0.001, keep_alive=0.02)))
        await eventually(lambda: stalls)
        engine.tokens.clear()
        actions = engine.transfers[0].actions
        count = len(actions)
        await eventually(lambda: len(actions) > count + 1)
        task.cancel()
        await asyncio.wait([task])
    assert (set(actions[:-1]), actions[-1]) == ({"extend"}, "finalize")
    assert not list(path.parent.iterdir())


async def test_a_locked_disk_is_waited_for_and_says_so(copy, engine, chain, path):
    engine.is_locked, said = True, []
    task = asyncio.create_task(copy(on_locked=said.append))
    await eventually(lambda: len(said) > 1)
    assert "disks are locked: vm_Disk1" in said[0]
    engine.is_locked = False
    await task
    assert holds(path, chain["snapshot-1"])


async def test_closing_is_tried_again(copy, engine):
    engine.scripted["finalize"] = [ovirt.fault(409, "Not now"), web.Response(status=503)]
    await copy()
    assert engine.transfers[0].actions == ["finalize"]


async def test_a_transfer_that_does_not_start_is_cancelled(copy, engine):
    engine.next_phase = "paused_system"
    with pytest.raises(SourceError, match="its phase is 'paused_system'"):
        await copy()
    assert engine.transfers[0].actions == ["cancel"]


async def test_a_small_volume_is_refused_before_the_download(copy, path):
    with pytest.raises(TooLargeError) as refusal:
        await copy(FileTarget(path, max_size=MIB))
    assert (refusal.value.size, refusal.value.exact) == (6 * MIB, True)


REFUSALS = {
    "a wrong password": ({"login": Login(ovirt.USER, "guess")}, errors.LoginError, "Invalid user credentials"),
    "an unknown authority": ({"network": QUICK}, errors.TlsError, "not trusted"),
    "an unknown disk": ({"disk_id": "gone"}, errors.UnknownDiskError, "no disk gone"),
    "a path for an ID": ({"disk_id": "../vms"}, errors.SettingError, "not a disk's ID"),
    "an unknown snapshot": ({"current": "gone"}, errors.UnknownCheckpointError, "no snapshot 'gone'"),
    "another disk's snapshot": ({"current": "foreign"}, errors.UnknownCheckpointError, "no snapshot"),
    "a skipped snapshot": (SECOND | {"previous": "older"}, errors.DeltaError, "since 'snapshot-0', not since 'older'"),
    "a base for a delta": (FIRST | {"previous": "older"}, errors.DeltaError, "since 'an empty disk'"),
}


@pytest.mark.parametrize(("changes", "kind", "text"), REFUSALS.values(), ids=REFUSALS)
async def test_a_refusal_names_its_cause_and_leaves_the_volume_alone(copy, path, changes, kind, text):
    path.write_bytes(b"kept")
    with pytest.raises(kind, match=text) as refusal:
        await copy(**changes)
    assert "guess" not in str(refusal.value)
    assert path.read_bytes() == b"kept"


async def test_a_wrong_url_is_not_blamed_on_the_disk(copy, engine):
    with pytest.raises(errors.HttpStatusError, match="Check the address"):
        await copy(url=engine.url.removesuffix("/api"))


async def test_a_delta_needs_a_whole_disk(copy, engine, path):
    with pytest.raises(errors.DeltaError, match="holds no whole disk"):
        await copy(**SECOND)
    path.write_bytes(b"cdi-async: unfinished disk, written up to byte 4096\n".ljust(8 * MIB))
    with pytest.raises(errors.DeltaError, match="holds no whole disk"):
        await copy(DeviceTarget(path), **SECOND)


@pytest.mark.parametrize(
    "make_target", [lambda path: FileTarget(path, "discard"), DeviceTarget], ids=["file", "device"]
)
async def test_a_delta_that_fails_keeps_the_disk(copy, engine, chain, path, tmp_path, make_target):
    path.write_bytes(OLD[: 6 * MIB])
    await copy(make_target(path), **FIRST)
    (short := tmp_path / "snapshot-1").write_bytes(engine.layers[1].read_bytes()[: -64 * KIB])
    engine.layers[1] = short
    with pytest.raises(errors.TruncatedError):
        await copy(make_target(path), **SECOND)
    engine.layers[1] = chain["snapshot-1"].layer
    await copy(make_target(path), **SECOND)
    assert holds(path, chain["snapshot-1"])


async def test_a_ticket_that_is_refused_stays_out_of_the_message(server):
    url = server.add("/images/secret-ticket", answer(403))
    async with connect(QUICK) as client:
        with pytest.raises(errors.HttpStatusError, match="cancelled in oVirt") as refusal:
            await (await Daemon.reach(client, [url])).layout()
    assert "secret" not in str(refusal.value)


def extents(*spans):
    return json.dumps(
        [{"start": start, "length": length, "zero": start % 1024 > 0} for start, length in spans]
    ).encode()


async def layout_from(server, listing):
    url = server.add("/images/1", answer(200, b'{"features": ["extents"]}'))
    server.add("/images/1/extents", listing)
    async with connect(QUICK) as client:
        return await (await Daemon.reach(client, [url])).layout()


async def test_a_long_list_of_extents_is_read_whole(server):
    size, data = await layout_from(server, extents(*((start, 512) for start in range(0, 16 * MIB, 512))))
    assert (size, list(data)) == (16 * MIB, [(start, 512) for start in range(0, 16 * MIB, 1024)])


@pytest.mark.parametrize("listing", [extents((0, 512), (1024, 512)), extents((0, 512))[:-1], b"[]", b"<html>{}"])
async def test_extents_with_a_gap_or_without_an_end_are_refused(server, listing):
    with pytest.raises(SourceError, match="extents"):
        await layout_from(server, listing)


async def test_a_daemon_without_extents_is_read_whole_and_one_without_ranges_is_refused(server):
    async with connect(QUICK) as client:
        size, data = await (await Daemon.reach(client, [server.add("/old", b"x" * 5000)])).layout()
        assert (size, list(data)) == (5000, [(0, 5000)])
        with pytest.raises(SourceError, match="something other than"):
            await (await Daemon.reach(client, [server.add("/odd", File(b"x" * 5000, ranges=False))])).layout()
