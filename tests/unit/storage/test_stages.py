import pytest

from cdi_async.api import names
from cdi_async.api.datavolume import Checkpoint, DataVolumeSource, DataVolumeSpec, HttpSource, VddkSource
from cdi_async.api.storage import Claim
from cdi_async.runtime import ObjectMeta
from cdi_async.storage import stages
from cdi_async.storage.object_names import import_pod
from cdi_async.storage.requests import is_filled


def parse(entry):
    previous, _, current = entry.rpartition(">")
    return Checkpoint(previous=previous, current=current)


def claim(entry, copied="", source="vddk", **more):
    annotations = {
        names.IMPORT_SOURCE: source,
        names.CURRENT_CHECKPOINT: parse(entry).current,
        names.PREVIOUS_CHECKPOINT: parse(entry).previous,
        **{names.CHECKPOINT_COPIED + each: "uid" for each in copied},
    }
    return Claim(metadata=ObjectMeta(name="disk", annotations=annotations | more))


def spec(entries, source=None):
    """A `!` sets finalCheckpoint."""
    return DataVolumeSpec(
        source=source or DataVolumeSource(vddk=VddkSource()),
        checkpoints=tuple(map(parse, entries.rstrip("!").split())),
        final_checkpoint=entries.endswith("!"),
    )


NEXT = {
    "nothing new": (claim("a", "a"), "a", None),
    "a new entry": (claim("a", "a"), "a a>b b>c", "b"),
    "the end, with no new entry": (claim("a>b", "ab"), "a a>b!", "done"),
    "no end before the last entry is copied": (claim("a>b", "a"), "a a>b!", "b"),
    "a blank entry is skipped": (claim("a", "a"), "a > a>b", "b"),
    "a repeated entry is skipped": (claim("a>b", "ab"), "a a>b a>b!", "done"),
    "a repeat hides no entry before it": (claim("a", "a"), "a a>b a!", "b"),
    "an older entry is never applied": (claim("a>c", "ac"), "a a>b a>c", None),
    "copied entries may be dropped": (claim("a>b", "ab"), "b>c", "c"),
    "a half-written delta is finished": (claim("a>b", "a"), "a!", None),
    "and is not given up for a later one": (claim("a>b", "a"), "a b>c", None),
    "but for one from the same snapshot": (claim("a>b", "a"), "a a>c", "c"),
    "one that never began is given up": (claim("x>y"), "z>a", "a"),
}


@pytest.mark.parametrize(("before", "entries", "expected"), NEXT.values(), ids=NEXT)
def test_what_comes_next(before, entries, expected):
    change = stages.advance(before, spec(entries))
    assert ("done" if names.CHECKPOINTS_DONE in change else change.get(names.CURRENT_CHECKPOINT)) == expected


def test_the_checkpoints_of_a_download_are_ignored():
    assert not stages.first_stage(spec("a", DataVolumeSource(http=HttpSource(url="https://example.com"))))


def test_a_claim_between_stages_is_not_filled():
    assert not is_filled(claim("a", "a", **{names.POD_PHASE: "Succeeded"}))


def test_a_plain_claim_ends_with_its_final_stage():
    assert names.CHECKPOINTS_DONE in stages.on_copied(claim("a", **{names.FINAL_CHECKPOINT: "true"}), "uid")


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (claim("before upgrade"), "does not fit"),
        (claim("a-"), "does not fit"),
        (claim("a>b"), "nothing has been copied"),
        (claim("a", source="http"), "Only imageio and vddk"),
    ],
)
def test_a_checkpoint_that_cannot_be_copied_says_why(wrong, words):
    assert words in stages.problem(wrong).message


def test_a_checkpoint_that_no_pod_name_can_hold_is_hashed():
    pods = {import_pod("disk", each) for each in ("Snap_1", "snap_1", "snap.-1")}
    assert len(pods) == 3
    assert all(each.removeprefix("importer-disk-checkpoint-").isalnum() and each.islower() for each in pods)
