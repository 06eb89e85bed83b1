"""Creates and renews the installation's CAs, certificates and signing key, and updates every `caBundle`."""

import base64
from contextlib import suppress
from datetime import datetime, timedelta

import msgspec
from msgspec.structs import replace

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.cdi import CDI, CDISpec
from cdi_async.api.core import Pod
from cdi_async.errors import UserError
from cdi_async.installation import CONFIG_MAP, SECRET
from cdi_async.pki import tokens
from cdi_async.pki.certificates import Identity
from cdi_async.pki.rotation import Authority, Lifetimes
from cdi_async.pki.store import CertificateStore, bundle_name
from cdi_async.protocol.jobs import PROXY_CLIENT_NAME
from cdi_async.reconcilers.operator.applier import write
from cdi_async.reconcilers.operator.components import POD_SELECTOR
from cdi_async.reconcilers.operator.manifests import LABELS
from cdi_async.reconcilers.operator.settings import Settings
from cdi_async.runtime import Client, Context, Key, Kind, NotFoundError, metadata_only
from cdi_async.tasks import task_group

_SIGNERS = (names.API_SIGNER, names.UPLOAD_PROXY_SIGNER, names.UPLOAD_SERVER_SIGNER, names.UPLOAD_CLIENT_SIGNER)
SECRETS = (*_SIGNERS, names.API_CERT, names.UPLOAD_PROXY_CERT, names.UPLOAD_CLIENT_CERT, names.SIGNING_KEY)
BUNDLES = tuple(map(bundle_name, _SIGNERS))

_RENEWED_AT = f"{installation.FINALIZER}/certificatesRenewedAt"
_WEEK_SECONDS = 7 * 24 * 3600  # The API server allows no longer lifetime.
_OPERATOR_PODS = f"{names.ROLE_LABEL}={installation.OPERATOR}"


def secrets_in_use(settings: Settings) -> tuple[str, ...]:
    optional = (settings.proxy_tls_secret, names.METRICS_CERT if settings.metrics_authenticated else "")
    return (*SECRETS, *filter(None, optional))


class CertificateState(msgspec.Struct, frozen=True, kw_only=True):
    ca_bundle: str  # Of our API server, in base64.
    due: datetime  # When something next needs renewing.
    config_error: str


