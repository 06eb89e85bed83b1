"""The progress bar and summary line of an import on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cdi_async.images.pipeline import Imported, Progress


@contextmanager
def progress_bar() -> Iterator[Callable[[Progress], None] | None]:
    """A callback that draws on standard error, or None if that is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        "{task.description}",
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), auto_refresh=False) as bar:
        task = bar.add_task("Importing", total=None)

        def show(now: Progress) -> None:
            if now.stage == "transfer":
                label = "Importing"
            else:
                label = "Syncing" if now.converted is None else f"Converting {now.converted:.0%}"
            bar.update(task, description=label, completed=now.done_bytes, total=now.total_bytes, refresh=True)

        yield show


def summary(imported: Imported, dest: Path) -> str:
    kind = " in ".join([imported.format, *reversed(imported.compressions)])
    name = str(dest).encode(errors="backslashreplace").decode()
    kind += f" ({imported.member!r} in the archive)" if imported.member else ""
    return f"Imported {kind} to {name}: {imported.size} bytes."
