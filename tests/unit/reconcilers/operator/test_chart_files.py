"""The chart's files that must follow the code. What the chart renders is tested in tests/e2e, which has helm."""

import yaml

from cdi_async.reconcilers.operator import rbac, webhooks
from cdi_async.servers.webhooks import webhooks as served
from cdi_async.version import __version__
from tests.support.installation import CHART


def test_the_chart_gives_the_operator_all_that_it_uses_and_grants():
    remedy = "python -m cdi_async.reconcilers.operator.rbac > charts/cdi-async/files/operator-rules.yaml"
    assert yaml.safe_load((CHART / "files/operator-rules.yaml").read_text()) == rbac.operator_rules(), remedy


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__


def test_every_registered_webhook_has_a_handler_and_the_reverse():
    assert {f"/{webhook.handler}" for webhook in webhooks.WEBHOOKS} == {each.path for each in served(None)}
