from tests.integration.conftest import kube, own_kube, sandbox
from tests.integration.reconcilers.conftest import volumes

__all__ = ["kube", "own_kube", "sandbox", "volumes"]
