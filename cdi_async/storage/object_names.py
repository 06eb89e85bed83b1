"""The names of what we make for a claim: valid, and distinct, however long the claim's own name is."""

import re

_LONGEST_NAME = 253
_LONGEST_LABEL = 63
# The kubelet joins namespace, pod name and UID into one directory name, which may have only 255 bytes.
_LONGEST_POD_NAME = 150
_NAME_PART = re.compile(r"[a-z0-9-]{0,36}[a-z0-9]")


def _hash(text: str) -> str:
    """32-bit FNV-1a, as in the names that CDI gives."""
    value = 2166136261
    for byte in text.encode():
        value = (value ^ byte) * 16777619 & 0xFFFFFFFF
    return f"{value:08x}"


def _prefixed(prefix: str, name: str, longest: int) -> str:
    whole = f"{prefix}-{name}"
    return whole if len(whole) <= longest else f"{prefix}-{_hash(whole)}"


def pod_name(prefix: str, name: str) -> str:
    return _prefixed(prefix, name, _LONGEST_POD_NAME)


def upload_pod(claim: str) -> str:
    """Also the name of the pod's TLS Secret."""
    return pod_name("cdi-upload", claim)


def upload_service(claim: str) -> str:
    name = upload_pod(claim).replace(".", "-")
    return name if len(name) <= _LONGEST_LABEL else f"{name[:50]}-{_hash(name)}-cdi"


def import_pod(claim: str, checkpoint: str = "") -> str:
    if not checkpoint:
        return pod_name("importer", claim)
    stage = checkpoint if _NAME_PART.fullmatch(checkpoint) else _hash(checkpoint)
    return pod_name("importer", f"{claim}-checkpoint-{stage}")


def clone_source_pod(target_uid: str) -> str:
    return f"{target_uid}-source-pod"


def poller_pod(cron: str, uid: str) -> str:
    return f"poller-{cron}-{uid[:8]}"


def proxy_authorities(claim: str) -> str:
    """The name of the ConfigMap that holds an importer's copy of the cluster's CAs."""
    return _prefixed("import-proxy-cm", claim, _LONGEST_NAME)


def scratch_claim(claim: str) -> str:
    whole = f"{claim}-scratch"
    # No part of a name may begin with a hyphen, so a cut just after a dot loses the dot.
    return whole if len(whole) <= _LONGEST_NAME else f"{claim[:236].rstrip('.')}-{_hash(claim)}-scratch"
