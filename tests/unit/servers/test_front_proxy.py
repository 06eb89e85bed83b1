import pytest
from multidict import CIMultiDict

from cdi_async.api.core import ConfigMap
from cdi_async.runtime import UserInfo
from cdi_async.servers.front_proxy import UnknownCallerError, caller

SETTINGS = {
    "requestheader-client-ca-file": "PEM",
    "requestheader-allowed-names": '["front"]',
    "requestheader-username-headers": '["X-Remote-User"]',
    "requestheader-group-headers": '["X-Remote-Group"]',
    "requestheader-extra-headers-prefix": '["X-Remote-Extra-"]',
}
HEADERS = [
    ("x-remote-user", "ann"),
    ("X-Remote-User", "bob"),
    ("X-Remote-Group", "a, b"),
    ("X-Remote-Group", "c"),
    ("X-Remote-Extra-Example.org%2fScopes", "one"),
    ("X-Remote-Extra-example.org%2Fscopes", "two"),
]


@pytest.mark.parametrize(("allowed", "peer"), [('["front"]', "front"), ("[]", "anyone"), ("null", "")])
def test_the_caller_is_the_first_user_with_all_groups_and_extras(allowed, peer):
    settings = ConfigMap(data=SETTINGS | {"requestheader-allowed-names": allowed})
    expected = UserInfo(username="ann", groups=("a, b", "c"), extra={"example.org/scopes": ("one", "two")})
    assert caller(settings, peer, CIMultiDict(HEADERS)) == expected


@pytest.mark.parametrize(
    ("change", "peer", "headers", "complaint"),
    [
        ({}, None, HEADERS, "no client certificate"),
        ({}, "other", HEADERS, "allowed-names"),
        ({}, "front", HEADERS[:2], "a user and a group"),
        ({}, "front", HEADERS[2:], "a user and a group"),
        ({"requestheader-allowed-names": "front"}, "front", HEADERS, "not a JSON list"),
        ({"requestheader-client-ca-file": "", "client-ca-file": "PEM"}, "front", HEADERS, "aggregation layer"),
    ],
)
def test_anyone_else_is_unknown(change, peer, headers, complaint):
    with pytest.raises(UnknownCallerError, match=complaint):
        caller(ConfigMap(data=SETTINGS | change), peer, CIMultiDict(headers))
