import json

import msgspec
import pytest

from cdi_async import images
from cdi_async.protocol.jobs import Volume
from cdi_async.protocol.outcomes import Outcome, Result
from cdi_async.workers.job import ProgressLog, target, termination_message, too_small

MIB = 1 << 20


@pytest.mark.parametrize(("requested", "disk"), [(71135396, 64 * MIB), (64 * MIB, 60 * MIB)])
async def test_a_disk_leaves_the_filesystem_its_share(tmp_path, requested, disk):
    await images.create_blank(target(Volume(path=str(tmp_path), requested_bytes=requested, overhead=0.06)))
    written = (tmp_path / "disk.img").stat()
    assert (written.st_size, written.st_mode & 0o777) == (disk, 0o660)


def test_an_archive_needs_a_filesystem():
    with pytest.raises(images.SettingError, match="Filesystem"):
        target(Volume(block=True, archive=True))


@pytest.mark.parametrize("block", [False, True])
@pytest.mark.parametrize(("asked", "verbatim"), [("", False), ("auto", False), ("raw", True)])
def test_raw_is_taken_as_it_is(block, asked, verbatim):
    assert target(Volume(block=block, format=asked)).verbatim is verbatim


@pytest.mark.parametrize("volume", [Volume(format="qcow2"), Volume(format="raw", archive=True)])
def test_a_format_that_cannot_be_followed_is_refused(volume):
    with pytest.raises(images.SettingError, match=r"annotation cdi\.kubevirt\.io/storage\.import\.format"):
        target(volume)


ADVICE = {
    "a request that is too small": (4, 4, False, "ask for at least 8Mi under storage, or 9Mi under pvc."),
    "no room for the overhead": (8, 7, False, "ask for at least 8Mi under storage, or 9Mi under pvc."),
    "a small device": (4, 4, True, "ask for at least 8Mi."),
    "another file takes the room": (
        64,
        3,
        False,
        "Delete the other files on the volume, or expand it by at least 5Mi.",
    ),
    "a device that has yet to grow": (8, 4, True, "Expand the volume by at least 4Mi."),
}


@pytest.mark.parametrize(("requested", "room", "block", "advice"), ADVICE.values(), ids=ADVICE)
def test_a_volume_is_never_told_to_ask_for_what_it_has(requested, room, block, advice):
    volume = Volume(block=block, requested_bytes=requested * MIB, overhead=0 if block else 0.06)
    message = too_small(images.TooLargeError(8 * MIB, room * MIB), volume).message
    assert message.startswith("DataVolume too small to contain image")
    assert message.endswith(advice)


@pytest.mark.parametrize("labels", [0, 3, 200])
def test_a_termination_message_is_whole_json_within_the_kubelets_limit(labels):
    many = {f"label-{number}": "v" * 60 for number in range(labels)}
    encoded = termination_message(Outcome(result=Result.COMPLETE, message='é"\n' * 5000, labels=many))
    outcome = msgspec.json.decode(encoded, type=Outcome)
    assert len(encoded) <= 4096
    assert outcome.message.startswith('é"\n')
    assert min(labels, 40) <= len(outcome.labels) <= labels


def test_progress_is_logged_at_most_once_a_second(capsys):
    report = ProgressLog(iter([0, 0.5, 2, 2.5, 3]).__next__)
    for done, total in ((10, 300), (100, 300), (150, 300), (200, None)):
        report(images.Progress(stage="transfer", done_bytes=done, total_bytes=total))
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == [
        {"progress": 33.33, "doneBytes": 100, "totalBytes": 300, "bytesPerSecond": 50},
        {"progress": None, "doneBytes": 200, "bytesPerSecond": 100},
    ]
