import asyncio
import base64
import copy
import io
import json
import re
from datetime import UTC, datetime, timedelta

import aiohttp
import jwt
import pytest

from cdi_async import installation
from cdi_async.api import names
from cdi_async.api.core import ConfigMap
from cdi_async.errors import UserError
from cdi_async.pki import tokens
from cdi_async.runtime import ApiError, Webhook, connect
from cdi_async.sandbox.identity import write_pair
from cdi_async.servers import apiserver
from tests.support.program import CDI_ASYNC, run, started
from tests.support.uploads import MIB, Uploads, request_token, signing_key
from tests.support.waiting import eventually

ADMIN = [("X-Remote-User", "ann"), ("X-Remote-Group", "others"), ("X-Remote-Group", "system:masters")]
ASKING = b'{"metadata": {"generateName": "token-"}, "spec": {"pvcName": "disk"}}'


@pytest.fixture
async def uploads(kube, tmp_path):
    async with Uploads(kube, tmp_path) as uploads:
        yield uploads


async def post(uploads, port, certificate, headers=ADMIN, body=ASKING):
    """Call the token API directly, showing one of the sandbox's certificates."""
    context, home = uploads.public.trust(), uploads.kube.sandbox.directory
    if certificate:
        context.load_cert_chain(home / f"{certificate}.crt", home / f"{certificate}.key")
    url = f"https://localhost:{port}/apis/{names.UPLOAD_API_VERSION}/namespaces/team/uploadtokenrequests"
    async with uploads.http.post(url, data=body, headers=headers, ssl=context) as answer:
        return answer.status, await answer.text()


async def test_a_token_from_the_aggregated_api_puts_bytes_on_the_volume(uploads, kube, tmp_path):
    right = {"apiGroups": [names.UPLOAD_GROUP], "resources": ["uploadtokenrequests"], "verbs": ["create"]}
    kubeconfig = await kube.kubeconfig_with([right], tmp_path / "user")
    disk = bytes(range(256)) * 4096
    async with uploads.aggregated_api(), uploads.pod(), connect(kubeconfig) as user:

        async def granted():
            try:
                return await request_token(user, kube.namespace)
            except ApiError:
                return None

        assert await uploads.send(io.BytesIO(disk), token=await eventually(granted)) == (200, "")

        manifest = tmp_path / "request.json"
        kind = {"apiVersion": names.UPLOAD_API_VERSION, "kind": "UploadTokenRequest"}
        manifest.write_text(json.dumps(kind | {"metadata": {"name": "a"}, "spec": {"pvcName": "disk"}}))
        kubectl = ("kubectl", f"--kubeconfig={kube.sandbox.kubeconfig}", f"--cache-dir={tmp_path / 'cache'}")

        async def created():
            status, output = await run(*kubectl, "create", "-f", manifest, "-o", "jsonpath={.status.token}")
            assert status == 0, output
            return output

        token = await eventually(created)
    assert tokens.verify(token, signing_key().public_key(), datetime.now(UTC)) == tokens.Grant.upload("default", "disk")
    assert uploads.disk().read_bytes() == disk.ljust(8 * MIB, b"\0")


async def test_only_the_front_proxy_is_believed_and_rights_are_checked(uploads, kube):
    write_pair(kube.sandbox.directory, "misnamed", "someone", issuer="front-ca")
    write_pair(kube.sandbox.directory, "ordinary", "front-proxy-client", issuer="ca")
    async with uploads.api(token_lifetime=timedelta(seconds=5)) as port:
        assert (await post(uploads, port, None))[0] == 401
        assert (await post(uploads, port, "misnamed"))[0] == 401
        with pytest.raises(aiohttp.ClientError):
            await post(uploads, port, "ordinary")
        status, text = await post(uploads, port, "front-client", ADMIN[:2])
        assert (status, "User ann may not create" in text) == (401, True)
        for body in (b"", b"\xff", b"[]", b'{"spec": {"pvcName": ""}}', b'{"spec": {"pvcName": 1}}'):
            assert (await post(uploads, port, "front-client", body=body))[0] == 400
        status, text = await post(uploads, port, "front-client")
    answer = json.loads(text)
    claims = jwt.decode(answer.pop("status")["token"], options={"verify_signature": False})
    assert (status, claims["namespace"], claims["name"], claims["exp"] - claims["iat"]) == (200, "team", "disk", 5)
    assert answer == {"apiVersion": names.UPLOAD_API_VERSION, "kind": "UploadTokenRequest", **json.loads(ASKING)}


