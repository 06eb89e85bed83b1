"""What an importer needs to read from VMware: the user's image with VMware's library, and the settings for it."""

from dataclasses import replace
from typing import NamedTuple

import msgspec

from cdi_async.api import names
from cdi_async.api.conditions import Reason
from cdi_async.api.core import ConfigMap, Pod
from cdi_async.api.storage import Claim
from cdi_async.protocol import jobs
from cdi_async.runtime import Key
from cdi_async.transfer.blockers import STARTING, BlockedError
from cdi_async.transfer.context import WorkerContext
from cdi_async.transfer.pod import Container, Mount, PodPlan

AWAITING_IMAGE = "AwaitingVDDK"
_CONFIG_MAP, _IMAGE_KEY = "v2v-vmware", "vddk-init-image"
_SELECTOR_KEY = "vddk-node-selector"
_SETUP = f"{names.GROUP}/storage.pod.vddk.setup"  # On the pod, to tell when it is outdated.
_LIBRARY = Mount("vddk-vol-mount", "/opt", {"emptyDir": {}})  # Where the image's own entrypoint puts it.
_TEMPORARY = Mount("vddk-tmp", "/tmp", {"emptyDir": {}})


class Setup(NamedTuple):
    image: str
    arguments: str  # The name of a ConfigMap, or empty.
    node_selector: dict[str, str]

    def __str__(self) -> str:
        return msgspec.json.encode(self, order="deterministic").decode()


async def setup_for(context: WorkerContext, claim: Claim) -> Setup:
    """Raises `BlockedError`."""
    image = claim.annotations.get(names.VDDK_IMAGE, "").strip() or await _default_image(context)
    arguments = claim.annotations.get(names.VDDK_EXTRA_ARGUMENTS, "").strip()
    selector = await _node_selector(context, Key(claim.namespace, arguments)) if arguments else {}
    return Setup(image, arguments, selector)


async def _default_image(context: WorkerContext) -> str:
    key = Key(context.settings.namespace, _CONFIG_MAP)
    found = await context.client.get(ConfigMap, key)
    if image := found.data.get(_IMAGE_KEY, "").strip() if found else "":
        return image
    message = (
        f"waiting for {_CONFIG_MAP} configmap or {names.VDDK_IMAGE} annotation for VDDK image. "
        f"Set initImageURL in the source, or the key {_IMAGE_KEY} in ConfigMap {key}."
    )
    raise BlockedError(Reason(AWAITING_IMAGE, message))


async def _node_selector(context: WorkerContext, key: Key) -> dict[str, str]:
    if not (found := await context.client.get(ConfigMap, key)):
        message = f"ConfigMap {key.name:.253} does not exist in namespace {key.namespace}."
        raise BlockedError(Reason(STARTING, f"{message} Create it, and the work goes on by itself."))
    try:
        text = found.data.get(_SELECTOR_KEY, "").removeprefix("\ufeff").strip()
        return msgspec.json.decode(text or "{}", type=dict[str, str])
    except msgspec.DecodeError as error:
        message = f'{_SELECTOR_KEY} in ConfigMap {key} is not valid: {error}. Write it like {{"label": "value"}}.'
        raise BlockedError(Reason(STARTING, message)) from error


def with_library(plan: PodPlan, setup: Setup) -> PodPlan:
    """The importer's pod, with an init container that brings the library."""
    (importer,) = plan.containers
    mounts = [*importer.mounts, _LIBRARY._replace(path=jobs.VDDK_DIRECTORY, read_only=True), _TEMPORARY]
    if setup.arguments:
        source = {"configMap": {"name": setup.arguments}}
        mounts.append(Mount("vddk-extra-args", jobs.VDDK_ARGUMENTS_DIRECTORY, source, read_only=True))
    return replace(
        plan,
        init_containers=(Container(name="vddk-side-car", image=setup.image, command=(), mounts=(_LIBRARY,)),),
        containers=(replace(importer, mounts=mounts),),
        annotations={**plan.annotations, _SETUP: str(setup)},
        node_selector={"kubernetes.io/arch": "amd64", **setup.node_selector},  # The library is built for no other.
    )


async def is_outdated(context: WorkerContext, claim: Claim, pod: Pod) -> bool:
    """Whether a pod that cannot start, or keeps failing, would be made differently now."""
    if _SETUP not in pod.annotations or not (await context.report_on(pod)).trouble:
        return False
    try:
        return pod.annotations[_SETUP] != str(await setup_for(context, claim))
    except BlockedError:
        return False
