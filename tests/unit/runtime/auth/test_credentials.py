"""What reaches the wire. The certificates have no key identifiers, as in older clusters."""

import asyncio
import base64
import json
import ssl
import time
from collections import Counter
from contextlib import asynccontextmanager
from urllib.parse import parse_qs

import pytest
from aiohttp import web

from cdi_async.runtime import ApiError, ConfigError, UnreachableError, connect
from cdi_async.runtime.auth import cluster as cluster_module
from cdi_async.runtime.auth import exec_plugin
from cdi_async.runtime.auth.cluster import in_cluster
from cdi_async.runtime.client.transport import open_transport
from cdi_async.sandbox.identity import write_pair
from tests.support.link import link_to
from tests.support.scripted import refusal, scripted, write_kubeconfig

EXEC_API = "client.authentication.k8s.io/v1"


@pytest.fixture
def tls(tmp_path):
    write_pair(tmp_path, "ca", "ca", strict=False)
    write_pair(tmp_path, "stranger", "stranger")
    for name in "server", "ann", "bob":
        write_pair(tmp_path, name, name, issuer="ca", strict=False)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
    context.load_verify_locations(tmp_path / "ca.crt")
    context.verify_mode = ssl.CERT_OPTIONAL
    return context


@pytest.fixture
async def script(tls):
    async with scripted(tls) as script:
        yield script


@pytest.fixture
def logged_in(script, tmp_path):
    """Yields a function that sends a request and returns it as the server saw it."""

    @asynccontextmanager
    async def logged_in(user=None, cluster=None):
        cluster = {"server": f"https://127.0.0.1:{script.port}", "certificate-authority": "ca.crt", **(cluster or {})}
        async with connect(write_kubeconfig(tmp_path / "config", cluster, user)) as client:

            async def ask():
                await client.request("GET", "/x")
                return script.requests[-1]

            yield ask

    return logged_in


@pytest.fixture
def ask_as(logged_in):
    async def ask_as(*settings):
        async with logged_in(*settings) as ask:
            return await ask()

    return ask_as


def bearer(request):
    return request.headers["Authorization"].removeprefix("Bearer ")


def subject(request):
    return request.certificate["subject"][0][0][1]


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


async def test_a_password(ask_as):
    assert (await ask_as({"username": "a", "password": "b"})).headers["Authorization"] == "Basic YTpi"


async def test_a_client_certificate_as_data_or_as_files(ask_as, tmp_path):
    data = {"client-certificate-data": encoded(tmp_path / "ann.crt"), "client-key-data": encoded(tmp_path / "ann.key")}
    assert subject(await ask_as(data, {"certificate-authority-data": encoded(tmp_path / "ca.crt")})) == "ann"
    for path in tmp_path / "bob.crt", tmp_path / "bob.key", tmp_path / "ca.crt":
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().strip().replace(b"\n", b"\r\n"))
    assert subject(await ask_as({"client-certificate": "bob.crt", "client-key": "bob.key"})) == "bob"


async def test_files_are_read_again_in_time(logged_in, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("old\n")
    async with logged_in({"tokenFile": "token", "client-certificate": "ann.crt", "client-key": "ann.key"}) as ask:
        await ask()
        (tmp_path / "token").write_text("new\n")
        for suffix in "crt", "key":
            (tmp_path / f"bob.{suffix}").replace(tmp_path / f"ann.{suffix}")
        assert (bearer(seen := await ask()), subject(seen)) == ("old", "ann")
        later = time.time() + 51
        monkeypatch.setattr(cluster_module.time, "time", lambda: later)
        assert (bearer(seen := await ask()), subject(seen)) == ("new", "bob")


async def test_a_pod_takes_up_its_new_token_when_the_old_one_is_refused(script, tmp_path, monkeypatch):
    assert in_cluster(tmp_path) is None
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(script.port))
    (tmp_path / "token").write_text("old\n")
    (tmp_path / "namespace").write_text("cdi")
    async with open_transport(in_cluster(tmp_path), Counter()) as transport:
        await transport.request("GET", "/x")
        (tmp_path / "token").write_text("new\n")
        script.answers += [refusal(429, Retry_After="0"), refusal(401)]
        await transport.request("POST", "/x", body=b"{}")
        async with transport.stream("/x", {}, 60):
            pass
        script.answers.append(refusal(401))
        with pytest.raises(ApiError, match="Log in again"):
            await transport.request("GET", "/x")
    assert [bearer(request) for request in script.requests] == ["old"] * 3 + ["new"] * 3
    assert transport.cluster.namespace == "cdi"
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    assert in_cluster(tmp_path).server == f"https://[::1]:{script.port}"


