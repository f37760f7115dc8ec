"""Generated graphs, as the lines that `--graph` reads."""

import math
import random
from collections.abc import Callable
from typing import Any

Line = dict[str, Any]
STENCIL_WIDTH = 16


def stencil(width: int, steps: int) -> list[Line]:
    """Each task waits for the three above it."""

    def above(step: int, place: int) -> list[int]:
        return [(step - 1) * width + (place + shift) % width for shift in (-1, 0, 1)] if step else []

    return [
        {"name": step * width + place, "after": above(step, place)} for step in range(steps) for place in range(width)
    ]


class Workflow:
    """Tasks whose times are log-normal, as those of recorded workflows are."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.lines: list[Line] = []

    def add(self, usual: float, after: list[int]) -> int:
        seconds = round(usual * self.random.lognormvariate(0, 0.8), 3)
        self.lines.append({"name": len(self.lines), "body": f"{seconds}", "seconds": seconds, "after": after})
        return len(self.lines) - 1


def fan_out(flow: Workflow) -> None:
    root = flow.add(0.2, [])
    for branch in [flow.add(0.2, [root]) for _ in range(12)]:
        for _ in range(24):
            flow.add(0.15, [branch])


def fan_in(flow: Workflow) -> None:
    level = [flow.add(0.15, []) for _ in range(256)]
    while len(level) > 1:
        level = [flow.add(0.2, level[first : first + 4]) for first in range(0, len(level), 4)]


def pipelines(flow: Workflow) -> None:
    ends = []
    for _ in range(60):
        last = flow.add(0.1, [])
        for usual in (0.3, 0.05, 0.2, 0.1):
            last = flow.add(usual, [last])
        ends.append(last)
    flow.add(0.1, ends)


def irregular(flow: Workflow) -> None:
    for number in range(400):
        earlier = range(max(0, number - 120), number)
        flow.add(0.12, flow.random.sample(earlier, min(len(earlier), flow.random.randrange(4))))


SHAPES: dict[str, Callable[[Workflow], None]] = {
    "fan-out": fan_out,
    "fan-in": fan_in,
    "pipelines": pipelines,
    "irregular": irregular,
}


def least_seconds(lines: list[Line], cpus: int) -> float:
    """No schedule is shorter than the longest path, or than the work shared evenly."""
    ends: list[float] = []
    for line in lines:
        ends.append(line["seconds"] + max((ends[earlier] for earlier in line["after"]), default=0))
    return max(*ends, math.fsum(line["seconds"] for line in lines) / cpus)
