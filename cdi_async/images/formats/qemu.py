"""Converts vmdk, vdi, vhd and vhdx with qemu-img, from a spool or a local file.

qemu-img gets descriptors in place of names, a pinned format, and limits on memory, CPU time and file size.
"""

import os
import re
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack

import msgspec

from cdi_async.images.chunks import KIB, MIB
from cdi_async.images.errors import ConverterError, InvalidImageError, OutOfSpaceError, TargetError, TruncatedError
from cdi_async.images.formats import headers
from cdi_async.images.formats.job import Job
from cdi_async.images.spool import open_spool
from cdi_async.images.threads import ThreadPool

_VHD_CREATOR = 28
_SIZED_BY_GEOMETRY = (b"vpc ", b"qemu")
_INSPECT_SECONDS = 30
_MAP_SECONDS = 600
_INSPECT_MEMORY = f"--as={1024 * MIB}"
_CONVERT_MEMORY = f"--data={2048 * MIB}"
_SLOWEST_BYTES_PER_CPU_SECOND = 4 * MIB


class _Details(msgspec.Struct, frozen=True):
    extents: list[msgspec.Raw] = []


class _Specific(msgspec.Struct, frozen=True):
    data: _Details = _Details()


class _Info(msgspec.Struct, frozen=True, rename="kebab"):
    virtual_size: int
    backing_filename: str = ""
    encrypted: bool = False
    format_specific: _Specific = _Specific()


def _path(fd: int) -> str:
    return f"/proc/self/fd/{fd}"


def _source(name: str, fd: int) -> str:
    driver = name
    if name == "vhd":  # By default, an older qemu-img sizes a VHD from an unknown creator by its geometry.
        by_geometry = os.pread(fd, 4, _VHD_CREATOR) in _SIZED_BY_GEOMETRY
        driver = f"vpc,force_size_calc={'chs' if by_geometry else 'current_size'}"
    return f"driver={driver},file.driver=file,file.locking=off,file.filename={_path(fd)}"


def _failure(name: str, status: int, stderr: str) -> Exception:
    cause = re.sub(r"qemu-img: |Could not open '[^']*': |'?/proc/self/fd/\d+'? ?", "", " ".join(stderr.split()))[:300]
    cause = "".join(filter(str.isprintable, cause))
    if "No space left" in cause or "quota exceeded" in cause:
        return OutOfSpaceError("No space left for the disk. Free some, or use a larger volume.")
    if "error while writing" in cause:
        return TargetError(f"Cannot write the disk: {cause}.")
    if status in (-signal.SIGKILL, -signal.SIGTERM):
        return ConverterError("qemu-img was killed, for using too much memory or CPU time. Raise the memory limit.")
    return InvalidImageError(
        f"The {name} image is damaged, truncated or not self-contained ({cause or f'qemu-img ended with {status}'}). "
        "Get a good copy, or convert it to qcow2."
    )


def _run(
    name: str,
    arguments: list[str],
    limits: list[str],
    fds: list[int],
    threads: ThreadPool,
    seconds: float | None = None,
) -> Iterator[bytes]:
    """The lines that qemu-img prints, as they come."""
    for program, package in (("qemu-img", "qemu-utils"), ("prlimit", "util-linux"), ("setpriv", "util-linux")):
        if not shutil.which(program):
            raise ConverterError(f"A {name} image needs {program}, which is not on PATH. Install {package}.")
    command = ["setpriv", "--pdeathsig=KILL", "prlimit", "--core=0", *limits, "qemu-img", *arguments]
    environment = {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C", "MALLOC_ARENA_MAX": "2"}
    started = time.monotonic()
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, pass_fds=fds, env=environment, process_group=0
    ) as process:
        assert process.stdout
        assert process.stderr
        errors = process.stderr.fileno()
        poller, still_open = select.poll(), {process.stdout.fileno(), errors}
        for fd in still_open:
            poller.register(fd, select.POLLIN)
        rest = stderr = b""
        try:
            while still_open:
                threads.check()
                if seconds and time.monotonic() - started > seconds:
                    raise ConverterError(f"qemu-img took over {seconds} s to look at the {name} image. Is it damaged?")
                for fd, _ in poller.poll(100):
                    if not (data := os.read(fd, 64 * KIB)):
                        poller.unregister(fd)
                        still_open.remove(fd)
                    elif fd == errors:
                        stderr = (stderr + data)[-4 * KIB :]
                    else:
                        *lines, rest = re.split(rb"[\r\n]", rest + data)
                        yield from lines
            yield rest
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        raise _failure(name, process.returncode, stderr.decode(errors="replace"))


def virtual_size(name: str, fd: int, threads: ThreadPool) -> int:
    """Ask qemu-img for the disk's size. Call `headers.stated_size` first, to refuse links to other files."""
    arguments = ["info", "--output=json", "--image-opts", _source(name, fd)]
    limits = [_INSPECT_MEMORY, f"--cpu={_INSPECT_SECONDS}"]
    output = b"".join(_run(name, arguments, limits, [fd], threads, _INSPECT_SECONDS))
    info = msgspec.json.decode(output.decode(errors="replace"), type=_Info)
    if info.backing_filename:
        raise headers.backing_file_error(info.backing_filename)
    if info.encrypted:
        raise headers.encrypted_error()
    if len(info.format_specific.data.extents) > 1:
        raise headers.other_files_error("a VMDK of several extents")
    if not info.virtual_size:
        raise InvalidImageError(f"The {name} image holds an empty disk of 0 bytes.")
    return info.virtual_size


