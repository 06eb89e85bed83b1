"""What users may rely on. A line of surface.txt may gain an option, and lines may be added; nothing may go."""

import inspect
import re
from pathlib import Path

import pytest
import typer.main

import cdi_async
from cdi_async import runtime
from cdi_async.cli.app import build
from cdi_async.sandbox import pytest_plugin
from cdi_async.sandbox.control_plane import Sandbox

PINNED = Path(__file__).with_name("surface.txt")
MANUAL = Path(__file__).parents[2] / "docs/runtime.md"
HANDED_OUT = (runtime.Cache, runtime.Client, runtime.Context, runtime.Recorder)  # Users never construct these.
FIXTURE = ("check_fields", "install", "kill_api_server", "start_api_server")


def signature(function):
    """Names, order and plain defaults: what a call depends on."""

    def bare(parameter):
        default = parameter.default
        plain = default is parameter.empty or isinstance(default, str | int | float | tuple | None)
        return parameter.replace(annotation=parameter.empty, default=default if plain else ...)

    parameters = [bare(each) for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def member(owner, name):
    value = getattr(owner, name, None)
    if not inspect.isfunction(value):
        return f"    {name}"
    return f"    {'async ' if inspect.iscoroutinefunction(value) else ''}{name}{signature(value)}"


def described(name, value):
    if inspect.isfunction(value):
        yield name + signature(value)
    elif not (inspect.isclass(value) and value.__module__.startswith("cdi_async")):
        yield f"{name} = {value!r}"
    elif issubclass(value, Exception):
        own = signature(value.__init__) if "__init__" in vars(value) else ""
        yield f"{name}{own} < {value.__base__.__name__}"
    else:
        arguments = "" if value in HANDED_OUT else signature(value)
        yield name + arguments
        names = {*vars(value), *getattr(value, "__dataclass_fields__", ())}
        fields = () if value in HANDED_OUT else inspect.signature(value).parameters
        yield from (member(value, each) for each in sorted(names) if each[0] != "_" and each not in fields)


def command_lines(words, command):
    yield words
    for each in command.params:
        if not getattr(each, "hidden", False):
            choices = "|".join(getattr(each.type, "choices", ()))
            default = "required" if each.required else f"= {each.default}"
            yield " ".join(filter(None, ("   ", *each.opts, choices, default))).rstrip()
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from command_lines(f"{words} {name}", inner)


def surface():
    for module in (cdi_async, runtime):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    yield "kube_sandbox"
    yield from (member(Sandbox, name) for name in FIXTURE)
    yield pytest_plugin.kube_namespace.__name__
    yield from (f"{route.method} {route.path}" for route in runtime.Manager([]).routes())
    yield from command_lines("cdi-async", typer.main.get_command(build()))


def test_the_exports_and_the_flags_are_those_that_were_promised():
    assert [line.replace(cdi_async.__version__, "VERSION") for line in surface()] == PINNED.read_text().splitlines()


@pytest.mark.parametrize("module", [cdi_async, runtime], ids=lambda module: module.__name__)
def test_every_export_is_in_the_manual(module):
    code = " ".join(MANUAL.read_text().split("`")[1::2])
    assert {*module.__all__} - {*re.findall(r"\w+", code)} == set()
