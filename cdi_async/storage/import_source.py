"""Turns a DataVolume's import source into annotations on its claim, and reads them back."""

from collections.abc import Mapping

from cdi_async.api import names
from cdi_async.api.datavolume import ImportSource
from cdi_async.storage.requests import count

_KINDS = ("http", "s3", "gcs", "registry", "none", "imageio", "vddk")
WITHOUT_NETWORK = ("none", "node")
HYPERVISORS = ("imageio", "vddk")


def import_annotations(source: ImportSource) -> dict[str, str]:
    """The annotations that request this import. Empty for an upload or a clone."""
    annotations: dict[str, str] = {}
    if remote := source.http or source.s3 or source.gcs or source.registry or source.imageio or source.vddk:
        annotations = {
            names.IMPORT_SOURCE: source.member,
            names.IMPORT_ENDPOINT: remote.url,
            names.IMPORT_SECRET: remote.secret_ref,
            names.IMPORT_CERT_CONFIG_MAP: getattr(remote, "cert_config_map", ""),
        }
    if http := source.http:
        annotations[names.IMPORT_CHECKSUM] = http.checksum.strip()
        annotations[names.IMPORT_INSECURE] = "true" if http.insecure_skip_verify else ""
        for key, values in (
            (names.IMPORT_HEADERS, http.extra_headers),
            (names.IMPORT_SECRET_HEADERS, http.secret_extra_headers),
        ):
            annotations |= {f"{key}.{number}": value for number, value in enumerate(values)}
    if registry := source.registry:
        annotations[names.IMPORT_ENDPOINT] = registry.url or registry.image_stream
        annotations[names.REGISTRY_PULL_METHOD] = registry.pull_method
        annotations[names.REGISTRY_ARCHITECTURE] = registry.platform.architecture
        annotations[names.REGISTRY_IMAGE_STREAM] = "true" if registry.image_stream else ""
    if source.blank is not None:
        annotations[names.IMPORT_SOURCE] = "none"
    if imageio := source.imageio:
        annotations[names.IMAGEIO_DISK] = imageio.disk_id
        annotations[names.IMPORT_INSECURE] = "true" if imageio.insecure_skip_verify else ""
    if vddk := source.vddk:
        annotations |= {
            names.VDDK_MACHINE: vddk.uuid,
            names.VDDK_BACKING_FILE: vddk.backing_file,
            names.VDDK_THUMBPRINT: vddk.thumbprint,
            names.VDDK_IMAGE: vddk.init_image_url,
            names.VDDK_EXTRA_ARGUMENTS: vddk.extra_args,
        }
    return {key: value for key, value in annotations.items() if value}


def origin_kind(annotations: Mapping[str, str]) -> str:
    kind = annotations.get(names.IMPORT_SOURCE, "").strip().lower()
    if kind == "registry" and annotations.get(names.REGISTRY_PULL_METHOD) == "node":
        return "node"
    return kind if kind in _KINDS else "http"


def image_format(annotations: Mapping[str, str]) -> str:
    """The format that the user named, cut to 64 characters: a longer one is invalid anyway."""
    return annotations.get(names.IMPORT_FORMAT, "").strip().lower()[:64]


def archive_member(annotations: Mapping[str, str]) -> str:
    """The disk that the user chose from an archive, cut to the length of the longest path."""
    return annotations.get(names.IMPORT_MEMBER, "").strip()[:4096]


def connections(annotations: Mapping[str, str]) -> int | None:
    """The user's cap on a download's connections. 0 if there is none, and None if it is not valid."""
    if not (text := annotations.get(names.IMPORT_CONNECTIONS, "").lstrip("\ufeff").strip()):
        return 0
    return next((number for number in range(1, names.MAX_CONNECTIONS + 1) if text == str(number)), None)


def unsupported(annotations: Mapping[str, str]) -> str | None:
    """Why this import cannot be done, if it cannot."""
    kind = origin_kind(annotations)
    if kind in ("registry", "node") and annotations.get(names.IMPORT_ENDPOINT, "").startswith("oci-archive:"):
        return (
            "An oci-archive is not supported yet. Push the image to a registry, and name it as docker://REGISTRY/IMAGE."
        )
    if connections(annotations) is None:
        return (
            f"The annotation {names.IMPORT_CONNECTIONS} cannot be {annotations[names.IMPORT_CONNECTIONS][:40]!r}. "
            f"Set it to a whole number from 1 to {names.MAX_CONNECTIONS}."
        )
    return None


def secrets(annotations: Mapping[str, str]) -> list[str]:
    """The names of the Secrets that the importer mounts."""
    named = (annotations.get(names.IMPORT_SECRET, ""), *numbered(annotations, names.IMPORT_SECRET_HEADERS))
    return [name for name in named if name and origin_kind(annotations) not in WITHOUT_NETWORK]


def config_maps(annotations: Mapping[str, str]) -> list[str]:
    name = annotations.get(names.IMPORT_CERT_CONFIG_MAP)
    return [name] if name and origin_kind(annotations) not in WITHOUT_NETWORK else []


def numbered(annotations: Mapping[str, str], prefix: str) -> list[str]:
    keys = (key for key in annotations if key == prefix or key.startswith(f"{prefix}."))
    return [annotations[key] for key in sorted(keys, key=lambda key: count(key.rpartition(".")[2]))]
