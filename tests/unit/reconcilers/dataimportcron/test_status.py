import pytest

from cdi_async.api.datavolume import DataVolume
from cdi_async.reconcilers.dataimportcron.imports import Import
from cdi_async.reconcilers.dataimportcron.status import import_problem
from cdi_async.runtime import Key
from tests.support.structs import make

CASES = {
    "a claim that is being provisioned": ("PVC disk Pending", False),
    "a target whose prime is being filled": ("target PVC disk Pending and [prime-1] is being filled for it", False),
    "a prime without a volume": ("target PVC disk Pending and [prime-1] : the pool is full", True),
}


@pytest.mark.parametrize(("message", "is_problem"), CASES.values(), ids=CASES)
def test_an_unbound_claim_is_a_problem_only_if_it_names_one(message, is_problem):
    bound = {"type": "Bound", "status": "False", "reason": "Pending", "message": message}
    volume = make(DataVolume, "disk", status={"conditions": [bound]})
    assert import_problem(Import(Key("golden", "disk"), volume)) == (
        f"DataVolume disk: {message}" if is_problem else ""
    )
