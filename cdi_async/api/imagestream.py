"""OpenShift's ImageStream, with only the fields that we read."""

from cdi_async.runtime.objects import Kind, Model, Resource


class ReferencePolicy(Model, frozen=True, kw_only=True):
    type: str = ""


class TagReference(Model, frozen=True, kw_only=True):
    name: str = ""
    reference_policy: ReferencePolicy = ReferencePolicy()


class ImageStreamSpec(Model, frozen=True, kw_only=True):
    tags: tuple[TagReference, ...] = ()


class TagEvent(Model, frozen=True, kw_only=True):
    image: str = ""  # Its digest.
    docker_image_reference: str = ""


class TagCondition(Model, frozen=True, kw_only=True):
    message: str = ""


class TagHistory(Model, frozen=True, kw_only=True):
    tag: str = ""
    items: tuple[TagEvent, ...] | None = None  # Newest first. Null until an image has been imported.
    conditions: tuple[TagCondition, ...] = ()


class ImageStreamStatus(Model, frozen=True, kw_only=True):
    docker_image_repository: str = ""  # In the cluster's own registry.
    tags: tuple[TagHistory, ...] = ()


class ImageStream(Resource, frozen=True, kw_only=True):
    kind = Kind("image.openshift.io/v1", "ImageStream", "imagestreams")

    spec: ImageStreamSpec = ImageStreamSpec()
    status: ImageStreamStatus = ImageStreamStatus()
