"""Image names, and the entries of a Docker configuration that apply to them."""

import base64
import re
from fnmatch import fnmatchcase

import msgspec

from cdi_async.images.errors import SettingError
from cdi_async.images.sources.network import Login

DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
_DOCKER_HUB = "docker.io"
_DOCKER_HUB_API = "registry-1.docker.io"
_DOCKER_HUB_NAMES = (_DOCKER_HUB, _DOCKER_HUB_API, "index.docker.io")
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_NAME = re.compile(rf"({_COMPONENT}(?:/{_COMPONENT})*)(?::(\w[\w.-]{{0,127}}))?(?:@({DIGEST}))?", re.ASCII)
_HOST = re.compile(r"(?:[a-z0-9][a-z0-9.-]*|\[[0-9a-f:]+\])(?::\d{1,5})?")


class Reference(msgspec.Struct, frozen=True):
    registry: str
    repository: str
    tag: str = "latest"
    digest: str | None = None  # It outranks the tag.

    @property
    def api_host(self) -> str:
        return _DOCKER_HUB_API if self.registry == _DOCKER_HUB else self.registry


def _canonical(registry: str) -> str:
    return _DOCKER_HUB if registry.lower() in _DOCKER_HUB_NAMES else registry.lower()


def parse_reference(url: str) -> Reference:
    scheme, _, name = url.strip().partition("://")
    if url.strip().lower().startswith("oci-archive:"):
        raise SettingError("oci-archive sources are not supported. Push the image to a registry, and use docker://.")
    registry, slash, rest = name.partition("/")
    if not slash or not (re.search(r"[.:]", registry) or registry == "localhost"):
        registry, rest = _DOCKER_HUB, name
    registry = _canonical(registry)
    if scheme.lower() != "docker" or not _HOST.fullmatch(registry) or not (match := _NAME.fullmatch(rest[:600])):
        raise SettingError(
            "The image's name is not valid. Write it as docker://registry/repository:tag, in lower case."
        )
    repository = f"library/{match[1]}" if registry == _DOCKER_HUB and "/" not in match[1] else match[1]
    return Reference(registry, repository, match[2] or "latest", match[3])


class IdentityToken(msgspec.Struct, frozen=True):
    """The OAuth2 refresh token that `docker login` keeps in place of a password, if the registry gives it one."""

    value: str

    def __repr__(self) -> str:
        return "IdentityToken(...)"


RegistryLogin = Login | IdentityToken | None


class _Entry(msgspec.Struct, frozen=True):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


def _closeness(key: str, reference: Reference) -> tuple[int, bool] | None:
    """How closely an entry's key fits an image, or None. As for the kubelet, `*` stands for one label of a host."""
    host, _, path = re.sub(r"^https?://", "", key.strip(), flags=re.IGNORECASE).partition("/")
    path = re.sub(r"^v[12](/|$)", "", path).strip("/")
    patterns, labels = (re.split(r"(?=[.:])", each) for each in (_canonical(host), reference.registry))
    if _canonical(host) != reference.registry and not (
        len(patterns) == len(labels) and all(map(fnmatchcase, labels, patterns))
    ):
        return None
    return (len(path), "*" not in host) if not path or f"{reference.repository}/".startswith(f"{path}/") else None


def login_for(reference: Reference, docker_config: str) -> RegistryLogin:
    """The closest entry in a `.dockerconfigjson`, or in an old `.dockercfg`. Credential helpers are never run."""
    try:
        document = msgspec.json.decode(docker_config.lstrip("\ufeff"), type=dict[str, object])
        listed = document.get("auths") or {key: each for key, each in document.items() if isinstance(each, dict)}
        entries = msgspec.convert(listed, dict[str, dict[str, object]])
        fitting = [(closeness, key) for key in entries if (closeness := _closeness(key, reference))]
        if not fitting:
            return None
        entry = msgspec.convert(entries[max(fitting)[1]], _Entry)
        if entry.identitytoken:
            return IdentityToken(entry.identitytoken.strip())
        if not entry.auth:
            return Login(entry.username, entry.password) if entry.username else None
        user, password = base64.b64decode(entry.auth + "==").decode().split(":", 1)
    except (msgspec.DecodeError, ValueError):
        raise SettingError("The registry credentials are not a valid Docker configuration. Make them again.") from None
    return Login(user, password)
