import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdi_async.storage import object_names

SUBDOMAIN = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"


@pytest.mark.parametrize(("text", "digest"), [("", "811c9dc5"), ("a", "e40c292c"), ("foobar", "bf9cf968")])
def test_the_hash_is_fnv_1a(text, digest):
    assert object_names._hash(text) == digest


CASES = {
    "short": ("disk", "cdi-upload-disk", "cdi-upload-disk"),
    "dotted": ("a.b", "cdi-upload-a.b", "cdi-upload-a-b"),
    "the longest whole Service name": ("x" * 52, "cdi-upload-" + "x" * 52, "cdi-upload-" + "x" * 52),
    "one more": (
        "x" * 53,
        "cdi-upload-" + "x" * 53,
        "cdi-upload-" + "x" * 39 + f"-{object_names._hash('cdi-upload-' + 'x' * 53)}-cdi",
    ),
    "too long for the kubelet": ("x" * 140, *[f"cdi-upload-{object_names._hash('cdi-upload-' + 'x' * 140)}"] * 2),
}


@pytest.mark.parametrize(("claim", "pod", "service"), CASES.values(), ids=CASES)
def test_an_upload_is_named_as_cdi_names_it(claim, pod, service):
    assert (object_names.upload_pod(claim), object_names.upload_service(claim)) == (pod, service)


@given(st.integers(1, 253), st.integers(1, 251), st.sampled_from(".-"))
def test_every_derived_name_is_valid(length, at, mark):
    claim = "a" * length if at >= length - 1 else "a" * at + mark + "a" * (length - at - 1)
    for derive, longest in (
        (object_names.upload_pod, 150),
        (object_names.import_pod, 150),
        (object_names.scratch_claim, 253),
    ):
        assert re.fullmatch(SUBDOMAIN, derive(claim))
        assert len(derive(claim)) <= longest
        assert derive(claim) != derive(claim[:-1] + "b")
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", object_names.upload_service(claim))
