"""A filled claim's receipt: the annotations that record where its content came from.

A tenant can edit them, so nothing is ever decided by them.
"""

import re
from collections.abc import Mapping
from datetime import datetime

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.protocol.outcomes import Receipt
from cdi_async.runtime import Cache, Resource, timestamp
from cdi_async.storage.import_source import origin_kind
from cdi_async.storage.requests import Request, requests

KEYS = (
    names.SOURCE_DIGEST,
    names.SOURCE_ORIGIN,
    names.SOURCE_FORMAT,
    names.SOURCE_SIZE,
    names.SOURCE_TIME,
    names.SOURCE_PARENT,
)
_LONGEST_VALUE = 1024
_USERINFO = re.compile(r"(?<=://)[^/?#]*@")


def receipt_in(annotations: Mapping[str, str]) -> dict[str, str]:
    return {key: value[:_LONGEST_VALUE] for key in KEYS if (value := annotations.get(key))}


def receipt_of(item: Resource) -> dict[str, str]:
    return receipt_in(item.annotations)


def replacing(receipt: Mapping[str, str], now: datetime) -> dict[str, str | None]:
    """The annotations that record `receipt`, and remove the rest of one that came with a copied manifest."""
    return {**dict.fromkeys(KEYS), names.SOURCE_TIME: timestamp(now), **receipt_in(receipt)}


def without_secrets(url: str) -> str:
    """The URL without its user, password, query and fragment."""
    return re.split(r"[?#]", _USERINFO.sub("", url.strip(), count=1), maxsplit=1)[0]


def of_worker(_: Cache, claim: Claim, pod: Pod, reported: Receipt | None) -> dict[str, str]:
    """The receipt for a finished import or upload. A worker of an earlier release reports nothing."""
    reported = reported or Receipt()
    return {
        names.SOURCE_DIGEST: _pulled_by_node(claim, pod) or reported.digest,
        names.SOURCE_ORIGIN: _origin(claim),
        names.SOURCE_FORMAT: reported.format,
        names.SOURCE_SIZE: str(reported.disk_bytes or ""),
    }


def _origin(claim: Claim) -> str:
    if Request.UPLOAD in requests(claim):
        return "upload"
    if origin_kind(claim.annotations) == "none":
        return "blank"
    return without_secrets(claim.annotations.get(names.IMPORT_ENDPOINT, ""))


def _pulled_by_node(claim: Claim, pod: Pod) -> str:
    """The digest of the image that the kubelet pulled, if it did. The importer sees only the disk inside."""
    if origin_kind(claim.annotations) != "node":
        return ""
    image_ids = (each.image_id for each in pod.status.container_statuses if each.name == "server")
    for reference in (claim.annotations.get(names.IMPORT_ENDPOINT, ""), *image_ids):
        if found := re.search(r"@(sha256:[0-9a-f]{64})$", reference.strip()):
            return found[1]
    return ""
