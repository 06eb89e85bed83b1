import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdi_async.api.quantity import to_bytes
from cdi_async.protocol.sizes import MIB, readable, required, round_down, round_up, usable


@pytest.mark.parametrize(
    ("asked", "claim", "disk", "scratch", "disk_in_plain_claim"),
    [
        ("64Mi", 71135396, "64Mi", "68Mi", "60Mi"),
        ("1G", 1060361995, "954Mi", "1012Mi", "899Mi"),
        ("1Gi", 1138166334, "1024Mi", "1086Mi", "966Mi"),
        ("10Gi", 11381663335, "10240Mi", "10855Mi", "9660Mi"),
    ],
)
def test_sizes_are_those_of_cdi_to_the_byte(asked, claim, disk, scratch, disk_in_plain_claim):
    assert required(to_bytes(asked), 0.06) == claim
    assert usable(claim, 0.06) == to_bytes(disk)
    assert round_up(required(usable(claim, 0.06), 0.06)) == to_bytes(scratch)
    assert usable(to_bytes(asked), 0.06) == to_bytes(disk_in_plain_claim)


@pytest.mark.parametrize(("size", "down", "up"), [(0, 0, 0), (1, 0, MIB), (MIB, MIB, MIB), (MIB + 1, MIB, 2 * MIB)])
def test_rounding_is_to_whole_mebibytes(size, down, up):
    assert (round_down(size), round_up(size)) == (down, up)


@given(st.integers(1, 1 << 46), st.integers(0, 1000))
def test_the_required_claim_holds_the_disk_and_no_more(size, thousandths):
    overhead = thousandths / 1000
    assert usable(required(size, overhead), overhead) == round_up(size)


@pytest.mark.parametrize(
    ("size", "text"), [(1, "1Mi"), (1 << 30, "1Gi"), ((1 << 30) + 1, "1025Mi"), ((10 << 30) + 1, "11Gi")]
)
def test_a_readable_size_is_short(size, text):
    assert readable(size) == text


@given(st.integers(1, 1 << 46))
def test_a_readable_size_is_enough(size):
    assert to_bytes(readable(size)) >= size
