"""How the cluster calls our API server: the admission webhooks and the APIService.

To add a webhook, give its handler a route in `cdi_async.servers.webhooks` and add an entry to `WEBHOOKS`.
"""

from collections.abc import Callable

import msgspec

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.cdi import CDI, CDISpec
from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.reconcilers.operator.manifests import manifest
from cdi_async.runtime.objects import Json, Kind


class Webhook(msgspec.Struct, frozen=True, kw_only=True):
    configuration: str
    kind: Kind
    handler: str  # The path, without its slash.
    resource: Kind
    operations: tuple[str, ...]
    wanted: Callable[[CDISpec], bool] = lambda spec: True
    fields: Json = msgspec.field(default_factory=dict)  # More of the webhook: selectors, matchConditions, timeout.


def _token(of: str) -> str:
    annotations, key = f"{of}.metadata.annotations", repr(names.CLONE_TOKEN)
    return f"(has({annotations}) && {key} in {annotations} ? {annotations}[{key}] : '')"


def _is_elsewhere(member: str) -> str:
    source = f"object.spec.source.{member}"
    present = f"has(object.spec.source) && has({source}) && has({source}.namespace)"
    return f"({present} && {source}.namespace != request.namespace)"


# A spec cannot be edited, so a token on any other DataVolume is never read.
_MAY_CROSS_NAMESPACES = (
    f"has(object.spec) && (has(object.spec.sourceRef) || {_is_elsewhere('pvc')} || {_is_elsewhere('snapshot')})"
)
_NEW_OR_TOKEN_EDITED = f"request.operation == 'CREATE' || {_token('object')} != {_token('oldObject')}"

WEBHOOKS = (
    Webhook(
        configuration="cdi-api-datavolume-mutate",
        kind=installation.MUTATING_WEBHOOK,
        handler="datavolume-mutate",
        resource=DataVolume.kind,
        operations=("CREATE", "UPDATE"),
        fields={
            "matchConditions": [
                {"name": "may-clone-from-another-namespace", "expression": _MAY_CROSS_NAMESPACES},
                {"name": "new-or-token-edited", "expression": _NEW_OR_TOKEN_EDITED},
            ]
        },
    ),
    Webhook(
        configuration="cdi-api-validate",
        kind=installation.VALIDATING_WEBHOOK,
        handler="cdi-validate",
        resource=CDI.kind,
        operations=("DELETE",),
        wanted=lambda spec: spec.uninstall_strategy == "BlockUninstallIfWorkloadsExist",
        # A broken installation must stay removable.
        fields={"failurePolicy": "Ignore"},
    ),
    Webhook(
        configuration="cdi-api-pvc-mutate",
        kind=installation.MUTATING_WEBHOOK,
        handler="pvc-mutate",
        resource=Claim.kind,
        operations=("CREATE",),
        wanted=lambda spec: not spec.config or spec.config.webhook_pvc_rendering != "Disabled",
        fields={
            "timeoutSeconds": 10,
            "objectSelector": {"matchLabels": {names.APPLY_STORAGE_PROFILE_LABEL: "true"}},
            # A DataVolume's claim is complete, and need not depend on our API server being up.
            "matchConditions": [
                {
                    "name": "not-for-a-data-volume",
                    "expression": "!has(object.metadata.annotations) || "
                    f"!('{names.CREATED_FOR_DATA_VOLUME}' in object.metadata.annotations)",
                }
            ],
        },
    ),
)

_LABELS = {names.ROLE_LABEL: names.API_SERVICE}


def webhook_configurations(spec: CDISpec, namespace: str, ca_bundle: str) -> list[Json]:
    """The webhook configurations that the spec calls for. `ca_bundle` is in base64."""
    return [_configuration(webhook, namespace, ca_bundle) for webhook in WEBHOOKS if webhook.wanted(spec)]


def api_service(namespace: str, ca_bundle: str) -> Json:
    spec = {
        "group": names.UPLOAD_GROUP,
        "version": "v1beta1",
        "groupPriorityMinimum": 1000,
        "versionPriority": 15,
        "service": _service(namespace),
        "caBundle": ca_bundle,
    }
    return manifest(installation.API_SERVICE, installation.UPLOAD_API, labels=_LABELS, spec=spec)


def _service(namespace: str) -> Json:
    return {"name": names.API_SERVICE, "namespace": namespace, "port": 443}


def _configuration(webhook: Webhook, namespace: str, ca_bundle: str) -> Json:
    rule = {
        "apiGroups": [webhook.resource.group],
        "apiVersions": [webhook.resource.api_version.rpartition("/")[2]],
        "resources": [webhook.resource.plural],
        "operations": list(webhook.operations),
    }
    entry = {
        "name": f"{webhook.handler}.{names.GROUP}",
        "clientConfig": {"service": _service(namespace) | {"path": f"/{webhook.handler}"}, "caBundle": ca_bundle},
        "rules": [rule],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Fail",
        "timeoutSeconds": 30,
    }
    return manifest(webhook.kind, webhook.configuration, labels=_LABELS, webhooks=[entry | webhook.fields])
