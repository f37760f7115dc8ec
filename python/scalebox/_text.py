"""Values as the text of a body or a header."""

import json
import os
from collections.abc import Mapping
from typing import Any

Value = str | bytes | int | float | os.PathLike[str] | Mapping[str, Any]


def text(value: Value) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if value is None:
        raise TypeError("None is no body and no header")
    return json.dumps(dict(value) if isinstance(value, Mapping) else value, ensure_ascii=False, separators=(",", ":"))


def texts(headers: Mapping[str, Value] | None) -> dict[str, str]:
    return {name: text(value) for name, value in headers.items()} if headers else {}
