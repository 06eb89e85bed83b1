"""Asks the cluster where CDI is installed, and for which CDI resource."""

from cdi_async import installation
from cdi_async.api import names
from cdi_async.runtime import Client, Key, Resource, metadata_only


async def install_namespace(client: Client) -> str | None:
    """The namespace of the Service behind the upload APIService, if that exists."""
    api_service = await client.get_json(installation.API_SERVICE, Key("", installation.UPLOAD_API)) or {}
    namespace: str | None = (api_service.get("spec", {}).get("service") or {}).get("namespace")
    return namespace


async def installed_elsewhere(client: Client, namespace: str) -> str:
    """An error message if CDI is installed in another namespace; otherwise empty."""
    if (theirs := await install_namespace(client)) in (None, namespace):
        return ""
    return (
        f"CDI is installed in the namespace {theirs}, not {namespace}: APIService {installation.UPLOAD_API} points "
        "there. Install into that namespace, or delete the APIService if it is a leftover."
    )


async def read_marker(client: Client, namespace: str) -> Resource | None:
    """The ConfigMap whose owner is the CDI resource that is installed in this namespace."""
    return await client.get(metadata_only(installation.CONFIG_MAP), Key(namespace, names.CONFIG_MAP))
