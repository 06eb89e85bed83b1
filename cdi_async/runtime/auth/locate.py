"""Finds the cluster to talk to."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from cdi_async.runtime.auth.cluster import Cluster, in_cluster
from cdi_async.runtime.errors import ConfigError

if TYPE_CHECKING:
    from kubernetes_asyncio.client import ApiClient, Configuration

Kubeconfig = str | os.PathLike[str] | None
HostConfiguration: TypeAlias = "Configuration | ApiClient | None"


async def find_cluster(
    kubeconfig: Kubeconfig = None, context: str | None = None, configuration: HostConfiguration = None
) -> Cluster:
    """In order: what is given here, the files in `KUBECONFIG`, the pod's service account, `~/.kube/config`."""
    if configuration is not None:
        if kubeconfig or context:
            raise ValueError("Give either a configuration, or a kubeconfig and context")
        from cdi_async.runtime.auth.configuration import cluster_of as cluster_of_host

        return cluster_of_host(configuration)
    if kubeconfig:
        paths = [Path(kubeconfig).expanduser()]
    elif listed := os.environ.get("KUBECONFIG"):
        paths = [Path(path) for path in listed.split(os.pathsep) if path and os.path.exists(path)]
        if not paths:
            raise ConfigError(f"No file in KUBECONFIG ({listed}) exists. Correct it, or name one with --kubeconfig.")
    elif not context and (cluster := in_cluster()):
        return cluster
    else:
        paths = [Path(os.path.expanduser("~/.kube/config"))]
        if not os.path.exists(paths[0]):
            raise ConfigError(
                f"No kubeconfig found: {paths[0]} does not exist and this is not a pod. "
                "Name one with --kubeconfig or KUBECONFIG."
            )
    # Imported late: a pod has no use for a YAML parser.
    from cdi_async.runtime.auth.credentials import cluster_of
    from cdi_async.runtime.auth.kubeconfig import select

    return cluster_of(select(paths, context))
