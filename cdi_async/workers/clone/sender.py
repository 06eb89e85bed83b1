"""The source pod: sends its volume to one server, which must prove that it is the target's."""

import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import aiohttp
import anyio
import tenacity
from yarl import URL

from cdi_async.errors import UserError
from cdi_async.images.chunks import CHUNK
from cdi_async.pki import tls
from cdi_async.protocol.jobs import CLONE_PATH, SendJob
from cdi_async.protocol.outcomes import Outcome, Result
from cdi_async.workers.clone import content, wire

RETRY_SECONDS = 60.0  # The server's container runs before we start, but may not be listening yet.

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10)
_LONGEST_BATCH_SECONDS = 1.0


class _NotReadyError(UserError):
    pass


def _batch(pieces: Iterator[bytes]) -> bytes:
    """Join small records into one write, but within a second, so that the server does not time out."""
    batch, size, due = [], 0, time.monotonic() + _LONGEST_BATCH_SECONDS
    for piece in pieces:
        batch.append(piece)
        size += len(piece)
        if size >= CHUNK or time.monotonic() >= due:
            break
    return b"".join(batch)


async def _attempt(session: aiohttp.ClientSession, job: SendJob) -> None:
    unreadable: list[UserError] = []  # aiohttp would report it as a broken connection.

    async def body() -> AsyncIterator[bytes]:
        pieces = wire.encode(content.records(job.volume, disk_only=job.disk_only))
        try:
            while batch := await anyio.to_thread.run_sync(_batch, pieces):
                yield batch
        except UserError as error:
            unreadable.append(error)
            raise

    url = URL.build(scheme="https", host=job.host, port=job.port, path=CLONE_PATH)
    try:
        async with session.post(url, data=body(), server_hostname=job.server_name, allow_redirects=False) as answer:
            status, said = answer.status, (await answer.content.read(2000)).decode(errors="replace")
    except aiohttp.ClientSSLError as error:
        raise UserError(f"The server at {url.authority} is not this clone's target, so nothing was sent.") from error
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise _NotReadyError(
            f"Cannot reach the target's pod at {url.authority}. Check that no NetworkPolicy keeps the two pods apart."
        ) from error
    except (aiohttp.ClientError, OSError) as error:
        broken = UserError(f"The connection to the target's pod broke ({error}). The copy starts over.")
        raise next(iter(unreadable), broken) from error
    if status not in (200, 409):  # 409: an earlier attempt succeeded, but its response was lost.
        raise (_NotReadyError if status == 503 else UserError)(f"The target's pod answered {status}: {said}")


async def send_copy(job: SendJob) -> Outcome:
    directory = Path(job.tls_directory)
    connector = aiohttp.TCPConnector(ssl=tls.client_context(directory, directory / "ca.crt"))
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(_NotReadyError),
        stop=tenacity.stop_after_delay(RETRY_SECONDS),
        wait=tenacity.wait_random_exponential(multiplier=0.1, max=2),
        reraise=True,
    )
    async with aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT) as session:
        await retrying(_attempt, session, job)
    return Outcome(result=Result.COMPLETE, message="Clone Complete")
