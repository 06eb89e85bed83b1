"""Has the kubelet pull a containerDisk, with the node's credentials, by running it as a container."""

from collections.abc import Mapping

from cdi_async.api import names
from cdi_async.protocol.jobs import NODE_PULL_ADDRESS, SHARED_DIRECTORY
from cdi_async.transfer.pod import Container, Mount

SHARED = Mount("cdi-shared", SHARED_DIRECTORY, {"emptyDir": {"sizeLimit": "16Mi"}})
BUSYBOX = f"{SHARED_DIRECTORY}/busybox"

# Such an image holds a disk and no program, so a static one is brought in.
INSTALL_BUSYBOX = Container(name="init", command=("cp", "/usr/bin/busybox", BUSYBOX), mounts=(SHARED,))

_SERVE = f"""
b={BUSYBOX}
trap 'exit 0' TERM
cd {SHARED_DIRECTORY} && $b mkdir -p www || exit 1
$b env > environment
$b find -L /disk -type f -size +0 -exec $b stat -L -c '%d-%i %n' '{{}}' + > files
while read -r inode path; do $b ln -sf "$path" "www/$inode"; done < files
$b httpd -c /dev/null -p {NODE_PULL_ADDRESS} -h www || exit 1
: > ready
until [ -e done ]; do $b sleep 1 & wait; done
"""


def image_of(annotations: Mapping[str, str]) -> str:
    return annotations.get(names.IMPORT_ENDPOINT, "").strip().removeprefix("docker://")


def node_selector(annotations: Mapping[str, str]) -> dict[str, str]:
    architecture = annotations.get(names.REGISTRY_ARCHITECTURE)
    return {"kubernetes.io/arch": architecture} if architecture else {}


def disk_server(annotations: Mapping[str, str]) -> Container:
    """The container that serves the image's /disk files to the importer, until the file `done` appears."""
    return Container(
        name="server", image=image_of(annotations), command=(BUSYBOX, "sh", "-c", _SERVE), mounts=(SHARED,)
    )
