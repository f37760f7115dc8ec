"""Declared pipelines and explicit graphs."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import peers
from graph_shapes import SHAPES, STENCIL_WIDTH, Line, Workflow, least_seconds, stencil
from installation import Installation, Json
from measure import WORKERS, Bench, Contenders, run, seconds_of

REPLAY_CPUS = 16

MAKEFILE = """\
SHELL := bash
GROUPS := $(shell seq 0 {last})
all: $(GROUPS:%=sums/%)
sums/%: $(addprefix parts/%.,0 1 2 3 4 5 6 7 8 9)
\tcat $^ > $@
parts/%:
\techo $* > $@
.PRECIOUS: parts/%
"""
SNAKEFILE = """\
rule all:
    input: expand("sums/{{group}}", group=range({last} + 1))
rule sum:
    input: expand("parts/{{{{group}}}}.{{part}}", part=range(10))
    output: "sums/{{group}}"
    shell: "cat {{input}} > {{output}}"
rule step:
    output: "parts/{{group}}.{{part}}"
    shell: "echo {{wildcards.group}}.{{wildcards.part}} > {{output}}"
"""


def gathered_steps(count: int) -> Json:
    step = {"group": f"0..{count // 10 - 1}", "part": "0..9"}
    return {
        "step": {"for_each": step, "outputs": ["parts/{group}.{part}"], "run": 'echo "$group.$part" > "$output"'},
        "sum": {
            "gather": {"from": "step", "by": ["group"]},
            "outputs": ["sums/{group}"],
            "run": 'cat "${step[@]}" > "$output"',
        },
    }


def steps_seconds(bench: Bench, count: int, is_done: bool) -> float:
    with Installation(bench) as scalebox:
        scalebox.pids()
        seconds = [seconds_of(lambda: scalebox.start_app(gathered_steps(count), wait=True)) for _ in range(1 + is_done)]
        if len(list((scalebox.dir / "sums").iterdir())) != count // 10:
            raise RuntimeError("some sums are missing")
        return seconds[-1]


def peer_seconds(bench: Bench, file: str, text: str, command: list[str], is_done: bool) -> float:
    directory = bench.scratch / "peer"
    shutil.rmtree(directory, ignore_errors=True)
    for name in ("parts", "sums"):
        (directory / name).mkdir(parents=True)
    (directory / file).write_text(text)
    return [seconds_of(lambda: run(command, cwd=directory)) for _ in range(1 + is_done)][-1]


def steps_contenders(bench: Bench, count: int, is_done: bool) -> Contenders:
    contenders: Contenders = {"scalebox": partial(steps_seconds, bench, count, is_done)}
    for program, file, text in (("make", "Makefile", MAKEFILE), ("snakemake", "Snakefile", SNAKEFILE)):
        if bench.with_peers and shutil.which(program):
            command = [program, f"-j{WORKERS}", "--quiet"]
            contenders[program] = partial(
                peer_seconds, bench, file, text.format(last=count // 10 - 1), command, is_done
            )
    return contenders


def steps(bench: Bench) -> None:
    """2,000 one-line steps gathered in tens, and the same again with nothing changed."""
    count = bench.scaled(200) * 10
    fresh = bench.compare(steps_contenders(bench, count, is_done=False), "s")
    if "make" in fresh:
        bench.at_most("against make", fresh["scalebox"] / fresh["make"], 2)
    again = bench.compare(steps_contenders(bench, count, is_done=True), "s")
    bench.at_most("with nothing changed", again["scalebox"], 0.14, "s")


def unchanged(bench: Bench) -> None:
    """100,000 such steps with nothing changed."""
    seconds = bench.compare({"scalebox": partial(steps_seconds, bench, bench.scaled(10_000) * 10, True)}, "s")
    bench.at_most("with nothing changed", seconds["scalebox"], 3, "s")


def graph_seconds(scalebox: Installation, lines: list[Line], module: Json) -> float:
    (scalebox.dir / "graph").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (scalebox.dir / "app.yaml").write_text(json.dumps({"modules": {"step": module}}))
    scalebox.pids()
    return seconds_of(lambda: scalebox.call("run", "--wait", "--graph", "graph"))


def stencil_rate(bench: Bench) -> None:
    """A 16-wide stencil of /bin/true, in which each task waits for three."""
    lines = stencil(STENCIL_WIDTH, bench.scaled(250))

    def rate() -> float:
        with Installation(bench) as scalebox:
            return len(lines) / graph_seconds(scalebox, lines, {"run": ["/bin/true"]})

    rates = bench.compare(
        {"scalebox": rate, **peers.hyperqueue(bench, "stencil", len(lines) // 5, "/bin/true")}, "tasks/s"
    )
    bench.at_least("stencil", rates["scalebox"], 1_000, "tasks/s")


def replay(bench: Bench) -> None:
    """Generated workflows of `sleep` on 16 CPUs: the time above the longer of the critical path and work / CPUs."""

    def excess(lines: list[Line]) -> float:
        with Installation(bench) as scalebox:
            scalebox.call("host", "set", "h0", f"total.cpu={REPLAY_CPUS}")
            seconds = graph_seconds(scalebox, lines, {"run": ["sleep", "{}"]})
            return 100 * (seconds / least_seconds(lines, REPLAY_CPUS) - 1)

    contenders: Contenders = {}
    for seed, (name, shape) in enumerate(SHAPES.items()):
        flow = Workflow(seed)
        shape(flow)
        contenders[name] = partial(excess, flow.lines)
    excesses = bench.compare(contenders, "%")
    bench.at_most("mean excess", sum(excesses.values()) / len(excesses), 11.5, "%")


def peak_megabytes(scalebox: Installation) -> float:
    status = Path(f"/proc/{scalebox.pids()[0]}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def huge_graph(bench: Bench) -> None:
    """A million tasks with three million edges, and one gather of a million, in modules with no script."""

    def edges(scalebox: Installation, count: int) -> float:
        return graph_seconds(scalebox, stencil(1_000, max(2, count // 1_000)), {})

    def gather(scalebox: Installation, count: int) -> float:
        total = {"gather": {"from": "step"}, "run": f'[ "$(wc -l < "$WORK_DIR/gathered.jsonl")" = {count} ]'}
        return seconds_of(
            lambda: scalebox.start_app({"step": {"for_each": {"n": f"1..{count}"}}, "sum": total}, wait=True)
        )

    for name, seconds_for in (("edges", edges), ("gather", gather)):
        seconds = []
        for count in (bench.scaled(100_000), bench.scaled(1_000_000)):
            with Installation(bench) as scalebox:
                seconds.append(bench.figure(f"{name}, {count:,} tasks", [seconds_for(scalebox, count)], "s"))
                megabytes = peak_megabytes(scalebox)
        bench.at_most(f"{name}: ten times the tasks", seconds[1] / seconds[0], 12)
        bench.at_most(f"{name}: server memory", megabytes, 256, "MB")


ROWS = [steps, unchanged, stencil_rate, replay, huge_graph]
