"""`cdi-async upload`: a local image into a claim, through the token API and the upload proxy."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from pathlib import Path

import aiohttp
import anyio

from cdi_async import images
from cdi_async.admin.proxy_route import RouteOptions, open_route
from cdi_async.admin.upload_claim import PodState, awaits_upload, create_target, pod_states
from cdi_async.admin.upload_image import Image, open_image
from cdi_async.admin.upload_requests import InterruptionError, ProxyClient, request_token
from cdi_async.admin.upload_resumable import NotResumableError, ResumableSender
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.api.common import Resources
from cdi_async.api.storage import ClaimSpec
from cdi_async.errors import UserError
from cdi_async.images.checksum import Digest, parse_checksum
from cdi_async.images.chunks import Chunk, Reader
from cdi_async.images.formats import sniff
from cdi_async.protocol import sizes
from cdi_async.runtime import Client, Key
from cdi_async.storage.config import CONFIG_KEY, Config

_ATTEMPTS = 5
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5
_MEASURE_SECONDS = 2
_PROGRESS_SECONDS = 0.1
_TIMEOUT = aiohttp.ClientTimeout(connect=30)


@dataclass(frozen=True, kw_only=True)
class Upload:
    path: Path  # `-` is standard input.
    name: str
    namespace: str = ""  # Empty: the kubeconfig's.
    size: int | None = None  # Of the disk. None: the image's own.
    storage_class: str | None = None
    access_mode: str = ""
    volume_mode: str = ""
    archive: bool = False
    verbatim: bool = False
    checksum: str = ""
    member: str = ""
    data_volume: bool = False
    wait_seconds: float = 300  # For the pod, and for a broken transfer to get any further.
    route: RouteOptions = field(default_factory=RouteOptions)


async def upload(
    client: Client,
    request: Upload,
    say: Callable[[str], None],
    on_progress: Callable[[images.Progress], None] | None = None,
) -> Key:
    """Returns once the disk is whole. Whatever can be checked is checked before a claim is made."""
    if request.archive and request.verbatim:
        raise UserError("An archive is unpacked, so it cannot be raw. Leave out --archive or --format raw.")
    if request.member and (request.archive or request.verbatim):
        raise UserError("--member takes one disk out of FILE. Leave out --archive and --format raw.")
    request = replace(request, checksum=request.checksum and parse_checksum(request.checksum))
    key = Key(request.namespace or client.namespace, request.name)
    with open_image(request.path) as image:
        exists = await awaits_upload(client, key, archive=request.archive, verbatim=request.verbatim)
        size = 0 if exists else await _disk_size(request, image)
        if not await image.read(0, 1):
            raise UserError(f"Cannot send {image.name}: it is empty.")
        await request_token(client, key)
        config = Config.of(await client.get(CDIConfig, CONFIG_KEY))
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT, connector=aiohttp.TCPConnector(force_close=True)) as session,
            open_route(client, session, config, request.route) as route,
        ):
            if exists:
                say(f"Using the waiting PVC {key} as it is.")
            else:
                made = await create_target(
                    client,
                    key,
                    _claim_spec(request, size),
                    config,
                    archive=request.archive,
                    verbatim=request.verbatim,
                    data_volume=request.data_volume,
                )
                say(f"Created the {'DataVolume' if request.data_volume else 'PVC'} {key} of {sizes.readable(made)}.")
            proxy = ProxyClient(client, key, session, route)
            before = await _Transfer(client, key, request, image, proxy, say, on_progress).deliver()
    say("Waiting for the disk to be converted and synced.")
    await _until_succeeded(client, key, before)
    return key


async def _disk_size(request: Upload, image: Image) -> int:
    if not (image.path or request.size):
        raise UserError(f"The size of the disk in {image.name} cannot be told in advance. Give it with --size.")
    needed = 0
    # A compressed raw disk has to be read through to be measured, which --size spares.
    with anyio.move_on_after(_MEASURE_SECONDS if request.size else None):
        if image.path:
            needed = await images.virtual_size(
                image.path, archive=request.archive, verbatim=request.verbatim, member=request.member or None
            )
    if request.size and request.size < needed:
        raise UserError(f"The disk in {image.name} does not fit. Use --size {sizes.readable(needed)} or more.")
    return sizes.round_up(request.size or needed or 1)


def _claim_spec(request: Upload, size: int) -> ClaimSpec:
    return ClaimSpec(
        access_modes=(request.access_mode,) if request.access_mode else (),
        volume_mode=request.volume_mode,
        storage_class_name=request.storage_class,
        resources=Resources(requests={"storage": str(size)}),
    )


class _Transfer:
    def __init__(
        self,
        client: Client,
        key: Key,
        request: Upload,
        image: Image,
        proxy: ProxyClient,
        say: Callable[[str], None],
        on_progress: Callable[[images.Progress], None] | None,
    ) -> None:
        self._client, self._key, self._request, self._image, self._proxy = client, key, request, image, proxy
        self._say, self._on_progress, self._shown = say, on_progress, 0.0
        metadata = {"checksum": request.checksum, "member": request.member}
        self._resumable = ResumableSender(proxy, image, metadata, say, self._show)
        self._whole_attempts = self._turned_away = 0

    async def deliver(self) -> PodState:
        """Send the image, for as long as that gets anywhere. Returns the pod's state from before the last attempt."""
        failures, stuck_since, stuck_at, told = 0, 0.0, self._resumable.state, ""
        while not (state := await self._until_ready()).succeeded:
            try:
                await self._send(state)
                return state
            except InterruptionError as error:
                if not failures or self._resumable.state != stuck_at:
                    failures, stuck_since, stuck_at = 0, time.monotonic(), self._resumable.state
                failures += 1
                out_of_time = failures >= _ATTEMPTS and time.monotonic() - stuck_since > self._request.wait_seconds
                if out_of_time or self._whole_attempts - self._turned_away == _ATTEMPTS:
                    raise UserError(f"The upload failed {failures} times: {error} Run the command again.") from error
                if failures == 1 or str(error) != told:
                    self._say(f"Trying again: {(told := str(error))}")
            await anyio.sleep(min(_FIRST_PAUSE_SECONDS * 3 ** min(failures - 1, 10), _LONGEST_PAUSE_SECONDS))
        # The answer to our last request may have been lost, or someone else may have been quicker.
        if not (self._resumable.state and state.digest == await self._image.digest()):
            raise UserError(f"The PVC {self._key} was filled meanwhile, and maybe not by this upload. Check it.")
        return state

    async def _until_ready(self) -> PodState:
        problem, told, wait_seconds = "", "", self._request.wait_seconds
        with anyio.move_on_after(wait_seconds):
            async with aclosing(pod_states(self._client, self._key)) as states:
                async for state in states:
                    if state.ready or state.succeeded:
                        return state
                    if (problem := state.problem) not in ("", told):
                        self._say(f"Waiting for the upload pod: {(told := problem)}")
        raise UserError(
            f"The upload pod of {self._key} was not ready after {wait_seconds:g} s{problem and f' ({problem})'}. "
            f"See why with `cdi-async explain pvc/{self._key.name} -n {self._key.namespace}`, then run this again."
        )

    async def _send(self, state: PodState) -> None:
        try:
            await self._resumable.send()
        except NotResumableError:
            await self._send_whole(state)

    async def _send_whole(self, state: PodState) -> None:
        """The way that CDI knows, and our earlier releases."""
        if lack := await self._beyond_old_servers(state):
            raise UserError(
                f"The upload server of {self._key} cannot {lack} "
                "If cdi-async has been upgraded since that pod started, delete the pod instead."
            )
        if not self._whole_attempts:
            self._say("This server cannot resume, so every byte is sent, and after a cut all of them again.")
        self._whole_attempts += 1
        checksums = {parse_checksum(each) for each in (self._request.checksum, state.checksum) if each}
        headers = {} if self._image.length is None else {"Content-Length": str(self._image.length)}
        answer = await self._proxy.request("POST", "/v1beta1/upload-async", headers, self._verified(checksums))
        if answer.status == 503:  # Such a pod stays busy with a dropped link for up to two minutes.
            self._turned_away += 1
        if answer.status != 200:
            raise self._proxy.refusal(answer)

    async def _beyond_old_servers(self, state: PodState) -> str:
        """What such a server cannot do for this upload, if anything. It would write the wrong bytes and answer 200."""
        if self._request.archive:
            return ""
        if self._request.verbatim or state.verbatim:
            head = await self._image.head()
            name = sniff.compression_of(Reader([head])) or sniff.converted_format_of(Reader([head]))
            return f"write a file as it is, and would unpack this {name}. Upgrade it." if name else ""
        compressions, archive = await self._image.wrapping()
        if self._request.member or state.member or archive:
            return "take a disk out of an archive. Unpack it and send the disk."
        if "bzip2" in compressions:  # CDI takes it for a raw disk, and its answers are like our first release's.
            return "be relied on to read bzip2. Unpack it and send the disk."
        return ""

    async def _verified(self, checksums: set[str]) -> AsyncIterator[Chunk]:
        """The image. Such a server checks nothing, so it gets the last chunk only if the checksums match."""
        digests, done = {checksum: Digest(checksum) for checksum in checksums}, 0
        held: Chunk = b""
        async for chunk in self._image.chunks(0):
            for digest in digests.values():
                digest.update(chunk)
            if held:
                yield held
            held, done = chunk, done + len(chunk)
            self._show(done)
        for checksum, digest in digests.items():
            if str(digest) != checksum:
                raise images.ChecksumError(checksum, str(digest))
        yield held

    def _show(self, done: int) -> None:
        if self._on_progress and (done == self._image.length or time.monotonic() - self._shown > _PROGRESS_SECONDS):
            self._shown = time.monotonic()
            self._on_progress(images.Progress(stage="transfer", done_bytes=done, total_bytes=self._image.length))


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
