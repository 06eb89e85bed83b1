"""What an uninstall does with a prime claim, whose volume no finalizer will guard any more."""

import re
from contextlib import suppress

from cdi_async.api import names
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.clone import authorization
from cdi_async.clone.request import request_of
from cdi_async.runtime import Client, Key, UnreadableError, metadata_patch
from cdi_async.storage.data_volume_request import was_made_for
from cdi_async.storage.prime import filled_name, fits, rebind
from cdi_async.storage.requests import is_filled
from cdi_async.transfer.blockers import BlockedError

_KEY = re.compile(r"([a-z0-9-]{1,63})/([a-z0-9][a-z0-9.-]{0,252})")


async def release(client: Client, key: Key, install_namespace: str) -> Claim | None:
    """Give a filled prime's volume to its target. Returns the prime as it is afterwards.

    One beside a clone's source has no owner with which it would go. It is deleted, unless the clone is only there.
    """
    if not (prime := await client.get(Claim, key)):
        return None
    if not (named := _named_target(prime)):
        return prime
    target = await client.get(Claim, named)
    wanted = target and not target.terminating and filled_name(target) == prime.name and is_filled(prime)
    undelivered = target and wanted and not await _hand_over(client, prime, target, install_namespace)
    if undelivered or named.namespace == prime.namespace:
        return prime
    await client.delete(prime, if_unchanged=True)
    return await client.get(Claim, key)


def _named_target(prime: Claim) -> Key | None:
    """A tenant can write either name, and one that the API server refuses must not hold up the uninstall."""
    owner = prime.controller
    text = f"{prime.namespace}/{owner.name}" if owner else prime.annotations.get(names.PRIME_TARGET, "")
    return Key(*found.groups()) if (found := _KEY.fullmatch(text)) else None


async def _hand_over(client: Client, prime: Claim, target: Claim, install_namespace: str) -> bool:
    """Whether the target has the volume now."""
    if target.spec.volume_name:
        return target.spec.volume_name == prime.spec.volume_name
    if not (await _is_authorized(client, prime, target, install_namespace) and await fits(client, prime, target)):
        return False
    await client.patch(target, metadata_patch(target, annotations={names.POPULATED_VOLUME: prime.spec.volume_name}))
    return await rebind(client, prime, target)


async def _is_authorized(client: Client, prime: Claim, target: Claim, install_namespace: str) -> bool:
    """Across namespaces, the target's DataVolume must still be allowed to clone from the prime's."""
    if prime.namespace == target.namespace:
        return target.controls(prime)
    with suppress(BlockedError, UnreadableError):
        volume = await client.get(DataVolume, target.key)
        if volume and volume.controls(target) and was_made_for(volume, target):
            request = request_of(volume)
            if request.source and request.source.key.namespace == prime.namespace:
                await authorization.require(client, request, request.source, install_namespace)
                return True
    return False
