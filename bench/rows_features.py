"""Each feature at one size and at ten times that, to show that none grows faster than its job."""

import json
from collections.abc import Callable

from installation import Installation, Json
from measure import Bench, numbered_lines, seconds_of

# Modules with no script start no process, so these rows time the server.
FORWARDS: Json = {"slots": ["h0:2"]}

Feature = Callable[[Installation, int], float]


def through(modules: Json, line: str = "{}") -> Feature:
    def seconds(scalebox: Installation, count: int) -> float:
        lines = "".join(line.replace("{}", str(n * 7919 % count)) + "\n" for n in range(count))
        return seconds_of(lambda: scalebox.start_app(modules, lines, wait=True))

    return seconds


def on_backlog(*command: str) -> Feature:
    def seconds(scalebox: Installation, count: int) -> float:
        app = scalebox.start_app({"waits": {"run": ["/bin/true"], "slots": ["absent"]}}, numbered_lines(count))
        return seconds_of(lambda: scalebox.call(*command, "--app-id", app))

    return seconds


def on_semaphores(*command: str) -> Feature:
    def seconds(scalebox: Installation, count: int) -> float:
        app = scalebox.start_app({"idle": FORWARDS})
        (scalebox.dir / "semaphores").write_text(json.dumps({f"beam:{n:07}": n for n in range(count)}))
        create = ("semaphore", "create", "--sema-file", "semaphores")
        created = seconds_of(lambda: scalebox.call(*create, "--app-id", app))
        return seconds_of(lambda: scalebox.call(*command, "--app-id", app)) if command else created

    return seconds


def fan_out(scalebox: Installation, count: int) -> float:
    modules = {"split": {"run": 'seq "$1" > "$WORK_DIR/sink-tasks.txt"', "sink_modules": ["part"]}, "part": FORWARDS}
    return seconds_of(lambda: scalebox.start_app(modules, f"{count}\n", wait=True))


def heavy_output(scalebox: Installation, megabytes: int) -> float:
    command = ["run", "--wait", "--", "sh", "-c", 'yes | head -c "$0"000000']
    return seconds_of(lambda: scalebox.call(*command, stdin=f"{megabytes}\n"))


def many_apps(scalebox: Installation, count: int) -> float:
    return seconds_of(lambda: [scalebox.call("run", "--wait", "--", "true", stdin="x\n") for _ in range(count)])


def role(name: str, **settings: object) -> Json:
    return FORWARDS | {"parameters": {"vtask_role": name, **settings}}


FEATURES: dict[str, tuple[Feature, int]] = {
    "plain queue": (through({"m": FORWARDS}), 100_000),
    "sorted queue": (through({"m": FORWARDS}, '{},{"sort_tag":"{}"}'), 20_000),
    "sorted, in batches": (
        through({"m": FORWARDS | {"parameters": {"task_batch_size": 64}}}, '{},{"sort_tag":"{}"}'),
        100_000,
    ),
    "grouped queue": (through({"m": FORWARDS | {"parameters": {"group_regex": r"(\d\d?)$"}}}), 20_000),
    "host-bound tasks": (
        through({"m": FORWARDS | {"parameters": {"task_dist_mode": "HOST-BOUND"}}}, '{},{"to_host":"h0"}'),
        100_000,
    ),
    "vtasks": (through({"a": role("head", vtask_size=8) | {"sink_modules": ["z"]}, "z": role("tail")}), 5_000),
    "bodies of 100 kB": (through({"m": FORWARDS}, "{}" + "x" * 100_000), 2_000),
    "fan-out from one task": (fan_out, 100_000),
    "megabytes of output": (heavy_output, 200),
    "apps": (many_apps, 1_000),
    "create semaphores": (on_semaphores(), 1_000_000),
    "regex with a prefix": (on_semaphores("semaphore", "get", "beam:00001.*"), 1_000_000),
    "regex over all": (on_semaphores("semaphore", "get", ".*777$"), 1_000_000),
    "semagroup over all": (on_semaphores("semagroup", "increment", "beam:"), 1_000_000),
    "task list": (on_backlog("task", "list", "--json"), 1_000_000),
    "explain": (on_backlog("explain"), 1_000_000),
    "app delete": (on_backlog("app", "delete"), 1_000_000),
}


def features(bench: Bench) -> None:
    """each feature at a tenth of its size and at its size"""
    for name, (feature, size) in FEATURES.items():
        seconds = []
        for count in (bench.scaled(size // 10), bench.scaled(size)):
            with Installation(bench) as scalebox:
                scalebox.pids()
                seconds.append(feature(scalebox, count))
        print(
            f"  {name:24}{count:>10,}: {seconds[1]:7.3f} s, {seconds[1] / seconds[0]:4.1f} times a tenth's", flush=True
        )


ROWS = [features]
