"""`cdi-async import` against curl, then the format's standard tool, then sync.

    python -m benchmarks.images [--size 2Gi] [--files 200000] [--runs 3] [--only qcow2,gzip]
        [--directory DIR] [--hashing]

The disk is half empty. Its data is a mix of random and repetitive bytes that packs to about half. Both sides fetch it
from a server on loopback, and both results are compared with the disk. A time is the best of the runs, includes the
start of each program, and ends when the disk is synced. A ratio under 1 means that cdi-async is faster.

The last row unpacks a tar archive of files under 2 KiB, a hundred in each directory, with --archive.

With --hashing, the import with --digest, as a worker runs it, is compared with the same import without.
"""

import argparse
import functools
import http.server
import io
import os
import random
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from cdi_async.api import quantity

MIB = 1 << 20
STRIPE = 16 * MIB
HASHING_GOAL = 1.1


class Case(NamedTuple):
    make: str  # From `disk` to `image`.
    unpack: str  # From `download` to `out`.
    goal: float = 1.0
    flags: tuple[str, ...] = ()
    check: str = "cmp disk out"


def by_qemu(driver, options="", goal=1.0):
    return Case(
        f"qemu-img convert -f raw -O {driver} {options} disk image",
        f"qemu-img convert -f {driver} -O raw download out",
        goal,
    )


CASES = {
    "raw": Case("ln disk image", "mv download out"),
    "gzip": Case("gzip -1 <disk >image", "gzip -d <download >out"),
    "zstd": Case("zstd -q <disk >image", "zstd -qd -o out <download"),
    "xz one block": Case("xz -0 -T1 <disk >image", "xz -d <download >out"),
    "xz many blocks": Case("xz -0 -T0 --block-size=24MiB <disk >image", "xz -d -T0 <download >out"),
    "qcow2": by_qemu("qcow2"),
    "qcow2 zlib": by_qemu("qcow2", "-c"),
    "qcow2 zstd": by_qemu("qcow2", "-c -o compression_type=zstd"),
    "vmdk": by_qemu("vmdk", goal=1.25),
    "vmdk stream": by_qemu("vmdk", "-o subformat=streamOptimized", 1.25),
    "vdi": by_qemu("vdi", goal=1.25),
    "vhd": by_qemu("vpc", "-o force_size=on", 1.25),
    "vhdx": by_qemu("vhdx", goal=1.25),
    "tar.gz": Case("tar -Sc disk | gzip -1 >image", "tar -xzf download --transform=s/disk/out/"),
    "zip": Case("zip -q1 - disk >image", "unzip -p download >out"),
    "small files": Case(
        "ln files.tar image",
        "mkdir out && tar -xf download -C out --no-same-owner",
        goal=10,
        flags=("--archive",),
        check="tar -df image -C out",
    ),
}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float


def make_disk(path, size):
    rng = random.Random(1)
    words = [rng.randbytes(rng.randrange(3, 12)).hex().encode() for _ in range(500)]
    text = b" ".join(rng.choices(words, k=100_000))
    with path.open("wb") as file:
        file.truncate(size)
        for stripe in range(0, size, 2 * STRIPE):
            file.seek(stripe)
            for _ in range(min(STRIPE, size - stripe) // 8192):
                start = rng.randrange(len(text) - 8192)
                file.write(rng.randbytes(3072) + text[start : start + 5120])


def make_archive(path, count):
    rng = random.Random(1)
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
        for number in range(count):
            entry, data = tarfile.TarInfo(f"{number // 100}/{number}"), rng.randbytes(rng.randrange(2048))
            entry.size, entry.uid, entry.gid = len(data), os.getuid(), os.getgid()
            archive.addfile(entry, io.BytesIO(data))
            archive.members.clear()  # A program's peak memory starts from that of its parent.


class Handler(http.server.SimpleHTTPRequestHandler):
    def copyfile(self, source, _):
        with suppress(ConnectionError):  # An importer hangs up on an answer that ignores its range.
            self.connection.sendfile(source)

    def log_message(self, *_):
        pass


@contextmanager
def serving(directory):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def measure(command, check, directory):
    # As in an installed package, modules are compiled only once.
    environment = {**os.environ, "no_proxy": "*", "PYTHONPYCACHEPREFIX": str(directory / "compiled")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status or subprocess.run(check, shell=True, cwd=directory, check=False).returncode:
        sys.exit(f"{command} failed, or wrote the wrong bytes")
    subprocess.run("rm -rf out download && sync -f .", shell=True, cwd=directory, check=True)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def compare(case, directory, url, runs, hashing=False):
    (directory / "image").unlink(missing_ok=True)
    subprocess.run(f"{case.make} && sync -f .", shell=True, cwd=directory, check=True)
    ours = [sys.executable, "-m", "cdi_async", "import", f"{url}/image", "out", *case.flags]
    theirs = ["sh", "-c", f"curl -fsS -o download {url}/image && {case.unpack} && sync -f out"]
    if hashing:
        ours, theirs = [*ours, "--digest"], ours
    pairs = [(measure(ours, case.check, directory), measure(theirs, case.check, directory)) for _ in range(runs)]
    return [min(costs) for costs in zip(*pairs, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=quantity.to_bytes, default="2Gi")
    parser.add_argument("--files", type=int, default=200_000, help="in the archive of small files")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", default="", help="starts of case names, with commas between")
    parser.add_argument("--directory", help="on the storage to measure; default: the temporary directory")
    parser.add_argument("--hashing", action="store_true", help="measure what the digest costs")
    options = parser.parse_args()
    one, other = ("With digest", "Without") if options.hashing else ("cdi-async", "Tools")
    print(f"| Format | {one}, s | {other}, s | Ratio | Goal | {one}, CPU s | {other}, CPU s | Peak MiB |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=options.directory) as temporary, serving(temporary) as url:
        directory = Path(temporary)
        make_disk(directory / "disk", MIB)
        compare(CASES["qcow2 zstd"], directory, url, runs=1)  # A warm-up.
        make_disk(directory / "disk", options.size)
        for name, case in CASES.items():
            if name.startswith(tuple(options.only.split(","))):
                if "--archive" in case.flags:
                    make_archive(directory / "files.tar", options.files)
                ours, theirs = compare(case, directory, url, options.runs, options.hashing)
                ratio, goal = ours.seconds / theirs.seconds, HASHING_GOAL if options.hashing else case.goal
                print(
                    f"| {name} | {ours.seconds:.2f} | {theirs.seconds:.2f} | {ratio:.2f} "
                    f"| {goal:.2f}{'' if ratio <= goal else ', missed'} "
                    f"| {ours.cpu_seconds:.2f} | {theirs.cpu_seconds:.2f} | {ours.peak_mib:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
