"""How a pod reaches an import's source: its job's origin, the Secrets and CAs that it mounts, and the proxy."""

from collections.abc import Mapping
from typing import NamedTuple

from cdi_async.api import names
from cdi_async.protocol import jobs
from cdi_async.storage.config import Config
from cdi_async.storage.import_source import WITHOUT_NETWORK, connections, numbered, origin_kind
from cdi_async.storage.requests import is_true
from cdi_async.transfer.pod import Mount

_GROUP_READABLE = 0o440


class Access(NamedTuple):
    """What a pod needs to reach a source."""

    origin: jobs.Origin
    mounts: list[Mount]
    environment: dict[str, str]


def access(annotations: Mapping[str, str], config: Config, cluster_authorities: str | None) -> Access:
    """Work out how a pod reaches the source. `cluster_authorities` names the ConfigMap with the cluster's CAs."""
    kind, mounts = origin_kind(annotations), list[Mount]()
    if kind in WITHOUT_NETWORK:
        return Access(jobs.Origin(kind=kind), mounts, {})

    def mount(name: str, source: str, field: str, value: str) -> str:
        mounts.append(Mount(name, f"/etc/cdi/{name}", {source: {field: value, "defaultMode": _GROUP_READABLE}}, True))
        return mounts[-1].path

    secret = annotations.get(names.IMPORT_SECRET)
    authorities = {
        "authorities": annotations.get(names.IMPORT_CERT_CONFIG_MAP),
        "cluster-authorities": cluster_authorities,
    }
    origin = jobs.Origin(
        kind=kind,
        url=annotations.get(names.IMPORT_ENDPOINT, ""),
        checksum=annotations.get(names.IMPORT_CHECKSUM, ""),
        pin=annotations.get(names.IMPORT_VALIDATOR, ""),
        headers=tuple(numbered(annotations, names.IMPORT_HEADERS)),
        disk=annotations.get(names.VDDK_BACKING_FILE if kind == "vddk" else names.IMAGEIO_DISK, ""),
        machine_uuid=annotations.get(names.VDDK_MACHINE, ""),
        thumbprint=annotations.get(names.VDDK_THUMBPRINT, ""),
        architecture=annotations.get(names.REGISTRY_ARCHITECTURE, ""),
        connections=connections(annotations) or 0,
        insecure=is_true(annotations.get(names.IMPORT_INSECURE)),
        insecure_registries=config.spec.insecure_registries if kind == "registry" else (),
        secret_directory=mount("credentials", "secret", "secretName", secret) if secret else "",
        header_directories=tuple(
            mount(f"headers-{number}", "secret", "secretName", name)
            for number, name in enumerate(numbered(annotations, names.IMPORT_SECRET_HEADERS))
        ),
        authority_directories=tuple(mount(name, "configMap", "name", it) for name, it in authorities.items() if it),
    )
    exempt = config.status.import_proxy and config.status.import_proxy.no_proxy
    return Access(origin, mounts, proxy_addresses(config) | ({"no_proxy": exempt} if exempt else {}))


def proxy_addresses(config: Config) -> dict[str, str]:
    """The proxies' URLs, by a worker's environment variable."""
    proxy = config.status.import_proxy
    variables = {"http_proxy": proxy.http_proxy, "https_proxy": proxy.https_proxy} if proxy else {}
    return {name: value for name, value in variables.items() if value}
