"""Zip archives and OVAs, made in memory."""

import hashlib
import io
import zipfile

from tests.support.disks import tar


class _Pipe(io.BytesIO):
    def seek(self, *_):
        raise OSError


def zipped(*files, method=zipfile.ZIP_DEFLATED, streamed=False, zip64=False):
    """Each file is a pair of a name and bytes. A streamed archive has its sizes after the data."""
    buffer = _Pipe() if streamed else io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method, compresslevel=1) as archive:
        for name, data in files:
            with archive.open(name, "w", force_zip64=zip64) as file:
                file.write(data)
    return buffer.getvalue()


def descriptor(*disks, attached=()):
    files = "".join(f'<File ovf:id="f{n}" ovf:href="{name}"/>' for n, name in enumerate((*disks, *attached)))
    section = "".join(f'<Disk ovf:diskId="d{n}" ovf:fileRef="f{n}"/>' for n in range(len(disks)))
    space = '"http://schemas.dmtf.org/ovf/envelope/1"'
    body = f"<References>{files}</References><DiskSection>{section}</DiskSection>"
    return "vm.ovf", f'<?xml version="1.0"?>\n<Envelope xmlns={space} xmlns:ovf={space}>{body}</Envelope>'.encode()


def manifest(*files, algorithm="sha256"):
    lines = (f"{algorithm.upper()}({name})= {hashlib.new(algorithm, data).hexdigest()}\n" for name, data in files)
    return "vm.mf", "".join(lines).encode()


def ova(*disks):
    ovf = descriptor(*(name for name, _ in disks))
    return tar(ovf, manifest(ovf, *disks), *disks)
