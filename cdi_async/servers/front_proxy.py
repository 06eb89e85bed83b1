"""Who is calling, when the call comes through kube-apiserver's aggregation layer."""

from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import unquote

import msgspec

from cdi_async.api.core import ConfigMap
from cdi_async.errors import UserError
from cdi_async.runtime import Key, UserInfo

if TYPE_CHECKING:
    from multidict import CIMultiDictProxy

SETTINGS = Key("kube-system", "extension-apiserver-authentication")


class UnknownCallerError(UserError):
    """The request cannot be authenticated."""


def authorities(settings: ConfigMap | None) -> str:
    """The CAs of the aggregation layer. Never `client-ca-file`, whose certificates could then claim any user."""
    pem = settings.data.get("requestheader-client-ca-file", "") if settings else ""
    return pem.encode("ascii", "ignore").decode()


def caller(settings: ConfigMap | None, peer: str | None, headers: "CIMultiDictProxy[str]") -> UserInfo:
    """The user in the request's headers. `peer` is the common name of its verified client certificate."""
    if not (settings and authorities(settings)):
        raise UnknownCallerError(
            f"ConfigMap {SETTINGS} has no requestheader-client-ca-file. Turn on kube-apiserver's aggregation layer."
        )
    if peer is None:
        raise UnknownCallerError("The request has no client certificate. Send it through kube-apiserver.")
    allowed = _listed(settings, "allowed-names")
    if allowed and peer not in allowed:
        raise UnknownCallerError("The client certificate's name is not among requestheader-allowed-names.")

    def values(setting: str) -> list[str]:
        return [value for name in _listed(settings, setting) for value in headers.getall(name, ()) if value]

    users, groups = values("username-headers"), values("group-headers")
    if not (users and groups):
        raise UnknownCallerError("The request does not name a user and a group.")
    extra: dict[str, tuple[str, ...]] = {}
    for prefix in _listed(settings, "extra-headers-prefix"):
        for name, value in headers.items():
            if name.lower().startswith(prefix.lower()):
                key = unquote(name[len(prefix) :].lower())
                extra[key] = (*extra.get(key, ()), value)
    return UserInfo(username=users[0], uid=next(iter(values("uid-headers")), ""), groups=tuple(groups), extra=extra)


def _listed(settings: ConfigMap, setting: str) -> list[str]:
    key = f"requestheader-{setting}"
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(settings.data.get(key) or "null", type=list[str] | None) or []
    raise UnknownCallerError(f"{key} in ConfigMap {SETTINGS} is not a JSON list.")