@pytest.mark.parametrize("cluster", [{"certificate-authority": "stranger.crt"}, {"tls-server-name": "other.example"}])
async def test_a_wrong_authority_or_name_is_refused_unless_checks_are_off(ask_as, script, cluster):
    with pytest.raises(UnreachableError, match="its certificate is not trusted"):
        await ask_as({"token": "t"}, cluster)
    assert script.requests == []
    assert bearer(await ask_as({"token": "t"}, cluster | {"insecure-skip-tls-verify": True})) == "t"


async def test_tls_server_name_is_sent_and_a_servers_path_is_kept(ask_as, script, tls):
    sent = []
    tls.sni_callback = lambda _socket, name, _context: sent.append(name)
    seen = await ask_as({}, {"server": f"https://127.0.0.1:{script.port}/k8s/c-1/", "tls-server-name": "localhost"})
    assert (sent, seen.path) == (["localhost"], "/k8s/c-1/x")


async def test_credentials_never_travel_in_the_clear(ask_as):
    async with scripted() as plain:
        plain.answers.append(refusal(401))
        with pytest.raises(ApiError):
            await ask_as({"token": "t", "as": "root"}, {"server": f"http://me:secret@127.0.0.1:{plain.port}"})
    assert not {"Authorization", "Impersonate-User"} & set(plain.requests[0].headers)


async def test_impersonation(ask_as):
    user = {"as": "ann", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"x/y": ["1", "2"]}}
    headers = (await ask_as(user)).headers
    sent = [headers.getall(f"Impersonate-{name}") for name in ("User", "Uid", "Group", "Extra-x%2Fy")]
    assert sent == [["ann"], ["7"], ["a", "b"], ["1", "2"]]


async def http_greeting(reader, writer):
    greeting = await reader.readuntil(b"\r\n\r\n")
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    return greeting


async def socks_greeting(reader, writer):
    await reader.read(100)
    writer.write(b"\x05\x02")
    greeting = await reader.read(100)
    writer.write(b"\x01\x00")
    greeting += await reader.read(100)
    writer.write(b"\x05\x00\x00\x01" + bytes(6))
    return greeting


@pytest.mark.parametrize(
    ("scheme", "greet", "login"),
    [("http", http_greeting, b"bWU6cHc="), ("https", http_greeting, b"bWU6cHc="), ("socks5", socks_greeting, b"pw")],
)
@pytest.mark.parametrize("named_in", ["kubeconfig", "environment"])
async def test_proxies(ask_as, script, tls, monkeypatch, scheme, greet, login, named_in):
    greetings = []

    async def accept(reader, writer):
        greetings.append(await greet(reader, writer))
        await link.accept(reader, writer)

    listening = asyncio.start_server(accept, "127.0.0.1", 0, ssl=tls if scheme == "https" else None)
    async with link_to(script.port) as link, await listening as proxy:
        url = f"{scheme}://me:pw@127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        # Only the proxy knows this name, and loopback would be reached without one.
        cluster = {"server": "https://api.invalid", "tls-server-name": "localhost"}
        if named_in == "kubeconfig":
            cluster["proxy-url"] = url
        else:
            monkeypatch.setenv("HTTPS_PROXY", url)
        assert bearer(await ask_as({"token": "hunter2"}, cluster)) == "hunter2"
    assert b"api.invalid" in greetings[0]
    assert login in greetings[0]
    assert b"hunter2" not in greetings[0]


async def test_a_proxy_that_refuses_is_named_without_its_password(ask_as):
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as proxy:
        with pytest.raises(UnreachableError, match="the proxy answered 407") as caught:
            await ask_as({}, {"proxy-url": f"http://me:hunter2@127.0.0.1:{proxy.sockets[0].getsockname()[1]}"})
    assert "hunter2" not in str(caught.value)


@pytest.fixture
def plugin_that(tmp_path):
    def plugin_that(does, **settings):
        (tmp_path / "login").write_text(f'#!/bin/sh\ncd "$(dirname "$0")"\necho >> runs\n{does}\n')
        (tmp_path / "login").chmod(0o755)
        return {"exec": {"apiVersion": EXEC_API, "command": "./login", **settings}}

    return plugin_that


COUNTS = """echo '{"status": {"token": "run'$(wc -l < runs)'", "expirationTimestamp": "2100-01-01T00:00:00Z"}}'"""


