"""Gathers the subcommands, and turns errors into one line and an exit status.

Every module under `commands/` has a `register(app)`. The help imports them all, so each imports what is heavy inside
its functions. A command imports only its own module: a worker pod must not pay for the controller.
"""

import atexit
import gc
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


# Each module and its commands, in the order of the help: those for people, then those that the chart and the pods run.
_MODULES = {
    "explain": ("explain", "status"),
    "upload": ("upload",),
    "import_disk": ("import",),
    "run": ("run",),
    "crds": ("crds",),
    "install": ("deploy", "undeploy", "takeover"),
    "operator": ("operator",),
    "serve": ("serve",),
    "worker": ("worker",),
}


def build(command: str = "") -> typer.Typer:
    """The application with the module of this command, or with all if there is no such command."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_root)
    for module in [module for module, names in _MODULES.items() if command in names] or _MODULES:
        importlib.import_module(f"{commands.__name__}.{module}").register(app)
    return app


def main() -> None:
    atexit.register(gc.freeze)  # Or Python would take every module apart on its way out: a fifth of a short run.
    try:
        arguments = cdi_flags.translate(sys.argv[1:])
        build(*arguments[:1])(arguments, prog_name="cdi-async")
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        cause = leaves(error)[0]
        if not isinstance(cause, UserError):
            raise
        sys.exit(f"cdi-async: {cause}")
