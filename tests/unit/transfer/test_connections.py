"""The cap on a download's connections, from the user to the source."""

from pathlib import Path

import pytest

from cdi_async.api import names
from cdi_async.api.dataimportcron import DataImportCron
from cdi_async.images.local import LocalImport, source_of
from cdi_async.reconcilers.dataimportcron.manifests import claim_annotations
from cdi_async.storage.config import Config
from cdi_async.storage.import_source import unsupported
from cdi_async.transfer.source_access import access
from cdi_async.workers import origin
from tests.support.structs import make


@pytest.mark.parametrize("kind", ["http", "s3", "gcs", "registry"])
@pytest.mark.parametrize(("value", "cap"), [("", 8), ("1", 1), ("\ufeff 16\r\n", 16)])
def test_the_annotation_reaches_the_source(kind, value, cap):
    annotations = {names.IMPORT_SOURCE: kind, names.IMPORT_CONNECTIONS: value}
    assert unsupported(annotations) is None
    assert origin.source_of(access(annotations, Config.of(None), None).origin).network.connections == cap


@pytest.mark.parametrize("value", ["0", "17", "-1", "2.5", "many", "9" * 5000], ids=lambda value: value[:5])
def test_any_other_value_is_refused_and_raises_nothing(value):
    annotations = {names.IMPORT_CONNECTIONS: value}
    assert unsupported(annotations).endswith(f"cannot be {value[:40]!r}. Set it to a whole number from 1 to 16.")
    assert origin.source_of(access(annotations, Config.of(None), None).origin).network.connections == 8


def test_a_crons_template_has_the_annotation_too():
    template = {
        "metadata": {"annotations": {names.IMPORT_CONNECTIONS: "3"}},
        "spec": {"source": {"http": {"url": "https://example.com/disk"}}},
    }
    cron = make(DataImportCron, "cron", spec={"template": template, "schedule": "", "managedDataSource": "os"})
    assert access(claim_annotations(cron), Config.of(None), None).origin.connections == 3


@pytest.mark.parametrize("scheme", ["http", "s3", "gs", "docker"])
@pytest.mark.parametrize(("flag", "cap"), [(None, 8), (3, 3)])
def test_the_flag_reaches_the_source(scheme, flag, cap):
    request = LocalImport(source=f"{scheme}://example.com/disk", dest=Path("disk"), connections=flag)
    assert source_of(request, {"HOME": "/nonexistent"}).network.connections == cap
