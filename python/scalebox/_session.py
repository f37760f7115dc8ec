"""An executor's connection: its `scalebox executor serve` command, and the calls that have no answer yet."""

import atexit
import itertools
import json
import logging
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any

from scalebox import _frames
from scalebox._blobs import Blob, Directory, DriversBlobs, MissingBlob
from scalebox._command import Error, command
from scalebox._frames import HEADER, frame, split_items
from scalebox._interrupt import has_ended_the_program
from scalebox._pickling import references_in, unpack

READ_BYTES = 64 << 10
MOST_RESENDS = 3
# With more unanswered calls than this, new ones are sent together.
PROMPT_CALLS = 64

# How a call has ended.
RETURNED, RAISED, CANCELLED = range(3)

Outcome = tuple[int, int, Any]
"""The call's number, how it has ended, and its value or exception."""

Call = tuple[Callable[[Outcome], None], bytes, Sequence[Blob], object]
"""Who takes the outcome, the call's frame, the blobs that a worker needs for it, and its use of its function."""


class WorkerCrashed(Error, BrokenProcessPool):
    """A worker ended in the middle of a call. Unlike with the standard pool, all other calls go on."""


class CannotUnpickle(pickle.UnpicklingError, BrokenProcessPool):
    """It fails only its own call, and is caught by a program that expects the standard pool to break."""


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in a worker. Its text is the traceback there."""


_open: set["Session"] = set()


class Session:
    def __init__(self, settings: Mapping[str, object]) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                # Ctrl-C must not reach the command, which stops the calls when the driver tells it to.
                words = command("executor", "serve", json.dumps(settings))
                variables = os.environ | {_frames.MANAGER_KEY_VARIABLE: multiprocessing.current_process().authkey.hex()}
                self._process = subprocess.Popen(
                    words, stdin=theirs.fileno(), stdout=subprocess.PIPE, env=variables, start_new_session=True
                )
            except OSError as error:
                self._socket.close()
                raise Error(f"cannot run scalebox: {error}") from error
        self._batches = self._read_batches()
        try:
            kind, _, payload = next(self._batches, [(_frames.BROKEN, 0, b"the scalebox command has ended")])[0]
            if kind != _frames.OPENED:
                raise Error(payload.decode())
        except BaseException:
            self._close_command()
            raise
        opened = json.loads(payload)
        sys.stderr.writelines(f"scalebox: warning: {warning}\n" for warning in opened["warnings"])
        self.app: int = opened["id"]
        self.workers: int = opened["workers"]
        self.blobs = DriversBlobs(Directory(opened["blob_dir"], self.app))
        self.numbers = itertools.count(1)
        self.broken: str | None = None
        self._cause: BaseException | None = None
        self._keeps_results = settings.get("name") is not None
        self._calls: dict[int, Call] = {}
        self._resends: dict[int, int] = {}
        self._is_closing = False
        self._unsent: list[bytes] = []
        self._awaits_echo = False
        # Reentrant, since the garbage collector may end a map or an executor at any point.
        self._sending, self._asking = threading.RLock(), threading.Lock()
        self._replies = self._socket.makefile("rb")
        self._thread = threading.Thread(target=self._listen, name=f"scalebox-executor-{self.app}", daemon=True)
        _open.add(self)
        self._thread.start()

    def check_is_open(self) -> None:
        if self.broken is not None:
            raise self._broken_error()
        if self._is_closing:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def add(self, calls: Mapping[int, Call]) -> None:
        """A write costs more than a quick call, so in a flood the calls gather until the last write has been echoed."""
        with self._sending:
            self.check_is_open()
            self._calls.update(calls)
            self._unsent += [call[1] for call in calls.values()]
            if not self._awaits_echo:
                self._awaits_echo = len(self._calls) > PROMPT_CALLS
                self._send(frame(_frames.ASK_ECHO) if self._awaits_echo else b"")

    def withdraw(self, numbers: Iterable[int] | None = None) -> bool:
        """Cancels those of the calls, or of all, that have not started. Says whether there were any."""
        withdrawn = self._ask(_frames.WITHDRAW, list(self._calls) if numbers is None else numbers)
        for number in withdrawn:
            self._end(number, CANCELLED, None)
        return bool(withdrawn)

    def withdraw_soon(self, numbers: Iterable[int]) -> None:
        if unanswered := array("Q", filter(self._calls.__contains__, numbers)):
            self._send(frame(_frames.WITHDRAW, 0, unanswered.tobytes()))

    def has_started(self, number: int) -> bool:
        return bool(self._ask(_frames.FIND_STARTED, [number]))

    def close(self) -> None:
        """The session ends once every call has its answer."""
        with self._sending:
            self._is_closing = True
            # Only the listener knows when the last answer has been taken, and the echo wakes it.
            self._send(frame(_frames.ASK_ECHO))

    def abort(self, why: str, cause: BaseException | None = None) -> None:
        with self._sending:
            if self.broken is None:
                self.broken, self._cause = why, cause
            self._send(frame(_frames.ABORT))

    def join(self) -> None:
        """Ctrl-C stops the calls."""
        if threading.current_thread() is not self._thread:
            try:
                self._thread.join()
            except KeyboardInterrupt:
                self.abort("Ctrl-C has stopped the executor")
                raise

    def disown(self) -> None:
        """In a forked child, whose copy of the socket would hide the driver's death from the command."""
        self.broken = "an executor cannot be used after a fork; make a new one"
        self._sending, self._asking = threading.RLock(), threading.Lock()
        if (descriptor := self._socket.detach()) >= 0:
            os.close(descriptor)

    def _send(self, frames: bytes) -> None:
        """The calls that have gathered go first."""
        with self._sending:
            try:
                unsent, self._unsent = self._unsent, []
                self._socket.sendall(b"".join([*unsent, frames]))
            except OSError:
                pass  # The command has ended, and the listener fails the calls.
            except BaseException:
                # Half of a frame may have gone, so nothing more can follow it.
                self.broken = self.broken or "the executor was interrupted while it sent a call"
                self._socket.shutdown(socket.SHUT_WR)
                raise

    def _ask(self, kind: int, numbers: Iterable[int]) -> Sequence[int]:
        with self._asking, suppress(OSError, ValueError):
            question = next(self.numbers)
            self._send(frame(kind, question, array("Q", numbers).tobytes()))
            while self.broken is None and len(header := self._replies.read(HEADER.size)) == HEADER.size:
                _, number, length = HEADER.unpack(header)
                reply = self._replies.read(length)
                if number == question:
                    return array("Q", reply)
        return ()

    def _read_batches(self) -> Iterator[list[tuple[int, int, bytes]]]:
        assert self._process.stdout is not None
        data, header_at = b"", HEADER.unpack_from
        while more := os.read(self._process.stdout.fileno(), READ_BYTES):
            data += more
            frames, start = [], 0
            while start + HEADER.size <= len(data):
                kind, number, length = header_at(data, start)
                end = start + HEADER.size + length
                if end > len(data):
                    break
                frames.append((kind, number, data[start + HEADER.size : end]))
                start = end
            data = data[start:]
            if frames and frames[0][0] == _frames.OPENED:
                yield [frames.pop(0)]
            if frames:
                yield frames

    def _listen(self) -> None:
        why = "the executor's scalebox command has ended"
        try:
            for frames in self._batches:
                for kind, number, payload in frames:
                    if kind == _frames.ANSWER:
                        self._take_answer(number, payload, self.blobs.directory)
                    elif kind == _frames.BROKEN:
                        why = payload.decode()
                    else:
                        self._take_other(kind, number, payload)
                if self._is_closing and not self._calls:
                    self.blobs.delete_all()
                    self._send(frame(_frames.FINISH))
        finally:
            with self._sending:
                if self.broken is None and (self._calls or not self._is_closing):
                    self.broken = why
            self.blobs.delete_all()
            for number in list(self._calls):
                self._end(number, RAISED, self._broken_error())
            self._close_command()
            with self._asking:
                self._replies.close()
            _open.discard(self)

    def _close_command(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        assert self._process.stdout is not None
        self._process.stdout.close()
        self._process.wait()

    def _take_other(self, kind: int, number: int, payload: bytes) -> None:
        if kind == _frames.EARLIER_ANSWER:
            app, answer = split_items(payload)
            self._take_answer(number, answer, Directory("", int(app)))
        elif kind == _frames.CANCELLED:
            self._end(number, CANCELLED, None)
        elif kind in (_frames.CRASHED, _frames.TIMED_OUT):
            self._end(number, RAISED, (WorkerCrashed if kind == _frames.CRASHED else TimeoutError)(payload.decode()))
        elif kind == _frames.ECHO:
            with self._sending:
                self._awaits_echo = False
                self._send(b"")
        elif kind == _frames.NOTE:
            sys.stderr.write(f"scalebox: {payload.decode()}\n")

    def _take_answer(self, number: int, answer: bytes, directory: Directory) -> None:
        kind = answer[0]
        packed, text = (answer[1:], b"") if kind == _frames.RETURNED else split_items(answer[1:])
        try:
            value = unpack(packed, directory)
        except MissingBlob as error:
            kind, value = _frames.LACKS_BLOB, error
        except BaseException as error:  # noqa: BLE001 - whatever the value's own methods raise
            what = "result" if kind == _frames.RETURNED else "exception"
            kind, value = kind or _frames.RAISED, CannotUnpickle(f"the {what} cannot be unpickled: {error!r}")
            value.__cause__ = error
        if kind == _frames.CANNOT_UNPICKLE:
            value = CannotUnpickle(*value.args)
        if kind != _frames.RETURNED or not self._keeps_results:
            for path, _ in references_in(packed):
                directory.delete(path)
        if kind == _frames.RETURNED:
            return self._end(number, RETURNED, value)
        if text:
            value.__cause__ = RemoteTraceback(f'\n"""\n{text.decode(errors="replace")}"""')
        if kind == _frames.INITIALIZER_RAISED:
            if self.broken is None:
                logging.getLogger("concurrent.futures").critical("Exception in initializer:", exc_info=value)
            self.abort(f"the initializer has raised {value!r}, so the executor cannot be used", value)
        elif kind != _frames.LACKS_BLOB or not self._resend(number):
            self._end(number, RAISED, value)

    def _resend(self, number: int) -> bool:
        """For a call whose arguments or result the server has lost. Says whether it could."""
        self._resends[number] = self._resends.get(number, 0) + 1
        call = self._calls.get(number)
        if call is None or self._resends[number] > MOST_RESENDS:
            return False
        try:
            for blob in call[2]:
                blob.send_again()
        except Error:
            return False
        self._send(call[1])
        return True

    def _end(self, number: int, how: int, value: object) -> None:
        # The call's blobs are gone before anyone hears of its end.
        take = self._calls.pop(number, (None,))[0]
        if take is not None:
            take((number, how, value))

    def _broken_error(self) -> BrokenExecutor:
        error = BrokenProcessPool(self.broken)
        error.__cause__ = self._cause
        return error


@atexit.register
def _end_all() -> None:
    """As with the standard pools, a program waits for its calls before it exits."""
    for session in list(_open):
        if has_ended_the_program():
            session.abort("Ctrl-C has stopped the executor")
        session.close()
        session.join()


def _disown_all() -> None:
    while _open:
        _open.pop().disown()


os.register_at_fork(after_in_child=_disown_all)
