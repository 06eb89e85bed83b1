"""What the API server's handlers work with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cdi_async.runtime import Client

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric import rsa


@dataclass(frozen=True)
class Context:
    client: Client
    signing_key: Callable[[], rsa.RSAPrivateKey]
