"""The admission protocol, so that a webhook is only a function from a request to a verdict."""

import base64
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import msgspec
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import rsa

from cdi_async.errors import UserError
from cdi_async.policy.access import User
from cdi_async.runtime import Client, Json, Model
from cdi_async.runtime.objects import R


class Request(Model, frozen=True, kw_only=True):
    uid: str
    operation: str = ""  # CREATE, UPDATE or DELETE.
    namespace: str = ""
    name: str = ""  # Empty under generateName.
    user_info: User = User()
    object: Json | None = None
    old_object: Json | None = None
    dry_run: bool = False

    def read(self, kind: type[R]) -> R:
        """The object, or on DELETE the old one. Mutation comes before validation, so a misfit is a denial."""
        body = self.object or self.old_object or {}
        # Before Kubernetes 1.34, a new object has `creationTimestamp: null`.
        metadata = {key: value for key, value in (body.get("metadata") or {}).items() if value is not None}
        try:
            return msgspec.convert(body | {"metadata": metadata}, kind)
        except msgspec.ValidationError as error:
            raise UserError(f"This is not a valid {kind.kind.name}: {error}") from error


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    allowed: bool
    message: str = ""
    code: int = 0
    operations: Sequence[Json] = ()  # A JSON Patch.
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Context:
    client: Client
    signing_key: Callable[[], rsa.RSAPrivateKey]


Webhook = Callable[[Request, Context], Awaitable[Verdict]]
"""A `UserError` that it raises, such as a failed lookup, denies the request with its message."""


def allow(*warnings: str) -> Verdict:
    return Verdict(allowed=True, warnings=warnings)


def deny(message: str, code: int = 403) -> Verdict:
    return Verdict(allowed=False, message=message, code=code)


def patch(request: Request, changed: Json, *warnings: str) -> Verdict:
    """Admit the object as `changed`, which is an edited deep copy of `request.object`."""
    import jsonpatch

    return Verdict(allowed=True, operations=jsonpatch.make_patch(request.object, changed).patch, warnings=warnings)


class _Review(Model, frozen=True, kw_only=True):
    request: Request


async def review(webhook: Webhook, context: Context, http: web.Request) -> web.Response:
    try:
        request = msgspec.json.decode(await http.read(), type=_Review).request
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise web.HTTPBadRequest(text=f"The body is not an AdmissionReview: {error}") from error
    try:
        verdict = await webhook(request, context)
    except UserError as error:
        verdict = deny(str(error), 400)
    response: Json = {"uid": request.uid, "allowed": verdict.allowed}
    if not verdict.allowed:
        response["status"] = {"code": verdict.code, "message": verdict.message}
    if verdict.operations:
        response["patchType"] = "JSONPatch"
        response["patch"] = base64.b64encode(msgspec.json.encode(verdict.operations)).decode()
    if verdict.warnings:
        response["warnings"] = list(verdict.warnings)
    return web.json_response({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
