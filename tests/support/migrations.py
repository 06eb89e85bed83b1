"""Fixtures and jobs for imports from hypervisors, and the property that every chain of deltas must have."""

import random
import signal
from pathlib import Path

import pytest

from cdi_async.protocol.jobs import Checkpoint, ImportJob, Origin
from tests.support import ovirt, vsphere
from tests.support.chains import Chain
from tests.support.disks import MIB
from tests.support.image_server import self_signed
from tests.support.importers import forked_importers


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """The paths of a server's certificate and key."""
    self_signed(directory := tmp_path_factory.mktemp("tls"))
    return directory / "certificate.pem", directory / "key.pem"


@pytest.fixture(scope="module")
def daemon(tls):
    with ovirt.running_daemon(*tls) as running:
        yield running


def _secret(directory, user, password):
    directory.mkdir(exist_ok=True)
    (directory / "accessKeyId").write_text(f"{user}\n")
    (directory / "secretKey").write_text(f"{password}\r\n")
    return str(directory)


def imageio_origin(directory, engine, certificate, password=ovirt.PASSWORD):
    return Origin(
        kind="imageio",
        url=engine.url,
        disk=ovirt.DISK,
        secret_directory=_secret(directory / "ovirt", ovirt.USER, password),
        authority_directories=(str(certificate),),
    )


def vddk_origin(directory, server, password=vsphere.PASSWORD):
    return Origin(
        kind="vddk",
        url=server.url,
        disk=vsphere.BASE_FILE,
        machine_uuid=vsphere.INSTANCE_UUID,
        thumbprint=server.thumbprint,
        secret_directory=_secret(directory / "vsphere", vsphere.USER, password),
    )


def assert_holds(volume, content):
    """The volume has this disk, and only zeros after it. Says where they differ, without printing either."""
    found = (Path(volume.path) if volume.block else Path(volume.path, "disk.img")).read_bytes()
    wanted = content.ljust(len(found), b"\0")
    is_right = found == wanted
    assert is_right, (
        f"They differ at {next(n for n in range(0, len(wanted), 512) if found[n : n + 512] != wanted[n : n + 512])}"
    )


async def check_random_chains(directory, kind, volume, seeds, daemon, tls):
    """Wherever its stages are killed, the volume holds each snapshot once that stage has succeeded."""
    async with forked_importers(directory / "vddk") as run:
        for seed in seeds:
            rng, chain = random.Random(seed), Chain(directory / f"chain-{seed}", seed)
            vsphere.stand_in_for_vddk(directory / "vddk", chain.directory)
            async with (
                ovirt.running_engine(daemon, []) as engine,
                vsphere.running_vsphere(chain.snapshots, *tls) as server,
            ):
                origin = (
                    imageio_origin(directory, engine, tls[0]) if kind == "imageio" else vddk_origin(directory, server)
                )
                previous = ""
                for number in range(4):
                    snapshot = chain.random_snapshot()
                    engine.layers.append(snapshot.layer)
                    checkpoint = Checkpoint(current=snapshot.name, previous=previous)
                    job = ImportJob(origin=origin, volume=volume, checkpoint=checkpoint)
                    changed = sum(length for _, length in snapshot.changes)
                    for _ in range(rng.randrange(3)):
                        assert await run(job, dies_after=rng.randrange(changed + MIB // 4)) == -signal.SIGKILL
                        await engine.end_transfers()
                    assert await run(job) == 0, (seed, number)
                    assert_holds(volume, snapshot.content)
                    previous = vsphere.change_id(number) if kind == "vddk" and rng.random() < 0.5 else snapshot.name