class Certificates:
    def __init__(self, settings: Settings) -> None:
        self._namespace, self._custom_tls_secret = settings.namespace, settings.proxy_tls_secret
        self._secrets, self._serves_metrics = secrets_in_use(settings), settings.metrics_authenticated
        self._last: tuple[object, CertificateState] | None = None
        self._material: object = None

    async def ensure(self, context: Context, resource: CDI) -> CertificateState:
        """Create or renew what is needed. It makes no request while nothing has changed and nothing is due."""
        stored = [self._version(context, SECRET, name) for name in self._secrets]
        stored += [self._version(context, CONFIG_MAP, name) for name in BUNDLES]
        inputs = (resource.metadata.uid, resource.spec.cert_config, stored)
        if not (self._last and self._last[0] == inputs and context.now() < self._last[1].due):
            self._last = inputs, await self._renew(context, resource)
        return self._last[1]

    def _version(self, context: Context, kind: Kind, name: str) -> str:
        found = context.cache.get(metadata_only(kind), Key(self._namespace, name))
        return found.metadata.resource_version if found else ""

    async def _renew(self, context: Context, resource: CDI) -> CertificateState:
        client, now, config_error = context.client, context.now(), ""
        try:
            lifetimes = Lifetimes.of(resource.spec.cert_config)
        except UserError as error:
            lifetimes, config_error = Lifetimes(), f"{error} The default lifetimes apply meanwhile."
        store = CertificateStore(client, self._namespace, lifetimes=lifetimes, labels=LABELS, owner=resource.as_owner())
        authorities: dict[str, Authority] = {}
        leaves: dict[str, datetime] = {}
        generation = resource.spec.cert_config.token_key_generation or 0

        async def ensure_authority(name: str) -> None:
            authorities[name] = await store.ensure_authority(name, now)

        async def ensure_leaf(name: str, identity: Identity, signer: str) -> None:
            authority = authorities[signer] if identity.hosts else _trusted_by_upload_pods(authorities[signer], now)
            leaves[name] = await store.ensure_leaf(name, identity, authority, now)

        # Making keys takes most of a first installation's time, and it is done in threads.
        async with task_group() as tasks:
            for name in _SIGNERS:
                tasks.start_soon(ensure_authority, name)
            signing = await store.keep_signing_keys(generation, now, _token_lifetime(resource.spec))
        ca_bundle = base64.b64encode(authorities[names.API_SIGNER].bundle_pem.encode()).decode()
        await _update_ca_bundles(client, ca_bundle)  # A new authority is trusted before it signs.
        async with task_group() as tasks:
            api = Identity.of_service(names.API_SERVICE, self._namespace)
            proxy = Identity.of_service(names.UPLOAD_PROXY_SERVICE, self._namespace)
            tasks.start_soon(ensure_leaf, names.API_CERT, api, names.API_SIGNER)
            tasks.start_soon(ensure_leaf, names.UPLOAD_PROXY_CERT, proxy, names.UPLOAD_PROXY_SIGNER)
            as_client = Identity(PROXY_CLIENT_NAME)
            tasks.start_soon(ensure_leaf, names.UPLOAD_CLIENT_CERT, as_client, names.UPLOAD_CLIENT_SIGNER)
            if self._serves_metrics:
                metrics = Identity.of_service(names.METRICS_SERVICE, self._namespace)
                tasks.start_soon(ensure_leaf, names.METRICS_CERT, metrics, names.API_SIGNER)

        bundles = {name: authority.bundle for name, authority in authorities.items()}
        material = (leaves, bundles, hash(signing), self._version(context, SECRET, self._custom_tls_secret))
        # The operator's own pod started before its certificate existed.
        if material != self._material and (self._material or self._serves_metrics):
            await self._refresh_mounts(client, now)
        self._material = material
        due = min(*leaves.values(), *(authority.renew_at for authority in authorities.values()))
        due = min(due, signing.changes_at or due)
        return CertificateState(ca_bundle=ca_bundle, due=due, config_error=config_error)

    async def _refresh_mounts(self, client: Client, now: datetime) -> None:
        """Annotate our pods, so that the kubelet updates their mounted Secrets now and not in two minutes."""
        patch = {"metadata": {"annotations": {_RENEWED_AT: now.isoformat()}}}
        pods = await client.list(metadata_only(Pod.kind), self._namespace, labels=POD_SELECTOR)
        if self._serves_metrics:
            pods += await client.list(metadata_only(Pod.kind), self._namespace, labels=_OPERATOR_PODS)
        for pod in pods:
            with suppress(NotFoundError):
                path = pod.kind.path(*pod.key)
                await client.request("PATCH", path, patch, content_type="application/merge-patch+json")


def _token_lifetime(spec: CDISpec) -> timedelta:
    """How long a token may be good for. A clone's has the default lifetime, and a flag can lengthen an upload's."""
    flags = spec.customize_components.flags.api
    asked = (value for flag, value in flags.items() if flag.lower().lstrip("-") == "token-lifetime")
    lifetimes = [timedelta(seconds=min(float(each), _WEEK_SECONDS)) for each in asked if each.isdecimal()]
    return max([tokens.LIFETIME, *lifetimes])


def _trusted_by_upload_pods(authority: Authority, now: datetime) -> Authority:
    """The CA that signs the proxy's client certificate.

    An upload pod trusts only the CAs that existed when it started. So a CA that was replaced early, as by new
    settings, goes on signing until it nears its expiry.
    """
    old = authority.previous
    if old and old.certificate in authority.bundle and now < old.issued_at + (old.expires_at - old.issued_at) * 0.9:
        return replace(authority, signer=old)
    return authority


async def _update_ca_bundles(client: Client, ca_bundle: str) -> None:
    """Update the APIService and webhooks. It is separate from the rollout, so it goes on when that fails."""
    for kind in (installation.API_SERVICE, *installation.WEBHOOKS):
        for endpoint in await client.list_json(kind, labels=installation.ENDPOINT_SELECTOR):
            webhooks = [webhook["clientConfig"] for webhook in endpoint.get("webhooks", ())]
            trusting = [endpoint["spec"]] if kind == installation.API_SERVICE else webhooks
            if stale := [each for each in trusting if each.get("caBundle") not in (None, ca_bundle)]:
                for each in stale:
                    each["caBundle"] = ca_bundle
                await write(client, "PUT", kind, endpoint)
