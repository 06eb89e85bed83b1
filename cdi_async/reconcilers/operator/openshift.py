"""The callbacks for OpenShift's SecurityContextConstraints and Routes. Where an API is missing, they do nothing."""

import json

import msgspec

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.core import ConfigMap
from cdi_async.errors import UserError
from cdi_async.installation import ROUTE, SCC
from cdi_async.pki.store import BUNDLE_KEY, bundle_name
from cdi_async.protocol.routes import VERSIONS
from cdi_async.reconcilers.operator.applier import reported, write
from cdi_async.reconcilers.operator.lifecycle import Call, State
from cdi_async.reconcilers.operator.manifests import manifest
from cdi_async.reconcilers.operator.readiness import is_rolled_out
from cdi_async.runtime import Json, Key, Kind, Resource, metadata_only

SCC_ANNOTATION = "cdi-scc"
INJECT_CA = f"{installation.FINALIZER}/injectUploadProxyCert"

# A Route has one path prefix, so these share a host. Under a version, the proxy serves nothing but uploads.
_MAIN_PATH = f"/{VERSIONS[0]}"
_MORE_PATHS = {f"{names.UPLOAD_PROXY_SERVICE}-{each}": f"/{each}" for each in (*VERSIONS[1:], "healthz")}

_VOLUMES = ("configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "persistentVolumeClaim", "projected", "secret")
_ENFORCED: Json = {
    "priority": None,
    "runAsUser": {"type": "MustRunAsNonRoot"},
    "seLinuxContext": {"type": "MustRunAs"},
    "supplementalGroups": {"type": "MustRunAs"},
    "seccompProfiles": ["runtime/default"],
    "requiredDropCapabilities": ["ALL"],
    "defaultAddCapabilities": None,
    "allowPrivilegeEscalation": False,
}
# OpenShift's schema requires each of these.
_DENIED = (
    *("allowHostDirVolumePlugin", "allowHostIPC", "allowHostNetwork", "allowHostPID", "allowHostPorts"),
    *("allowPrivilegedContainer", "readOnlyRootFilesystem"),
)


async def sync_scc_annotation(call: Call) -> None:
    """Makes an account's `cdi-scc` annotation the desired one, or removes it."""
    if call.state is State.POST_READ and call.desired and call.current:
        if wanted := _annotations(call.desired).get(SCC_ANNOTATION):
            call.current["metadata"].setdefault("annotations", {})[SCC_ANNOTATION] = wanted
        else:
            _annotations(call.current).pop(SCC_ANNOTATION, None)


async def sync_scc_users(call: Call) -> None:
    """Lists an account in the SCCs that its `cdi-scc` annotation names, and in no others."""
    staying = call.state in (State.PRE_CREATE, State.PRE_UPDATE)
    if not (staying or call.state in (State.POST_DELETE, State.CDI_DELETE)) or not await call.client.serves(SCC):
        return
    wanted, user = _wanted_sccs(call.name, call.desired) if staying and call.desired else [], _user(call)
    for scc in await call.client.list_json(SCC):
        name, users = scc["metadata"]["name"], scc.get("users") or []
        if name != names.APP and (user in users) != (name in wanted):
            changed = [*users, user] if name in wanted else [other for other in users if other != user]
            await _write(call, SCC, scc, scc | {"users": changed})


async def ensure_scc(call: Call) -> None:
    """Creates or repairs the SCC under which the controller's account may start worker pods."""
    if call.state not in (State.PRE_CREATE, State.POST_READ) or call.name != installation.CONTROLLER_ACCOUNT:
        return
    if not call.resource or not await call.client.serves(SCC):
        return
    live = await call.client.get_json(SCC, Key("", names.APP))
    wanted: Json = dict(live or manifest(SCC, names.APP) | dict.fromkeys(_DENIED, False))
    if not live:
        wanted["metadata"]["ownerReferences"] = [call.resource.as_owner()]
    wanted |= {field: value for field, value in _ENFORCED.items() if wanted.get(field) != value}
    if sorted(wanted.get("volumes") or ()) != list(_VOLUMES):
        wanted["volumes"] = list(_VOLUMES)
    if _user(call) not in (users := wanted.get("users") or []):
        wanted["users"] = [*users, _user(call)]
    await _write(call, SCC, live, wanted)


async def ensure_route(call: Call) -> None:
    """Creates or repairs the Routes to the upload proxy, and puts the proxy's CA in others that ask for it."""
    if call.state is not State.POST_READ or call.name != installation.CONTROLLER or not call.current:
        return
    if not call.resource or not is_rolled_out(call.current) or not await call.client.serves(ROUTE):
        return
    namespace = call.settings.namespace
    bundle = await call.client.get(ConfigMap, Key(namespace, bundle_name(names.UPLOAD_PROXY_SIGNER)))
    if not (authority := bundle and bundle.data.get(BUNDLE_KEY)):
        return
    routes = {route["metadata"]["name"]: route for route in await call.client.list_json(ROUTE, namespace)}
    live = routes.pop(names.UPLOAD_PROXY_SERVICE, None)
    main = await _write(call, ROUTE, live, _route(call, call.current, live, authority))
    for name, path in _MORE_PATHS.items():
        await _ensure_sibling(call, main, name, path, routes.pop(name, None))
    for name, route in routes.items():
        tls = route["spec"].get("tls")
        if tls and _annotations(route).get(INJECT_CA) == "true" and tls.get("destinationCACertificate") != authority:
            tls["destinationCACertificate"] = authority
            await write(call.client, "PUT", ROUTE, route)
            call.events.normal(call.resource, "UploadProxyRouteInjectSuccess", f"Put the proxy's CA in Route {name}")


def _route(call: Call, deployment: Json, live: Json | None, authority: str) -> Json:
    ours = manifest(ROUTE, names.UPLOAD_PROXY_SERVICE, call.settings.namespace, spec={})
    base = live or ours
    owner = {"apiVersion": "apps/v1", "kind": "Deployment", "name": call.name, "uid": deployment["metadata"]["uid"]}
    metadata = base["metadata"] | {
        "labels": base["metadata"].get("labels", {}) | ours["metadata"]["labels"],
        "annotations": _annotations(base) | {"haproxy.router.openshift.io/timeout": "60m"},
        "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
    }
    # We do not know the CA of an admin's own certificate, and it is the one that clients are meant to see.
    tls = {"termination": "reencrypt", "destinationCACertificate": authority}
    tls = {"termination": "passthrough"} if call.settings.proxy_tls_secret else base["spec"].get("tls", {}) | tls
    spec = base["spec"] | {
        "to": base["spec"].get("to", {}) | {"kind": "Service", "name": names.UPLOAD_PROXY_SERVICE},
        "tls": tls | {"insecureEdgeTerminationPolicy": "Redirect"},
    }
    spec["path"] = _MAIN_PATH
    if call.settings.proxy_tls_secret:
        del spec["path"]  # A router sees no path in what it passes through.
    return base | {"metadata": metadata, "spec": spec}


async def _ensure_sibling(call: Call, main: Json, name: str, path: str, live: Json | None) -> None:
    """Keeps a Route that differs from `main` only in its path. The host is OpenShift's or an admin's choice."""
    if live and live["metadata"].get("labels", {}).get(names.MANAGED_BY_LABEL) != installation.OPERATOR:
        return
    if "path" in main["spec"] and (main["spec"].get("host") or main["spec"].get("subdomain")):
        base = live or manifest(ROUTE, name, call.settings.namespace)
        # Labels choose a router, and annotations can restrict clients.
        shared = {field: main["metadata"][field] for field in ("labels", "annotations", "ownerReferences")}
        wanted = {"metadata": base["metadata"] | shared, "spec": main["spec"] | {"path": path}}
        await _write(call, ROUTE, live, base | wanted)
    elif live:
        unwanted: Resource = msgspec.convert(live, metadata_only(ROUTE))
        with reported(call.events, call.resource, "Delete", ROUTE, name):
            await call.client.delete(unwanted)


async def _write(call: Call, kind: Kind, live: Json | None, wanted: Json) -> Json:
    if wanted == live:
        return wanted
    with reported(call.events, call.resource, "Update" if live else "Create", kind, wanted["metadata"]["name"]):
        return await write(call.client, "PUT" if live else "POST", kind, wanted)


def _annotations(body: Json) -> dict[str, str]:
    annotations: dict[str, str] = body["metadata"].get("annotations", {})
    return annotations


def _user(call: Call) -> str:
    return f"system:serviceaccount:{call.settings.namespace}:{call.name}"


def _wanted_sccs(account: str, desired: Json) -> list[str]:
    try:
        wanted = json.loads(_annotations(desired).get(SCC_ANNOTATION, "[]"))
    except ValueError:
        wanted = None
    if not isinstance(wanted, list):
        raise UserError(f"The annotation {SCC_ANNOTATION} of ServiceAccount {account} must be a JSON list of names.")
    return wanted
