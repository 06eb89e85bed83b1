"""Imports, uploads and clones virtual machine disks into Kubernetes volumes.

What this module and `cdi_async.runtime` export is public; every other module may change.
"""

from cdi_async.errors import UserError
from cdi_async.reconcilers import CONTROLLERS, create_manager
from cdi_async.version import __version__

__all__ = ["CONTROLLERS", "UserError", "__version__", "create_manager"]
