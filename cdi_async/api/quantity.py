"""Kubernetes quantities, such as `10Gi`, `1.5G` and `750m`."""

import math
import re
from fractions import Fraction

from cdi_async.errors import UserError

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", 1)}
_DECIMAL = {suffix: Fraction(1000) ** power for power, suffix in enumerate(("n", "u", "m", "", *"kMGTPE"), -3)}
_FORM = re.compile(r"([+-]?(?:[0-9]{1,64}(?:\.[0-9]{0,64})?|\.[0-9]{1,64}))(?:[eE]([+-]?[0-9]{1,2})|([A-Za-z]{0,2}))")


class QuantityError(UserError, ValueError):
    """The text is not a Kubernetes quantity."""


def parse(quantity: str | int) -> Fraction:
    """The exact value, for comparing quantities however they are spelled."""
    if isinstance(quantity, int):
        return Fraction(quantity)
    if match := _FORM.fullmatch(quantity.strip()):
        number, exponent, suffix = match.groups()
        factor = Fraction(10) ** int(exponent) if exponent else _BINARY.get(suffix) or _DECIMAL.get(suffix)
        if factor:
            return Fraction(number) * factor
    raise QuantityError(f"{quantity!r} is not a quantity. Write it like 512Mi, 10Gi or 20G.")


def to_bytes(quantity: str | int) -> int:
    """The value in whole units, rounded up as Kubernetes does."""
    return math.ceil(parse(quantity))


def from_bytes(count: int) -> str:
    """The exact count, with the largest binary suffix that divides it."""
    for suffix, factor in reversed(_BINARY.items()):
        if count and count % factor == 0:
            return f"{count // factor}{suffix}"
    return str(count)
