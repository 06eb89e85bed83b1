import pytest

from cdi_async.api import names
from cdi_async.api.cdi import CDI
from cdi_async.api.cdiconfig import CDIConfig
from cdi_async.storage.config import DEFAULT_POD_RESOURCES, Config, active_cdi, first_valid_overhead
from tests.support.structs import make


@pytest.mark.parametrize(
    ("phases", "active"),
    [([], None), (["Error"], "0"), (["Error", "Deployed"], "1"), (["", "Deployed"], None), (["Error", "Error"], None)],
)
def test_the_active_resource_is_the_only_sound_one(phases, active):
    found = active_cdi([make(CDI, str(index), status={"phase": phase}) for index, phase in enumerate(phases)])
    assert (found and found.name) == active


@pytest.mark.parametrize("text", ["0", "1", "0.5", "0.055"])
def test_a_valid_overhead_is_kept(text):
    assert first_valid_overhead(text, "0.2") == text


@pytest.mark.parametrize("text", [None, "", "1.0", "2", ".5", "0.", "0.0555", "-0.1", "0.5\n", "6%", "nan"])
def test_an_invalid_overhead_gives_way(text):
    assert (first_valid_overhead(text, "0.2"), first_valid_overhead(text)) == ("0.2", "0.06")


def test_everything_has_a_default():
    config = Config.of(None)
    assert (config.overhead("any"), config.pod_resources, config.enabled("Gate")) == (
        0.06,
        DEFAULT_POD_RESOURCES,
        False,
    )


@pytest.mark.parametrize(
    ("annotations", "spec", "gates"),
    [
        ({}, {"config": {"featureGates": ["Theirs"]}}, ("Own",)),
        ({names.CONFIG_AUTHORITY: ""}, {"config": {"featureGates": ["Theirs"]}}, ("Theirs",)),
        ({names.CONFIG_AUTHORITY: ""}, {}, ()),
    ],
)
def test_a_resource_with_authority_replaces_the_spec(annotations, spec, gates):
    config = make(CDIConfig, spec={"featureGates": ["Own"]})
    assert Config.of(config, [make(CDI, annotations=annotations, spec=spec)]).spec.feature_gates == gates


@pytest.mark.parametrize("part", ["spec", "status"])
@pytest.mark.parametrize(
    ("storage_class", "block", "overhead"),
    [
        ("lean", False, 0),
        ("fat", False, 0.3),
        ("other", False, 0.1),
        (None, False, 0.1),
        ("", False, 0),
        ("fat", True, 0),
    ],
)
def test_overhead_is_the_classs_or_the_global_one(part, storage_class, block, overhead):
    table = {"filesystemOverhead": {"global": "0.1", "storageClass": {"lean": "0", "fat": "0.3"}}}
    assert Config.of(make(CDIConfig, **{part: table})).overhead(storage_class, block=block) == overhead
