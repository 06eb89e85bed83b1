import asyncio
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from cdi_async.api import names
from cdi_async.api.core import ConfigMap, Secret
from cdi_async.errors import UserError
from cdi_async.pki import tokens
from cdi_async.pki.certificates import Identity, KeyPair, read_bundle, signed_by_any
from cdi_async.pki.rotation import Lifetime, Lifetimes
from cdi_async.pki.store import CertificateStore
from cdi_async.runtime import Key

START = datetime(2030, 1, 1, tzinfo=UTC)
HOUR = timedelta(hours=1)
SERVER = Identity.of_service("cdi-api", "cdi")
OWNER = {"apiVersion": names.API_VERSION, "kind": "CDI", "name": "cdi", "uid": "1", "controller": True}


@pytest.fixture
def store(kube):
    return CertificateStore(kube.client, kube.namespace)


@pytest.fixture
def operator(store):
    return replace(store, labels={names.MANAGED_BY_LABEL: "cdi-operator"}, owner=OWNER)


async def read(store, name, kind=Secret):
    return await store.client.get(kind, Key(store.namespace, name))


async def versions(store):
    stored = [each for kind in (Secret, ConfigMap) for each in await store.client.list(kind, store.namespace)]
    return {each.name: each.metadata.resource_version for each in stored}


async def keep(store, now):
    authority = await store.ensure_authority("signer", now)
    due = await store.ensure_leaf("leaf", SERVER, authority, now)
    return authority, KeyPair.load((await read(store, "leaf")).data).certificate, min(due, authority.renew_at)


async def test_racing_processes_end_with_the_same_authority_and_key(store):
    for now, generations in ((START, 1), (START + 25 * HOUR, 2)):
        first, second = await asyncio.gather(*(store.obtain_authority("signer", now) for _ in range(2)))
        stored = read_bundle((await read(store, "signer-bundle", ConfigMap)).data["ca-bundle.crt"])
        assert first.signer.certificate == second.signer.certificate == stored[0]
        assert len(stored) == generations
    one, other = await asyncio.gather(store.ensure_signing_key(), store.ensure_signing_key())
    public = tokens.read_public_key((await read(store, names.SIGNING_KEY)).data["id_rsa.pub"])
    assert one.public_key() == other.public_key() == public


async def test_nothing_is_written_before_it_is_due_and_old_leaves_still_verify(operator):
    _, first_leaf, due = await keep(operator, START)
    assert due == START + 12 * HOUR
    before = await versions(operator)
    await keep(operator, due - timedelta(seconds=1))
    assert await versions(operator) == before

    old, second_leaf, due = await keep(operator, due)
    assert second_leaf != first_leaf
    new, unchanged_leaf, due = await keep(operator, due)
    assert (unchanged_leaf, due) == (second_leaf, START + timedelta(hours=25, minutes=12))
    assert new.bundle == (new.signer.certificate, old.signer.certificate)
    assert signed_by_any((await keep(operator, due))[1], [new.signer.certificate])


async def test_new_settings_renew_at_once(operator):
    old, _, _ = await keep(operator, START)
    short = Lifetime(2 * HOUR, HOUR)
    new, leaf, _ = await keep(replace(operator, lifetimes=Lifetimes(Lifetime(9 * HOUR, 5 * HOUR), short)), START)
    assert (new.signer.expires_at, leaf.not_valid_after_utc) == (START + 9 * HOUR, START + 2 * HOUR)
    assert old.signer.certificate in new.bundle


@pytest.mark.parametrize("name", ["signer", "leaf"])
@pytest.mark.parametrize(
    ("end", "renewed"), [("2030-01-01T00:00:01Z", True), ("2020-01-01", True), ("2099-01-01", False), ("soon", False)]
)
async def test_annotations_give_the_dates_and_a_past_end_renews(operator, kube, name, end, renewed):
    not_before, not_after = (f"auth.openshift.io/certificate-not-{each}" for each in ("before", "after"))
    _, old_leaf, _ = await keep(operator, START)
    old = await read(operator, name)
    await kube.client.patch(old, {"metadata": {"annotations": {not_after: end}}})

    authority, leaf, _ = await keep(operator, START + HOUR)

    new = await read(operator, name)
    assert (new.data["tls.key"] != old.data["tls.key"]) == renewed
    assert new.annotations[not_before] == ("2030-01-01T01:00:00Z" if renewed else "2030-01-01T00:00:00Z")
    assert datetime.fromisoformat(new.annotations[not_after]) == KeyPair.load(new.data).expires_at
    assert signed_by_any(old_leaf, authority.bundle)
    assert signed_by_any(leaf, authority.bundle)


async def test_unreadable_content_is_renewed_and_other_keys_survive(store, kube):
    await keep(store, START)
    await store.ensure_signing_key()
    for name, key in (("signer", "tls.key"), ("leaf", "tls.crt"), (names.SIGNING_KEY, "id_rsa")):
        await kube.client.patch(await read(store, name), {"data": {key: b"\xffjunk", "note": b"mine"}})
    await kube.client.patch(await read(store, "signer-bundle", ConfigMap), {"data": {"ca-bundle.crt": "junk"}})
    authority, leaf, _ = await keep(store, START)
    assert signed_by_any(leaf, authority.bundle)
    key = await store.ensure_signing_key()
    data = (await read(store, names.SIGNING_KEY)).data
    assert (tokens.read_public_key(data["id_rsa.pub"]), data["note"]) == (key.public_key(), b"mine")


async def test_the_operator_adopts_an_authority_and_is_then_the_only_one_to_renew_it(store, operator):
    made = await store.obtain_authority("signer", START)
    assert (await operator.ensure_authority("signer", START)).signer.certificate == made.signer.certificate
    await operator.ensure_signing_key()
    assert (await read(store, "signer-bundle", ConfigMap)).controller.uid == "1"
    assert (await read(store, names.SIGNING_KEY)).controller is None

    before = await versions(store)
    assert (await store.obtain_authority("signer", START + 30 * HOUR)).signer.certificate == made.signer.certificate
    with pytest.raises(UserError, match="cdi-operator is running"):
        await store.obtain_authority("signer", START + 49 * HOUR)
    assert await versions(store) == before


async def test_a_signer_that_has_not_reached_its_bundle_is_not_used(store, operator, kube):
    old = await operator.ensure_authority("signer", START)
    await operator.ensure_authority("signer", old.renew_at)
    await kube.client.patch(await read(store, "signer-bundle", ConfigMap), {"data": {"ca-bundle.crt": old.bundle_pem}})
    assert (await store.obtain_authority("signer", old.renew_at)).signer.certificate == old.signer.certificate
