"""Checks a user's rights with a SubjectAccessReview."""

import msgspec

from cdi_async.runtime import Client, Json, UserInfo

_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"


async def may(client: Client, user: UserInfo, **attributes: str) -> bool:
    """Whether the user is allowed. `attributes` are verb, group, version, resource, subresource, namespace and name."""
    return await _is_allowed(client, user, {"resourceAttributes": attributes})


async def may_get(client: Client, user: UserInfo, path: str) -> bool:
    """Whether the user may get a path that is no resource, such as `/metrics`."""
    return await _is_allowed(client, user, {"nonResourceAttributes": {"verb": "get", "path": path}})


async def _is_allowed(client: Client, user: UserInfo, action: Json) -> bool:
    subject = {"user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra}
    answer = await client.request("POST", _REVIEWS, {"spec": subject | action})
    return msgspec.json.decode(answer).get("status", {}).get("allowed") is True  # A dry run gets no status.
