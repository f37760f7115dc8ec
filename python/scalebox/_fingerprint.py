"""What makes two calls the same for a named executor: a digest that is equal in every run of an unchanged program.

A pickle would not do. It gives only the name of an imported function, orders a set by chance, holds line numbers, and
has a random id for each class of `__main__`.
"""

import hashlib
import sys
import sysconfig
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from scalebox._functions import closure_of, is_importable, names_in

DIGEST_BYTES = 16
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
PLAIN = frozenset((type(None), bool, int, float, str, bytes, tuple, list, dict))
# Python keeps these in a class for itself, and they change while nothing else does.
BOOKKEEPING = frozenset(
    ("__dict__", "__doc__", "__firstlineno__", "__module__", "__slotnames__", "__weakref__", "_abc_impl")
)


def _is_users(module_name: object) -> bool:
    """Whether the module is the user's own, and no installed library."""
    if module_name == "__main__" or module_name not in sys.modules:
        return True
    path = getattr(sys.modules[str(module_name)], "__file__", None) or STANDARD_LIBRARY
    return not (path.startswith(STANDARD_LIBRARY) or "/site-packages/" in path or "/dist-packages/" in path)


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.write = self.hash.update


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: _Digest, owner: "Fingerprints") -> None:
        super().__init__(file, 5)
        self.owner = owner

    def persistent_id(self, value: Any) -> object:
        return None if type(value) in PLAIN else self.owner.stand_in(value)


class Fingerprints:
    """It remembers functions and classes, so use one only while those cannot change."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, bytes]] = {}

    def of(self, value: object) -> bytes:
        digest = _Digest()
        _Pickler(digest, self).dump(value)
        return digest.hash.digest()[:DIGEST_BYTES]

    def stand_in(self, value: Any) -> bytes | None:
        """None for a value whose pickle will do."""
        if isinstance(value, set | frozenset):
            return self.of([type(value).__name__, *sorted(map(self.of, value))])
        if isinstance(value, CodeType):
            shape = (value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames, value.co_freevars)
            return self.of(
                (value.co_code, value.co_consts, value.co_names, getattr(value, "co_exceptiontable", 0), shape)
            )
        if isinstance(value, type):
            is_described = _is_users(value.__module__) or not is_importable(value)
        else:
            is_described = isinstance(value, FunctionType) or (callable(value) and hasattr(value, "__wrapped__"))
        return self._described(value) if is_described else None

    def _described(self, value: Any) -> bytes:
        if id(value) not in self._known:
            # The value may refer to itself.
            self._known[id(value)] = (value, b"cycle")
            self._known[id(value)] = (value, self.of([self._lenient(part) for part in _parts_of(value)]))
        return self._known[id(value)][1]

    def _lenient(self, value: object) -> bytes:
        """A worker imports a module's variables for itself, so they need not be picklable. A lock counts by its type."""
        try:
            return self.of(value)
        except Exception:  # noqa: BLE001 - whatever the value's own methods raise
            return self._described(value)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        parts = [value.__qualname__, value.__code__]
        if _is_users(value.__globals__.get("__name__")):
            parts += _globals_of(value)
        elif is_importable(value) and not _is_users(value.__module__):
            return [value.__module__, *parts]
        return [*parts, value.__defaults__, value.__kwdefaults__, *closure_of(value)]
    if isinstance(value, type):
        members = sorted(item for item in vars(value).items() if item[0] not in BOOKKEEPING)
        return [value.__qualname__, value.__bases__, *(part for member in members for part in member)]
    if isinstance(value, dict):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple):
        return list(value)
    is_open = hasattr(value, "__wrapped__") or _is_users(type(value).__module__)
    return [type(value), getattr(value, "__wrapped__", None), getattr(value, "__dict__", None) if is_open else None]


def _globals_of(function: FunctionType) -> list[Any]:
    """With what it may take from the user's other modules, as in `helpers.clean(text)`."""
    names = sorted(set(names_in(function.__code__)))
    parts: list[Any] = []
    spaces = [function.__globals__]
    for space in spaces:
        for name in filter(space.__contains__, names):
            value = space[name]
            parts += (name, value)
            is_followed = isinstance(value, ModuleType) and _is_users(value.__name__)
            if is_followed and not any(known is vars(value) for known in spaces):
                spaces.append(vars(value))
    return parts
