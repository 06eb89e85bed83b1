"""What the controllers are told when they start."""

from dataclasses import dataclass

from cdi_async.version import __version__

DEFAULT_NAMESPACE = "cdi"
DEFAULT_WORKER_IMAGE = f"localhost/cdi-async:{__version__}"
DEFAULT_PULL_POLICY = "IfNotPresent"


@dataclass(frozen=True)
class Settings:
    namespace: str = DEFAULT_NAMESPACE
    worker_image: str = DEFAULT_WORKER_IMAGE
    worker_pull_policy: str = DEFAULT_PULL_POLICY
