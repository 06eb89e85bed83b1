"""The `cdi-async` command: arguments, logging and wiring."""

from cdi_async.cli import signals

__all__ = ["main"]


def main() -> None:
    signals.exit_on_sigterm()  # Before the imports, which take a while under a CPU limit.
    from cdi_async.cli import app

    app.main()
