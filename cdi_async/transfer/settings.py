"""What the controllers are told when they start."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cdi_async.version import __version__

if TYPE_CHECKING:
    from cdi_async.api.core import Pod
    from cdi_async.protocol.outcomes import Outcome
    from cdi_async.storage.requests import Request

DEFAULT_NAMESPACE = "cdi"
DEFAULT_WORKER_IMAGE = f"localhost/cdi-async:{__version__}"
DEFAULT_PULL_POLICY = "IfNotPresent"


@dataclass(frozen=True)
class Settings:
    namespace: str = DEFAULT_NAMESPACE
    worker_image: str = DEFAULT_WORKER_IMAGE
    worker_pull_policy: str = DEFAULT_PULL_POLICY
    count_transfer: Callable[[Request, Pod, Outcome], None] = lambda _request, _pod, _outcome: None
    """Called once for each worker whose outcome is complete or fatal, when that is on its claim."""
