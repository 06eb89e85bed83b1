"""Disk and claim sizes under filesystem overhead. The floating-point steps give exactly CDI's results."""

import math

MIB = 1 << 20


def round_up(size: int) -> int:
    return -(-size // MIB) * MIB


def round_down(size: int) -> int:
    return size // MIB * MIB


def required(size: int, overhead: float) -> int:
    """The size of the claim that a disk of `size` bytes needs."""
    return math.ceil(round_up(size) * (1 + overhead))


def usable(size: int, overhead: float) -> int:
    """The size of the largest disk that a claim of `size` bytes holds."""
    return round_down(math.ceil(size / (1 + overhead)))


def readable(size: float) -> str:
    """A size as a quantity for messages, rounded up so that it can be pasted into a manifest."""
    mebibytes = math.ceil(size / MIB)
    return f"{mebibytes}Mi" if mebibytes < 10240 and mebibytes % 1024 else f"{math.ceil(mebibytes / 1024)}Gi"
