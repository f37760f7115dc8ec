"""An executor's worker: a resident script whose tasks are pickled calls."""

import binascii
import json
import multiprocessing
import os
import pickle
import struct
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from scalebox import _frames, _pickling
from scalebox._blobs import Directory, MissingBlob
from scalebox._frames import INITIALIZER_RAISED, LACKS_BLOB, RAISED, RETURNED, join_items, split_items
from scalebox._log import write_all
from scalebox._pickling import ToDriver, cannot_pickle, check_size, is_small, pack, to_parts, unpack
from scalebox._resident import take_channels

KEPT_FUNCTIONS = 16
# Past either, a task's further calls go back to the driver, which has taken them for quick ones.
TASK_SECONDS, TASK_BYTES = 0.05, 4 << 20
LOADING, LOADED = b'{"loading":true}\n', b'{"loading":false}\n'
# Nothing can have changed such a value in place.
UNCHANGING = (type(None), int, float, complex, str, bytes, type, FunctionType, ModuleType)


def rebuild_exception(kind: type[BaseException], arguments: tuple[Any, ...], fields: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(fields)
    return error


def _round_trip(value: object) -> Any:
    data, *buffers = to_parts(value, _pickling.ToWorker)
    return pickle.loads(data, buffers=buffers)


def _or_its_repr(value: object) -> object:
    try:
        _round_trip(value)
    except Exception:  # noqa: BLE001 - whatever the value's own methods raise
        return repr(value)
    return value


class NotLoaded(Exception):
    """The worker cannot unpickle a function or its arguments."""


class _Portable:
    """Pickle calls an exception's class with its `args`, which fails or garbles the message for many classes."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {name: _or_its_repr(value) for name, value in vars(self.error).items()}
        return rebuild_exception, (type(self.error), tuple(map(_or_its_repr, self.error.args)), fields)


class Worker:
    def __init__(self, blob_dir: str, *, is_timed: bool) -> None:
        self.questions, self.answers = take_channels()
        self.directory = Directory(blob_dir)
        self.is_timed = is_timed
        self.functions: dict[bytes, Callable[..., object]] = {}
        # What the initializer has left in the driver's `__main__`. None until it has run.
        self.initialized: dict[str, Any] | None = None
        self.initializer_failure = b""
        self.new_globals = _pickling.new_main_globals = []

    def serve(self) -> None:
        decode = json.JSONDecoder().raw_decode
        for line in self.questions:
            task = decode(line)[0]
            code, result = self.run_task(split_items(binascii.a2b_base64(task["body"].rpartition(" ")[2])))
            for stream in (sys.stdout, sys.stderr):
                with suppress(ValueError, AttributeError):  # A function may have closed or replaced it.
                    stream.flush()
            text = binascii.b2a_base64(result, newline=False)
            write_all(self.answers, b'{"id":%d,"code":%d,"result":"%b"}\n' % (task["id"], code, text))

    def run_task(self, items: list[bytes]) -> tuple[int, bytes]:
        if self.is_timed:
            write_all(self.answers, LOADING)
        try:
            function = self.load_function(items[0])
        except BaseException as error:  # noqa: BLE001 - it is the call's answer
            answer = self.initializer_failure or self.failure(error)
            return 1, join_items([struct.pack("<Q", 1 << 32), items[1], answer])
        code, size, started = 0, 0, time.monotonic()
        answers: list[bytes] = []
        for key, arguments in zip(items[1::2], items[2::2], strict=True):
            answer = self.call(function, arguments)
            answers += (key, answer)
            code |= answer[0] != RETURNED
            size += len(answer)
            if size > TASK_BYTES or time.monotonic() - started > TASK_SECONDS:
                break
        return code, join_items([struct.pack("<Q", int((time.monotonic() - started) * 1e6)), *answers])

    def load_function(self, header: bytes) -> Callable[..., object]:
        digest, initializer, packed = split_items(header)
        if self.initialized is None:
            self.initialize(initializer)
        function = self.functions.pop(digest) if digest in self.functions else self.load(packed, "the function")
        self.functions[digest] = function
        if len(self.functions) > KEPT_FUNCTIONS:
            del self.functions[next(iter(self.functions))]
        return function

    def initialize(self, packed: bytes) -> None:
        """Each pickle has a copy of the globals that it needs, so what the initializer sets is put into every copy."""
        if self.initializer_failure:
            raise RuntimeError("the initializer has failed")
        self.new_globals.clear()
        try:
            initializer, arguments = unpack(packed, self.directory)
            shared = self.new_globals[0] if self.new_globals else {}
            before = dict(shared)
            if initializer is not None:
                initializer(*arguments)
        except MissingBlob:
            raise
        except BaseException as error:
            self.initializer_failure = self.failure(error, INITIALIZER_RAISED)
            raise
        self.initialized = {
            name: value
            for name, value in shared.items()
            if name not in before or before[name] is not value or not isinstance(value, UNCHANGING)
        }

    def load(self, packed: bytes, what: str) -> Any:
        try:
            value = unpack(packed, self.directory)
        except MissingBlob:
            raise
        except BaseException as error:
            raise NotLoaded(f"{what} cannot be unpickled in the worker: {error!r}") from error
        while self.new_globals:
            self.new_globals.pop().update(self.initialized or {})
        return value

    def call(self, function: Callable[..., object], packed: bytes) -> bytes:
        try:
            arguments, keywords = self.load(packed, "an argument")
            if self.is_timed:
                write_all(self.answers, LOADED)
            return b"%c%b" % (RETURNED, self.pack(function(*arguments, **keywords), "the result"))
        except BaseException as error:  # noqa: BLE001 - it is the call's answer
            return self.failure(error)

    def pack(self, value: object, what: str) -> bytes:
        try:
            parts = to_parts(value, ToDriver)
        except Exception as error:
            raise cannot_pickle(what, value, error) from error
        if is_small(parts):
            return bytes(parts[0])
        check_size(parts, what)
        references = [(self.directory.new_path(), len(part)) for part in parts]
        for (path, _), part in zip(references, parts, strict=True):
            self.directory.write(path, memoryview(part))
        return pack(references)

    def failure(self, error: BaseException, kind: int = RAISED) -> bytes:
        """The traceback travels beside the exception, so that it arrives even if the exception cannot be loaded."""
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames)).encode(errors="backslashreplace")
        write_all(2, text)
        if isinstance(error, NotLoaded):
            kind, error = _frames.CANNOT_UNPICKLE, Exception(str(error))
        travelling: object = _Portable(error)
        with suppress(Exception):
            if str(_round_trip(error)) == str(error):
                travelling = error
        try:
            packed = self.pack(travelling, "the exception")
        except Exception as refusal:  # noqa: BLE001 - the call must get some answer
            packed = pickle.dumps(pickle.PicklingError(str(refusal)))
        kind = LACKS_BLOB if isinstance(error, MissingBlob) else kind
        return b"%c%b" % (kind, join_items([packed, text[-_pickling.INLINE_BYTES :]]))


def main(is_timed: bool) -> None:
    worker = Worker(sys.argv[-1], is_timed=is_timed)
    del sys.argv[1:]
    multiprocessing.current_process().authkey = bytes.fromhex(os.environ.pop(_frames.MANAGER_KEY_VARIABLE, ""))
    worker.serve()
