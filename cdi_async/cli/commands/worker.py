"""`cdi-async worker`: what runs in the pods that the controller makes."""

from pathlib import Path
from typing import Annotated

import typer

from cdi_async.cli import logs, process
from cdi_async.cli.options import LogLevel
from cdi_async.net import footprint

worker = typer.Typer(no_args_is_help=True, help="Do one job in a worker pod. The job is in $CDI_JOB.")

TerminationLog = Annotated[Path, typer.Option("--termination-log", metavar="F", help="Where to leave the outcome.")]
_TERMINATION_LOG = Path("/dev/termination-log")


@worker.command()
def upload(termination_log: TerminationLog = _TERMINATION_LOG, log_level: LogLevel = logs.Level.INFO) -> None:
    """Receive one upload into a volume."""
    footprint.import_aiohttp()
    from cdi_async.protocol.jobs import UploadJob
    from cdi_async.workers.job import finish, read_job
    from cdi_async.workers.upload import receive

    logs.configure(log_level)
    raise typer.Exit(finish(lambda: process.run(lambda: receive(read_job(UploadJob))), termination_log))


@worker.command("import")
def import_(termination_log: TerminationLog = _TERMINATION_LOG, log_level: LogLevel = logs.Level.INFO) -> None:
    """Import one image into a volume."""
    from cdi_async.protocol.jobs import ImportJob
    from cdi_async.workers.importer import fetch, release_disk_server
    from cdi_async.workers.job import finish, read_job

    logs.configure(log_level)
    status = finish(lambda: process.run(lambda: fetch(read_job(ImportJob))), termination_log)
    if not status:
        release_disk_server()
    raise typer.Exit(status)


@worker.command()
def send(termination_log: TerminationLog = _TERMINATION_LOG, log_level: LogLevel = logs.Level.INFO) -> None:
    """Send a volume's content to its clone."""
    footprint.import_aiohttp()
    from cdi_async.protocol.jobs import SendJob
    from cdi_async.workers.clone.sender import send_copy
    from cdi_async.workers.job import finish, read_job

    logs.configure(log_level)
    raise typer.Exit(finish(lambda: process.run(lambda: send_copy(read_job(SendJob))), termination_log))


@worker.command()
def measure(termination_log: TerminationLog = _TERMINATION_LOG, log_level: LogLevel = logs.Level.INFO) -> None:
    """Tell the size of the disk on a volume that is to be cloned."""
    from cdi_async.protocol.jobs import MeasureJob
    from cdi_async.workers.clone.content import measure_disk
    from cdi_async.workers.job import finish, read_job

    logs.configure(log_level)
    raise typer.Exit(finish(lambda: measure_disk(read_job(MeasureJob).volume), termination_log))


@worker.command()
def poll(termination_log: TerminationLog = _TERMINATION_LOG, log_level: LogLevel = logs.Level.INFO) -> None:
    """Find out which version of an image its source has now."""
    footprint.import_aiohttp()
    from cdi_async.protocol.jobs import PollJob
    from cdi_async.workers.job import finish, read_job
    from cdi_async.workers.poller import look_up

    logs.configure(log_level)
    raise typer.Exit(finish(lambda: process.run(lambda: look_up(read_job(PollJob))), termination_log))


def register(app: typer.Typer) -> None:
    app.add_typer(worker, name="worker")
