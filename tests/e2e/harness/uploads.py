"""The steps of an upload, with kubectl and curl."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

PHASE = r".metadata.annotations.cdi\.kubevirt\.io/storage\.pod\.phase"
READY = r".metadata.annotations.cdi\.kubevirt\.io/storage\.pod\.ready"


class Uploads:
    def __init__(self, release, namespace):
        self._release = release
        self._cluster = release.cluster
        self._namespace = namespace

    def create_claim(self, name, mode="Filesystem", mib=32):
        annotations = {
            "cdi.kubevirt.io/storage.upload.target": "",
            "cdi.kubevirt.io/storage.bind.immediate.requested": "",
        }
        metadata = {"name": name, "namespace": self._namespace, "annotations": annotations}
        spec = {
            "accessModes": ["ReadWriteOnce"],
            "volumeMode": mode,
            "resources": {"requests": {"storage": f"{mib}Mi"}},
        }
        self._cluster.apply({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec})

    def wait_until_ready(self, claim):
        self._cluster.wait("pvc", claim, self._namespace, READY, "true")

    def wait_until_done(self, claim):
        self._cluster.wait("pvc", claim, self._namespace, PHASE, "Succeeded")

    def token(self, claim, *kubectl_options):
        request = {
            "apiVersion": "upload.cdi.kubevirt.io/v1beta1",
            "kind": "UploadTokenRequest",
            "metadata": {"name": claim, "namespace": self._namespace},
            "spec": {"pvcName": claim},
        }
        # To validate a kind that has no PATCH, kubectl lists CRDs, which ordinary users may not.
        options = ("-f", "-", "--validate=false", "-o", "jsonpath={.status.token}", *kubectl_options)
        return self._cluster.kubectl("create", *options, stdin=json.dumps(request))

    @contextmanager
    def curl(self, host="cdi-uploadproxy", ca=None):
        """A curl that verifies the proxy, by default against the operator's CA."""
        namespace = self._release.namespace
        ca = ca or self._cluster.get("configmap", "cdi-uploadproxy-signer-bundle", namespace)["data"]["ca-bundle.crt"]
        with tempfile.TemporaryDirectory() as folder, self._cluster.reach(namespace, "cdi-uploadproxy", 443) as address:
            Path(folder, "ca.crt").write_text(ca)
            route = ("--noproxy", "*", "--connect-to", f"{host}:443:{address}")
            yield ("curl", "--silent", "--show-error", "--fail-with-body", "--cacert", f"{folder}/ca.crt", *route)

    def proxy_certificate(self):
        """As curl describes it."""
        with self.curl() as curl:
            return self._cluster.run(*curl, "--write-out", "%{certs}", "https://cdi-uploadproxy/healthz").stdout

    def proxy_is_trusted(self, host="cdi-uploadproxy", ca=None):
        with self.curl(host, ca) as curl:
            return self._cluster.run(*curl, f"https://{host}/healthz", check=False).returncode == 0

    @contextmanager
    def streaming(self, claim, *, token=None, route="upload", host="cdi-uploadproxy", ca=None):
        """A file to write the disk to, at the test's own pace. The upload must be accepted when the block ends."""
        authorization = f"Authorization: Bearer {token or self.token(claim)}"
        request = ("-H", authorization, "-X", "POST", "-T", "-", f"https://{host}/v1beta1/{route}")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with self.curl(host, ca) as curl, self._cluster.background(*curl, *request, **pipes) as process:
            with suppress(BrokenPipeError):  # The answer says why.
                yield process.stdin
            answer, _ = process.communicate(timeout=120)
            assert process.returncode == 0, answer.decode()

    def command(self, *arguments, **options):
        """Run `cdi-async upload`."""
        with self._cluster.reach(self._release.namespace, "cdi-uploadproxy", 443) as address:
            where = ("-n", self._namespace, "--uploadproxy-url", address)
            command = ("env", "no_proxy=*", sys.executable, "-m", "cdi_async", "upload", *arguments, *where)
            return self._cluster.run(*command, **options)

    def send(self, claim, path, **options):
        """Wait for the claim's upload server, send it a file, and wait until the claim is filled."""
        self.wait_until_ready(claim)
        with self.streaming(claim, **options) as body:
            body.write(path.read_bytes())
        self.wait_until_done(claim)
