"""`Executor`: the interface of `concurrent.futures` on an app that needs no file."""

import concurrent.futures
import json
import math
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Integral, Real
from queue import Empty, SimpleQueue
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from scalebox._blobs import Blob
from scalebox._fingerprint import Fingerprints
from scalebox._frames import CALL, HEADER, LENGTH
from scalebox._functions import Functions, Use
from scalebox._pickling import Parts, ToWorker, cannot_pickle, check_size, is_small, pack_for_worker, to_parts
from scalebox._session import CANCELLED, RAISED, RETURNED, Call, Outcome, Session

P = ParamSpec("P")
T = TypeVar("T")

# The first line keeps the interpreter's imports out of the first call's timeout.
WORKER = """\
import os; os.write(3, b'{"loading":true}\\n')
import json, sys; sys.path[:], is_timed = json.loads(sys.argv[1])
from scalebox._worker import main; main(is_timed)"""
# While `map` reads its input, it sends the calls that have gathered this often.
SEND_SECONDS = 0.002


class Future(concurrent.futures.Future[T]):
    """Only the server knows whether a call has started, so `cancel` and `running` ask it."""

    def __init__(self, session: Session, number: int) -> None:
        super().__init__()
        self._session, self._number = session, number

    def cancel(self) -> bool:
        if not self.done() and self._session.withdraw([self._number]):
            return super().cancel()
        return self.cancelled()

    def running(self) -> bool:
        return not self.done() and self._session.has_started(self._number) and not self.done()

    def _take(self, outcome: Outcome) -> None:
        _, how, value = outcome
        if how == RETURNED:
            self.set_result(value)
        elif how == RAISED:
            self.set_exception(value)
        else:
            super().cancel()
            self.set_running_or_notify_cancel()


def _check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be greater than {least - 1}, not {value}")


def _amount(name: str, value: object, *, may_be_zero: bool = False) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (math.isfinite(value) and float(value) >= (0 if may_be_zero else 0.0001) and float(value) <= 1e9):
        raise ValueError(f"{name} must be from {0 if may_be_zero else 0.0001} to a billion, not {value}")
    return float(value)


def _check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {value!r}")
    if not value or not value.isprintable():
        raise ValueError(f"{name} must be printable text that is not empty, not {value!r}")


def _pickle_arguments(name: str, arguments: tuple[Any, ...], keywords: Mapping[str, Any], pickler: type) -> Parts:
    """The errors name the argument that is at fault."""
    try:
        parts = to_parts((arguments, keywords), pickler)
        if not is_small(parts):
            check_size(parts, f"the set of arguments of {name}")
        return parts
    except Exception:
        for label, value in (*enumerate(arguments, 1), *keywords.items()):
            what = f"argument {label} of {name}"
            try:
                parts = to_parts(value, pickler)
            except Exception as error:
                raise cannot_pickle(what, value, error) from error
            check_size(parts, what)
        raise


