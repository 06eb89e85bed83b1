"""Admission webhooks: a handler is a function from a typed request to a verdict."""

import base64
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Generic

import msgspec
from aiohttp import web

from cdi_async.errors import UserError
from cdi_async.runtime.client.decoding import MALFORMED
from cdi_async.runtime.client.patches import patched
from cdi_async.runtime.objects import Json, Model, R, UserInfo

_MISSING_FIELD = re.compile(r"Object missing required field `(.+)` - at `\$\.(.+)`")


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """A handler's answer. The methods of `AdmissionRequest` make it."""

    allowed: bool
    message: str = ""
    code: int = 0
    operations: Sequence[Json] = ()  # A JSON Patch.
    warnings: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class AdmissionRequest(Generic[R]):
    """A write that the API server asks about. `raw` and `raw_old` have every field, and must not be changed."""

    kind: type[R]
    operation: str  # CREATE, UPDATE, DELETE or CONNECT.
    namespace: str = ""
    name: str = ""  # Empty under generateName.
    user: UserInfo
    dry_run: bool = False
    raw: Json | None = None
    raw_old: Json | None = None

    @property
    def object(self) -> R:
        """The object as it is to be stored; on DELETE, the one that is to go."""
        return self._read(self.raw or self.raw_old or {})

    @property
    def old_object(self) -> R | None:
        """The object as it is stored; None on CREATE."""
        return self._read(self.raw_old) if self.raw_old else None

    def allow(self, *warnings: str) -> Verdict:
        return Verdict(allowed=True, warnings=warnings)

    def deny(self, message: str, code: int = 403) -> Verdict:
        return Verdict(allowed=False, message=message, code=code)

    def patch(self, patch: Json, *warnings: str) -> Verdict:
        """Admit the object with a merge patch, as from `merge_patch` or `metadata_patch`."""
        return self.replace(patched(self.raw or {}, msgspec.json.decode(msgspec.json.encode(patch))), *warnings)

    def replace(self, body: Json, *warnings: str) -> Verdict:
        """Admit `body`, an edited deep copy of `raw`, in the object's place."""
        import jsonpatch  # Late, so that a program without webhooks does not load it.

        return Verdict(allowed=True, operations=jsonpatch.make_patch(self.raw, body).patch, warnings=warnings)

    def _read(self, body: Json) -> R:
        # Before Kubernetes 1.34, a new object has `creationTimestamp: null`.
        metadata = {key: value for key, value in (body.get("metadata") or {}).items() if value is not None}
        try:
            return msgspec.convert(body | {"metadata": metadata}, self.kind)
        except msgspec.ValidationError as error:  # Mutation comes before the schema is checked.
            cause = _MISSING_FIELD.sub(r"\2.\1: Required value", str(error))  # As the API server would say it.
            raise UserError(f"This is not a valid {self.kind.kind.name}: {cause}") from error


class _Request(Model, frozen=True, kw_only=True):
    uid: str
    operation: str = ""
    namespace: str = ""
    name: str = ""
    user_info: UserInfo = UserInfo()
    dry_run: bool = False
    object: Json | None = None
    old_object: Json | None = None


class _Review(Model, frozen=True, kw_only=True):
    request: _Request


@dataclass(frozen=True)
class Webhook(Generic[R]):
    """Asks `handler` about the writes to objects of `kind`. Only a `mutating` one may change them.

    A `UserError` that the handler raises denies the request with its message.
    """

    path: str
    kind: type[R]
    handler: Callable[[AdmissionRequest[R]], Awaitable[Verdict]]
    _: KW_ONLY
    mutating: bool = False

    def route(self) -> web.RouteDef:
        """For `app.add_routes`. The API server calls it only over HTTPS."""
        return web.post(self.path, self._review)

    def manifest(self, name: str, client_config: Json, *, operations: Sequence[str] = ("CREATE", "UPDATE")) -> Json:
        """The configuration object that registers it. `name` is a domain name, like `defaults.example.com`.

        `client_config` has the `caBundle`, and a `service` or a `url`, to which the path is added.
        """
        kind = self.kind.kind
        if "url" in client_config:
            target = {"url": client_config["url"].rstrip("/") + self.path}
        else:
            target = {"service": client_config["service"] | {"path": self.path}}
        rule = {
            "apiGroups": [kind.group],
            "apiVersions": [kind.api_version.rpartition("/")[2]],
            "resources": [kind.plural],
            "operations": list(operations),
        }
        webhook = {
            "name": name,
            "admissionReviewVersions": ["v1"],
            "sideEffects": "NoneOnDryRun",
            "clientConfig": client_config | target,
            "rules": [rule],
        }
        return {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": f"{'Mutating' if self.mutating else 'Validating'}WebhookConfiguration",
            "metadata": {"name": name},
            "webhooks": [webhook],
        }

    async def _review(self, http: web.Request) -> web.Response:
        try:
            asked = msgspec.json.decode(await http.read(), type=_Review).request
        except MALFORMED as error:
            raise web.HTTPBadRequest(text=f"The body is not an AdmissionReview: {error}") from error
        verdict = await self._decide(asked)
        response: Json = {"uid": asked.uid, "allowed": verdict.allowed}
        if not verdict.allowed:
            response["status"] = {"code": verdict.code, "message": verdict.message}
        if verdict.operations:
            response["patchType"] = "JSONPatch"
            response["patch"] = base64.b64encode(msgspec.json.encode(verdict.operations)).decode()
        if verdict.warnings:
            response["warnings"] = list(verdict.warnings)
        return web.json_response({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})

    async def _decide(self, asked: _Request) -> Verdict:
        request = AdmissionRequest(
            kind=self.kind,
            operation=asked.operation,
            namespace=asked.namespace,
            name=asked.name,
            user=asked.user_info,
            dry_run=asked.dry_run,
            raw=asked.object,
            raw_old=asked.old_object,
        )
        try:
            verdict = await self.handler(request)
        except UserError as error:
            return request.deny(str(error), 400)
        if not isinstance(verdict, Verdict):
            raise TypeError(f"The handler of {self.path} has to return a verdict, such as request.allow()")
        if verdict.operations and not self.mutating:
            raise TypeError(f"The handler of {self.path} changes the object, so its Webhook needs mutating=True")
        return verdict