def _refuse_truncated(name: str, fd: int, threads: ThreadPool) -> None:
    """Refuse a file that is cut short, which qemu-img would silently pad with zeros."""
    length = os.fstat(fd).st_size
    if name == "vhd" and b"conectix" not in os.pread(fd, 9, length - 512):  # Old footers are a byte shorter.
        raise TruncatedError("vhd image")
    arguments = ["map", "--output=json", "--image-opts", _source(name, fd)]
    for line in _run(name, arguments, [_INSPECT_MEMORY, f"--cpu={_MAP_SECONDS}"], [fd], threads):
        extent = re.search(rb'"length": (\d+).*"offset": (\d+)', line)
        if extent and int(extent[1]) + int(extent[2]) > length:
            raise TruncatedError(f"{name} image")


def _replay_log(fd: int, room: int, threads: ThreadPool) -> None:
    """Apply the changes that a VHDX's log still holds, which qemu-img does on opening the file for writing."""
    limits = [_INSPECT_MEMORY, f"--cpu={_INSPECT_SECONDS}", f"--fsize={max(os.fstat(fd).st_size, room)}"]
    list(_run("vhdx", ["check", "-r", "all", "--image-opts", _source("vhdx", fd)], limits, [fd], threads))


def _cache_mode(fd: int) -> str:
    """The qemu-img cache mode that leaves no dirty pages behind."""
    try:
        os.close(os.open(_path(fd), os.O_RDWR | os.O_DIRECT))
    except OSError:
        return "writethrough"
    return "none"


def _part(options: str, **bounds: int) -> str:
    """The options for a range, by `offset` or `size`, of the image that `options` opens."""
    inner = (f"file.{option}" for option in options.split(","))
    return ",".join(("driver=raw", *(f"{bound}={value}" for bound, value in bounds.items()), *inner))


def _target(fd: int) -> str:
    return f"driver={'host_device' if os.fstat(fd).st_rdev else 'file'},locking=off,filename={_path(fd)}"


def _read_start(name: str, fd: int, size: int, threads: ThreadPool) -> bytes:
    with open(os.memfd_create("start"), "rb") as start:
        os.ftruncate(start.fileno(), size)
        arguments = ["convert", "-n", "--image-opts", _part(_source(name, fd), size=size)]
        arguments += ["--target-image-opts", _part(_target(start.fileno()))]
        limits = [_CONVERT_MEMORY, f"--cpu={_INSPECT_SECONDS}"]
        list(_run(name, arguments, limits, [fd, start.fileno()], threads))
        return start.read()


def _write(name: str, fd: int, size: int, job: Job) -> None:
    disk, source = job.disk, _source(name, fd)
    if start := disk.prepare_external_write(size):
        disk.write(0, _read_start(name, fd, start, job.threads))
        source = _part(source, offset=start)
    arguments = ["convert", "-p", "-n", "-W", "-t", _cache_mode(disk.fd)]
    if not disk.is_device:
        arguments.append("--target-is-zero")
    elif disk.preallocate:
        arguments += ["-S", "0"]
    arguments += ["--image-opts", source, "--target-image-opts", _part(_target(disk.fd), offset=start)]
    limits = [_CONVERT_MEMORY, f"--fsize={size + MIB}", f"--cpu={60 + size // _SLOWEST_BYTES_PER_CPU_SECOND}"]
    for line in _run(name, arguments, limits, [fd, disk.fd], job.threads):
        if percent := re.search(rb"\(([\d.]+)/100%\)", line):
            job.converting(float(percent[1]) / 100)


def convert(name: str, job: Job) -> int:
    reader = job.reader
    stated = headers.stated_size(name, reader.peek(headers.HEAD_BYTES))
    job.disk.require(stated or 0)
    has_log = name == "vhdx" and headers.vhdx_may_have_log(reader.peek(headers.HEAD_BYTES))
    with ExitStack() as cleanup:
        if (fd := job.local_fd) is None or has_log:  # A log is replayed in our copy, never in the user's file.
            # Tables and markers add a little to a full disk, as does a stream that grows when it is compressed.
            wanted = reader.length or (stated and stated + stated // 50 + 16 * MIB)
            spool = cleanup.enter_context(open_spool(job.spool, wanted))
            expected = job.spool.expected_bytes
            if (reader.length or min(expected, stated or expected)) > spool.room:
                raise spool.full
            for chunk in reader:
                spool.append(chunk)
            spool.flush()
            fd = spool.fd
        job.verify()
        if has_log:
            _replay_log(fd, spool.room, job.threads)
        size = virtual_size(name, fd, job.threads)
        job.disk.require(size)
        _refuse_truncated(name, fd, job.threads)
        job.received()
        _write(name, fd, size, job)
    return size
