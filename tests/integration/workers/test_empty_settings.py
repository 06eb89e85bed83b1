"""An empty CA file and empty credentials mean none, to importers and pollers alike."""

import pytest

from cdi_async.images import SettingError
from cdi_async.protocol.jobs import Origin, PollJob
from cdi_async.protocol.outcomes import Result
from cdi_async.workers.origin import source_of
from cdi_async.workers.poller import look_up
from tests.support.image_server import serving


def mounted(directory, files):
    directory.mkdir()
    for name, text in files.items():
        (directory / name).write_text(text)
    return str(directory)


@pytest.mark.parametrize("blank", ["", "\ufeff\r\n"])
@pytest.mark.parametrize("kind", ["http", "s3"])
async def test_the_source_is_asked_anonymously(kind, blank, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    async with serving() as server:
        origin = Origin(
            kind=kind,
            url=server.add("/bucket/disk", b"disk"),
            secret_directory=mounted(tmp_path / "login", {"accessKeyId": blank, "secretKey": blank}),
            authority_directories=(mounted(tmp_path / "ca", {"ca.pem": blank}),),
        )
        assert (await look_up(PollJob(origin=origin))).result is Result.COMPLETE
        async with source_of(origin).open():
            pass
    assert {(each.method, "Authorization" in each.headers) for each in server.requests} == {
        ("HEAD", False),
        ("GET", False),
    }


SECRETS = {
    "an empty key": ("gcs", {"credentials.json": "\n"}, "credentials", None),
    "an empty Docker configuration": ("registry", {".dockerconfigjson": "\n"}, "docker_config", None),
    "an empty login beside one": (
        "registry",
        {"username": "", "password": "", ".dockerconfigjson": "{}"},
        "login",
        None,
    ),
    "a token as the user": ("http", {"username": "token", "password": ""}, "login", "Basic dG9rZW46"),
    "a token as the password": ("http", {"username": "", "password": "token"}, "login", "Basic OnRva2Vu"),
}


@pytest.mark.parametrize(("kind", "files", "field", "expected"), SECRETS.values(), ids=SECRETS)
def test_what_counts_as_credentials(kind, files, field, expected, tmp_path):
    found = getattr(source_of(Origin(kind=kind, url="", secret_directory=mounted(tmp_path / "login", files))), field)
    assert (found and found.basic()) == expected


def test_credentials_under_other_keys_are_still_refused(tmp_path):
    with pytest.raises(SettingError, match="needs the keys accessKeyId and secretKey"):
        source_of(Origin(kind="http", url="", secret_directory=mounted(tmp_path / "login", {"user": "me"})))
