"""The Deployments and Services of the controller, the API server and the upload proxy."""

import msgspec

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.cdi import CDISpec
from cdi_async.api.cdiconfig import CDIConfigSpec
from cdi_async.pki.store import BUNDLE_KEY, PRIVATE_KEY, PUBLIC_KEY, bundle_name
from cdi_async.reconcilers.operator.manifests import LABELS, manifest
from cdi_async.reconcilers.operator.settings import Settings
from cdi_async.runtime.objects import Json

DEFAULT_PRIORITY_CLASS = "kubevirt-cluster-critical"
POD_SELECTOR = (
    f"{names.ROLE_LABEL} in ({installation.CONTROLLER},{installation.API_SERVER},{installation.UPLOAD_PROXY})"
)

_SCRAPED = {f"prometheus.{names.GROUP}": "true"}
_DEFAULT_RESOURCES = {"requests": {"cpu": "100m", "memory": "150Mi"}}
_MOUNTS = "/var/run/cdi"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class _Component(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    account: str
    replicas: int | None
    command: tuple[str, ...]
    ports: dict[str, int]
    readiness: Json
    liveness: Json
    volumes: dict[str, Json] = msgspec.field(default_factory=dict)  # Each is mounted under its name.
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    has_service: bool = True
    grace_seconds: int = 30


def _pull_policy(spec: CDISpec, settings: Settings) -> str:
    return spec.image_pull_policy or settings.pull_policy


def deployments(spec: CDISpec, settings: Settings, priority_class: str) -> list[Json]:
    """The components' Deployments. `priority_class` names one that exists, or is empty."""
    return [_deployment(component, spec, settings, priority_class) for component in _components(spec, settings)]


def services(namespace: str) -> list[Json]:
    def service(name: str, selector: Json, port_name: str, port: int, target: int | str) -> Json:
        spec = {"selector": selector, "ports": [{"name": port_name, "port": port, "targetPort": target}]}
        return manifest(installation.SERVICE, name, namespace, selector | _SCRAPED, spec=spec)

    return [
        service(names.API_SERVICE, {names.ROLE_LABEL: installation.API_SERVER}, "api", 443, 8443),
        service(names.UPLOAD_PROXY_SERVICE, {names.ROLE_LABEL: installation.UPLOAD_PROXY}, "upload", 443, 8443),
        service("cdi-prometheus-metrics", _SCRAPED, "metrics", 8443, "metrics"),
    ]


def _components(spec: CDISpec, settings: Settings) -> tuple[_Component, ...]:
    https = {"path": "/healthz", "port": 8443, "scheme": "HTTPS"}
    return (
        _Component(
            name=installation.API_SERVER,
            account=installation.API_SERVER,
            replicas=spec.infra.api_server_replicas,
            command=(
                *("serve", "apiserver"),
                f"--tls-dir={_MOUNTS}/tls",
                f"--signing-key={_MOUNTS}/token-key/{PRIVATE_KEY}",
            ),
            ports={"https": 8443},
            readiness=https,
            liveness=https,
            volumes={"tls": _secret(names.API_CERT), "token-key": _secret(names.SIGNING_KEY, PRIVATE_KEY)},
        ),
        _Component(
            name=installation.CONTROLLER,
            account=installation.CONTROLLER_ACCOUNT,
            replicas=spec.infra.deployment_replicas,
            command=(
                *("run", "--health-address=:8444", "--metrics-address=:8443"),
                f"--namespace={settings.namespace}",
                f"--worker-image={settings.image}",
                f"--worker-pull-policy={_pull_policy(spec, settings)}",
            ),
            ports={"metrics": 8443, "health": 8444},
            readiness={"path": "/readyz", "port": 8444},
            liveness={"path": "/healthz", "port": 8444},
            labels=_SCRAPED,
            has_service=False,
        ),
        _Component(
            name=installation.UPLOAD_PROXY,
            account=installation.UPLOAD_PROXY,
            replicas=spec.infra.upload_proxy_replicas,
            command=(
                *("serve", "uploadproxy"),
                f"--tls-dir={_MOUNTS}/tls",
                f"--client-tls-dir={_MOUNTS}/client-tls",
                f"--server-ca={_MOUNTS}/server-ca/{BUNDLE_KEY}",
                f"--public-key={_MOUNTS}/token-key/{PUBLIC_KEY}",
            ),
            ports={"https": 8443},
            readiness=https,
            liveness=https,
            volumes={
                "tls": _secret(settings.proxy_tls_secret or names.UPLOAD_PROXY_CERT),
                "client-tls": _secret(names.UPLOAD_CLIENT_CERT),
                "server-ca": {"configMap": {"name": bundle_name(names.UPLOAD_SERVER_SIGNER)}},
                "token-key": _secret(names.SIGNING_KEY, PUBLIC_KEY),
            },
            # A proxy that has been replaced lives until its uploads have ended.
            grace_seconds=3600,
        ),
    )


def _secret(name: str, only: str = "") -> Json:
    return {"secret": {"secretName": name} | ({"items": [{"key": only, "path": only}]} if only else {})}


def _deployment(component: _Component, spec: CDISpec, settings: Settings, priority_class: str) -> Json:
    selector = {names.ROLE_LABEL: component.name}
    config = spec.config or CDIConfigSpec()
    pod = {
        "serviceAccountName": component.account,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": component.grace_seconds,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "affinity": _with_anti_affinity(spec.infra.affinity, selector),
        "containers": [_container(component, spec, settings)],
    }
    optional = {
        "volumes": [{"name": name, **source} for name, source in component.volumes.items()],
        "nodeSelector": spec.infra.node_selector,
        "tolerations": list(spec.infra.tolerations),
        "priorityClassName": priority_class,
        "imagePullSecrets": [{"name": secret.name} for secret in config.image_pull_secrets],
    }
    labels = LABELS | selector | component.labels | {"np.kubevirt.io/allow-access-cluster-services": "true"}
    template = {
        "metadata": {"labels": labels, "annotations": {"openshift.io/required-scc": "restricted-v2"}},
        "spec": pod | {field: value for field, value in optional.items() if value},
    }
    body = {"replicas": max(component.replicas or 1, 1), "selector": {"matchLabels": selector}, "template": template}
    return manifest(installation.DEPLOYMENT, component.name, settings.namespace, selector, spec=body)


def _container(component: _Component, spec: CDISpec, settings: Settings) -> Json:
    verbosity = spec.config.log_verbosity if spec.config else None
    return {
        "name": component.name,
        "image": settings.image,
        "imagePullPolicy": _pull_policy(spec, settings),
        # `customizeComponents.flags` replaces the arguments, so all that the component needs is in the command.
        "command": ["cdi-async", *component.command, "--cdi-flags"],
        "args": [f"-v={1 if verbosity is None else verbosity}"],
        "ports": [{"name": name, "containerPort": port} for name, port in component.ports.items()],
        "resources": settings.resources.get(component.name) or _DEFAULT_RESOURCES,
        # Probing each second until it is up makes a rollout quick, at no cost afterwards.
        "startupProbe": {
            "httpGet": component.readiness,
            "periodSeconds": 1,
            "timeoutSeconds": 5,
            "failureThreshold": 600,
        },
        "readinessProbe": {"httpGet": component.readiness, "timeoutSeconds": 5},
        "livenessProbe": {"httpGet": component.liveness, "timeoutSeconds": 10, "failureThreshold": 6},
        "volumeMounts": [
            {"name": name, "mountPath": f"{_MOUNTS}/{name}", "readOnly": True} for name in component.volumes
        ],
        # Connections still arrive for a moment after a pod is told to stop.
        **({"lifecycle": {"preStop": {"sleep": {"seconds": 2}}}} if component.has_service else {}),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _with_anti_affinity(affinity: Json, selector: dict[str, str]) -> Json:
    """The admin's affinity, plus a preference for replicas on different nodes."""
    term = {"labelSelector": {"matchLabels": selector}, "topologyKey": "kubernetes.io/hostname"}
    anti = affinity.get("podAntiAffinity") or {}
    if not (isinstance(anti, dict) and isinstance(preferred := anti.get(_PREFERRED) or [], list)):
        return affinity  # The API server will say what is wrong with it.
    return affinity | {"podAntiAffinity": anti | {_PREFERRED: [*preferred, {"weight": 1, "podAffinityTerm": term}]}}
