"""Values on their way between a driver and its workers.

A value is pickled into *parts*: the pickle itself, and the buffers of large arrays, which need no copy. It is then
*packed* into a few bytes, in which a large part is only the reference to a blob.
"""

import io
import marshal
import pickle
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle  # type: ignore[import-untyped]

from scalebox._blobs import Blob, Directory, DriversBlobs, Reference

VALUE_BYTES = 2 << 30
INLINE_BYTES = 64 << 10
OWN_PART_BYTES = 1 << 20
# Further buffers stay in the pickle, so that the references fit a task.
MOST_PARTS = 32
# No pickle starts with this.
IN_BLOBS = b"B"

Parts = list[Any]
"""The pickle as bytes, then the buffers."""

# In a worker: the classes of the driver's `__main__`, with their names there.
_main_classes: WeakKeyDictionary[type, str] = WeakKeyDictionary()
# In a worker: the globals of the functions from the driver's `__main__` that were unpickled last. None in a driver.
new_main_globals: list[dict[str, Any]] | None = None


def _make_main_globals(attributes: dict[str, Any]) -> dict[str, Any]:
    if new_main_globals is not None:
        new_main_globals.append(attributes)
    return attributes


class _MainGlobals:
    def __reduce__(self) -> tuple[Any, ...]:
        main = vars(sys.modules["__main__"])
        return _make_main_globals, (
            {name: main[name] for name in ("__name__", "__package__", "__file__") if name in main},
        )


def _make_main_class(name: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    made = make(*arguments)
    _main_classes[made] = name
    return made


def _find_main_class(name: str) -> Any:
    found: Any = sys.modules["__main__"]
    for word in name.split("."):
        found = getattr(found, word, None)
    return found


class ToWorker(cloudpickle.Pickler):  # type: ignore[misc]
    """Marks what comes from `__main__`, which a worker cannot import."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _MainGlobals()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # cloudpickle drops the file's name, which a traceback needs. Version 2 gives the same bytes each time.
            return marshal.loads, (marshal.dumps(value, 2),)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type) and _find_main_class(value.__qualname__) is value:
            return _make_main_class, (value.__qualname__, *reduced[:2]), *reduced[2:]
        return reduced


class ToDriver(cloudpickle.Pickler):  # type: ignore[misc]
    """Gives the driver's own classes by name, so that a result is of that very class, even in a later run."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in _main_classes:
            return _find_main_class, (_main_classes[value],)
        return super().reducer_override(value)


def to_parts(value: object, pickler: type) -> Parts:
    parts: Parts = [b""]

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < OWN_PART_BYTES or len(parts) >= MOST_PARTS:
            return True
        parts.append(raw)
        return False

    # Plain pickle is ten times as quick for a small value. It will do unless it names the main module.
    try:
        if pickler is ToWorker or pickler is ToDriver:
            parts[0] = pickle.dumps(value, 5, buffer_callback=stays_in_pickle)
            if b"main__" not in parts[0] and not cloudpickle.list_registry_pickle_by_value():
                return parts
    except Exception:  # noqa: BLE001, S110 - cloudpickle may succeed, and otherwise raises the better error
        pass
    parts[:] = [b""]
    file = io.BytesIO()
    pickler(file, 5, buffer_callback=stays_in_pickle).dump(value)
    parts[0] = file.getvalue()
    return parts


def cannot_pickle(what: str, value: object, error: Exception) -> pickle.PicklingError:
    refusal = pickle.PicklingError(f"{what}, of type {type(value).__name__}, cannot be pickled: {error}")
    refusal.__cause__ = error
    return refusal


def check_size(parts: Parts, what: str) -> None:
    if (size := sum(map(len, parts))) > VALUE_BYTES:
        raise ValueError(f"{what} is too large: {size} bytes as pickled, past the limit of {VALUE_BYTES >> 30} GiB")


def is_small(parts: Parts, most_bytes: int = INLINE_BYTES) -> bool:
    """Then the pickle is its own packed form."""
    return len(parts) == 1 and len(parts[0]) <= most_bytes


def pack(references: Sequence[Reference]) -> bytes:
    return IN_BLOBS + pickle.dumps(references)


def pack_for_worker(parts: Parts, blobs: DriversBlobs, inline_bytes: int = INLINE_BYTES) -> tuple[bytes, list[Blob]]:
    """The blobs must be held for as long as a worker may need them."""
    if is_small(parts, inline_bytes):
        return parts[0], []
    kept = [blobs.keep(memoryview(part)) for part in parts]
    return pack([blob.reference for blob in kept]), kept


def references_in(packed: bytes) -> Sequence[Reference]:
    return pickle.loads(packed[1:]) if packed[:1] == IN_BLOBS else ()


def unpack(packed: bytes, directory: Directory) -> Any:
    if packed[:1] != IN_BLOBS:
        return pickle.loads(packed)
    data, *buffers = map(directory.read, references_in(packed))
    return pickle.loads(data, buffers=buffers)
