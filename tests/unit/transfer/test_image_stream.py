from cdi_async.api import names
from cdi_async.api.storage import Claim
from cdi_async.runtime import ObjectMeta
from cdi_async.transfer.image_stream import resolvable


def test_the_pod_is_created_with_an_owner_but_no_controller():
    claim = Claim(metadata=ObjectMeta(name="disk", uid="1", annotations={names.REGISTRY_IMAGE_STREAM: "true"}))
    manifest = resolvable({"metadata": {"annotations": {}, "ownerReferences": [claim.as_owner()]}}, claim)
    assert [(each["uid"], each["controller"]) for each in manifest["metadata"]["ownerReferences"]] == [("1", False)]
