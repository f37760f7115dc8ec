"""Values as the text of a body or a header, and as the JSON of a result."""

import json
import os
from collections.abc import Mapping
from typing import Any

Value = str | bytes | int | float | os.PathLike[str] | Mapping[str, Any]

# JSON has no NaN and no infinity. A result that holds one travels as Python's own JSON, in a string under this key.
LOOSE_JSON = "$json_with_nan"


def _plain(value: Any) -> Any:
    """For arrays and numbers of numpy, pandas and torch, which all have `tolist`, and for paths."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a value of type {type(value).__name__}")


_strict_json = json.JSONEncoder(default=_plain, allow_nan=False).encode
_loose_json = json.JSONEncoder(default=_plain).encode


def write_result(value: object) -> tuple[str, str]:
    """The value as JSON for the answer, and as text for a reader of the task's output."""
    try:
        exact = _strict_json(value)
    except ValueError:
        loose = _loose_json(value)
        return _strict_json({LOOSE_JSON: loose}), loose
    return exact, value if isinstance(value, str) else exact


def read_result(result: Any) -> Any:
    return json.loads(result[LOOSE_JSON]) if isinstance(result, dict) and LOOSE_JSON in result else result


def text(value: Value) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if value is None:
        raise TypeError("None is no body and no header")
    plain = dict(value) if isinstance(value, Mapping) else value
    return json.dumps(plain, ensure_ascii=False, separators=(",", ":"), default=_plain)


def texts(headers: Mapping[str, Value] | None) -> dict[str, str]:
    return {name: text(value) for name, value in headers.items()} if headers else {}
