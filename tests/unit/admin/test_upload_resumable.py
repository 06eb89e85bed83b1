import asyncio

from hypothesis import given
from hypothesis import strategies as st

from cdi_async.admin.upload_resumable import RequestSize, without_zeros
from cdi_async.protocol import tus
from cdi_async.workers.upload_stream import with_zeros

MB = 1_000_000
PIECES = st.lists(st.binary(max_size=20) | st.integers(0, 20_000).map(bytes), max_size=12)


async def each_of(chunks):
    for chunk in chunks:
        yield chunk


async def joined(chunks):
    return b"".join([chunk async for chunk in chunks])


@given(PIECES, st.integers(0, 5000), st.integers(1, 5000), st.floats(0, 1))
async def test_a_sparse_body_gives_the_file_back_and_a_cut_one_its_start(pieces, offset, step, share):
    body = await joined(without_zeros(each_of(pieces), offset))
    split = [body[at : at + step] for at in range(0, len(body), step)]
    assert await joined(with_zeros(each_of(split))) == b"".join(pieces)
    assert b"".join(pieces).startswith(await joined(with_zeros(each_of([body[: int(share * len(body))]]))))


def test_requests_shrink_only_after_a_costly_cut_and_grow_back():
    size = RequestSize(1000 * MB)
    size.sent(20 * MB)
    size.cut(lost=MB)
    assert size.current == 1000 * MB
    size.sent(20 * MB)
    size.cut(lost=5 * MB)
    assert size.current == 2 * MB
    size.sent(500 * MB)
    assert size.current == 50 * MB


def test_a_limit_on_the_way_is_kept_to_and_a_tiny_one_is_given_up_on():
    size = RequestSize(1000 * MB)
    assert size.refused(2 * MB)
    size.sent(500 * MB)
    assert size.current == MB
    assert [size.refused(size.current) for _ in range(5)] == [True, True, True, True, False]


async def test_a_long_hole_leaves_the_event_loop_its_turns():
    async def one_record():
        yield tus.RECORD.pack(1 << 30, 0)

    other = asyncio.create_task(asyncio.Event().wait())
    other.cancel()
    assert [other.done() async for _ in with_zeros(one_record())][1]
