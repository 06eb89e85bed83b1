"""kubernetes-asyncio's kubeconfig loader, without the rest of that package.

Any ordinary import of it runs some 900 generated modules, which cost 30 MiB and half a second and which the loader
never uses. So its `config` modules are run here as private copies. `sys.modules` is left alone, and a host application
that imports the library gets all of it.
"""

import builtins
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

_PACKAGE = "kubernetes_asyncio"
_LOADER = f"{_PACKAGE}.config.kube_config"
# The loader needs these names only in functions that we do not call.
_NO_CLIENT = SimpleNamespace(ApiClient=object, Configuration=object)


@cache
def kube_config() -> ModuleType:
    """The module `kubernetes_asyncio.config.kube_config`."""
    if _PACKAGE not in sys.modules:
        try:
            return _private(_LOADER)
        except ImportError:  # A release that is laid out differently.
            pass
    return importlib.import_module(_LOADER)


@cache
def _private(name: str) -> ModuleType:
    package = importlib.util.find_spec(_PACKAGE)
    roots = (package and package.submodule_search_locations) or ()
    spec = importlib.machinery.PathFinder.find_spec(name, [os.path.join(root, "config") for root in roots])
    if not (spec and spec.loader):
        raise ImportError(name)
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
    spec.loader.exec_module(module)
    return module


def _import(name: str, *rest: Any) -> object:
    if name == f"{_PACKAGE}.client":
        return _NO_CLIENT
    return _private(name) if name.startswith(f"{_PACKAGE}.config.") else builtins.__import__(name, *rest)
