"""How much of a filesystem a disk may take. Floating point, in this order, gives the very bytes that CDI gives."""

import math

MIB = 1 << 20


def round_up(size: int) -> int:
    return -(-size // MIB) * MIB


def round_down(size: int) -> int:
    return size // MIB * MIB


def required(size: int, overhead: float) -> int:
    """The claim that holds a disk of this size."""
    return math.ceil(round_up(size) * (1 + overhead))


def usable(size: int, overhead: float) -> int:
    """The disk that a claim of this size holds."""
    return round_down(math.ceil(size / (1 + overhead)))


def readable(size: float) -> str:
    """For messages: rounded up, so that it can be pasted into a manifest and be enough."""
    mebibytes = math.ceil(size / MIB)
    return f"{mebibytes}Mi" if mebibytes < 10240 and mebibytes % 1024 else f"{math.ceil(mebibytes / 1024)}Gi"
