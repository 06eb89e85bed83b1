"""Where an import comes from: as a DataVolume says it, as a claim's annotations say it, and as a pod is told."""

from collections.abc import Mapping

from cdi_async.api import names
from cdi_async.api.datavolume import DataVolumeSource
from cdi_async.storage.requests import count

_KINDS = ("http", "s3", "gcs", "registry", "none", "imageio", "vddk")
WITHOUT_NETWORK = ("none", "node")


def import_annotations(source: DataVolumeSource) -> dict[str, str]:
    """Empty for a source that is not imported."""
    notes: dict[str, str] = {}
    if remote := source.http or source.s3 or source.gcs or source.registry:
        notes = {
            names.IMPORT_SOURCE: source.member,
            names.IMPORT_ENDPOINT: remote.url,
            names.IMPORT_SECRET: remote.secret_ref,
            names.IMPORT_CERT_CONFIG_MAP: getattr(remote, "cert_config_map", ""),
        }
    if http := source.http:
        notes[names.IMPORT_CHECKSUM] = http.checksum.strip()
        notes[names.IMPORT_INSECURE] = "true" if http.insecure_skip_verify else ""
        for key, values in (
            (names.IMPORT_HEADERS, http.extra_headers),
            (names.IMPORT_SECRET_HEADERS, http.secret_extra_headers),
        ):
            notes |= {f"{key}.{number}": value for number, value in enumerate(values)}
    if registry := source.registry:
        notes[names.REGISTRY_PULL_METHOD] = registry.pull_method
        notes[names.REGISTRY_ARCHITECTURE] = registry.platform.architecture
        notes[names.REGISTRY_IMAGE_STREAM] = "true" if registry.image_stream else ""
    if source.blank is not None:
        notes[names.IMPORT_SOURCE] = "none"
    if source.imageio or source.vddk:
        notes[names.IMPORT_SOURCE] = source.member
    return {key: value for key, value in notes.items() if value}


def origin_kind(notes: Mapping[str, str]) -> str:
    kind = notes.get(names.IMPORT_SOURCE, "").strip().lower()
    if kind == "registry" and notes.get(names.REGISTRY_PULL_METHOD) == "node":
        return "node"
    return kind if kind in _KINDS else "http"


def image_format(notes: Mapping[str, str]) -> str:
    """Cut short, since a value that long is only there to be refused."""
    return notes.get(names.IMPORT_FORMAT, "").strip().lower()[:64]


def unsupported(notes: Mapping[str, str]) -> str | None:
    """Why this import cannot be done, if it cannot."""
    kind = origin_kind(notes)
    if kind in ("imageio", "vddk"):
        return f"The {kind} source is not supported yet. Export the disk, and import it over HTTP or upload it."
    if names.REGISTRY_IMAGE_STREAM in notes:
        return "An imageStream is not supported yet. Name the image in url, as docker://REGISTRY/IMAGE."
    if kind in ("registry", "node") and notes.get(names.IMPORT_ENDPOINT, "").startswith("oci-archive:"):
        return (
            "An oci-archive is not supported yet. Push the image to a registry, and name it as docker://REGISTRY/IMAGE."
        )
    return None


def secrets(notes: Mapping[str, str]) -> list[str]:
    """The names of those that the worker mounts."""
    named = (notes.get(names.IMPORT_SECRET, ""), *numbered(notes, names.IMPORT_SECRET_HEADERS))
    return [name for name in named if name and origin_kind(notes) not in WITHOUT_NETWORK]


def config_maps(notes: Mapping[str, str]) -> list[str]:
    name = notes.get(names.IMPORT_CERT_CONFIG_MAP)
    return [name] if name and origin_kind(notes) not in WITHOUT_NETWORK else []


def numbered(notes: Mapping[str, str], prefix: str) -> list[str]:
    keys = (key for key in notes if key == prefix or key.startswith(f"{prefix}."))
    return [notes[key] for key in sorted(keys, key=lambda key: count(key.rpartition(".")[2]))]
