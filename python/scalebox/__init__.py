"""Write resident scalebox modules in Python, and drive apps from Python."""

from scalebox._client import App, Result, start
from scalebox._command import Error, Incomplete, NotFound
from scalebox._resident import Fail, Module, Task, resident
from scalebox._shared import Shared

__all__ = ["App", "Error", "Fail", "Incomplete", "Module", "NotFound", "Result", "Shared", "Task", "resident", "start"]
