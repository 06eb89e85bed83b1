import pytest
from typer.main import get_command
from typer.testing import CliRunner

from cdi_async.cli.app import build

MALFORMED = {
    "run --controllers=datasource,nope": "no controller 'nope'. Choose among datasource",
    "run --controllers=": "No controller is named",
    "run --controllers=operator": "Run it apart",
    "run --health-address=8444": "Write it as HOST:PORT",
    "run --metrics-address=:http": "Write it as HOST:PORT",
    "run --metrics-authenticated --metrics-address=:8443": "so that no token travels in clear",
    "run --metrics-tls-dir=.": "Add --metrics-authenticated",
    "operator --image=a --metrics-authenticated --metrics-address=:1 --metrics-tls-dir=absent": "is not a directory",
    "run --namespace=My/Space": "not a namespace's name",
    "run --namespace=": "not a namespace's name",
    "run --sandbox --context=prod": "brings its own cluster",
    "status -n My/Space": "not a namespace's name",
    "explain vm/a": "Write dv/NAME",
    "explain dv/a -n My/Space": "not a namespace's name",
    "upload a b -n My/Space": "not a namespace's name",
    "takeover -n My/Space": "not a namespace's name",
    "deploy --spec=[]": "must be a JSON object",
    "operator --image=a --resources=[]": "--resources is not like",
    "serve apiserver --tls-dir=a --signing-key=b --address=8443": "Write it as HOST:PORT",
}


@pytest.fixture(autouse=True)
def harmless(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setattr("cdi_async.cli.logs.configure", lambda *_, **__: None)


@pytest.mark.parametrize(("line", "words"), MALFORMED.items(), ids=MALFORMED)
def test_a_malformed_argument_gives_2(line, words):
    result = CliRunner().invoke(build(), line.split())
    assert (result.exit_code, words in result.output) == (2, True), result.output


@pytest.mark.parametrize("line", ["-h", "serve -h", "worker -h"])
def test_no_summary_of_a_command_is_cut_short(line):
    result = CliRunner().invoke(build(), line.split(), terminal_width=80)
    assert result.exit_code == 0
    assert "..." not in result.output.partition("Commands:")[2]


def test_a_command_is_built_without_the_commands_of_other_modules():
    everything = get_command(build()).commands
    for name in everything:
        alone = get_command(build(name)).commands
        assert name in alone
        assert len(alone) < len(everything)
    assert get_command(build("mistyped")).commands.keys() == everything.keys()
