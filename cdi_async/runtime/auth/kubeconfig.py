"""Reads and merges kubeconfig files by kubectl's rules, and picks one context out of them."""

import codecs
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

from cdi_async.runtime.errors import ConfigError
from cdi_async.runtime.objects import Json

_LARGEST_FILE = 16 << 20


class _Section(msgspec.Struct, frozen=True, rename="kebab"):
    pass


class Extension(_Section, frozen=True):
    name: str = ""
    extension: Any = None


class ClusterEntry(_Section, frozen=True):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: tuple[Extension, ...] = ()


class Variable(_Section, frozen=True):
    name: str
    value: str = ""


class Plugin(msgspec.Struct, frozen=True, rename="camel"):
    command: str
    api_version: str
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: str = "IfAvailable"


class AuthProvider(_Section, frozen=True):
    name: str
    config: dict[str, str] = {}


class UserEntry(_Section, frozen=True):
    token: str = ""
    token_file: str = msgspec.field(name="tokenFile", default="")
    username: str = ""
    password: str = ""
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    exec: Plugin | None = None
    auth_provider: AuthProvider | None = None
    as_user: str = msgspec.field(name="as", default="")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = {}


class _ContextEntry(_Section, frozen=True):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _Named(_Section, frozen=True):
    name: str = ""
    cluster: ClusterEntry = ClusterEntry()
    user: UserEntry = msgspec.field(default_factory=UserEntry)
    context: _ContextEntry = _ContextEntry()


class _File(_Section, frozen=True):
    current_context: str = ""
    clusters: tuple[_Named, ...] = ()
    users: tuple[_Named, ...] = ()
    contexts: tuple[_Named, ...] = ()


class Selection(msgspec.Struct, frozen=True):
    """One context, with every path in it absolute."""

    cluster: ClusterEntry
    user: UserEntry
    user_name: str
    namespace: str


def select(paths: Sequence[Path], context: str | None) -> Selection:
    """The first file to name an entry, or a current context, wins."""
    files = [(path, _read(path)) for path in paths]
    where = ", ".join(map(str, paths))

    def find(section: str, name: str) -> tuple[Path, _Named] | None:
        entries = ((path, entry) for path, file in files for entry in getattr(file, section))
        return next(((path.absolute().parent, entry) for path, entry in entries if entry.name == name), None)

    known = ", ".join(sorted({entry.name for _, file in files for entry in file.contexts})) or "none"
    name = context or next((file.current_context for _, file in files if file.current_context), "")
    if not name:
        raise ConfigError(f"No current context is set in {where}. Choose one with --context (there are: {known}).")
    if not (found := find("contexts", name)):
        raise ConfigError(f"There is no context {name!r} in {where}. Choose one with --context (there are: {known}).")
    chosen = found[1].context
    if not (cluster := find("clusters", chosen.cluster)) or not cluster[1].cluster.server:
        raise ConfigError(
            f"Context {name!r} uses the cluster {chosen.cluster!r}, which has no server in {where}. "
            "Add it, or choose another context with --context."
        )
    user = find("users", chosen.user)
    return Selection(
        cluster=_anchor_cluster(cluster[1].cluster, cluster[0]),
        user=_anchor_user(user[1].user, user[0]) if user else UserEntry(),
        user_name=chosen.user,
        namespace=chosen.namespace or "default",
    )


def _anchor(path: str, base: Path) -> str:
    return path and str(base / path)


def _anchor_cluster(cluster: ClusterEntry, base: Path) -> ClusterEntry:
    return msgspec.structs.replace(cluster, certificate_authority=_anchor(cluster.certificate_authority, base))


def _anchor_user(user: UserEntry, base: Path) -> UserEntry:
    plugin = user.exec
    if plugin and os.sep in plugin.command:
        plugin = msgspec.structs.replace(plugin, command=_anchor(plugin.command, base))
    return msgspec.structs.replace(
        user,
        exec=plugin,
        token_file=_anchor(user.token_file, base),
        client_certificate=_anchor(user.client_certificate, base),
        client_key=_anchor(user.client_key, base),
    )


def _read(path: Path) -> _File:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the kubeconfig {path}: {error.strerror}. Name a readable file with --kubeconfig."
        ) from error
    remedy = "Correct it, or name another file with --kubeconfig."
    if len(content) > _LARGEST_FILE:
        raise ConfigError(f"{path} is over {_LARGEST_FILE >> 20} MiB, too large for a kubeconfig. {remedy}")
    # No parser's own message is passed on unless it is free of the file's text, which holds secrets.
    try:
        return msgspec.convert(_without_nulls(_parse(content), budget=[1_000_000]) or {}, _File)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"The kubeconfig {path} is not valid YAML{line}. {remedy}") from None
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path} is not a kubeconfig: {error}. {remedy}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ConfigError(f"The kubeconfig {path} is not valid YAML. {remedy}") from None


class _Loader(yaml.SafeLoader):
    """Leaves dates and numbers as text: a kubeconfig has no use for them, and a name may look like one."""


for _tag in ("timestamp", "int", "float", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _parse(content: bytes) -> object:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    try:
        return json.loads(text)  # YAML would refuse JSON that is indented with tabs.
    except ValueError:
        lines = (line.rstrip(" \t") for line in text.replace("\r\n", "\n").split("\n"))
        return next((document for document in yaml.load_all("\n".join(lines), _Loader) if document), None)


def _without_nulls(value: object, budget: list[int]) -> object:
    """kubectl writes `null` for what is unset. The budget stops aliases that multiply without end."""
    budget[0] -= 1
    if budget[0] < 0:
        raise RecursionError
    if isinstance(value, list):
        return [_without_nulls(item, budget) for item in value if item is not None]
    if isinstance(value, dict):
        kept: Json = {name: _without_nulls(item, budget) for name, item in value.items() if item is not None}
        return kept
    return value