class Executor(concurrent.futures.Executor):
    """Runs calls in worker processes that scalebox places, on this machine or on a cluster.

    `max_workers` is the most calls at once; by default there is a worker for each free CPU. `initializer(*initargs)`
    runs once in each worker. `cpu`, `mem_gb` and `gpu` are what one worker claims. A call that fails runs up to
    `retries` more times, and one that takes over `timeout` seconds fails. With a `name`, results are kept, and a later
    executor of that name gives them again for the same calls.
    """

    _argument_pickler: type = ToWorker

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        cpu: float | None = None,
        mem_gb: float | None = None,
        gpu: float | None = None,
        retries: int | None = None,
        timeout: float | None = None,
        cluster: str | None = None,
        name: str | None = None,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        initargs = tuple(initargs)
        settings: dict[str, object] = {}
        for option, count, least in (("max_workers", max_workers, 1), ("retries", retries, 0)):
            if count is not None:
                _check_count(option, count, least)
                settings[option] = min(int(count), 1 << 31)
        for option, text in (("cluster", cluster), ("name", name)):
            if text is not None:
                _check_text(option, text)
                settings[option] = text
        amounts = {"cpu": cpu, "mem_gb": mem_gb, "gpu": gpu}
        settings["resources"] = {
            key: _amount(key, amount, may_be_zero=key == "gpu") for key, amount in amounts.items() if amount is not None
        }
        settings["timeout"] = None if timeout is None else _amount("timeout", timeout)
        # This package may have been found by other means than the path.
        path = [*(entry for entry in sys.path if isinstance(entry, str)), os.path.dirname(os.path.dirname(__file__))]
        optimized = ["-" + "O" * sys.flags.optimize] if sys.flags.optimize else []
        settings["worker"] = [sys.executable, *optimized, "-c", WORKER, json.dumps([path, timeout is not None])]

        self._session = Session(settings)
        weakref.finalize(self, self._session.close).atexit = False
        try:
            self._functions = Functions(self._session.blobs, initializer, initargs)
            self._initializer_print = None if name is None else Fingerprints().of((initializer, initargs))
        except BaseException:
            self.shutdown()
            raise
        # Dask reads this attribute of the standard pools.
        self._max_workers = self._session.workers

    @property
    def app_id(self) -> int:
        """For commands such as `scalebox explain --app-id`."""
        return self._session.app

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[T]:
        session = self._session
        session.check_is_open()
        number = next(session.numbers)
        future: Future[T] = Future(session, number)
        try:
            use = self._functions.for_submit(fn)
            prints = None if self._initializer_print is None else Fingerprints()
            call = self._call(future._take, number, use, args, kwargs, prints)
        except Exception as error:  # noqa: BLE001 - a call that cannot be sent fails its own future
            future.set_exception(error)
        else:
            session.add({number: call})
        return future

    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        batch: int | None = None,
    ) -> Iterator[Any]:
        """Gives one result for each input, in order.

        With `batch`, the function gets lists of up to so many inputs, and returns a result for each of them.
        `chunksize` does nothing, since quick calls are sent together anyway.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        _check_count("chunksize", chunksize, 1)
        self._session.check_is_open()
        inputs: Iterable[tuple[Any, ...]] = zip(*iterables, strict=False)
        sizes: list[int] = []
        if batch is not None:
            _check_count("batch", batch, 1)
            inputs = _in_batches(iter(inputs), batch, sizes)
        outcomes: SimpleQueue[Outcome] = SimpleQueue()
        numbers: list[int] = []
        try:
            self._add_all(fn, inputs, outcomes.put, numbers)
        except BaseException:
            self._session.withdraw_soon(numbers)
            raise
        results = _in_order(self._session, numbers, outcomes, deadline)
        return results if batch is None else _flattened(results, sizes)

    def _add_all(
        self, fn: object, inputs: Iterable[tuple[Any, ...]], take: Callable[[Outcome], None], numbers: list[int]
    ) -> None:
        session, use, send_at = self._session, None, 0.0
        prints = None if self._initializer_print is None else Fingerprints()
        calls: dict[int, Call] = {}
        for arguments in inputs:
            number = next(session.numbers)
            numbers.append(number)
            try:
                use = use or self._functions.for_map(fn)
                calls[number] = self._call(take, number, use, arguments, {}, prints)
            except Exception as error:  # noqa: BLE001 - it is raised in this input's turn, and so ends the results
                take((number, RAISED, error))
                break
            if time.monotonic() >= send_at:
                session.add(calls)
                calls, send_at = {}, time.monotonic() + SEND_SECONDS
        session.add(calls)

    def _call(
        self,
        take: Callable[[Outcome], None],
        number: int,
        use: Use,
        arguments: tuple[Any, ...],
        keywords: Mapping[str, Any],
        prints: Fingerprints | None,
    ) -> Call:
        function, digest = use.pickled, b""
        parts = _pickle_arguments(function.name, arguments, keywords, self._argument_pickler)
        if prints is not None:
            function.fingerprint = function.fingerprint or prints.of((self._initializer_print, use.function))
            digest = prints.of((function.fingerprint, arguments, keywords))
        packed, own_blobs = pack_for_worker(parts, self._session.blobs)
        blobs: Sequence[Blob] = (*own_blobs, *function.blobs, *self._functions.initializer_blobs)
        payload = b"".join((function.items, LENGTH.pack(len(digest)), digest, LENGTH.pack(len(packed)), packed))
        return take, HEADER.pack(CALL, number, len(payload)) + payload, blobs, use

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Once every call has ended, the workers exit, and the app is deleted unless the executor has a name."""
        self._session.close()
        if cancel_futures:
            self._session.withdraw()
        if wait:
            self._session.join()

    def terminate_workers(self) -> None:
        """Shuts down at once. Calls that run are stopped, and every unfinished future fails."""
        self._session.abort("the executor's workers have been terminated")

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._session.abort("Ctrl-C has stopped the executor")
        self.shutdown()


def _in_batches(rows: Iterator[tuple[Any, ...]], most: int, sizes: list[int]) -> Iterator[tuple[list[Any], ...]]:
    while batch := list(islice(rows, most)):
        sizes.append(len(batch))
        yield tuple(map(list, zip(*batch, strict=True)))


def _flattened(results: Iterator[Any], sizes: list[int]) -> Iterator[Any]:
    for size, result in zip(sizes, results, strict=True):
        is_sequence = hasattr(result, "__len__") and not isinstance(result, str | bytes | Mapping | set | frozenset)
        if not is_sequence or len(result) != size:
            given = f"{len(result)} results" if is_sequence else f"a value of type {type(result).__name__}"
            raise ValueError(f"with batch=, the function must return one result for each of {size} inputs, not {given}")
        yield from result


def _in_order(
    session: Session, numbers: list[int], outcomes: SimpleQueue[Outcome], deadline: float | None
) -> Iterator[Any]:
    """As with the standard pools, calls that have not started are cancelled once nobody will read their results."""
    early: dict[int, Outcome] = {}
    try:
        for number in numbers:
            while number not in early:
                try:
                    outcome = outcomes.get(timeout=None if deadline is None else max(0, deadline - time.monotonic()))
                except Empty:
                    raise concurrent.futures.TimeoutError from None
                early[outcome[0]] = outcome
                del outcome
            how = early[number][1]
            if how == CANCELLED:
                raise concurrent.futures.CancelledError
            if how == RAISED:
                raise early.pop(number)[2]
            yield early.pop(number)[2]
    finally:
        session.withdraw_soon(numbers)
