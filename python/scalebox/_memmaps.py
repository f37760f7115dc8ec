"""Writable `numpy.memmap`s in joblib's calls, which go by reference so that the driver sees what a worker writes."""

import mmap
import os
import sys
from functools import cache
from typing import Any

from scalebox._pickling import ToWorker


@cache
def _machine() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read()


def _open(kind: Any, path: str, machine: str, layout: dict[str, Any]) -> Any:
    import numpy

    # Machines that write to one file through maps overwrite each other's pages, so there a write must raise.
    is_shared = machine == _machine()
    with open(path, "r+b" if is_shared else "rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_WRITE if is_shared else mmap.ACCESS_READ)
    return numpy.ndarray.__new__(kind, buffer=pages, **layout)


class SharingMemmaps(ToWorker):
    def reducer_override(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy is None or type(value) not in (numpy.ndarray, numpy.memmap):
            return super().reducer_override(value)
        whole = value
        while whole is not None and not (isinstance(whole, numpy.memmap) and isinstance(whole.base, mmap.mmap)):
            whole = getattr(whole, "base", None)
        if whole is None or whole.mode not in ("r+", "w+") or not value.flags.writeable or not value.size:
            return NotImplemented
        if whole.filename is None or not os.path.exists(whole.filename):
            return _read_only, (numpy.array(value),)
        whole.flush()
        offset = whole.offset + value.ctypes.data - whole.ctypes.data
        layout = {"shape": value.shape, "dtype": value.dtype, "strides": value.strides, "offset": offset}
        return _open, (type(value), os.fspath(whole.filename), _machine(), layout)


def _read_only(copy: Any) -> Any:
    """What a worker wrote to a copy would be lost."""
    copy.flags.writeable = False
    return copy
