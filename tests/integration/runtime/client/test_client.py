import pytest

from cdi_async.api.core import ConfigMap
from cdi_async.runtime import AlreadyExistsError, ConflictError, Key, Kind, connect
from cdi_async.sandbox.identity import write_pair
from tests.support.kube import unique


def body(kube, **data):
    return {"metadata": {"namespace": kube.namespace, "name": "a"}, "data": data}


async def test_a_patch_is_guarded_and_keeps_the_fields_that_its_type_lacks(kube):
    first = await kube.client.create(ConfigMap, body(kube, x="1") | {"immutable": False})
    with pytest.raises(AlreadyExistsError):
        await kube.client.create(ConfigMap, body(kube))
    assert (await kube.client.patch(first, {"data": {"x": None, "y": "2"}})).data == {"y": "2"}
    with pytest.raises(ConflictError):
        await kube.client.patch(first, {"data": {"y": "stale"}})
    stored = await kube.get(ConfigMap, "a")
    assert (stored["data"], stored["immutable"]) == ({"y": "2"}, False)


async def test_apply_owns_fields(kube):
    await kube.client.apply(ConfigMap, body(kube, x="1", dropped="1"), manager="one")
    await kube.client.apply(ConfigMap, body(kube, x="1"), manager="one")
    with pytest.raises(ConflictError):
        await kube.client.apply(ConfigMap, body(kube, x="2"), manager="two")
    assert (await kube.client.apply(ConfigMap, body(kube, x="2"), manager="two", force=True)).data == {"x": "2"}


async def test_a_delete_spares_a_later_object_of_the_same_name(kube):
    first = await kube.client.create(ConfigMap, body(kube))
    await kube.annotate(ConfigMap, "a", {"changed": "yes"})
    with pytest.raises(ConflictError):
        await kube.client.delete(first, if_unchanged=True)
    for _ in range(2):
        await kube.client.delete(first)
        assert await kube.client.get(ConfigMap, first.key) is None
    second = await kube.client.create(ConfigMap, body(kube))
    await kube.client.delete(first)
    assert await kube.client.list(ConfigMap, kube.namespace) == [second]


async def test_an_api_that_is_not_installed(kube):
    absent = Kind("absent.example/v1", "Thing", "things")
    assert [await kube.client.serves(kind) for kind in (ConfigMap.kind, absent)] == [True, False]
    assert await kube.client.get_json(absent, Key("a", "b")) is None


async def test_the_server_knows_us_by_certificate_and_lets_us_impersonate(sandbox, tmp_path):
    name = unique("ann")
    write_pair(sandbox.directory, name, name, issuer="ca", group="system:masters")
    user = {"client-certificate": f"{sandbox.directory}/{name}.crt", "client-key": f"{sandbox.directory}/{name}.key"}
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
    for more, expected in ({}, name), ({"as": "bob", "as-groups": ["a", "b"]}, '"bob","groups":["a","b"'):
        async with connect(sandbox.write_kubeconfig(tmp_path / "config", user=user | more)) as client:
            answer = await client.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review)
        assert expected in answer.decode()
