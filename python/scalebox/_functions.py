"""Pickling a function as rarely as is safe, and sending it once.

A function from `__main__`, a lambda or a closure is pickled with the variables that it uses, and those may change
between two calls of `submit`.
"""

import hashlib
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from operator import is_
from threading import Lock
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

from scalebox._blobs import Blob, DriversBlobs
from scalebox._frames import join_items
from scalebox._pickling import Parts, ToWorker, cannot_pickle, check_size, is_small, pack_for_worker, to_parts

KEPT_FUNCTIONS = 16
# A function this small is no larger than the reference to a blob would be.
TINY_BYTES = 256
# A function this small travels in the task of its first call, since most lambdas get no second.
SMALL_BYTES = 8 << 10
NAME_CHARACTERS = 100
ATOMS = (type(None), bool, int, float, complex, str, bytes, range, CodeType, ModuleType)


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that the code, or code within it, may use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def is_importable(value: Any) -> bool:
    found: Any = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    for word in value.__qualname__.split("."):
        found = getattr(found, word, None)
    return found is value


def closure_of(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            values.append(None)
    return values


def _variables(function: FunctionType, names: tuple[str, ...]) -> list[Any]:
    values = [function.__code__, function.__defaults__, *map(function.__globals__.get, names)]
    if function.__closure__ or function.__kwdefaults__ or function.__dict__:
        values += (*closure_of(function), *(function.__kwdefaults__ or {}).values(), *function.__dict__.values())
    return values


class _Captures:
    """The variables that are pickled with a callable."""

    def __init__(self, function: object) -> None:
        self.readers: dict[int, Callable[[], list[Any]]] = {}
        self.are_immutable = True
        self._visit(function)
        if not isinstance(function, FunctionType):
            owner = function.__self__ if isinstance(function, MethodType) else function
            if isinstance(fields := getattr(owner, "__dict__", None), dict):
                self.readers[id(fields)] = lambda: list(fields.values())
        self.values = [reader() for reader in self.readers.values()]

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is tuple or kind is frozenset:
            for item in value:
                self._visit(item)
        elif kind in ATOMS or (isinstance(value, FunctionType | BuiltinFunctionType | type) and is_importable(value)):
            pass
        elif kind is not FunctionType:
            self.are_immutable = False
        elif id(value) not in self.readers:
            reader = self.readers[id(value)] = partial(_variables, value, tuple(set(names_in(value.__code__))))
            self._visit(tuple(reader()))

    def are_the_same_objects(self) -> bool:
        for reader, values in zip(self.readers.values(), self.values, strict=True):
            if len(now := reader()) != len(values) or not all(map(is_, now, values)):
                return False
        return True


class Pickled:
    """One version of a function, as its calls carry it."""

    def __init__(self, name: str, digest: bytes, parts: Parts) -> None:
        self.name, self.digest, self.parts = name, digest, parts
        self.items = b""
        self.blobs: list[Blob] = []
        self.is_settled = False
        self.fingerprint = b""


class Use:
    """Each unfinished call of a function holds one of these."""

    def __init__(self, function: object, pickled: Pickled) -> None:
        self.function, self.pickled = function, pickled
        self.captures = _Captures(function)


def name_of(function: Any) -> str:
    function = function.func if isinstance(function, partial) else function
    name = str(getattr(function, "__name__", type(function).__name__))
    return "".join(filter(str.isprintable, name[:NAME_CHARACTERS]))


def _pickle(value: object, what: str) -> Parts:
    try:
        parts = to_parts(value, ToWorker)
    except Exception as error:
        raise cannot_pickle(what, value, error) from error
    check_size(parts, what)
    return parts


class Functions:
    def __init__(self, blobs: DriversBlobs, initializer: object, initargs: tuple[Any, ...]) -> None:
        self._blobs = blobs
        parts = _pickle((initializer, initargs), "the initializer with its arguments")
        self._initializer, self.initializer_blobs = pack_for_worker(parts, blobs, TINY_BYTES)
        self._lock = Lock()
        self._uses: WeakValueDictionary[object, Use] = WeakValueDictionary()
        self._immutable: deque[Use] = deque(maxlen=KEPT_FUNCTIONS)
        self._by_digest: OrderedDict[bytes, Pickled] = OrderedDict()

    def for_submit(self, function: object) -> Use:
        """Changes in place are not looked for in a large function while earlier calls of it are unfinished."""
        key = (id(function.__self__), id(function.__func__)) if isinstance(function, MethodType) else id(function)
        use = self._uses.get(key)
        if use is None or not use.captures.are_the_same_objects():
            use = Use(function, self._find(function))
            if use.captures.are_immutable:
                self._immutable.append(use)
            if use.captures.are_immutable or not is_small(use.pickled.parts):
                self._uses[key] = use
            else:
                self._uses.pop(key, None)
        if not use.pickled.is_settled:
            self._prepare(use.pickled, TINY_BYTES if use.pickled.items else SMALL_BYTES)
        return use

    def for_map(self, function: object) -> Use:
        use = Use(function, self._find(function))
        if not use.pickled.is_settled:
            self._prepare(use.pickled, TINY_BYTES)
        return use

    def _find(self, function: object) -> Pickled:
        name = name_of(function)
        parts = _pickle(function, f"the function {name}")
        digest = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()[:16]
        with self._lock:
            pickled = self._by_digest.setdefault(digest, Pickled(name, digest, parts))
            self._by_digest.move_to_end(digest)
            if len(self._by_digest) > KEPT_FUNCTIONS:
                self._by_digest.popitem(last=False)
        return pickled

    def _prepare(self, pickled: Pickled, inline_bytes: int) -> None:
        packed, blobs = pack_for_worker(pickled.parts, self._blobs, inline_bytes)
        pickled.blobs += blobs
        pickled.items = join_items([pickled.name.encode(), join_items([pickled.digest, self._initializer, packed])])
        pickled.is_settled = bool(blobs) or len(packed) <= TINY_BYTES
