from dataclasses import replace

import msgspec
import pytest

from cdi_async.api import names
from cdi_async.api.storage import ClaimSpec, PersistentVolume, StorageClass
from cdi_async.api.storageprofile import StorageProfile
from cdi_async.storage.config import Config
from cdi_async.storage.rendering import ProfilePendingError, RenderingError, Storage, default_class, render
from tests.support.structs import make, modes

RWO, RWX, ROX = "ReadWriteOnce", "ReadWriteMany", "ReadOnlyMany"
INFLATED = "1138166334"
DEFAULT, VIRT = {names.DEFAULT_CLASS: "true"}, {names.DEFAULT_VIRT_CLASS: "true"}


def profile(name, *pairs, minimum=None, **spec):
    annotations = {names.MINIMUM_CLAIM_SIZE: minimum} if minimum else {}
    return make(StorageProfile, name, annotations=annotations, spec=spec, status={"claimPropertySets": modes(*pairs)})


def volume(name, size, mode, *access, phase="Available"):
    spec = {"storageClassName": "static", "capacity": {"storage": size}, "volumeMode": mode, "accessModes": access}
    return make(PersistentVolume, name, spec=spec, status={"phase": phase})


PROFILES = [
    profile("san", f"{RWX} Block", f"{RWO} Block", f"{RWO} Filesystem"),
    profile("nas", f"{RWX} Filesystem"),
    profile("large", f"{RWO} Filesystem", minimum="4Gi"),
    profile("garbled", f"{RWO} Block", minimum="plenty"),
    profile("edited", f"{RWO} Filesystem", claimPropertySets=modes("Filesystem", f"{RWX} Block")),
    profile("unfilled"),
    make(StorageProfile, "unknown", status={"storageClass": "unknown"}),
]
STORAGE = Storage(
    classes=[
        make(StorageClass, "san", annotations=VIRT),
        make(StorageClass, "nas", annotations=DEFAULT),
        *(make(StorageClass, name) for name in ("large", "garbled", "edited", "unfilled", "unknown", "new")),
    ],
    profiles=PROFILES,
    volumes=[
        volume("a-small", "1Mi", "Filesystem", RWX),
        volume("b-taken", "9Gi", "Filesystem", RWX, phase="Bound"),
        volume("c-block", "9Gi", "Block", ROX, RWO),
        volume("d-files", "9Gi", "Filesystem", RWX),
    ],
    config=Config.of(None),
)


def rendered(storage_class=None, access=None, mode="", storage=STORAGE, **options):
    asked = {
        "storageClassName": storage_class,
        "accessModes": [access] if access else [],
        "volumeMode": mode,
        "resources": {"requests": {"storage": "1Gi"}},
    }
    spec = render(msgspec.convert(asked, ClaimSpec), storage, **options)
    return spec.storage_class_name, *spec.access_modes, spec.volume_mode, spec.resources.requests["storage"]


CASES = {
    "only a size": ({}, ("san", RWX, "Block", "1Gi")),
    "FromStorageProfile is no mode": ({"mode": "FromStorageProfile"}, ("san", RWX, "Block", "1Gi")),
    "a volume mode picks its access mode": ({"mode": "Filesystem"}, ("san", RWO, "Filesystem", INFLATED)),
    "an access mode picks its volume mode": ({"access": RWO}, ("san", RWO, "Block", "1Gi")),
    "an access mode that is not offered": ({"access": ROX}, ("san", ROX, "Filesystem", INFLATED)),
    "both modes stand": ({"storage_class": "new", "access": RWO, "mode": "Block"}, ("new", RWO, "Block", "1Gi")),
    "an archive takes the general default": ({"archive": True}, ("nas", RWX, "Filesystem", INFLATED)),
    "a size that is already a claim's": ({"storage_class": "nas", "inflate": False}, ("nas", RWX, "Filesystem", "1Gi")),
    "the minimum is not inflated": ({"storage_class": "large"}, ("large", RWO, "Filesystem", str(4 << 30))),
    "an unreadable minimum is none": ({"storage_class": "garbled"}, ("garbled", RWO, "Block", "1Gi")),
    "the spec's first whole entry wins": ({"storage_class": "edited"}, ("edited", RWX, "Block", "1Gi")),
    "unknown modes are assumed": ({"storage_class": "unknown"}, ("unknown", RWO, "Filesystem", INFLATED)),
    "but not a given one": ({"storage_class": "unknown", "access": RWX}, ("unknown", RWX, "Filesystem", INFLATED)),
    "a free volume that fits lends writable modes": ({"storage_class": "static"}, ("static", RWO, "Block", "1Gi")),
    "a volume must match": ({"storage_class": "static", "access": RWX}, ("static", RWX, "Filesystem", INFLATED)),
    "no class has no overhead": ({"storage_class": "", "access": RWO}, ("", RWO, "", "1Gi")),
}


@pytest.mark.parametrize(("asked", "result"), CASES.values(), ids=CASES)
def test_a_claim_is_completed(asked, result):
    assert rendered(**asked) == result


@pytest.mark.parametrize(
    ("asked", "error", "words"),
    [
        ({"archive": True, "mode": "Block"}, RenderingError, "ContentType Archive cannot have block volumeMode"),
        ({"storage_class": "nas", "mode": "Block"}, RenderingError, "no accessMode for volumeMode Block"),
        ({"storage_class": "typo"}, RenderingError, "missing accessMode.*StorageClass typo does not exist"),
        ({"storage": Storage([], [], [], Config.of(None))}, RenderingError, "There is no default StorageClass"),
        ({"storage_class": "new"}, ProfilePendingError, "StorageProfile new"),
        (
            {"storage_class": "new", "access": RWO, "mode": "Block", "storage": replace(STORAGE, can_wait=True)},
            ProfilePendingError,
            "StorageProfile new does not exist yet",
        ),
        ({"storage_class": "unfilled"}, ProfilePendingError, "StorageProfile unfilled"),
    ],
)
def test_a_claim_that_cannot_be_completed_says_why(asked, error, words):
    with pytest.raises(RenderingError, match=words) as caught:
        rendered(**asked)
    assert caught.type is error


def test_of_several_defaults_the_newest_wins_then_the_first_by_name():
    classes = [
        make(StorageClass, name, annotations=DEFAULT, metadata={"creationTimestamp": f"{year}-01-01T00:00:00Z"})
        for name, year in (("c", 2025), ("a", 2024), ("b", 2025))
    ]
    assert default_class(classes).name == "b"
    assert default_class([make(StorageClass, "no", annotations={names.DEFAULT_CLASS: "false"})]) is None
