from cdi_async.api.storage import Claim
from cdi_async.storage.prime import prime_spec
from tests.support.structs import make, plain


def test_a_prime_asks_for_a_volume_that_its_target_can_bind_to():
    volume = {
        "accessModes": ["ReadWriteMany"],
        "volumeMode": "Block",
        "resources": {"requests": {"storage": "1Gi"}},
        "storageClassName": "fast",
        "volumeAttributesClassName": "gold",
    }
    source = {"dataSourceRef": {"kind": "VolumeImportSource", "name": "image"}}
    assert plain(prime_spec(make(Claim, "disk", spec=volume | source))) == volume
