"""Timing, taking turns, and printing figures against their targets."""

import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORKERS = 2
PATIENCE_SECONDS = 600

Contenders = dict[str, Callable[[], float]]


class Unavailable(Exception):
    """The machine lacks something that a row needs."""


def run(
    command: Sequence[str | Path], stdin: str = "", env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> str:
    ended = subprocess.run(
        command, input=stdin, env=env, cwd=cwd, capture_output=True, text=True, timeout=PATIENCE_SECONDS, check=False
    )
    if ended.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} exited {ended.returncode}: {ended.stderr[-2000:]}")
    return ended.stdout


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def thread_seconds(pid: int) -> float:
    """The CPU time of the process's first thread, which in a server does the scheduling."""
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def wait_until(what: str, holds: Callable[[], object], pause: float = 0.01) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            raise RuntimeError(f"timed out waiting for {what}")
        time.sleep(pause)


def numbered_lines(count: int, form: str = "{}") -> str:
    return "".join(form.format(number) + "\n" for number in range(count))


@dataclass
class Bench:
    binary: Path
    scratch: Path
    rounds: int
    scale: float
    with_peers: bool
    baseline: Path | None = None
    targets_met: int = 0
    targets_missed: int = 0

    def scaled(self, count: int) -> int:
        return max(WORKERS, round(count * self.scale))

    @cached_property
    def spawn_loop(self) -> Path:
        program = self.scratch / "spawn_loop"
        run(["cc", "-O2", "-pthread", "-o", program, HERE / "spawn_loop.c"])
        return program

    def compare(self, contenders: Contenders, unit: str) -> dict[str, float]:
        """Prints and returns each one's median. They take turns, so that a drifting machine treats all alike."""
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(self.rounds):
            for name, measure in contenders.items():
                samples[name].append(measure())
        return {name: self.figure(name, values, unit) for name, values in samples.items()}

    def figure(self, name: str, samples: Sequence[float], unit: str) -> float:
        median = statistics.median(samples)
        spread = f"  ({number(min(samples))} to {number(max(samples))})" if len(samples) > 1 else ""
        print(f"  {name:42}{number(median):>10} {unit}{spread}", flush=True)
        return median

    def at_least(self, name: str, value: float, target: float, unit: str = "x") -> None:
        self._judge(name, value, unit, f"at least {target:g}", value >= target)

    def at_most(self, name: str, value: float, target: float, unit: str = "x") -> None:
        self._judge(name, value, unit, f"at most {target:g}", value <= target)

    def _judge(self, name: str, value: float, unit: str, target: str, is_met: bool) -> None:
        self.targets_met += is_met
        self.targets_missed += not is_met
        print(f"  = {name:40}{number(value):>10} {unit}  target {target}: {'met' if is_met else 'MISSED'}", flush=True)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"
