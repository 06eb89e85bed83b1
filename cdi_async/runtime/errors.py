"""What can go wrong between a controller and its cluster."""

import re

import msgspec

from cdi_async.errors import UserError
from cdi_async.runtime.objects import Kind
from cdi_async.runtime.redaction import redacted

_MISSING_RIGHT = re.compile(r'User ".*" cannot \w+ resource "[^"]*" in API group "[^"]*"( at the cluster scope)?')


class ConfigError(UserError):
    """The cluster cannot be used as it is set up: credentials, rights or a missing API."""


class MissingApiError(ConfigError):
    """A kind that a controller cannot do without is not installed."""

    def __init__(self, kind: Kind, *, remedy: str = "Install its CRD, or check the version and the plural.") -> None:
        super().__init__(f"The cluster does not serve {kind} at {kind.api_version}. {remedy}")
        self.kind = kind


class LeaseLostError(UserError):
    """Another process may be leading, so this one must not write."""


class UnreadableError(UserError):
    """An object exists, but does not fit its type. It must not be taken for absent."""


class TerminalError(UserError):
    """Raised by a reconcile when trying again cannot help until something changes."""


class NotOwnedError(UserError):
    """The name that a child should have is taken by an object that its owner does not control."""


class RequestError(UserError):
    """A request to the API server failed."""


class UnreachableError(RequestError):
    """No whole answer came. A write may have landed all the same."""


class ApiError(RequestError):
    """The API server refused. `message` holds its own words."""

    def __init__(self, status: int, reason: str, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(status, reason, message)
        self.status, self.reason, self.message, self.retry_after = status, reason, message, retry_after

    def __str__(self) -> str:
        return f"The API server answered {self.status}: {self.message}"


class UnauthorizedError(ApiError):
    """The credentials were rejected, even after fresh ones were fetched."""

    def __str__(self) -> str:
        return "The API server rejects these credentials (401). Log in again, or choose another context with --context."


class ForbiddenError(ApiError):
    """Refused by RBAC, a quota or an admission rule."""

    def __str__(self) -> str:
        if 'User "system:anonymous" cannot' in self.message:
            return "The API server got no credentials. Check that the kubeconfig has the user that its context names."
        # Without the namespace, so that a missing right has the same words for every object.
        if missing := _MISSING_RIGHT.search(self.message):
            return f"{missing[0]}. Grant that verb in a Role or ClusterRole bound to this user."
        return super().__str__()


class NotFoundError(ApiError):
    """The object, its namespace or its whole API is not there."""


class ConflictError(ApiError):
    """The object has changed since it was read. Decide again from newer state."""


class AlreadyExistsError(ConflictError):
    """A create met an object of that name."""


class _Details(msgspec.Struct, rename="camel"):
    retry_after_seconds: float | None = None


class _Status(msgspec.Struct):
    code: int = 500
    reason: str = ""
    message: str = ""
    details: _Details | None = None


_BY_STATUS = {401: UnauthorizedError, 403: ForbiddenError, 404: NotFoundError, 409: ConflictError}
_LONGEST_RETRY_AFTER = 60


def api_error(body: bytes, status: int | None = None, retry_after: str = "") -> ApiError:
    """The error for a Status document, or for whatever a proxy sent in its place."""
    try:
        parsed = msgspec.json.decode(body, type=_Status)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        parsed = _Status(message=" ".join(body[:200].decode(errors="replace").split()))
    status = status or parsed.code
    wait = float(retry_after) if retry_after.isdecimal() else parsed.details and parsed.details.retry_after_seconds
    kind = AlreadyExistsError if parsed.reason == "AlreadyExists" else _BY_STATUS.get(status, ApiError)
    capped = min(wait, _LONGEST_RETRY_AFTER) if isinstance(wait, float) else None
    return kind(status, parsed.reason, redacted(parsed.message) or "no explanation", retry_after=capped)
