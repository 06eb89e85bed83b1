from functools import partial

import pytest

from tests.faults.driver_trials import crash_on_a_driver
from tests.integration.conftest import kube, own_kube, sandbox
from tests.integration.reconcilers.conftest import volumes
from tests.support.crashes import install_fuses

__all__ = ["kube", "own_kube", "sandbox", "volumes"]


@pytest.fixture
def crash(volumes, monkeypatch):
    install_fuses(monkeypatch)
    return partial(crash_on_a_driver, volumes)
