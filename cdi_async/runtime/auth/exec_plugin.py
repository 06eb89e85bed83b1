"""Runs a kubeconfig's credential plugin."""

import base64
import math
import os
import subprocess
import sys
import time
from datetime import datetime

import anyio
import msgspec

from cdi_async.runtime.auth.cluster import Credential, header_safe
from cdi_async.runtime.auth.kubeconfig import Plugin, Selection
from cdi_async.runtime.errors import ConfigError
from cdi_async.runtime.objects import Json

UNATTENDED_SECONDS = 60
_INTERACTIVE_SECONDS = 600  # Long enough to log in through a browser.
_CONFIG_EXTENSION = "client.authentication.k8s.io/exec"


class _Status(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _Answer(msgspec.Struct):
    status: _Status


async def run_plugin(plugin: Plugin, selection: Selection, authority: bytes) -> Credential:
    def failure(cause: str, remedy: str = "Run it by hand to see why") -> ConfigError:
        return ConfigError(
            f"Cannot log in as {selection.user_name!r}: the credential plugin {plugin.command!r} {cause}. "
            f"{remedy}, or choose another context with --context."
        )

    interactive = plugin.interactive_mode != "Never" and sys.stdin is not None and sys.stdin.isatty()
    if plugin.interactive_mode == "Always" and not interactive:
        raise failure("needs a terminal", "Run from one")
    spec: Json = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(selection, authority)
    request = msgspec.json.encode({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec})
    variables = {variable.name: variable.value for variable in plugin.env}
    limit = _INTERACTIVE_SECONDS if interactive else UNATTENDED_SECONDS
    try:
        with anyio.fail_after(limit):
            ended = await anyio.run_process(
                [plugin.command, *plugin.args],
                env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": request.decode()},
                stdin=None if interactive else subprocess.DEVNULL,
                stderr=None,  # Prompts and login links go there.
                check=False,
            )
    except TimeoutError:
        raise failure(f"gave no answer in {limit} s") from None
    except OSError as error:
        hint = " ".join(plugin.install_hint.split()).rstrip(".")
        raise failure(f"cannot be run ({error.strerror})", hint or "Install it") from error
    except ValueError:
        raise failure("cannot be run", "Take the NUL or '=' out of its args and the names in its env") from None
    if ended.returncode:
        raise failure(f"exited with {ended.returncode}")
    try:
        status = msgspec.json.decode(ended.stdout, type=_Answer).status
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise failure("did not print an ExecCredential") from None
    pair = status.client_certificate_data and status.client_key_data
    if not (status.token or pair):
        raise failure("gave neither a token nor a certificate with its key")
    left = status.expiration_timestamp.timestamp() - time.time() if status.expiration_timestamp else math.inf
    return Credential(
        authorization=header_safe(f"Bearer {status.token}") if status.token else "",
        certificate=f"{status.client_certificate_data}\n{status.client_key_data}".encode() if pair else b"",
        good_for=max(left - 10, left / 2, 1),
    )


def _cluster_info(selection: Selection, authority: bytes) -> Json:
    cluster = selection.cluster
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(authority).decode(),
        "proxy-url": cluster.proxy_url,
        "config": next((each.extension for each in cluster.extensions if each.name == _CONFIG_EXTENSION), None),
    }
    return {name: value for name, value in info.items() if value}
