"""Checks a user's rights with a SubjectAccessReview."""

import msgspec

from cdi_async.runtime import Client, UserInfo

_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"


async def may(client: Client, user: UserInfo, **attributes: str) -> bool:
    """Whether the user is allowed. `attributes` are verb, group, version, resource, subresource, namespace and name."""
    subject = {"user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra}
    answer = await client.request("POST", _REVIEWS, {"spec": {**subject, "resourceAttributes": attributes}})
    return msgspec.json.decode(answer).get("status", {}).get("allowed") is True  # A dry run gets no status.
