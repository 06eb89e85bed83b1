"""The states in which callbacks are called for a managed object."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from cdi_async.api.cdi import CDI
from cdi_async.errors import UserError
from cdi_async.reconcilers.operator.settings import Settings
from cdi_async.runtime import Client, Json, Kind, Recorder


class State(Enum):
    PRE_CREATE = auto()  # It is missing. Edits to `desired` are created.
    POST_CREATE = auto()
    POST_READ = auto()  # It exists: on every pass, before the merge. Edits to `current` are written.
    PRE_UPDATE = auto()  # The merge found a difference. Edits to `current` are written.
    POST_UPDATE = auto()
    PRE_DELETE = auto()  # It is about to be pruned. There is no `desired`.
    POST_DELETE = auto()
    CDI_DELETE = auto()  # The CDI resource is being deleted. `current` may be absent.


class NotYetError(UserError):
    """A step has to wait for the cluster. It ends the reconcile, which is soon retried."""


@dataclass(frozen=True)
class Call:
    """The argument of a callback."""

    log: logging.Logger
    client: Client
    events: Recorder
    settings: Settings
    resource: CDI | None  # None while CRDs are applied.
    state: State
    desired: Json | None
    current: Json | None

    @property
    def name(self) -> str:
        return str((self.desired or self.current or {})["metadata"]["name"])


# Called in every state, in this order, for each object of their kind. One that raises ends the pass; in a PRE_ state
# it also prevents the write. Each must be safe to repeat.
Callbacks = Sequence[tuple[Kind, Callable[[Call], Awaitable[None]]]]