async def test_a_plugins_token_is_shared_and_kept_until_it_is_refused_or_expires(
    logged_in, plugin_that, script, monkeypatch
):
    async with logged_in(plugin_that(COUNTS)) as ask:
        assert {bearer(seen) for seen in await asyncio.gather(ask(), ask(), ask())} == {"run1"}
        script.answers.append(refusal(401))
        assert [bearer(await ask()), bearer(await ask())] == ["run2", "run2"]
        monkeypatch.setattr(cluster_module.time, "time", lambda: 4_102_444_800)
        assert bearer(await ask()) == "run3"


async def test_a_plugin_is_told_about_the_cluster_and_may_give_a_certificate(ask_as, plugin_that, tmp_path):
    pair = {"clientCertificateData": "ann.crt", "clientKeyData": "ann.key"}
    status = {name: (tmp_path / file).read_text() for name, file in pair.items()}
    (tmp_path / "answer").write_text(json.dumps({"status": status}))
    user = plugin_that(
        'printf %s "$KUBERNETES_EXEC_INFO" > "$TO"; cat "$1"',
        args=["answer"],
        env=[{"name": "TO", "value": "info"}],
        provideClusterInfo=True,
        interactiveMode="Never",
    )
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "us"}}
    assert subject(await ask_as(user, {"extensions": [extension]})) == "ann"
    info = json.loads((tmp_path / "info").read_text())
    assert (info["apiVersion"], info["spec"]["interactive"]) == (EXEC_API, False)
    assert info["spec"]["cluster"]["config"] == {"audience": "us"}
    assert info["spec"]["cluster"]["certificate-authority-data"] == encoded(tmp_path / "ca.crt")


FAILING = {
    "missing": ("", {"command": "no-such-plugin", "installHint": "Get it\nhere."}, "cannot be run.*Get it here, or"),
    "fails": ("exit 3", {}, "exited with 3"),
    "prints something else": ("echo hunter2", {}, "did not print an ExecCredential"),
    "gives nothing": ("""echo '{"status": {}}'""", {}, "neither a token nor"),
    "needs a terminal": ("", {"interactiveMode": "Always"}, "needs a terminal"),
    "has a NUL in an argument": ("", {"args": ["\0"]}, "cannot be run"),
}


@pytest.mark.parametrize(("does", "settings", "words"), FAILING.values(), ids=FAILING)
async def test_a_plugin_that_fails_is_explained(ask_as, plugin_that, does, settings, words):
    with pytest.raises(ConfigError, match=f"Cannot log in as 'me'.*{words}") as caught:
        await ask_as(plugin_that(does, **settings))
    assert "hunter2" not in str(caught.value)


async def test_a_plugin_has_a_deadline(ask_as, plugin_that, monkeypatch):
    monkeypatch.setattr(exec_plugin, "UNATTENDED_SECONDS", 0.1)
    with pytest.raises(ConfigError, match="gave no answer"):
        await ask_as(plugin_that("exec sleep 600"))


def id_token(seconds):
    claims = json.dumps({"exp": time.time() + seconds, "name": "???>>>"}).encode()
    return f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.x"


@pytest.fixture
async def issuer(tls):
    async with scripted(tls) as issuer:
        issuer.answers.append(web.json_response({"token_endpoint": f"https://127.0.0.1:{issuer.port}/token"}))
        yield issuer


def oidc_user(issuer, token, **more):
    config = {"id-token": token, "refresh-token": "again", "client-id": "us", "client-secret": "pw"}
    config |= {"idp-issuer-url": f"https://127.0.0.1:{issuer.port}/"}
    return {"auth-provider": {"name": "oidc", "config": config | {f"idp-certificate-{k}": v for k, v in more.items()}}}


async def test_an_oidc_token_is_used_while_it_lasts_and_then_refreshed(ask_as, issuer, tmp_path):
    good, fresh = id_token(600), id_token(900)
    assert bearer(await ask_as(oidc_user(issuer, good))) == good
    issuer.answers += [refusal(401), web.json_response({"id_token": fresh})]
    assert bearer(await ask_as(oidc_user(issuer, id_token(-1), authority=str(tmp_path / "ca.crt")))) == fresh
    discovery, in_header, in_body = issuer.requests
    assert discovery.path == "/.well-known/openid-configuration"
    assert in_header.headers["Authorization"] == "Basic dXM6cHc="
    grant = {"grant_type": ["refresh_token"], "refresh_token": ["again"]}
    assert parse_qs(in_body.body.decode()) == grant | {"client_id": ["us"], "client_secret": ["pw"]}


async def test_a_refresh_token_is_not_sent_to_an_issuer_that_is_not_trusted(ask_as, issuer):
    with pytest.raises(ConfigError, match="the issuer's certificate is not trusted"):
        await ask_as(oidc_user(issuer, id_token(-1)))
    assert issuer.requests == []
