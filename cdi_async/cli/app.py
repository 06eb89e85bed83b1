"""Gathers the subcommands, and turns errors into one line and an exit status.

Every module under `commands/` has a `register(app)`. Each is imported on every start, so it imports what is heavy
inside its functions: a worker pod must not pay for the controller, nor the controller for a decompressor.
"""

import importlib
import sys
from typing import Annotated

import typer

from cdi_async.cli import cdi_flags, commands
from cdi_async.errors import UserError, leaves
from cdi_async.version import __version__


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cdi-async {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Import, upload and clone virtual machine disks into Kubernetes volumes."""


# In the order of the help: commands for people, then those that the chart and the pods run.
_MODULES = ("explain", "upload", "import_disk", "run", "crds", "install", "operator", "serve", "worker")


def build() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_root)
    for module in _MODULES:
        importlib.import_module(f"{commands.__name__}.{module}").register(app)
    return app


def main() -> None:
    try:
        build()(cdi_flags.translate(sys.argv[1:]), prog_name="cdi-async")
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        cause = leaves(error)[0]
        if not isinstance(cause, UserError):
            raise
        sys.exit(f"cdi-async: {cause}")
