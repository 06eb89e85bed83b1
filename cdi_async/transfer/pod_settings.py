"""A digest of the settings that a worker pod was made with, to tell when it is outdated."""

import hashlib

import msgspec

from cdi_async.api import names
from cdi_async.api.storage import Claim
from cdi_async.protocol import jobs
from cdi_async.storage.config import Config
from cdi_async.transfer import node_pull
from cdi_async.transfer.pod import Container, PodPlan, spool_of, volume_of, worker_pod
from cdi_async.transfer.settings import Settings
from cdi_async.transfer.source_access import access


def settings_digest(claim: Claim, config: Config, settings: Settings) -> str:
    """A digest of every setting that a user might change to fix a failing worker.

    It hashes a sample pod, built by the functions that build real ones. So an annotation counts as soon as one of them
    reads it, and those that report a state never do.
    """
    annotations = claim.annotations
    origin, mounts, environment = access(annotations, config, None)
    scratch, spool = spool_of(claim, None)
    job = jobs.ImportJob(origin=origin, volume=volume_of(claim, config), scratch=scratch)
    worker = Container(name="", command=(), job=job, mounts=(spool, *mounts), environment=environment)
    plan = PodPlan(
        role="",
        containers=(worker, node_pull.disk_server(annotations)),
        node_selector=node_pull.node_selector(annotations),
    )
    pod = worker_pod("", plan, claim, config, settings)
    scratch_and_proxy = (annotations.get(names.SCRATCH_SIZE), config.status.import_proxy)
    inputs = (pod["spec"], pod["metadata"]["annotations"], scratch_and_proxy)
    return hashlib.sha256(msgspec.json.encode(inputs, order="deterministic")).hexdigest()[:16]
