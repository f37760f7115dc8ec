"""The bytes that pass between an executor, its `scalebox` command and its workers.

`src/commands/executor/frames.rs` is the other side, and describes them.
"""

import struct
from collections.abc import Iterable

HEADER = struct.Struct("<BQI")
LENGTH = struct.Struct("<I")

# The kinds of frames to the command, and from it.
CALL, WITHDRAW, FIND_STARTED, ASK_ECHO, FINISH, ABORT = range(6)
OPENED, ANSWER, EARLIER_ANSWER, CANCELLED, CRASHED, TIMED_OUT, NOTE, BROKEN, ECHO, REPLY = range(10)
# The first byte of a worker's answer.
RETURNED, RAISED, LACKS_BLOB, INITIALIZER_RAISED, CANNOT_UNPICKLE = range(5)
# It gives workers the driver's key for the proxies of a `multiprocessing.Manager`. No listing shows a variable.
MANAGER_KEY_VARIABLE = "SCALEBOX_MANAGER_KEY"


def frame(kind: int, number: int = 0, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, number, len(payload)) + payload


def join_items(items: Iterable[bytes]) -> bytes:
    return b"".join([LENGTH.pack(len(item)) + item for item in items])


def split_items(data: bytes) -> list[bytes]:
    items, end, length_at = [], 0, LENGTH.unpack_from
    while end < len(data):
        start = end + LENGTH.size
        end = start + length_at(data, end)[0]
        items.append(data[start:end])
    return items