async def test_a_review_that_fails_gives_no_token(uploads, kube, tmp_path):
    reads = {"apiGroups": ["", names.GROUP], "resources": ["configmaps", "cdiconfigs"], "verbs": ["list", "watch"]}
    kubeconfig = await kube.kubeconfig_with([reads], tmp_path / "reader")

    async def answered():
        try:
            async with uploads.api(kubeconfig=kubeconfig) as port:
                return await post(uploads, port, "front-client")
        except UserError:  # The new role has yet to take effect.
            return None

    status, text = await eventually(answered)
    assert (status, "subjectaccessreviews" in text) == (500, True)


async def test_a_webhook_can_patch_and_deny(uploads, kube, monkeypatch):
    async def stamp(request):
        if not request.object.data:
            raise UserError("It is empty.")
        changed = copy.deepcopy(request.raw)
        changed["data"]["by"] = f"{request.user.username} in {request.namespace}"
        return request.replace(changed)

    monkeypatch.setattr(apiserver, "webhooks", lambda _: [Webhook("/stamp", ConfigMap, stamp, mutating=True)])
    async with uploads.api() as port:
        hook = {
            "name": "stamp.example.org",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {
                "url": f"https://localhost:{port}/stamp",
                "caBundle": base64.b64encode(uploads.public.pem.encode()).decode(),
            },
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": kube.namespace}},
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["CREATE"]}
            ],
        }
        await kube.create(installation.MUTATING_WEBHOOK, kube.namespace, webhooks=[hook])
        try:

            async def stamped():
                made = await kube.create(ConfigMap, "", metadata={"generateName": "a"}, data={"a": "b"})
                return made["data"].get("by")

            assert await eventually(stamped) == f"admin in {kube.namespace}"
            with pytest.raises(ApiError, match="denied the request: It is empty"):
                await kube.create(ConfigMap, "empty")
        finally:
            await kube.delete(installation.MUTATING_WEBHOOK, kube.namespace)


async def test_the_command_serves_discovery_and_names_a_missing_file(uploads, kube):
    flags = ("--address=127.0.0.1:0", f"--tls-dir={uploads.tls}", f"--kubeconfig={kube.sandbox.kubeconfig}")
    command = (*CDI_ASYNC, "serve", "apiserver", *flags, "--signing-key")
    missing = asyncio.create_task(run(*command, uploads.directory / "absent"))
    async with started(*command, uploads.directory / "id_rsa") as server:
        await server.says('"address"')
        url = "https://localhost:" + re.search(r'127\.0\.0\.1:(\d+)"', server.output)[1]
        async with uploads.http.get(f"{url}/apis/{names.UPLOAD_API_VERSION}") as answer:
            (resource,) = (await answer.json())["resources"]
        assert (resource["name"], resource["verbs"]) == ("uploadtokenrequests", ["create"])
        for path, status in (("/", 200), ("/apis", 200), ("/openapi/v2", 200), ("/openapi/v3", 404), ("/healthz", 200)):
            async with uploads.http.get(url + path) as answer:
                assert answer.status == status
        server.process.terminate()
        assert await server.ended() == 0
    status, output = await missing
    assert (status, output.count("\n"), "Cannot load" in output and "absent" in output) == (1, 1, True), output
