"""The manual's examples work, and its links lead somewhere."""

import asyncio
import json
import re
import shlex
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import jsonschema
import pytest
import typer.main
import yaml
from markdown_it import MarkdownIt

from cdi_async import runtime
from cdi_async.api import names
from cdi_async.api.core import Pod, Secret
from cdi_async.api.storage import StorageClass
from cdi_async.cli.app import build
from cdi_async.runtime import Kind, Model, Resource
from tests.support.installation import CHART
from tests.support.kube import CRD, open_crd

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
CALL = re.compile(r"(?:^|[|&;(] *)(?:\w+=\S* |sudo |uvx |uv run )*(?:\S*/)?cdi-async +([^|&;<>)\n]*)", re.MULTILINE)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def inline(page, kind):
    return [child for token in tokens_of(page) for child in token.children or () if child.type == kind]


def blocks(*languages):
    return [
        pytest.param(token.content, id=f"{page.name}:{token.map[0] + 1}")
        for page in PAGES
        for token in tokens_of(page)
        if token.type == "fence" and token.info in languages
    ]


def laid_over(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: laid_over(base.get(key), value) for key, value in changes.items()}


def as_manifest(document):
    """A block is a manifest, a part of the CDI resource, or values for the chart, which hold that resource's spec."""
    if "kind" in document:
        return document
    if "spec" not in document:
        values = laid_over(yaml.safe_load((CHART / "values.yaml").read_text()), document)
        jsonschema.validate(values, json.loads((CHART / "values.schema.json").read_text()))
        document = {"spec": laid_over(values["cdi"]["defaults"], values["cdi"]["spec"])}
    return {"apiVersion": names.API_VERSION, "kind": "CDI", "metadata": {"name": "example"}, **document}


async def served_kind(client, manifest):
    version = manifest["apiVersion"]
    served = json.loads(await client.request("GET", f"/apis/{version}" if "/" in version else f"/api/{version}"))
    (found,) = (each for each in served["resources"] if each["kind"] == manifest["kind"] and "/" not in each["name"])
    return Kind(version, found["kind"], found["name"], found["namespaced"])


@pytest.mark.parametrize("block", blocks("yaml"))
async def test_the_api_server_accepts_a_manifest(kube, block):
    for manifest in map(as_manifest, yaml.safe_load_all(block)):
        manifest["metadata"].pop("namespace", None)
        if manifest["metadata"].get("labels", {}).get(names.APPLY_STORAGE_PROFILE_LABEL) == "true":
            manifest["spec"] |= {"accessModes": ["ReadWriteOnce"], "volumeMode": "Block"}  # The webhook's part.
        path = (await served_kind(kube.client, manifest)).path(kube.namespace)
        await kube.client.request("POST", path, manifest, query={"dryRun": "All", "fieldValidation": "Strict"})


@cache
def program():
    return typer.main.get_command(build())


def subcommand(words):
    """The command that the first words name, and the other words."""
    command = program()
    while words and hasattr(command, "commands") and not words[0].startswith(("-", "…")):
        assert words[0] in command.commands, f"There is no subcommand {words[0]}"
        command, words = command.commands[words[0]], words[1:]
    return command, words


def flags_of(command):
    own = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    return own.union({"--help"}, *map(flags_of, getattr(command, "commands", {}).values()))


def command_lines(page):
    """The arguments of each call of cdi-async in the page's shell blocks."""
    for token in tokens_of(page):
        if token.type == "fence" and token.info in ("sh", "bash", "shell", "console"):
            script = token.content.replace("\\\n", " ")
            if token.info == "console":
                script = "\n".join(re.findall(r"^\$ (.*)", script, re.MULTILINE))
            yield from (shlex.split(call, comments=True) for call in CALL.findall(script))


@pytest.mark.parametrize("words", [line for page in PAGES for line in command_lines(page)], ids=" ".join)
def test_a_command_line_parses(words):
    command, arguments = subcommand(words)
    given, surplus, _ = command.make_parser(command.context_class(command)).parse_args(arguments)
    assert not surplus
    if "help" not in given:
        assert not [each.name for each in command.params if each.required and not given.get(each.name)]


@every_page
def test_commands_and_flags_in_the_text_exist(page):
    for code in inline(page, "code_inline"):
        if code.content.startswith("cdi-async "):
            command, rest = subcommand(code.content.split()[1:])
            assert {word.partition("=")[0] for word in rest if word.startswith("--")} <= flags_of(command)
    first_cells = re.findall(r"^\| (`-[^|]*)", page.read_text(), re.MULTILINE)
    assert set(re.findall(r"`(--?[\w-]+)", " ".join(first_cells))) <= flags_of(program())


class AppSpec(Model, frozen=True, kw_only=True):
    secret_name: str = ""


class App(Resource, frozen=True, kw_only=True):
    kind = Kind("manual.example.com/v1", "App", "apps")

    spec: AppSpec = AppSpec()


class Route(Resource, frozen=True, kw_only=True):
    kind = Kind("manual.example.com/v1", "Route", "routes")


async def do_nothing(context, key):
    pass


@pytest.mark.parametrize("block", blocks("python"))
async def test_python_is_quoted_from_a_tested_example_or_runs(kube, block):
    if any(block in example.read_text() for example in ROOT.glob("examples/*.py")):
        return
    scope = {name: getattr(runtime, name) for name in runtime.__all__}
    scope |= {kind.__name__: kind for kind in (App, Route, Pod, Secret, StorageClass)}
    scope |= {"asyncio": asyncio, "reconcile": do_nothing}
    scope |= {"my_crd": open_crd(App), "my_controller": runtime.Controller(App, do_nothing)}
    exec(block, scope)
    for test in (value for name, value in scope.items() if name.startswith("test_")):
        await test(kube.sandbox)
        await kube.delete(CRD, str(App.kind))


def anchors(page):
    """As GitHub makes them."""
    tokens = tokens_of(page)
    titles = (tokens[at + 1] for at, token in enumerate(tokens) if token.type == "heading_open")
    texts = ("".join(child.content for child in title.children) for title in titles)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


@every_page
def test_relative_links_and_anchors_resolve(page):
    def resolves(link):
        target = (page.parent / unquote(link.path)).resolve() if link.path else page
        return target.exists() and (not link.fragment or link.fragment in anchors(target))

    links = (urlsplit(token.attrs["href"]) for token in inline(page, "link_open"))
    assert not [link.geturl() for link in links if not link.scheme and not resolves(link)]
