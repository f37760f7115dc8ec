"""Tasks that fail, and a disk that is slow to sync."""

import sys
from functools import partial

from installation import Installation, Json
from measure import HERE, WORKERS, Bench, Contenders, numbered_lines, run, seconds_of, thread_seconds

SLOTS: Json = {"slots": [f"h0:{WORKERS}"]}
SYNC_DELAY_US = 5_000

# Each fails the first attempt of one task in FAIL_EVERY.
FLAKY_SHELL = '[ "$TASK_ATTEMPT" != 1 ] || [ $(($1 % FAIL_EVERY)) != 1 ]'
FLAKY_RESIDENT = """
import json, os, sys
answers, every = os.fdopen(3, "w", 1), int(os.environ["FAIL_EVERY"])
for task in map(json.loads, sys.stdin):
    fails = "attempt" not in task and int(task["body"]) % every == 1
    answers.write(json.dumps({"id": task["id"], "code": int(fails)}) + "\\n")
"""
NEVER = 1


def flaky(is_resident: bool, every: int, delay_seconds: float = 0) -> Json:
    parameters = {"resident": is_resident, "retry_rules": ["1:1"], "retry_delay_seconds": delay_seconds}
    command = [sys.executable, "-S", "-c", FLAKY_RESIDENT] if is_resident else FLAKY_SHELL
    return {"flaky": SLOTS | {"run": command, "environments": {"FAIL_EVERY": str(every)}, "parameters": parameters}}


def failing(bench: Bench) -> None:
    """two slots, where one task in ten fails and succeeds at its retry"""
    with Installation(bench) as scalebox:
        server, _ = scalebox.pids()

        def rate(modules: Json, count: int) -> float:
            return count / seconds_of(lambda: scalebox.start_app(modules, numbered_lines(count), wait=True))

        def microseconds(modules: Json, count: int) -> float:
            before = thread_seconds(server)
            scalebox.start_app(modules, numbered_lines(count), wait=True)
            return (thread_seconds(server) - before) / count * 1e6

        for kind, is_resident, count in (("resident", True, 100_000), ("processes", False, 4_000)):
            contenders: Contenders = {
                f"{kind}, {name}": partial(rate, flaky(is_resident, every), bench.scaled(count))
                for name, every in (("none fails", NEVER), ("a tenth fail", 10))
            }
            clean, with_failures = bench.compare(contenders, "tasks/s").values()
            bench.at_least("against no failures", with_failures / clean, 0.5)

        contenders = {
            f"scheduler time, retried {name}": partial(microseconds, flaky(True, 10, delay), bench.scaled(100_000))
            for name, delay in (("at once", 0), ("after 1 s", 1))
        }
        at_once, delayed = bench.compare(contenders, "µs a task").values()
    # One task in ten is released, so a release that costs as much as a task adds a tenth. The rest allows for noise.
    bench.at_most("delayed against at once", delayed / at_once, 1.2)


def emit(module: str) -> str:
    return f'echo "{module},$1" > "$WORK_DIR/sink-tasks.txt"'


def vtasks(size: int) -> Json:
    bound = {"task_dist_mode": "HOST-BOUND", "pod_id": "p"}
    return {
        "head": {"run": emit("tail"), "parameters": bound | {"vtask_role": "head", "vtask_size": size}},
        "tail": {"run": ["/bin/true"], "parameters": bound | {"vtask_role": "tail"}},
    }


TRUE: Json = {"true": {"run": ["/bin/true"]}}
JOIN: Json = {
    "split": {"run": 'scalebox semaphore create "g$1" 20; seq -f "part,$1-%g" 20 > "$WORK_DIR/sink-tasks.txt"'},
    "part": {"run": f'if [ "$(scalebox semaphore decrement "g${{1%-*}}")" = 0 ]; then {emit("merge")}; fi'},
    "merge": {"run": ["/bin/true"]},
}


def slow_sync(bench: Bench) -> None:
    """two CPUs, with a state directory whose syncs take 5 ms, as over NFS"""
    library = bench.scratch / "slow_sync.so"
    run(["cc", "-O2", "-shared", "-fPIC", "-o", library, HERE / "slow_sync.c"])
    many, few = bench.scaled(4_000), bench.scaled(1_000)
    workloads: dict[str, tuple[Json, str]] = {
        "plain queue": (TRUE, numbered_lines(many)),
        "shell lines": (flaky(False, NEVER), numbered_lines(many)),
        "shell lines, a tenth fail": (flaky(False, 10), numbered_lines(many)),
        "joins of 20": (JOIN, numbered_lines(bench.scaled(50))),
        "vtasks, 3 at once": (vtasks(3), numbered_lines(few // 2)),
        "vtasks, 100 at once": (vtasks(100), numbered_lines(few // 2)),
        "sorted queue": (TRUE, "".join(f'{n},{{"sort_tag":"{n * 7919 % few}"}}\n' for n in range(few))),
    }
    with Installation(bench) as scalebox:
        counter = scalebox.dir / "syncs"
        slow = {"LD_PRELOAD": str(library), "SYNC_DELAY_US": str(SYNC_DELAY_US), "SYNC_COUNT_FILE": str(counter)}
        scalebox.start_server(variables=slow)
        scalebox.pids()
        scalebox.call("host", "set", "h0", f"total.cpu={WORKERS}")
        tasks_per_sync: dict[str, list[float]] = {name: [] for name in workloads}

        def rate(name: str) -> float:
            apps, syncs = [], counter.stat().st_size
            seconds = seconds_of(lambda: apps.append(scalebox.start_app(*workloads[name], wait=True)))
            tasks = scalebox.succeeded(apps[0])
            tasks_per_sync[name].append(tasks / (counter.stat().st_size - syncs))
            return tasks / seconds

        rates = bench.compare({name: partial(rate, name) for name in workloads}, "tasks/s")
    for name, samples in tasks_per_sync.items():
        bench.figure(name, samples, "tasks a sync")
    bench.at_least("a tenth failing against none", rates["shell lines, a tenth fail"] / rates["shell lines"], 0.5)


ROWS = [failing, slow_sync]
