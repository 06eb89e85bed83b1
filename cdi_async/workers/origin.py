"""Turns a job's origin, and the Secrets and ConfigMaps that are mounted for it, into a source."""

from pathlib import Path

from cdi_async.images import SettingError
from cdi_async.images.remote import GcsSource, HttpSource, Login, Network, RegistrySource, S3Source
from cdi_async.images.sources.network import DEFAULT_CONNECTIONS
from cdi_async.protocol.jobs import Origin

Remote = HttpSource | S3Source | GcsSource | RegistrySource


def _values(directory: str) -> dict[str, str]:
    """A mounted Secret's keys. The kubelet's own entries begin with two dots."""
    try:
        files = (
            sorted(path for path in Path(directory).iterdir() if not path.name.startswith("..")) if directory else []
        )
        return {path.name: path.read_bytes().decode("utf-8-sig", errors="replace") for path in files}
    except OSError as error:
        raise SettingError(f"Cannot read the Secret that is mounted at {directory}: {error.strerror}.") from error


def _credentials(directory: str) -> dict[str, str]:
    """A mounted Secret's keys, with blank values as empty strings. Empty if all of them are blank."""
    secret = {key: value if value.strip() else "" for key, value in _values(directory).items()}
    return secret if any(secret.values()) else {}


def _login(secret: dict[str, str], *other_keys: str) -> Login | None:
    for user, password in (("accessKeyId", "secretKey"), ("username", "password")):
        if user in secret and password in secret and (secret[user] or secret[password]):
            return Login(secret[user], secret[password])
    if secret and not any(key in secret for key in other_keys):
        wanted = " or ".join(("the keys accessKeyId and secretKey", *other_keys))
        raise SettingError(f"The Secret in secretRef needs {wanted}, but has {', '.join(secret)[:200]}.")
    return None


def required_login(origin: Origin) -> Login:
    if not (login := _login(_credentials(origin.secret_directory))):
        raise SettingError("This source needs a login. Name a Secret with accessKeyId and secretKey in secretRef.")
    return login


def network_of(origin: Origin) -> Network:
    return Network(
        ca_paths=tuple(map(Path, origin.authority_directories)),
        insecure=origin.insecure,
        connections=origin.connections or DEFAULT_CONNECTIONS,
    )


def source_of(origin: Origin) -> Remote:
    secret, pin = _credentials(origin.secret_directory), origin.pin or None
    network = network_of(origin)
    match origin.kind:
        case "s3":
            token = secret.get("sessionToken", "").strip() or None
            return S3Source(origin.url, login=_login(secret), session_token=token, pin=pin, network=network)
        case "gcs":
            if secret and "credentials.json" not in secret:
                raise SettingError("The Secret in secretRef needs the key credentials.json.")
            return GcsSource(origin.url, credentials=secret.get("credentials.json"), network=network)
        case "registry":
            return RegistrySource(
                origin.url,
                login=_login(secret, ".dockerconfigjson"),
                docker_config=secret.get(".dockerconfigjson"),
                architecture=origin.architecture or None,
                insecure_registries=origin.insecure_registries,
                network=network,
            )
        case _:
            return HttpSource(
                origin.url,
                login=_login(secret),
                headers=origin.headers,
                secret_headers=tuple(line for each in origin.header_directories for line in _values(each).values()),
                pin=pin,
                network=network,
            )
