"""Real servers to import from: nginx, the Distribution registry and SeaweedFS. They run on the node, for its pods."""

import base64
import hashlib
import io
import itertools
import json
import os
import subprocess
import tarfile
from contextlib import contextmanager
from gzip import compress
from pathlib import Path

from tests.e2e.harness.cluster import eventually, run
from tests.e2e.harness.node import CACHE, Node

USER, PASSWORD = "importer", "open-sesame"
LOGIN = {"accessKeyId": USER, "secretKey": PASSWORD}  # A Secret that opens all three servers.
SECRET_HEADER = "X-Export-Token: sealed-pass"

_BCRYPT = "$2b$04$UxvTK7l8Wv5BFprlKcv.tuvpKeLtkR06ASKyLRfCmM78yp1ZTgORK"  # Of PASSWORD.
_PROGRAMS = CACHE / "servers"  # Filled by install-tools.sh.
_OCI = "application/vnd.oci.image"
ports = itertools.count(11000 + os.getpid() % 400 * 20)  # A node that is kept may serve several runs.

_NGINX = """
daemon off; user root; pid nginx.pid; events {{}}
http {{
  log_format timed '$msec $request_time $request $status'; access_log access.log timed;
  sendfile on; default_type application/octet-stream;
  server {{
    listen {http}; listen {https} ssl; ssl_certificate {tls}/server.crt; ssl_certificate_key {tls}/server.key;
    root files;
    location /slow/ {{ limit_rate 1m; }}
    location /private/ {{ auth_basic images; auth_basic_user_file users; }}
    location /sealed/ {{ if ($http_x_export_token != sealed-pass) {{ return 403; }} }}
  }}
}}
"""


class Authority:
    """A private CA, as `pem`, and the certificate that it has signed for the node's address."""

    def __init__(self, directory):
        self.directory = directory

        def issue(name, *options):
            key = (
                "-newkey",
                "ec",
                "-pkeyopt",
                "ec_paramgen_curve:P-256",
                "-noenc",
                "-keyout",
                directory / f"{name}.key",
            )
            run("openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-out", directory / f"{name}.crt", *options)

        issue("ca")
        extensions = ("-addext", f"subjectAltName=IP:{Node.address}", "-addext", "basicConstraints=CA:FALSE")
        issue("server", "-CA", directory / "ca.crt", "-CAkey", directory / "ca.key", *extensions)
        self.pem = (directory / "ca.crt").read_text()


@contextmanager
def serving(node, directory, command, is_ready):
    log_path = directory / "server.log"
    with log_path.open("ab") as log, node.background(*command, stdout=log, stderr=subprocess.STDOUT) as process:
        eventually(lambda: process.poll() is not None or is_ready(), f"the server of {log_path} to answer")
        assert process.poll() is None, log_path.read_text()
        yield


def curl(node, *arguments, body=None, check=True):
    upload = () if body is None else ("--data-binary", "@-")
    command = ("curl", "--silent", "--show-error", "--fail-with-body", "--noproxy", "*", *upload, *arguments)
    return node.run(*command, stdin=body, text=False, check=check)


def answers(node, url):
    return curl(node, "--insecure", url, check=False).returncode in (0, 22)  # 22 is an HTTP error.


