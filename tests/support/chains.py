"""A machine's disk through a chain of random snapshots: as a model in memory, and as each hypervisor would keep it."""

import random
from dataclasses import dataclass
from pathlib import Path

from tests.support.disks import KIB, MIB, tool

SECTOR = 512
CLUSTERS = {
    "cluster_size=65536": 64 * KIB,
    "cluster_size=4096": 4 * KIB,  # An L2 table then maps only 2 MiB.
    "cluster_size=65536,extended_l2=on": 64 * KIB,
    "cluster_size=65536,compression_type=zstd": 64 * KIB,
    "cluster_size=65536,compat=0.10": 64 * KIB,
}


@dataclass
class Snapshot:
    name: str
    content: bytes  # The model.
    changes: list  # Offsets and lengths, since the snapshot before.
    layer: Path  # qcow2, on top of that snapshot's.
    flat: Path  # Raw and sparse.


class Chain:
    def __init__(self, directory, seed=0, size=6 * MIB):
        directory.mkdir(exist_ok=True)
        self.directory, self.snapshots = directory, []
        self._random, self._size = random.Random(seed), size

    def __getitem__(self, name):
        return next(each for each in self.snapshots if each.name == name)

    def _span(self, size):
        length = self._random.choice([SECTOR, 5 * KIB, 64 * KIB, 300 * KIB, MIB + SECTOR, 5 * MIB // 2])
        offset = self._random.choice([0, size - length, *(self._random.randrange(size - length) for _ in range(6))])
        return offset - offset % SECTOR, length

    def random_snapshot(self):
        """Data, zeros and sometimes a compressed cluster, on a disk that has sometimes been extended."""
        rng = self._random
        self._size += rng.choice([0, 0, MIB + SECTOR]) if self.snapshots else 0
        options = rng.choice(list(CLUSTERS))
        cluster = CLUSTERS[options]
        start = rng.randrange(MIB // cluster) * cluster
        writes = [("compressed", start + n * cluster, cluster) for n in range(rng.choice([0, 1, 3]))]
        writes += [(rng.choice(["data", "data", "zeros"]), *self._span(self._size)) for _ in range(rng.randrange(7))]
        return self.snapshot(*writes, options=options)

    def snapshot(self, *writes, options="cluster_size=65536"):
        """Each write is "data", "compressed" or "zeros", an offset and a length."""
        name, parent = f"snapshot-{len(self.snapshots)}", self.snapshots[-1] if self.snapshots else None
        content = bytearray(parent.content if parent else b"").ljust(self._size, b"\0")
        layer, flat, commands = self.directory / name, self.directory / f"{name}.vmdk", []
        for number, (kind, offset, length) in enumerate(writes):
            data = {"zeros": bytes, "data": self._random.randbytes, "compressed": self._text}[kind](length)
            content[offset : offset + length] = data
            (source := self.directory / f"write-{number}").write_bytes(data)
            flags = {"zeros": "-z", "data": f"-s {source}", "compressed": f"-c -s {source}"}[kind]
            commands += ["-c", f"write {flags} {offset} {length}"]
        backing = ("-b", parent.name, "-F", "qcow2") if parent else ()
        tool("qemu-img", "create", "-f", "qcow2", "-o", options, *backing, layer, self._size)
        if commands:
            tool("qemu-io", "-t", "unsafe", *commands, layer)
        with flat.open("wb") as file:
            file.truncate(self._size)
            for offset in range(0, self._size, 64 * KIB):
                if (block := content[offset : offset + 64 * KIB]).strip(b"\0"):
                    file.seek(offset)
                    file.write(block)
        self.snapshots.append(Snapshot(name, bytes(content), sorted(each[1:] for each in writes), layer, flat))
        return self.snapshots[-1]

    def _text(self, length):
        return self._random.randbytes(length // 2).hex().encode()


def two_snapshots(directory):
    """A disk with 2 MiB of data among zeros, and a delta that changes, zeroes and adds data."""
    chain = Chain(directory)
    chain.snapshot(("data", 0, MIB), ("data", 3 * MIB, MIB))
    chain.snapshot(("data", 64 * KIB, 64 * KIB), ("zeros", 3 * MIB, MIB), ("data", 5 * MIB, 512 * KIB))
    return chain
