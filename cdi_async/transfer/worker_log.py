"""Reads a worker's log through the API server, so that no route to pods is needed."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.api.storage import Claim
from cdi_async.protocol.outcomes import Progress
from cdi_async.runtime import ApiError, Client
from cdi_async.storage import object_names
from cdi_async.storage.claim_state import running_reason
from cdi_async.storage.prime import prime_name
from cdi_async.storage.requests import Request, count, populator_request, requests
from cdi_async.transfer.lifecycle import role
from cdi_async.transfer.pod_status import RUNNING

_PATIENCE_SECONDS = 3
_FRESH = timedelta(seconds=15)  # While bytes move, a worker writes a line a second.
_UPLOAD_FAILED = "The upload failed: "


class Attempt(NamedTuple):
    """A worker's last log line about its latest transfer: its progress, or why it failed."""

    time: datetime
    progress: Progress | None = None
    failure: str = ""

    def is_fresh(self, now: datetime) -> bool:
        return now - self.time < _FRESH


class _Record(msgspec.Struct):
    message: str


def worker_of(claim: Claim) -> tuple[str, str] | None:
    """The names of the pod and container that write to a claim."""
    if (request := populator_request(claim)) and names.PRIME_NAME in claim.annotations:
        if request is not Request.IMPORT:
            return object_names.upload_pod(prime_name(claim)), role(request)
        checkpoint = claim.annotations.get(names.CURRENT_CHECKPOINT, "")
        return object_names.import_pod(prime_name(claim), checkpoint), role(request)
    for key, container in (
        (names.IMPORT_POD_NAME, names.IMPORTER_ROLE),
        (names.UPLOAD_POD_NAME, names.UPLOAD_SERVER_ROLE),
    ):
        if pod := claim.annotations.get(key):
            return pod, container
    return None


def last_progress(log: bytes) -> Progress | None:
    for line in reversed(log.splitlines()):
        try:
            return msgspec.json.decode(line, type=Progress)
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue
    return None


def last_attempt(log: bytes) -> Attempt | None:
    """The latest attempt in a log whose lines begin with timestamps."""
    for line in reversed(log.splitlines()):
        stamp, _, text = line.partition(b" ")
        with suppress(ValueError, msgspec.DecodeError):
            time = datetime.fromisoformat(stamp.decode()).astimezone(UTC)
            if progress := last_progress(text):
                return Attempt(time, progress)
            if (message := msgspec.json.decode(text, type=_Record).message).startswith(_UPLOAD_FAILED):
                return Attempt(time, failure=message)
    return None


async def read_log(client: Client, claim: Claim, *, timestamps: bool = False, previous: bool = False) -> bytes:
    """The last lines of a claim's worker, or of its `previous` run. Raises `RequestError` if they cannot be read."""
    if not (worker := worker_of(claim)):
        return b""
    query: dict[str, str | int] = {"container": worker[1], "tailLines": 20, "limitBytes": 65536}
    query |= {name: "true" for name, wanted in (("timestamps", timestamps), ("previous", previous)) if wanted}
    path = Pod.kind.path(claim.namespace, worker[0], "log")
    return await client.request("GET", path, query=query, timeout=_PATIENCE_SECONDS)


async def read_progress(client: Client, claim: Claim) -> Progress | None:
    return last_progress(await read_log(client, claim))


async def read_attempt(client: Client, claim: Claim) -> Attempt | None:
    """The latest attempt of the claim's worker, if that is running. Raises `RequestError` if the log is unreadable."""
    if running_reason(claim) != RUNNING:
        return None
    attempt = last_attempt(await read_log(client, claim, timestamps=True))
    if attempt or Request.UPLOAD not in requests(claim) or not count(claim.annotations.get(names.POD_RESTARTS)):
        return attempt
    # An upload that fails after it was answered restarts its worker. The count also covers pods that are gone.
    with suppress(ApiError):
        attempt = last_attempt(await read_log(client, claim, timestamps=True, previous=True))
    return attempt if attempt and attempt.failure else None
