"""Replacing the key that signs tokens, and what that means for the tokens that exist."""

import base64
import json
from datetime import UTC, datetime, timedelta

import pytest

from cdi_async.api import names
from cdi_async.api.core import Secret
from cdi_async.api.datavolume import DataVolume
from cdi_async.clone import authorization
from cdi_async.clone.request import CloneRequest, CloneSource
from cdi_async.pki import tokens
from cdi_async.pki.signing_key import PROPAGATION
from cdi_async.pki.store import CertificateStore
from cdi_async.runtime import Key, ObjectMeta
from cdi_async.transfer.blockers import BlockedError

START = datetime(2030, 1, 1, tzinfo=UTC)
SECOND, DAY = timedelta(seconds=1), timedelta(days=1)
UPLOAD = tokens.Grant.upload("team", "disk")
GOLDEN = CloneSource(Key("images", "golden"))


@pytest.fixture
def store(kube):
    return CertificateStore(kube.client, kube.namespace)


async def stored(store):
    return await store.client.get(Secret, Key(store.namespace, names.SIGNING_KEY))


async def published(store):
    return tokens.read_public_keys((await stored(store)).data["id_rsa.pub"])


async def rotate(store, generation, now):
    return await store.keep_signing_keys(generation, (await store.keep_signing_keys(generation, now)).changes_at)


def signed(keys, now, grant=UPLOAD):
    return tokens.sign(grant, tokens.read_signing_key(keys.pem), now)


async def test_a_key_is_published_before_it_signs_and_the_old_one_ends_with_its_last_token(store):
    old = await store.keep_signing_keys(0, START)
    switch = (await store.keep_signing_keys(1, START)).changes_at
    assert (await store.keep_signing_keys(1, switch - SECOND)).pem == old.pem
    known_early = await published(store)

    new = await store.keep_signing_keys(1, switch)
    assert (new.pem != old.pem, new.generation, new.changes_at) == (True, 1, None)
    assert tokens.verify(signed(new, switch), known_early, switch) == UPLOAD

    # An API server may go on with the old key until its mount is refreshed.
    keys, last = await published(store), switch + PROPAGATION
    assert tokens.verify(signed(old, last), keys, last + tokens.LIFETIME) == UPLOAD
    too_late = last + tokens.LIFETIME + SECOND
    with pytest.raises(tokens.InvalidTokenError, match="not signed by this installation"):
        tokens.verify(signed(old, too_late), keys, too_late)

    data = (await stored(store)).data
    assert not any(form in value for form in (old.pem, base64.b64encode(old.pem)) for value in data.values())
    # As the first release reads it.
    assert tokens.read_public_key(data["id_rsa.pub"]) == tokens.read_signing_key(new.pem).public_key()


async def test_only_a_higher_generation_replaces_the_key(store):
    first = await store.keep_signing_keys(5, START)
    version = (await stored(store)).metadata.resource_version
    for generation in (5, 0):
        assert await store.keep_signing_keys(generation, START + DAY) == first
    assert (await stored(store)).metadata.resource_version == version

    await store.keep_signing_keys(6, START)
    overtaken = await store.keep_signing_keys(7, START + PROPAGATION)
    assert (overtaken.generation, overtaken.changes_at) == (6, START + 2 * PROPAGATION)


@pytest.mark.parametrize(
    "damaged", ["{", json.dumps({"successor": {"generation": 1, "privateKey": "", "signsFrom": START.isoformat()}})]
)
async def test_a_damaged_record_leaves_the_key_in_use(store, kube, damaged):
    before = await store.keep_signing_keys(0, START)
    await kube.patch(Secret, names.SIGNING_KEY, {"stringData": {"rotation.json": damaged}})
    assert await store.keep_signing_keys(0, START + DAY) == before


def clone_request(keys, created, annotations=None):
    """Of a DataVolume whose DataSource was not ready, so that its token names only a namespace."""
    grant = tokens.Grant.clone(tokens.CLAIMS, "images", "", target_namespace="team", target_name="copy")
    metadata = ObjectMeta(uid="1", creation_timestamp=created.isoformat(), annotations=annotations or {})
    owner = DataVolume(metadata=metadata)
    return CloneRequest(owner=owner, target=Key("team", "copy"), token=signed(keys, created, grant), spec=None)


async def test_a_clones_token_and_pin_outlast_rotations_but_the_old_key_opens_no_new_clone(store):
    async def read(request):
        return await authorization.read_token(store.client, request, store.namespace)

    old = await store.keep_signing_keys(0, START)
    request = clone_request(old, START)
    signature = (await read(request)).signature(request, GOLDEN)
    pinned = clone_request(old, START, {names.CLONE_SOURCE_SIGNATURE: signature})

    for generation in (1, 2):
        new = await rotate(store, generation, START + generation * DAY)
        token = await read(pinned)
        assert token.proves(pinned, GOLDEN)
        assert not token.proves(pinned, CloneSource(Key("images", "private")))

    with pytest.raises(BlockedError):
        await read(clone_request(old, START + 3 * DAY))
    recent = clone_request(new, START + 3 * DAY, {names.CLONE_SOURCE_SIGNATURE: signature})
    assert not (await read(recent)).proves(recent, GOLDEN)
