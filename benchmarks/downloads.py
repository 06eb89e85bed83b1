"""`cdi-async import` against curl and sync, from a server that limits the rate of each connection.

    python -m benchmarks.downloads [--size 512Mi] [--rate 16Mi] [--delay 0] [--runs 1] [--only http,s3] [--xz]

The server is on loopback and stands in for all four kinds of source. The disk is random bytes, and each result is
compared with it. A time is the best of the runs, includes the start of the program, and ends when the disk is synced.
curl fetches the plain file over one connection. `--rate 0` lifts the limit, and `--delay` holds back every answer, as a
long link does. With `--xz` the disk is packed in blocks, which is the format that takes the most memory.
"""

import argparse
import hashlib
import http.server
import json
import re
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random

from benchmarks.images import MIB, measure
from cdi_async.api import quantity

GOAL = 3.5
SAME = "cmp -s disk out"
SLICE = MIB // 4


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests += 1
        time.sleep(self.server.delay)
        if not (path := self.server.files.get(self.path)):
            self.send_error(404)
            return
        size = path.stat().st_size
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = (int(wanted[1]), min(size, int(wanted[2] or size) + 1)) if wanted else (0, size)
        self.send_response(206 if wanted else 200)
        if wanted:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        self.send_header("Content-Length", str(end - start))
        self.send_header("ETag", '"one"')
        self.end_headers()
        with path.open("rb") as file:
            self.send_part(file, start, end)

    def send_part(self, file, start, end):
        if not (rate := self.server.rate):
            self.connection.sendfile(file, start, end - start)
            return
        due = time.monotonic()
        for offset in range(start, end, SLICE):
            count = min(SLICE, end - offset)
            # A late slice is made up for, but a connection that was idle has saved nothing up.
            due = max(due + count / rate, time.monotonic() - 0.05)
            time.sleep(max(0, due - time.monotonic()))
            self.connection.sendfile(file, offset, count)

    def handle(self):
        with suppress(ConnectionError):
            if self.rfile.peek(1)[:1] != b"\x16":  # A registry is first tried with TLS.
                super().handle()

    def log_message(self, *_):
        pass


@contextmanager
def serving(files, rate, delay):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.files, server.rate, server.delay, server.requests = files, rate, delay, 0
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()


def publish(directory, size, *, xz):
    """Make the disk, and return the files to serve by their paths."""
    rng, files = Random(1), {}
    with (image := directory / "disk").open("wb") as file:
        for _ in range(size // MIB):
            file.write(rng.randbytes(MIB))
    if xz:
        subprocess.run(["xz", "-k", "-0", "-T0", "--block-size=24MiB", image], check=True)
        image = directory / "disk.xz"

    def blob(path):
        with path.open("rb") as content:
            digest = f"sha256:{hashlib.file_digest(content, 'sha256').hexdigest()}"
        files[f"/v2/os/blobs/{digest}"] = path
        return {"digest": digest, "size": path.stat().st_size}

    with tarfile.open(layer := directory / "layer", "w") as archive:
        archive.add(image, "disk/disk.img")
    (config := directory / "config").write_text('{"architecture": "amd64"}')
    (manifest := directory / "manifest").write_text(json.dumps({"config": blob(config), "layers": [blob(layer)]}))
    subprocess.run(["sync", "-f", directory], check=True)
    return files | {"/bucket/disk": image, "/v2/os/manifests/latest": manifest}


def sources(host):
    """The arguments for each kind. They name every credential, so that none is taken from the environment."""
    return {
        "http, one connection": [f"http://{host}/bucket/disk", "--connections", "1"],
        "http": [f"http://{host}/bucket/disk"],
        "s3": ["s3://bucket/disk", "--endpoint", f"http://{host}", "--user", "id:secret"],
        "gcs": ["gs://bucket/disk", "--endpoint", f"http://{host}"],
        "registry": [f"docker://{host}/os", "--insecure", "--user", "user:password"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=quantity.to_bytes, default="512Mi")
    parser.add_argument("--rate", type=quantity.to_bytes, default="16Mi", help="bytes a second for each connection")
    parser.add_argument("--delay", type=float, default=0, help="seconds before each answer")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--only", default="", help="starts of case names, with commas between")
    parser.add_argument("--xz", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        with serving(publish(directory, options.size, xz=options.xz), 0, 0) as server:

            def best(command):
                server.requests = 0
                return min(measure(command, SAME, directory) for _ in range(options.runs))

            host = f"127.0.0.1:{server.server_port}"
            ours = ["env", "-u", "GOOGLE_APPLICATION_CREDENTIALS", sys.executable, "-m", "cdi_async", "import"]
            measure([*ours, *sources(host)["registry"], "out"], SAME, directory)  # A warm-up.
            server.rate, server.delay = options.rate, options.delay
            unpack = "| xz -d " if options.xz else ""
            curl = best(["sh", "-c", f"curl -fsS http://{host}/bucket/disk {unpack}>out && sync -f out"])
            print(f"curl: {curl.seconds:.2f} s. At 16 MiB/s, the goal is {GOAL} times as fast.\n")
            print("| Source | Seconds | Times as fast | Requests | CPU s | Peak MiB |\n|---|---|---|---|---|---|")
            for name, arguments in sources(host).items():
                if name.startswith(tuple(options.only.split(","))):
                    cost = best([*ours, *arguments, "out"])
                    print(
                        f"| {name} | {cost.seconds:.2f} | {curl.seconds / cost.seconds:.2f} "
                        f"| {server.requests / options.runs:.0f} | {cost.cpu_seconds:.2f} | {cost.peak_mib:.0f} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
