#!/usr/bin/env python3
"""A resident module: Python starts once per slot, not once per file."""

import re
from collections import Counter
from pathlib import Path

import scalebox

WORD = re.compile(r"[a-z]+")


@scalebox.resident
def count(task: scalebox.Task) -> dict[str, int]:
    text = Path(task.body).read_text(errors="replace").lower()
    return Counter(WORD.findall(text))


if __name__ == "__main__":
    count.serve()
