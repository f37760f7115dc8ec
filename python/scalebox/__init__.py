"""Run Python functions on scalebox, write resident modules, and drive apps."""

from importlib import import_module
from typing import TYPE_CHECKING

from scalebox import _joblib_hook
from scalebox._client import App, Result, prune, start
from scalebox._command import Error, Incomplete, NotFound
from scalebox._resident import Fail, Module, Task, resident
from scalebox._shared import Shared

__all__ = ["App", "Error", "Fail", "Incomplete", "Module", "NotFound", "Result", "Shared", "Task", "resident", "start"]
__all__ += ["Executor", "WorkerCrashed", "prune"]

if TYPE_CHECKING:
    from scalebox._executor import Executor
    from scalebox._session import WorkerCrashed
else:

    def __getattr__(name: str) -> object:
        """Only these need cloudpickle, so a resident script runs without it."""
        module = {"Executor": "_executor", "WorkerCrashed": "_session"}.get(name)
        if module is None:
            raise AttributeError(f"module 'scalebox' has no attribute {name!r}")
        return getattr(import_module(f"scalebox.{module}"), name)


_joblib_hook.install()
