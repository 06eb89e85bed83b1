"""A controller runtime for any Kubernetes kind. What this module exports is public; the modules beneath it are not."""

from cdi_async.runtime.cache.cache import Cache
from cdi_async.runtime.cache.informer import WatchTiming
from cdi_async.runtime.cache.informers import Source
from cdi_async.runtime.cache.store import Index
from cdi_async.runtime.client.client import Client, connect
from cdi_async.runtime.client.patches import merge_patch, metadata_patch
from cdi_async.runtime.controller.controller import Context, Controller, Requeue, Watch, always, owner, same_name, via
from cdi_async.runtime.errors import (
    AlreadyExistsError,
    ApiError,
    ConfigError,
    ConflictError,
    ForbiddenError,
    LeaseLostError,
    MissingApiError,
    NotFoundError,
    RequestError,
    TerminalError,
    UnauthorizedError,
    UnreachableError,
    UnreadableError,
)
from cdi_async.runtime.events import Recorder
from cdi_async.runtime.leader_election import Lease
from cdi_async.runtime.manager import Manager
from cdi_async.runtime.objects import Json, Key, Kind, Model, ObjectMeta, OwnerReference, Resource, timestamp

__all__ = [
    "AlreadyExistsError",
    "ApiError",
    "Cache",
    "Client",
    "ConfigError",
    "ConflictError",
    "Context",
    "Controller",
    "ForbiddenError",
    "Index",
    "Json",
    "Key",
    "Kind",
    "Lease",
    "LeaseLostError",
    "Manager",
    "MissingApiError",
    "Model",
    "NotFoundError",
    "ObjectMeta",
    "OwnerReference",
    "Recorder",
    "RequestError",
    "Requeue",
    "Resource",
    "Source",
    "TerminalError",
    "UnauthorizedError",
    "UnreachableError",
    "UnreadableError",
    "Watch",
    "WatchTiming",
    "always",
    "connect",
    "merge_patch",
    "metadata_patch",
    "owner",
    "same_name",
    "timestamp",
    "via",
]
