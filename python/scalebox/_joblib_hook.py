"""Tells joblib of the back end `scalebox`, whichever of the two packages is imported first.

joblib has no way to find a back end by itself, and to import it here would slow down every program and worker.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

MODULE = "joblib.parallel"


def _make_backend(**options: Any) -> object:
    from scalebox._joblib import Backend

    return Backend(**options)


def _register(parallel: ModuleType) -> None:
    parallel.register_parallel_backend("scalebox", _make_backend)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == MODULE else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == MODULE:
                    _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def install() -> None:
    if MODULE in sys.modules:
        _register(sys.modules[MODULE])
    else:
        sys.meta_path.insert(0, _Finder())
