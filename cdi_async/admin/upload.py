"""`cdi-async upload`: a local image into a claim, through the token API and the upload proxy."""

import html
import os
import stat
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import aiohttp
import anyio
import msgspec

from cdi_async import images, installation
from cdi_async.admin.proxy_route import Route, RouteOptions, failure, open_route
from cdi_async.admin.upload_claim import PodState, awaits_upload, create_claim, pod_states
from cdi_async.api import names
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.common import Resources
from cdi_async.api.storage import ClaimSpec
from cdi_async.api.upload import TOKEN_REQUESTS
from cdi_async.errors import UserError
from cdi_async.protocol import sizes
from cdi_async.runtime import ApiError, Client, Key
from cdi_async.storage.config import CONFIG_KEY, Config

_ATTEMPTS = 5
_RETRYABLE = (502, 503, 504)
_CHUNK_BYTES = 1 << 20
_MEASURE_SECONDS = 2
_PROGRESS_SECONDS = 0.1
_TIMEOUT = aiohttp.ClientTimeout(connect=30)


@dataclass(frozen=True, kw_only=True)
class Upload:
    path: Path
    name: str
    namespace: str = ""  # Empty: the kubeconfig's.
    size: int | None = None  # Of the disk. None: the image's own.
    storage_class: str | None = None
    access_mode: str = ""
    volume_mode: str = ""
    archive: bool = False
    verbatim: bool = False
    wait_seconds: float = 300
    route: RouteOptions = field(default_factory=RouteOptions)


class _InterruptedError(UserError):
    """An attempt failed in a way that the next may not."""


async def upload(
    client: Client,
    request: Upload,
    say: Callable[[str], None],
    on_progress: Callable[[images.Progress], None] | None = None,
) -> Key:
    """Returns once the disk is whole. Whatever can be checked is checked before a claim is made."""
    if request.archive and request.verbatim:
        raise UserError("An archive is unpacked, so it cannot be raw. Leave out --archive or --format raw.")
    key = Key(request.namespace or client.namespace, request.name)
    with _open(request.path) as file:
        exists = await awaits_upload(client, key, archive=request.archive, verbatim=request.verbatim)
        size = 0 if exists else await _disk_size(request)
        await _token(client, key)
        config = Config.of(await client.get(CDIConfig, CONFIG_KEY))
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT, connector=aiohttp.TCPConnector(force_close=True)) as session,
            open_route(client, session, config, request.route) as route,
        ):
            if exists:
                say(f"Using the waiting claim {key} as it is.")
            else:
                claim = await create_claim(
                    client, key, _claim_spec(request, size), config, archive=request.archive, verbatim=request.verbatim
                )
                say(f"Created the claim {key} of {sizes.readable(claim.spec.requested_bytes)}.")
            transfer = _Transfer(client, key, file, session, route, say, on_progress)
            before = await transfer.deliver(request.wait_seconds)
    say("Waiting for the disk to be converted and synced.")
    await _until_succeeded(client, key, before)
    return key


def _open(path: Path) -> BinaryIO:
    try:
        mode = path.stat().st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISBLK(mode)):
            raise UserError(f"{path} is not a file or a block device. Name the image itself.")
        return path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


async def _disk_size(request: Upload) -> int:
    needed = 0
    # A compressed raw disk has to be read through to be measured, which --size spares.
    with anyio.move_on_after(_MEASURE_SECONDS if request.size else None):
        needed = await images.virtual_size(request.path, archive=request.archive, verbatim=request.verbatim)
    if request.size and request.size < needed:
        raise UserError(f"{request.path} does not fit in that size. Use --size {sizes.readable(needed)} or more.")
    return sizes.round_up(request.size or needed or 1)


def _claim_spec(request: Upload, size: int) -> ClaimSpec:
    return ClaimSpec(
        access_modes=(request.access_mode,) if request.access_mode else (),
        volume_mode=request.volume_mode,
        storage_class_name=request.storage_class,
        resources=Resources(requests={"storage": str(size)}),
    )


