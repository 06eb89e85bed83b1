"""Who wrote what to which claim, and every time that a promise about a disk was broken."""

from collections import defaultdict
from dataclasses import dataclass, field

from cdi_async.api import names


@dataclass
class Disk:
    writers: list = field(default_factory=list)  # The UIDs of pods, in order.
    checkpoints: list = field(default_factory=list)  # What each of them copied, in a multi-stage import.
    completed: list = field(default_factory=list)  # The checkpoints of those that got to the end.
    digest: str = ""  # Of the bytes, if a real worker wrote them.
    whole: bool = False
    finished: bool = False  # Somebody has been told that it may be used.
    origin: str = ""  # If no pod wrote it: the UID of the claim that first had its data.
    size: int = 0  # As a storage driver knows it.


class Ledger:
    def __init__(self):
        self.disks = defaultdict(Disk)  # By the UID of the claim.
        self.violations = set()

    def protect(self, claim_uid):
        """It holds data from elsewhere."""
        disk = self.disks[claim_uid]  # A driver may have given this very disk to a volume already.
        disk.whole, disk.finished, disk.origin = True, True, claim_uid

    def data(self, claim_uid):
        """What a storage driver would copy now. None if that is no whole disk."""
        disk = self.disks[claim_uid]
        return (disk.origin or claim_uid) if disk.whole else None

    def fill(self, claim, data):
        self.disks[claim.metadata.uid] = Disk(whole=bool(data), origin=data or "")

    def begin(self, pod, claim):
        """A worker starts by discarding what is there."""
        disk = self.disks[claim.metadata.uid]
        if pod.metadata.uid in disk.writers:
            return
        if disk.finished:
            self.violations.add(f"Pod {pod.key} wrote to the finished claim {claim.name}")
        disk.writers.append(pod.metadata.uid)
        disk.checkpoints.append(pod.annotations.get(names.CURRENT_CHECKPOINT))
        disk.whole, disk.origin = False, ""

    def write(self, pod, claim_uid):
        """A worker that has begun writes some more."""
        disk = self.disks[claim_uid]
        if disk.finished or disk.writers[-1:] != [pod.metadata.uid]:
            self.violations.add(f"Pod {pod.key} was still writing when its claim was given to another")
        disk.whole = False

    def complete(self, pod, claim, digest=""):
        disk = self.disks[claim.metadata.uid]
        if disk.writers[-1:] == [pod.metadata.uid]:
            disk.whole, disk.digest = True, digest
            disk.completed.append(pod.annotations.get(names.CURRENT_CHECKPOINT))

    def read(self, pod, claim):
        if not self.is_whole(claim):
            self.violations.add(f"Pod {pod.key} read the unfinished claim {claim.name}")

    def is_whole(self, claim):
        return self.disks[claim.metadata.uid].whole

    def reported(self, by, claim):
        """`by`, the claim itself or its DataVolume, says that the claim is filled."""
        disk = self.disks[claim.metadata.uid]
        disk.finished = True
        if not disk.whole:
            self.violations.add(f"{by.kind.name} {by.key} says Succeeded, but the disk is not whole")
        elif disk.size < int(claim.annotations.get(names.CLONE_SIZE, 0)):
            self.violations.add(f"{by.kind.name} {by.key} says Succeeded, but the disk has not grown")
