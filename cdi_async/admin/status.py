"""`cdi-async status`: the transfers that have not finished, how fast they go, and why they wait."""

import logging
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import TypeVar

import anyio
import msgspec
from msgspec.structs import replace
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.padding import Padding

from cdi_async.admin import diagnosis
from cdi_async.admin.terminal import aligned, plain, print_json, scope
from cdi_async.api import names
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.clone.request import is_clone
from cdi_async.protocol.outcomes import Progress
from cdi_async.runtime import (
    Client,
    Key,
    MissingApiError,
    NotFoundError,
    RequestError,
    Resource,
    UnreachableError,
    UnreadableError,
    find_condition,
)
from cdi_async.runtime.client.decoding import decode, identify, page_of
from cdi_async.storage.prime import prime_name
from cdi_async.storage.requests import Request, is_filled, pod_phase, populator_request, requests
from cdi_async.tasks import task_group
from cdi_async.transfer.worker_log import Attempt, read_attempt

R = TypeVar("R", bound=Resource)

_INTERVAL_SECONDS = 2
_LOGS_AT_ONCE = 8


class Row(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    uid: str = ""
    namespace: str
    name: str  # As `explain` takes it.
    work: str = ""
    phase: str
    progress: str = ""
    rate: str = ""
    left: str = ""
    reason: str = ""
    blocked: bool = False  # If not, a reason only says what it waits for by design.
    done_bytes: int | None = None
    total_bytes: int | None = None
    bytes_per_second: int | None = None


def _because(row: Row, problem: str) -> Row:
    return replace(row, reason=problem, blocked=True) if problem and not row.blocked else row


def _rate(line: Progress) -> str:
    return f"{decimal(line.bytes_per_second)}/s"


def time_left(line: Progress) -> str:
    if not (line.total_bytes and line.bytes_per_second):
        return ""
    minutes, seconds = divmod(-(-max(line.total_bytes - line.done_bytes, 0) // line.bytes_per_second), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def _silence(attempt: Attempt) -> str:
    return f"no progress since {attempt.time:%Y-%m-%dT%H:%M:%SZ}"


def progress_text(attempt: Attempt | None) -> str:
    if not (attempt and (line := attempt.progress)):
        return ""
    if diagnosis.of_wait(attempt):
        return "waiting for the source"
    if not attempt.is_fresh(datetime.now(UTC)):
        return f"{decimal(line.done_bytes)}, {_silence(attempt)}"
    left = time_left(line)
    return f"{decimal(line.done_bytes)} at {_rate(line)}" + (f", {left} left" if left else "")


def _row(item: Resource, alias: str, work: str, phase: str, reason: str, progress: str = "") -> Row:
    uid, name = item.metadata.uid, f"{alias}/{item.name}"
    return _because(
        Row(uid=uid, namespace=item.namespace, name=name, work=work, phase=phase, progress=progress), reason
    )


def _volume_row(volume: DataVolume, claim: Claim | None) -> Row:
    member = volume.spec.source.member if volume.spec.source else "populator"
    work = "clone" if is_clone(volume) else member
    problem, progress = diagnosis.of_volume(volume, claim), volume.status.progress.replace("N/A", "")
    return _row(volume, "dv", work, volume.status.phase, problem.message if problem else "", progress)


def _claim_row(claim: Claim) -> Row:
    problem, annotations = diagnosis.of_claim(claim), claim.annotations
    work, phase = populator_request(claim) or min(requests(claim)), pod_phase(claim)
    if diagnosis.pause(claim):
        phase = "Paused"
    elif populator_request(claim):
        phase = annotations.get(names.CLONE_PHASE) or phase or "Pending"
    progress = annotations.get(names.POPULATOR_PROGRESS, "").replace("N/A", "")
    return _row(claim, "pvc", work.lower(), phase, problem.message if problem else "", progress)


def _cron_row(cron: DataImportCron) -> Row:
    fresh = find_condition(cron.status.conditions, "UpToDate")
    phase = "PollFailed" if names.POLL_ERROR in cron.annotations else fresh.reason if fresh else ""
    return _row(cron, "dic", "poll", phase, diagnosis.of_cron(cron))


def _measured(row: Row, attempt: Attempt | None) -> Row:
    if not (attempt and (line := attempt.progress)):
        return row
    if waiting := diagnosis.of_wait(attempt):
        return _because(row, waiting)
    # 100% is for a disk that is whole and synced.
    progress = decimal(line.done_bytes) if line.progress is None else f"{min(line.progress, 99.99):.2f}%"
    row = replace(row, progress=progress, done_bytes=line.done_bytes, total_bytes=line.total_bytes)
    if not attempt.is_fresh(datetime.now(UTC)):
        return replace(row, reason=row.reason or f"The worker has logged {_silence(attempt)}.")
    return replace(row, rate=_rate(line), left=time_left(line), bytes_per_second=line.bytes_per_second)


async def _list(client: Client, kind: type[R], alias: str, namespace: str, unreadable: list[Row]) -> list[R]:
    """The objects that can be read. Each of the others adds a row to `unreadable`."""
    listing = await client.request("GET", kind.kind.path(namespace), query={"resourceVersion": "0"})
    readable = []
    for item in page_of(listing).items or ():
        try:
            readable.append(decode(kind, item))
        except UnreadableError as error:
            key = identify(item).key
            row = Row(namespace=key.namespace, name=f"{alias}/{key.name}", phase="Unreadable")
            unreadable.append(_because(row, diagnosis.of_unreadable(error)))
    return readable


async def transfers(client: Client, namespace: str, also: Collection[str] = ()) -> list[Row]:
    """The unfinished transfers in a namespace, or in all, and those with a UID in `also`."""
    rows, slots = list[Row](), anyio.Semaphore(_LOGS_AT_ONCE)
    try:
        volumes = await _list(client, DataVolume, "dv", namespace, rows)
        crons = await _list(client, DataImportCron, "dic", namespace, rows)
    except NotFoundError:
        raise MissingApiError(DataVolume.kind, remedy=diagnosis.NOT_INSTALLED) from None
    claims = {claim.key: claim for claim in await _list(client, Claim, "pvc", namespace, rows)}
    targets = filter(populator_request, list(claims.values()))
    primes = {target.key: claims.pop(Key(target.namespace, prime_name(target)), None) for target in targets}
    found: list[tuple[Row, Claim | None]] = [(_cron_row(cron), None) for cron in crons]
    for volume in volumes:
        claim = claims.get(volume.key)
        own = claims.pop(volume.key) if claim and volume.controls(claim) else None
        found.append((_volume_row(volume, own), own))
    found += [(_claim_row(claim), claim) for claim in claims.values() if requests(claim) or claim.key in primes]

    async def measure(row: Row, claim: Claim | None) -> None:
        if paused := diagnosis.pause(claim):
            row = replace(row, reason=row.reason or paused)
        elif claim and not is_filled(claim):
            attempt, written = None, primes.get(claim.key) or claim
            async with slots:
                with suppress(RequestError):  # Not everybody may read logs. The DataVolume's own figure remains.
                    attempt = await read_attempt(client, written)
            row = _measured(row, attempt)
            if Request.UPLOAD in requests(written) and not row.reason:
                row = _because(row, diagnosis.of_upload(claim, attempt))
        rows.append(row)

    async with task_group() as tasks:
        for row, claim in found:
            if row.phase not in ("Succeeded", "UpToDate") or row.reason or row.uid in also:
                tasks.start_soon(measure, row, claim)
    return sorted(rows, key=lambda row: (row.namespace, row.name))


def table(rows: Sequence[Row], namespace: str, console: Console) -> RenderableType:
    """Lay out the rows. On a terminal, a row's reason goes on a line beneath it."""
    if not rows:
        return plain(f"No unfinished transfers in {scope(namespace)}.")
    columns = ("namespace", "name", "work", "phase", "progress", "rate", "left")[bool(namespace) :]
    cells = [[column.upper() for column in columns], *([getattr(row, column) for column in columns] for row in rows)]
    header, *lines = aligned(cells)
    drawn: list[RenderableType] = [plain(header.rstrip() if console.is_terminal else f"{header}  WHY", "bold")]
    for row, line in zip(rows, lines, strict=True):
        drawn.append(plain((line if console.is_terminal else f"{line}  {row.reason}").rstrip()))
        if row.reason and console.is_terminal:
            drawn.append(Padding.indent(plain(row.reason, "yellow" if row.blocked else ""), 4))
    return Group(*drawn)


async def _changes(client: Client, namespace: str, warn: Callable[[str], None]) -> AsyncIterator[list[Row]]:
    """The rows, again whenever they differ. A transfer that finishes stays among them."""
    rows, shown = await transfers(client, namespace), None
    while True:
        if rows != shown:
            yield (shown := rows)
        await anyio.sleep(_INTERVAL_SECONDS)
        try:
            rows = await transfers(client, namespace, {row.uid for row in rows})
        except UnreachableError as error:
            warn(f"{error} Trying again.")


async def watch(client: Client, namespace: str, console: Console) -> None:
    """Redraw a terminal, or print each new table, until cancelled."""
    with Live(console=console, auto_refresh=False, transient=not console.is_terminal) as live:
        async for rows in _changes(client, namespace, lambda text: console.print(plain(text, "yellow"))):
            if console.is_terminal:
                live.update(table(rows, namespace, console), refresh=True)
            else:
                console.print(table(rows, namespace, console), "")


async def watch_json(client: Client, namespace: str) -> None:
    """Print each new state as one line, until cancelled."""
    async for rows in _changes(client, namespace, logging.getLogger(__name__).warning):
        print_json({"items": rows}, indent=None)