async def _token(client: Client, key: Key) -> str:
    kind = TOKEN_REQUESTS
    body = {"apiVersion": kind.api_version, "kind": kind.name, "spec": {"pvcName": key.name}}
    try:
        return str(msgspec.json.decode(await client.request("POST", kind.path(key.namespace), body))["status"]["token"])
    except ApiError as error:
        if error.status not in (404, 503):
            raise
        raise UserError(
            f"The cluster does not serve {names.UPLOAD_API_VERSION} ({error.status}). Install cdi-async, or check "
            f"that Deployment {installation.API_SERVER} is running."
        ) from error


@dataclass(frozen=True)
class _Transfer:
    client: Client
    key: Key
    file: BinaryIO
    session: aiohttp.ClientSession
    route: Route
    say: Callable[[str], None]
    on_progress: Callable[[images.Progress], None] | None

    async def deliver(self, wait_seconds: float) -> PodState:
        """Send the image, with retries. Returns the pod's state from before the attempt that succeeded."""
        attempt = 1
        while True:
            state = await self._until_ready(wait_seconds)
            if state.succeeded:  # Perhaps by an attempt of ours whose answer was lost, but perhaps not.
                raise UserError(f"The claim {self.key} was filled meanwhile, and maybe not by this upload. Check it.")
            try:
                await self._send()
                return state
            except _InterruptedError as error:
                if attempt == _ATTEMPTS:
                    raise UserError(f"The upload failed {attempt} times: {error} Run the command again.") from error
                self.say(f"Trying again: {error}")
            await anyio.sleep(0.25 * attempt)
            attempt += 1

    async def _until_ready(self, wait_seconds: float) -> PodState:
        problem = ""
        with anyio.move_on_after(wait_seconds):
            async with aclosing(pod_states(self.client, self.key)) as states:
                async for state in states:
                    if state.ready or state.succeeded:
                        return state
                    if state.problem not in ("", problem):
                        self.say(f"Waiting for the upload pod: {(problem := state.problem)}")
        raise UserError(
            f"The upload pod of {self.key} was not ready after {wait_seconds:g} s{problem and f' ({problem})'}. "
            f"See why with `cdi-async explain pvc/{self.key.name} -n {self.key.namespace}`, then run this again."
        )

    async def _send(self) -> None:
        length = self.file.seek(0, os.SEEK_END)
        headers = {"Authorization": f"Bearer {await _token(self.client, self.key)}", "Content-Length": str(length)}
        try:
            async with self.session.post(
                self.route.url / "v1beta1/upload-async",
                data=self._chunks(length),
                headers=headers,
                allow_redirects=False,
                **self.route.connection,
            ) as answer:
                text = " ".join(html.unescape((await answer.content.read(2000)).decode(errors="replace")).split())
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _InterruptedError(f"the connection to the upload proxy broke ({failure(error)}).") from error
        if answer.status in _RETRYABLE:
            raise _InterruptedError(f"{text.rstrip('.') or answer.status}.")
        if answer.status == 413:
            text = "Something in front of the proxy limits the size of a request. Lift that limit on the Ingress."
        if answer.status != 200:
            raise UserError(f"The upload into {self.key} was refused ({answer.status}): {text or answer.reason}")

    async def _chunks(self, length: int) -> AsyncIterator[bytes]:
        done, shown = 0, 0.0
        while done < length:
            chunk = await anyio.to_thread.run_sync(os.pread, self.file.fileno(), min(_CHUNK_BYTES, length - done), done)
            if not chunk:
                raise UserError(f"{self.file.name} shrank while it was being sent")
            yield chunk
            done += len(chunk)
            if self.on_progress and (done == length or time.monotonic() - shown > _PROGRESS_SECONDS):
                shown = time.monotonic()
                self.on_progress(images.Progress(stage="transfer", done_bytes=done, total_bytes=length))


async def _until_succeeded(client: Client, key: Key, before: PodState) -> None:
    """Wait for the claim to succeed. Raises if its pod restarts, since that loses the image."""
    was_down, problem = False, ""
    async with aclosing(pod_states(client, key)) as states:
        async for state in states:
            if state.succeeded:
                return
            problem = state.problem or problem
            if state.restarts != before.restarts or (was_down and state.ready):
                raise UserError(
                    f"The upload pod of {key} stopped before the disk was whole ({problem or 'see its log'}). "
                    "Run the command again."
                )
            was_down |= not state.ready