class Web:
    """nginx. What lies under slow/ comes at 1 MiB/s, private/ needs LOGIN, and sealed/ needs SECRET_HEADER."""

    def __init__(self, directory):
        self._directory = directory
        self._ports = {"http": next(ports), "https": next(ports)}

    def url(self, name, scheme="http"):
        return f"{scheme}://{Node.address}:{self._ports[scheme]}/{name}"

    def put(self, name, content, scheme="http"):
        """Publish bytes or a file, or replace them, and return the URL."""
        path = self._directory / "files" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        new = path.with_name(f".{path.name}")
        if isinstance(content, bytes):
            new.write_bytes(content)
        else:
            new.symlink_to(content)
        if path.exists():  # nginx makes its ETag of the size and the second, and this may be the same second.
            later = max(new.stat().st_mtime, path.stat().st_mtime + 1)
            os.utime(new, (later, later))
        new.replace(path)
        return self.url(name, scheme)

    def requests(self, name):
        """When each finished request for a file began, in seconds since the epoch."""
        lines = (line.split() for line in (self._directory / "access.log").read_text().splitlines())
        return [float(ended) - float(took) for ended, took, *request in lines if f"/{name}" in request]

    @contextmanager
    def running(self, node, authority):
        (self._directory / "users").write_text(f"{USER}:{{PLAIN}}{PASSWORD}\n")
        temporary = "".join(f"{each}_temp_path tmp;" for each in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        text = _NGINX.format(tls=authority.directory, **self._ports).replace("http {", f"http {{ {temporary}")
        (self._directory / "nginx.conf").write_text(text)
        command = (_PROGRAMS / "debian/usr/sbin/nginx", "-p", self._directory, "-c", "nginx.conf")
        with serving(node, self._directory, command, lambda: answers(node, self.url(""))):
            yield self


class Registry:
    """One store of images, served three ways.

    `plain` is HTTP and open: list it in `insecureRegistries`. `secure` has TLS and needs LOGIN. `local` is for pulls
    by the node, whose runtime accepts HTTP from localhost.
    """

    def __init__(self, directory):
        self._directory = directory
        self._node = None
        port = next(ports)
        self.plain, self.local = f"{Node.address}:{port}", f"localhost:{port}"
        self.secure = f"{Node.address}:{next(ports)}"

    def docker_config(self):
        """A `.dockerconfigjson` for `secure`, among entries for another registry."""
        logins = {"registry.example.test": "other:wrong", self.secure: f"{USER}:{PASSWORD}"}
        auths = {host: {"auth": base64.b64encode(login.encode()).decode()} for host, login in logins.items()}
        return json.dumps({"auths": auths})

    def push(self, name, disk, environment=()):
        """Push a containerDisk as NAME:TAG and return its digest. A dict of disks by architecture makes an index."""
        repository, _, tag = name.partition(":")
        if not isinstance(disk, dict):
            return self._image(repository, tag or "latest", disk, self.architecture(), environment)["digest"]
        entries = [
            self._image(repository, None, content, architecture, environment)
            | {"platform": {"os": "linux", "architecture": architecture}}
            for architecture, content in disk.items()
        ]
        return self._manifest(repository, tag or "latest", f"{_OCI}.index.v1+json", {"manifests": entries})["digest"]

    def push_layers(self, repository, layers):
        """Push an image of these tar archives, lowest first, with the tag 1."""
        blobs = [self._blob(repository, f"{_OCI}.layer.v1.tar", layer) for layer in layers]
        rootfs = {"type": "layers", "diff_ids": [blob["digest"] for blob in blobs]}
        config = json.dumps({"os": "linux", "architecture": self.architecture(), "rootfs": rootfs}).encode()
        fields = {"config": self._blob(repository, f"{_OCI}.config.v1+json", config), "layers": blobs}
        self._manifest(repository, "1", f"{_OCI}.manifest.v1+json", fields)

    @staticmethod
    def architecture():
        return run("dpkg", "--print-architecture").stdout.strip()

    def _image(self, repository, tag, disk, architecture, environment):
        layer = io.BytesIO()
        with tarfile.open(fileobj=layer, mode="w") as archive:
            entry = tarfile.TarInfo("disk/image.img")
            entry.size, entry.uid, entry.gid, entry.mode = len(disk), 107, 107, 0o440
            archive.addfile(entry, io.BytesIO(disk))
        config = {
            "os": "linux",
            "architecture": architecture,
            "config": {"Env": list(environment)},
            "rootfs": {"type": "layers", "diff_ids": [_describe("", layer.getvalue())["digest"]]},
        }
        fields = {
            "config": self._blob(repository, f"{_OCI}.config.v1+json", json.dumps(config).encode()),
            "layers": [self._blob(repository, f"{_OCI}.layer.v1.tar+gzip", compress(layer.getvalue(), 1, mtime=0))],
        }
        return self._manifest(repository, tag, f"{_OCI}.manifest.v1+json", fields)

    def _blob(self, repository, media_type, content):
        uploads = f"http://{self.plain}/v2/{repository}/blobs/uploads/"
        location = curl(self._node, "-X", "POST", "--write-out", "%header{location}", uploads).stdout.decode()
        described = _describe(media_type, content)
        self._put(f"{location}&digest={described['digest']}", "application/octet-stream", content)
        return described

    def _manifest(self, repository, tag, media_type, fields):
        content = json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode()
        described = _describe(media_type, content)
        self._put(f"http://{self.plain}/v2/{repository}/manifests/{tag or described['digest']}", media_type, content)
        return described

    def _put(self, url, media_type, content):
        curl(self._node, "-X", "PUT", "-H", f"Content-Type: {media_type}", url, body=content)

    def _serve(self, node, url, settings):
        port = url.rpartition(":")[2]
        storage = {"filesystem": {"rootdirectory": str(self._directory / "store")}}
        settings["http"]["addr"] = f":{port}"
        (path := self._directory / f"{port}.yaml").write_text(
            json.dumps({"version": 0.1, "storage": storage} | settings)
        )
        command = (_PROGRAMS / "debian/usr/bin/docker-registry", "serve", path)
        return serving(node, self._directory, command, lambda: answers(node, f"{url}/v2/"))

    @contextmanager
    def running(self, node, authority):
        self._node = node
        (users := self._directory / "users").write_text(f"{USER}:{_BCRYPT}\n")
        tls = {"certificate": f"{authority.directory}/server.crt", "key": f"{authority.directory}/server.key"}
        secured = {"http": {"tls": tls}, "auth": {"htpasswd": {"realm": "images", "path": str(users)}}}
        with (
            self._serve(node, f"http://{self.plain}", {"http": {}}),
            self._serve(node, f"https://{self.secure}", secured),
        ):
            yield self


def _describe(media_type, content):
    return {"mediaType": media_type, "digest": f"sha256:{hashlib.sha256(content).hexdigest()}", "size": len(content)}


class ObjectStore:
    """SeaweedFS's S3 gateway, which checks signatures against LOGIN. Anybody may read the bucket `public`."""

    def __init__(self, directory):
        self._directory = directory
        self._node = None
        self._ports = {"http": next(ports), "https": next(ports)}

    def url(self, key, bucket="images", scheme="http"):
        return f"{scheme}://{Node.address}:{self._ports[scheme]}/{bucket}/{key}"

    def put(self, key, content, bucket="images", scheme="http"):
        """Store an object, or replace it, and return its URL."""
        self._put(self.url(key, bucket), content)
        return self.url(key, bucket, scheme)

    def _put(self, url, content, check=True):
        signed = ("--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{USER}:{PASSWORD}")
        digest = f"x-amz-content-sha256: {hashlib.sha256(content).hexdigest()}"
        headers = ("-H", digest, "-H", "Content-Type: application/octet-stream")
        return curl(self._node, "-X", "PUT", *signed, *headers, url, body=content, check=check).returncode == 0

    @contextmanager
    def running(self, node, authority):
        self._node = node
        identities = [
            {"name": USER, "credentials": [{"accessKey": USER, "secretKey": PASSWORD}], "actions": ["Admin"]},
            {"name": "anonymous", "actions": ["Read:public"]},
        ]
        (config := self._directory / "s3.json").write_text(json.dumps({"identities": identities}))
        settings = {
            "dir": self._directory,
            "ip": Node.address,
            "master.telemetry": "false",
            "master.peers": "none",  # Or it waits for an election.
            "master.volumeSizeLimitMB": 256,
            "volume.max": 100,
            "volume.preStopSeconds": 0,
            "filer.localSocket": "/run/weed-filer.sock",
            "s3": "true",
            "s3.config": config,
            "s3.localSocket": "/run/weed-s3.sock",
            "s3.port": self._ports["http"],
            "s3.port.https": self._ports["https"],
            "s3.port.iceberg": 0,
            "s3.cert.file": authority.directory / "server.crt",
            "s3.key.file": authority.directory / "server.key",
            **{f"{part}.port": next(ports) for part in ("master", "volume", "filer")},
        }
        command = (_PROGRAMS / "conda/bin/weed", "server", *(f"-{name}={value}" for name, value in settings.items()))
        impatient = ("timeout", "--kill-after=0.1", "1d", *command)  # Asked to stop, it takes half a minute.
        with serving(node, self._directory, impatient, lambda: self._put(self.url(""), b"", check=False)):
            self._put(self.url("", "public"), b"")
            yield self
        for name, port in settings.items():
            if name.endswith(".port"):  # No flag moves these.
                Path(f"/tmp/seaweedfs-{name.removesuffix('.port')}-grpc-{port + 10000}.sock").unlink(missing_ok=True)
