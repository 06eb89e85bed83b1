"""The poller: looks up a source's current version, with the tenant's credentials and from the tenant's network."""

from cdi_async.images.errors import ImageError, SettingError
from cdi_async.images.remote import GcsSource, HttpSource
from cdi_async.protocol.jobs import PollJob
from cdi_async.protocol.outcomes import Outcome, Result, Version
from cdi_async.workers.origin import source_of

_LONGEST_VALIDATOR = 1024


async def look_up(job: PollJob) -> Outcome:
    """Run a poll. Every failure is final for this pod: the controller decides when to poll again."""
    try:
        version = await _version(job)
    except ImageError as error:
        return Outcome(result=Result.FATAL, message=str(error))
    return Outcome(result=Result.COMPLETE, message="The source has answered", version=version)


async def _version(job: PollJob) -> Version:
    source = source_of(job.origin)
    if isinstance(source, GcsSource):
        raise SettingError("A gcs source cannot be polled. Use its https:// address as an http source.")
    if isinstance(source, HttpSource):
        found = await source.version(checksum_url=job.checksum_url, checksum=job.origin.checksum)
    else:
        found = await source.version()
    # A validator that cannot be passed on to the importer still changes the digest, but pins nothing.
    validator = found.validator or ""
    fits = len(validator) <= _LONGEST_VALIDATOR and validator.isascii() and validator.isprintable()
    return Version(digest=found.digest, validator=validator if fits else "", checksum=found.checksum or "")
