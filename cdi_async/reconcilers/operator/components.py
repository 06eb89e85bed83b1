"""The Deployments and Services of the controller, the API server and the upload proxy."""

import msgspec

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.cdi import CDISpec
from cdi_async.api.cdiconfig import CDIConfigSpec
from cdi_async.pki.signing_key import PRIVATE_KEY, PUBLIC_KEY
from cdi_async.pki.store import BUNDLE_KEY, bundle_name
from cdi_async.reconcilers.operator.manifests import LABELS, manifest
from cdi_async.reconcilers.operator.settings import ProxyService, Settings
from cdi_async.runtime.objects import Json

DEFAULT_PRIORITY_CLASS = "kubevirt-cluster-critical"
POD_SELECTOR = (
    f"{names.ROLE_LABEL} in ({installation.CONTROLLER},{installation.API_SERVER},{installation.UPLOAD_PROXY})"
)

_SCRAPED = {f"prometheus.{names.GROUP}": "true"}
_REQUESTS = {"requests": {"cpu": "100m", "memory": "150Mi"}}
_MOUNTS = "/var/run/cdi"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_TOPOLOGIES = ("kubernetes.io/hostname", "topology.kubernetes.io/zone")


class _Component(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    account: str
    replicas: int | None
    command: tuple[str, ...]
    ports: dict[str, int]
    readiness: Json
    liveness: Json
    resources: Json  # Unless the settings have some.
    volumes: dict[str, Json] = msgspec.field(default_factory=dict)  # Each is mounted under its name.
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    has_service: bool = True
    grace_seconds: int = 30


def _pull_policy(spec: CDISpec, settings: Settings) -> str:
    return spec.image_pull_policy or settings.pull_policy


def deployments(spec: CDISpec, settings: Settings, priority_class: str) -> list[Json]:
    """The components' Deployments. `priority_class` names one that exists, or is empty."""
    return [_deployment(component, spec, settings, priority_class) for component in _components(spec, settings)]


def services(settings: Settings) -> list[Json]:
    def service(name: str, selector: Json, port_name: str, port: int, target: int | str) -> Json:
        spec = {"selector": selector, "ports": [{"name": port_name, "port": port, "targetPort": target}]}
        return manifest(installation.SERVICE, name, settings.namespace, selector | _SCRAPED, spec=spec)

    exposure, proxy = settings.proxy_service, {names.ROLE_LABEL: installation.UPLOAD_PROXY}
    return [
        service(names.API_SERVICE, {names.ROLE_LABEL: installation.API_SERVER}, "api", 443, 8443),
        _exposed(service(names.UPLOAD_PROXY_SERVICE, proxy, "upload", exposure.port, 8443), exposure),
        service(names.METRICS_SERVICE, _SCRAPED, "metrics", 8443, "metrics"),
    ]


def _exposed(service: Json, exposure: ProxyService) -> Json:
    """Defaults are left out, so that a type which someone set by hand, or under upstream CDI, stays."""
    spec = service["spec"]
    if exposure.annotations:
        service["metadata"]["annotations"] = exposure.annotations
    if exposure.type != "ClusterIP":
        spec["type"] = exposure.type
        if exposure.node_port:
            spec["ports"][0]["nodePort"] = exposure.node_port
    if exposure.type == "LoadBalancer" and exposure.load_balancer_source_ranges:
        spec["loadBalancerSourceRanges"] = list(exposure.load_balancer_source_ranges)
    return service


def _components(spec: CDISpec, settings: Settings) -> tuple[_Component, ...]:
    https = {"path": "/healthz", "port": 8443, "scheme": "HTTPS"}
    metrics_tls = {"metrics-tls": _secret(names.METRICS_CERT)} if settings.metrics_authenticated else {}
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
            resources=_REQUESTS | {"limits": {"memory": "256Mi"}},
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
                *([f"--metrics-tls-dir={_MOUNTS}/metrics-tls"] if metrics_tls else []),
            ),
            ports={"metrics": 8443, "health": 8444},
            readiness={"path": "/readyz", "port": 8444},
            liveness={"path": "/healthz", "port": 8444},
            resources=_REQUESTS,  # Its memory follows the number of claims in the cluster.
            volumes=metrics_tls,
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
            resources=_REQUESTS | {"limits": {"memory": "768Mi"}},  # Room for the most uploads that it takes at once.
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
        "topologySpreadConstraints": [
            {"labelSelector": {"matchLabels": selector}} | each for each in spec.infra.topology_spread_constraints
        ],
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
    metrics = ["--metrics-authenticated"] if settings.metrics_authenticated else []
    return {
        "name": component.name,
        "image": settings.image,
        "imagePullPolicy": _pull_policy(spec, settings),
        # `customizeComponents.flags` replaces the arguments, so all that the component needs is in the command.
        "command": ["cdi-async", *component.command, *metrics, "--cdi-flags"],
        "args": [f"-v={1 if verbosity is None else verbosity}"],
        "ports": [{"name": name, "containerPort": port} for name, port in component.ports.items()],
        "resources": settings.resources.get(component.name) or component.resources,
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
    """The admin's affinity, plus a preference for replicas on different nodes and in different zones."""
    terms = [{"labelSelector": {"matchLabels": selector}, "topologyKey": key} for key in _TOPOLOGIES]
    ours = [{"weight": 1, "podAffinityTerm": term} for term in terms]
    anti = affinity.get("podAntiAffinity") or {}
    if not (isinstance(anti, dict) and isinstance(preferred := anti.get(_PREFERRED) or [], list)):
        return affinity  # The API server will say what is wrong with it.
    return affinity | {"podAntiAffinity": anti | {_PREFERRED: [*preferred, *ours]}}
