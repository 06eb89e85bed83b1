import pytest

from cdi_async import installation
from cdi_async.api import names
from cdi_async.clone.authorization import may_clone, service_account
from cdi_async.reconcilers.operator.rbac import rule
from cdi_async.runtime import Key
from tests.support.waiting import eventually

RBAC = "rbac.authorization.k8s.io"
SOURCE = rule(names.GROUP, "datavolumes/source", "create")
# Whether these rules open the claim "golden", the snapshot "golden", and every claim.
CASES = {
    "the right that is meant for it": ([SOURCE], (True, True, True)),
    "that right on one name": ([{**SOURCE, "resourceNames": ["golden"]}], (True, True, False)),
    "whoever can start a pod can read a claim": ([rule("", "pods", "create")], (True, False, True)),
    "a snapshot takes pvcs too": ([rule("", "pods pvcs", "create")], (True, True, True)),
    "pvcs alone open nothing": ([rule("", "pvcs", "create")], (False, False, False)),
    "reading is not enough": ([rule("*", "*", "get list watch")], (False, False, False)),
}


@pytest.mark.parametrize(("rules", "expected"), CASES.values(), ids=CASES)
async def test_rights_in_the_source_namespace_decide(kube, rules, expected):
    user, golden = service_account("tenant"), Key(kube.namespace, "golden")
    await kube.create(
        installation.ROLE, "it", rules=[*rules, rule(names.GROUP, "datavolumes/source", "create", "mark")]
    )
    await kube.create(
        installation.ROLE_BINDING,
        "it",
        roleRef={"apiGroup": RBAC, "kind": "Role", "name": "it"},
        subjects=[{"apiGroup": RBAC, "kind": "Group", "name": "system:serviceaccounts:tenant"}],
    )
    await eventually(lambda: may_clone(kube.client, user, golden._replace(name="mark"), "tenant"))
    assert expected == (
        await may_clone(kube.client, user, golden, "tenant"),
        await may_clone(kube.client, user, golden, "tenant", snapshot=True),
        await may_clone(kube.client, user, golden._replace(name=""), "tenant"),
    )
    assert not await may_clone(kube.client, service_account("other"), golden, "other")


async def test_a_clone_within_one_namespace_needs_no_right(kube):
    assert await may_clone(kube.client, service_account("other"), Key(kube.namespace, "golden"), kube.namespace)
