from datetime import UTC, datetime

import pytest

from cdi_async.protocol.outcomes import Progress
from cdi_async.transfer.worker_log import Attempt, last_attempt

MOVED = b'2026-01-02T03:04:05.123456789Z {"progress": 25, "doneBytes": 1}'
FAILED = b'2026-01-02T04:04:06+01:00 {"level": "warning", "message": "The upload failed: It is a web page."}'
OTHERS = (
    b'2026-01-02T03:04:07Z {"message": "Listening"}',
    b'2026-01-02T03:04:07Z {"message": "The upload fai',
    b"2026-01-02T03:04:07Z \xff",
    b"\xff unable to retrieve container logs",
)
MOVING = Attempt(datetime(2026, 1, 2, 3, 4, 5, 123456, UTC), Progress(progress=25, done_bytes=1))
REFUSED = Attempt(datetime(2026, 1, 2, 3, 4, 6, 0, UTC), failure="The upload failed: It is a web page.")
LOGS = {
    "nothing was sent": (OTHERS, None),
    "an upload is under way": ((MOVED, *OTHERS), MOVING),
    "it has failed": ((MOVED, FAILED, *OTHERS), REFUSED),
    "another has begun since": ((FAILED, MOVED), MOVING),
}


@pytest.mark.parametrize(("lines", "attempt"), LOGS.values(), ids=LOGS)
def test_the_last_word_on_a_transfer_counts(lines, attempt):
    assert last_attempt(b"\n".join(lines)) == attempt
