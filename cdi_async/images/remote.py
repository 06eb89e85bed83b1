"""The network sources. The package does not export them, because they load the HTTP client."""

from cdi_async.images.sources.gcs import GcsSource
from cdi_async.images.sources.http import HttpSource
from cdi_async.images.sources.network import Login, Network
from cdi_async.images.sources.registry.source import RegistrySource
from cdi_async.images.sources.s3 import S3Source

__all__ = ["GcsSource", "HttpSource", "Login", "Network", "RegistrySource", "S3Source"]
