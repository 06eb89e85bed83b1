import pytest

from cdi_async.admin import diagnosis
from cdi_async.api import names
from cdi_async.api.storage import Claim, ClaimStatus
from cdi_async.runtime import ObjectMeta


@pytest.mark.parametrize("reason", ["ImportTargetInUse", "UploadTargetInUse", "CloneTargetInUse"])
def test_a_target_in_use_is_a_problem_of_the_claim(reason):
    message = "pod default/machine using PersistentVolumeClaim disk"
    annotations = {f"{names.RUNNING_CONDITION}.reason": reason, f"{names.RUNNING_CONDITION}.message": message}
    claim = Claim(metadata=ObjectMeta(name="disk", annotations=annotations), status=ClaimStatus(phase="Bound"))
    assert diagnosis.of_claim(claim) == (diagnosis.Part.CLAIM, message)
