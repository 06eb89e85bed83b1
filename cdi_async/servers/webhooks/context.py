"""What the API server's handlers work with."""

from collections.abc import Callable
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric import rsa

from cdi_async.runtime import Client


@dataclass(frozen=True)
class Context:
    client: Client
    signing_key: Callable[[], rsa.RSAPrivateKey]
