"""Puts the container image `os` on a scripted server."""

import hashlib
import json

from tests.support.image_server import File


def put(server, kind, content, tag=None):
    body = content if isinstance(content, bytes) else json.dumps(content).encode()
    digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
    for name in filter(None, (digest, tag)):
        server.add(f"/v2/os/{kind}/{name}", File(body, {}))
    return {"digest": digest, "size": len(body)}


def push(server, *layers, architecture="amd64", tag="latest", **settings):
    config = put(server, "blobs", {"architecture": architecture, "config": settings})
    manifest = {"config": config, "layers": [put(server, "blobs", layer) for layer in layers]}
    return {**put(server, "manifests", manifest, tag), "platform": {"architecture": architecture, "os": "linux"}}


def blob_path(layer):
    return f"/v2/os/blobs/sha256:{hashlib.sha256(layer).hexdigest()}"
