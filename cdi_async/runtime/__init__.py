"""A controller runtime for any Kubernetes kind. What this module exports is public; the modules beneath it are not."""

import importlib
from typing import TYPE_CHECKING

from cdi_async.runtime.cache.cache import Cache, open_cache
from cdi_async.runtime.cache.informer import WatchTiming
from cdi_async.runtime.cache.source import Source
from cdi_async.runtime.cache.store import Index
from cdi_async.runtime.client.client import Client, connect
from cdi_async.runtime.client.patches import merge_patch, metadata_patch
from cdi_async.runtime.conditions import Condition, find_condition, set_condition
from cdi_async.runtime.controller.controller import (
    Context,
    Controller,
    Requeue,
    Task,
    Watch,
    always,
    owner,
    same_name,
    via,
)
from cdi_async.runtime.crd.schema import Rule, Schema
from cdi_async.runtime.errors import (
    AlreadyExistsError,
    ApiError,
    ConfigError,
    ConflictError,
    ForbiddenError,
    LeaseLostError,
    MissingApiError,
    NotFoundError,
    NotOwnedError,
    RequestError,
    TerminalError,
    UnauthorizedError,
    UnreachableError,
    UnreadableError,
)
from cdi_async.runtime.events import Recorder
from cdi_async.runtime.finalizers import finalizer
from cdi_async.runtime.objects import (
    Json,
    Key,
    Kind,
    Model,
    ObjectMeta,
    OwnerReference,
    Resource,
    UserInfo,
    metadata_only,
    timestamp,
)

if TYPE_CHECKING:
    from cdi_async.runtime.crd.definition import Column, crd_for
    from cdi_async.runtime.leader_election import Lease
    from cdi_async.runtime.manager import Manager
    from cdi_async.runtime.testing import eventually
    from cdi_async.runtime.webhooks import AdmissionRequest, Verdict, Webhook
else:
    # Loaded on first use, so that a pod does not pay for what it never calls.
    _LAZY = {
        "crd.definition": ("Column", "crd_for"),
        "leader_election": ("Lease",),
        "manager": ("Manager",),
        "testing": ("eventually",),
        "webhooks": ("AdmissionRequest", "Verdict", "Webhook"),
    }

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "AdmissionRequest",
    "AlreadyExistsError",
    "ApiError",
    "Cache",
    "Client",
    "Column",
    "Condition",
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
    "NotOwnedError",
    "ObjectMeta",
    "OwnerReference",
    "Recorder",
    "RequestError",
    "Requeue",
    "Resource",
    "Rule",
    "Schema",
    "Source",
    "Task",
    "TerminalError",
    "UnauthorizedError",
    "UnreachableError",
    "UnreadableError",
    "UserInfo",
    "Verdict",
    "Watch",
    "WatchTiming",
    "Webhook",
    "always",
    "connect",
    "crd_for",
    "eventually",
    "finalizer",
    "find_condition",
    "merge_patch",
    "metadata_only",
    "metadata_patch",
    "open_cache",
    "owner",
    "same_name",
    "set_condition",
    "timestamp",
    "via",
]
