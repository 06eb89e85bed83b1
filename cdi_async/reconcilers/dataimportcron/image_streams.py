"""Polls an OpenShift ImageStream in the cron's namespace. That takes no pod, since OpenShift follows the registry."""

import re
from typing import NamedTuple

from cdi_async.api.conditions import Reason
from cdi_async.api.imagestream import ImageStream
from cdi_async.reconcilers.dataimportcron.polls import SHA256
from cdi_async.runtime import ApiError, Client, Key
from cdi_async.transfer.blockers import BlockedError

NEEDS_OPENSHIFT = Reason(
    "UnsupportedSource", "An imageStream needs OpenShift. Name the image in url, as docker://REGISTRY/IMAGE."
)


class Image(NamedTuple):
    digest: str
    reference: str  # From where a node pulls it.


async def newest_image(client: Client, namespace: str, named: str) -> Image:
    """The image that `NAME` or `NAME:TAG` stands for now. Raises `BlockedError`."""
    if not (parts := re.fullmatch(r"([\w.-]{1,253})(?::([\w.-]{1,128}))?", named.strip(), re.ASCII)):
        raise _failed(f"The imageStream {named[:300]!r} is not valid. Write NAME or NAME:TAG.")
    key = Key(namespace, parts[1])
    try:
        stream = await client.get(ImageStream, key)
    except ApiError as error:
        raise _failed(f"ImageStream {key} cannot be read: {error.message:.500}") from error
    if stream:
        return _newest(stream, parts[2])
    if await client.serves(ImageStream):
        raise _failed(f"ImageStream {key.name} does not exist in namespace {namespace}. Create it.")
    raise BlockedError(NEEDS_OPENSHIFT)


def _newest(stream: ImageStream, tag: str | None) -> Image:
    """Without a tag, the stream's first is meant."""
    status = stream.status
    if not (history := next((each for each in status.tags if tag in (None, each.tag)), None)):
        known = ", ".join(each.tag for each in status.tags)
        remedy = f"Name one of {known:.500}." if known else "Add one, or wait for OpenShift to import it."
        raise _failed(f"ImageStream {stream.name} has no tag{f' {tag}' if tag else ''}. {remedy}")
    latest = history.items[0] if history.items else None
    if not (latest and re.fullmatch(SHA256, latest.image) and latest.docker_image_reference):
        cause = next((each.message for each in history.conditions), "Wait for OpenShift to import one.")
        raise _failed(f"Tag {history.tag} of ImageStream {stream.name} has no image. {cause:.700}")
    is_local = any(each.name == history.tag and each.reference_policy.type == "Local" for each in stream.spec.tags)
    if is_local and status.docker_image_repository:
        return Image(latest.image, f"{status.docker_image_repository}@{latest.image}")
    return Image(latest.image, latest.docker_image_reference)


def _failed(message: str) -> BlockedError:
    return BlockedError(Reason(message=message))
