//! Python's `Executor`. It needs cloudpickle, numpy, scikit-learn, Dask and Debian's `libpython3.11-testsuite`.

use crate::support::*;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
/// `failure(future)` is the type and message of what it raises, and `until(holds)` waits.
const PRELUDE: &str = r#"
import concurrent.futures as cf, json, os, pathlib, signal, subprocess, sys, threading, time
import scalebox
def failure(future):
    error = future.exception(60)
    return f"{type(error).__name__}: {error}"
def until(holds):
    while not holds():
        time.sleep(0.01)
def cli(line):
    return subprocess.run(["scalebox", *line.split()], capture_output=True, text=True, check=True).stdout
def blobs():
    return sorted(path.stat().st_size for path in pathlib.Path(os.environ["SCALEBOX_HOME"]).glob("blobs/*/*"))
def hold(name):
    pathlib.Path(name).touch()
    until(pathlib.Path("go").exists)
    return name
"#;

fn with_package(call: Call) -> Call {
    call.env("PYTHONPATH", format!("{REPOSITORY}/python"))
}

fn driver(sandbox: &Sandbox, program: &str) -> Call {
    sandbox.write("driver.py", format!("{PRELUDE}{program}"));
    with_package(sandbox.program("python3").arg("driver.py"))
}

/// The program makes its own assertions.
#[track_caller]
fn check(program: &str) {
    driver(&Sandbox::new(), program).ok();
}

/// CPython's tests that reach into a private attribute, as does the one test of `FailingInitializerMixin`.
const PRIVATE_TESTS: &str = "test_killed_child test_traceback test_saturation test_idle_process_reuse_one \
    test_idle_process_reuse_multiple test_processes_terminate test_context_manager_shutdown test_del_shutdown \
    test_shutdown_no_wait test_shutdown_deadlock_pickle test_max_tasks_per_child \
    test_max_tasks_per_child_defaults_to_spawn_context";
/// Those that take their pool from `concurrent.futures`, and one of `max_tasks_per_child`, which is refused.
const TESTS_OF_THE_STANDARD_POOL: &str = "test_interpreter_shutdown test_submit_after_interpreter_shutdown \
    test_hang_gh83386 test_max_workers_too_large test_max_tasks_early_shutdown";

#[test]
fn cpythons_own_tests_pass() {
    let sandbox = Sandbox::new();
    let program = r#"
import multiprocessing, sys, unittest, scalebox
from test import test_concurrent_futures as suite
class Ours(suite.ExecutorMixin):
    def executor_type(self, max_workers, mp_context=None, **options):
        return scalebox.Executor(max_workers, **options)
    def get_context(self):
        return multiprocessing.get_context("fork")
suite.support.verbose = 0
groups = "ProcessPoolExecutorTest WaitTests AsCompletedTests ProcessPoolShutdownTest ExecutorDeadlockTest InitializerMixin"
tests = unittest.TestSuite()
for group in map(vars(suite).get, groups.split()):
    case = type(group.__name__, (group, Ours, suite.BaseTestCase), {})
    tests.addTests(case(name) for name in unittest.TestLoader().getTestCaseNames(case) if name not in sys.argv)
result = unittest.TextTestRunner(verbosity=2).run(tests)
print(result.testsRun, len(result.skipped))
sys.exit(not result.wasSuccessful())
"#;
    // The tests belong to Debian's interpreter, which borrows cloudpickle from the one on the path.
    sandbox.shell("ln -s \"$(python3 -c 'import cloudpickle; print(*cloudpickle.__path__)')\" .").ok();
    sandbox.write("suite.py", program);
    let run = format!("/usr/bin/python3 suite.py {PRIVATE_TESTS} {TESTS_OF_THE_STANDARD_POOL}");
    assert_eq!(with_package(sandbox.shell(&run)).ok(), "41 0\n");
}

#[test]
fn a_program_waits_for_its_calls_at_its_end_and_can_then_submit_no_more() {
    let sandbox = Sandbox::new();
    let program = r#"
import atexit
@atexit.register
def last():
    try:
        pools[0].submit(id, None)
    except RuntimeError as error:
        print(error, *sorted(os.listdir("made")))
os.mkdir("made")
pools = [scalebox.Executor(1), scalebox.Executor(1)]
for pool, name in zip(pools, "ab"):
    pool.submit(lambda: time.sleep(0.2) or pathlib.Path("made", name).touch())
pools[1].shutdown(wait=False)
"#;
    assert_eq!(driver(&sandbox, program).ok(), "cannot schedule new futures after shutdown a b\n");
}

#[test]
fn a_flood_of_calls_reaches_the_server_though_none_is_answered() {
    check(
        r#"
with scalebox.Executor(1) as pool:
    futures = [pool.submit(hold, "a") for _ in range(300)]
    until(lambda: len(cli(f"task list --json --app-id {pool.app_id}").splitlines()) == 300)
    assert futures[-1].cancel()
    pathlib.Path("go").touch()
assert [future.result() for future in futures[:-1]] == ["a"] * 299
"#,
    );
}

#[test]
fn workers_that_hold_every_cpu_open_executors_of_their_own() {
    check(
        r#"
cli("host set h0 total.cpu=2")
def inner(n):
    pathlib.Path(f"up{n}").touch()
    until(lambda: os.path.exists("up1") and os.path.exists("up2"))
    with scalebox.Executor(cpu=1) as pool:
        return pool._max_workers, list(pool.map(lambda data: len(data) * n, [b"", bytes(100_000)]))
with scalebox.Executor(cpu=1) as pool:
    assert list(pool.map(inner, [1, 2])) == [(1, [0, 100_000]), (1, [0, 200_000])]
assert cli("app list --json") == ""
"#,
    );
}

#[test]
fn scikit_learn_dask_and_asyncio_run_on_it() {
    check(
        r#"
import asyncio, dask, dask.array, joblib, numpy
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC
X, y = make_classification(300, 600, random_state=1)
def scores(n_jobs):
    search = GridSearchCV(SVC(), {"C": [0.1, 1, 10], "kernel": ["linear", "rbf"]}, n_jobs=n_jobs).fit(X, y)
    return search.best_params_, search.cv_results_["mean_test_score"].tolist()
expected = scores(1)
with joblib.parallel_config(backend="scalebox"):
    assert scores(-1) == expected and scores(2) == expected
    assert all(joblib.Parallel()(joblib.delayed(os.getenv)("SCALEBOX_RESIDENT") for _ in range(200)))
    try:
        joblib.Parallel(n_jobs=2)(joblib.delayed(lambda n: time.sleep(600 * n) or 1 / n)(n) for n in range(9))
        raise SystemExit("no error")
    except ZeroDivisionError:
        pass
    assert list(joblib.Parallel(2, return_as="generator")(joblib.delayed(abs)(-n) for n in range(9))) == [*range(9)]

with scalebox.Executor() as pool:
    ones = dask.array.arange(1_000_000, chunks=200_000)
    assert (ones * 2 + ones[::-1]).sum().compute(scheduler=pool) == 3 * sum(range(1_000_000))
    assert dask.delayed(os.getenv)("APP_ID").compute(scheduler=pool) == str(pool.app_id)
    async def main():
        return await asyncio.gather(*(asyncio.get_running_loop().run_in_executor(pool, pow, 2, n) for n in range(4)))
    assert asyncio.run(main()) == [1, 2, 4, 8]
"#,
    );
}

#[test]
fn joblib_calls_write_to_a_memmap_or_raise() {
    check(
        r#"
import joblib, numpy, tempfile, scalebox._memmaps
def put(array, index, value):
    array[index] = value
def run(*calls):
    try:
        return joblib.Parallel(2)(joblib.delayed(put)(*call) for call in calls)
    except ValueError as error:
        return str(error)
table = numpy.memmap("table", dtype="i4", shape=(2, 3), mode="w+", offset=12)
with joblib.parallel_config(backend="scalebox"):
    run((table, (0, 0), 1), (table[1], 0, 2), (numpy.asarray(table).T[::-1], (0, 1), 3))
    assert table.tolist() == [[1, 0, 0], [2, 0, 3]], table
    assert "read-only" in run((numpy.memmap(tempfile.TemporaryFile(), shape=3, mode="w+"), 0, 1))
    scalebox._memmaps._machine = lambda: "another"
    assert "read-only" in run((table, 0, 1))
"#,
    );
}

#[test]
fn functions_and_classes_of_the_main_script_work_and_see_what_has_changed() {
    check(
        r#"
import dataclasses, functools
model, cache, scale, table = None, {}, 2, [1]
def load(name):
    global model
    model, cache["from"] = threading.Lock() and name, os.getpid()
def helper():
    return model, cache["from"] == os.getpid()
@dataclasses.dataclass
class Point:
    x: int
    def moved(self, by):
        return Point(self.x + by)
class Loaded:
    ballast = 0
    def __call__(self, _):
        return os.getpid()
    def __setstate__(self, state):
        with open("loads", "a") as log:
            print(os.getpid(), file=log)
def scaled(n):
    return n * scale
with scalebox.Executor(2, initializer=load, initargs=["big"]) as pool:
    assert pool.submit(lambda: helper()).result() == ("big", True)
    assert pool.submit(Point(1).moved, by=2).result() == Point(3)
    assert list(pool.map(functools.partial(Point.moved, Point(1)), [1, 2])) == [Point(2), Point(3)]
    first = pool.submit(scaled, 5)
    scale = 3
    assert (first.result(), pool.submit(scaled, 5).result()) == (10, 15)
    total = lambda: sum(table)
    first = pool.submit(total)
    table.append(5)
    assert (first.result(), pool.submit(total).result()) == (1, 6)
    assert pool.submit(lambda: (os.getcwd(), sys.executable, print("7"), "123")).result() == (os.getcwd(), sys.executable, None, "123")
    once = Loaded()
    once.ballast = os.urandom(30_000)
    workers = set(pool.map(once, range(50)))
    assert sorted(map(int, open("loads"))) == sorted(workers)
    assert len(cli(f"task list --json --app-id {pool.app_id}")) < 200_000
    assert list(pool.map(lambda a, b: [(len(a), x + y) for x, y in zip(a, b)], range(5), range(9), batch=3)) == [
        (3, 0), (3, 2), (3, 4), (2, 6), (2, 8)]
    assert list(pool.map(abs, range(0, -50_000, -1))) == [*range(50_000)] and not list(pool.map(abs, []))
assert cli("app list --json") == ""
"#,
    );
}

#[test]
fn each_failure_reaches_its_own_future_and_says_why() {
    check(
        r#"
import numpy
class Picky(Exception):
    def __init__(self, code, *, why):
        super().__init__(f"{code}: {why}")
        self.code, self.lock = code, threading.Lock()
class Unloadable:
    def __reduce__(self):
        return divmod, (1, 0)
def picky():
    raise Picky(7, why="no")
def count_and(act):
    with open("runs", "a") as log:
        log.write("x")
    return act()
def runs():
    count = len(open("runs").read())
    os.remove("runs")
    return count
def raises(kind, part, act):
    try:
        act()
    except kind as error:
        assert part in str(error), error
    else:
        raise SystemExit(f"no {kind}")
huge = lambda: numpy.zeros((2 << 30) + 1, "u1")
with scalebox.Executor(2) as pool:
    error = pool.submit(picky).exception()
    assert (type(error), str(error), error.code) == (Picky, "7: no", 7) and 'raise Picky(7' in str(error.__cause__)
    assert failure(pool.submit(max, 1, key=threading.Lock())).startswith("PicklingError: argument key of max, of type lock,")
    assert failure(pool.submit(threading.Lock().locked)).startswith("PicklingError: the function locked")
    assert failure(pool.submit(threading.Lock)).startswith("PicklingError: the result, of type lock,")
    assert failure(pool.submit(id, Unloadable())).startswith("CannotUnpickle: an argument cannot be unpickled in the worker: Zero")
    assert failure(pool.submit(Unloadable)).startswith("CannotUnpickle: the result cannot be unpickled: Zero")
    assert failure(pool.submit(max, 1, huge())).startswith("ValueError: argument 2 of max is too large")
    assert failure(pool.submit(huge)).startswith("ValueError: the result is too large")
    assert failure(pool.submit(count_and, lambda: os._exit(3))).startswith("WorkerCrashed: the worker exited") and runs() == 1
    assert "signal 9" in failure(pool.submit(count_and, lambda: os.kill(os.getpid(), 9))) and runs() == 3
    crash_at = lambda n: os._exit(1) if n == 3000 else n
    futures = [pool.submit(crash_at, n) for n in range(6000)]
    assert [n for n, future in enumerate(futures) if future.exception() or future.result() != n] == [3000]
    raises(ValueError, "each of 2 inputs, not 1 results", lambda: list(pool.map(lambda _: [1], "ab", batch=2)))
with scalebox.Executor(1, retries=2) as pool:
    assert failure(pool.submit(count_and, lambda: 1 / 0)).startswith("ZeroDivisionError") and runs() == 3
with scalebox.Executor(1, timeout=1, initializer=time.sleep, initargs=[1.5]) as pool:
    assert pool.submit(abs, -1).result() == 1
    assert failure(pool.submit(time.sleep, 600)).startswith("TimeoutError: the call ran past")
with scalebox.Executor(1, initializer=divmod, initargs=[1, 0]) as pool:
    assert failure(pool.submit(abs, 1)).startswith("BrokenProcessPool: the initializer has raised ZeroDivisionError")
    raises(cf.BrokenExecutor, "the initializer", lambda: pool.submit(abs, 1))
raises(TypeError, "max_tasks_per_child", lambda: scalebox.Executor(max_tasks_per_child=1))
raises(TypeError, "mem_gb must be a number", lambda: scalebox.Executor(mem_gb="2G"))
raises(ValueError, "cpu must be", lambda: scalebox.Executor(cpu=float("nan")))
raises(scalebox.Error, "max_workers is past the limit", lambda: scalebox.Executor(5000))
raises(Exception, "the initializer", lambda: scalebox.Executor(initializer=id, initargs=[threading.Lock()]))
assert cli("app list --json") == ""
"#,
    );
}

#[test]
fn only_calls_that_have_not_started_can_be_cancelled_and_a_stall_is_told() {
    let program = r#"
with scalebox.Executor(1) as pool:
    # After quick calls a worker takes further ones ahead, and those have not started either.
    for n in range(200):
        pool.submit(abs, n).result()
    first, second, third, last = (pool.submit(hold, name) for name in "abcd")
    until(pathlib.Path("a").exists)
    until(first.running)
    seen = first.cancel(), second.running(), second.cancel()
    cli("task cancel 203")
    until(third.cancelled)
    pathlib.Path("go").touch()
assert seen == (False, False, True), seen
assert (first.result(), last.result(), os.path.exists("b"), os.path.exists("c")) == ("a", "d", False, False)
pool = scalebox.Executor(gpu=64)
future = pool.submit(abs, 1)
assert "app 2" in failure(future)
"#;
    let sandbox = Sandbox::new();
    let mut driver = driver(&sandbox, program).spawn();
    wait_until("the stall", || driver.stderr().contains("scalebox: stalled: app 2") || !driver.is_running());
    assert!(driver.is_running(), "{}", driver.stderr());
    sandbox.scalebox("app cancel 2").ok();
    let ended = driver.wait();
    assert_eq!(ended.code, 0, "{}", ended.stderr);
}

#[test]
fn an_unnamed_executor_leaves_nothing_behind_however_its_driver_ends() {
    for signal in [Signal::INT, Signal::KILL] {
        let sandbox = Sandbox::new();
        let program = "signal.signal(signal.SIGINT, signal.default_int_handler)\n\
                       def work(_):\n    print(os.getpid(), file=open('worker', 'w'), flush=True)\n    time.sleep(600)\n\
                       with scalebox.Executor(1) as pool:\n    list(pool.map(work, [bytes(1 << 20)] * 9))";
        let mut driver = driver(&sandbox, program).spawn();
        let worker = sandbox.wait_for_file("worker").parse().unwrap();
        driver.signal(signal);
        driver.wait();
        wait_until("the worker's end", || !is_alive(worker));
        wait_until("the blobs' end", || sandbox.home().join("blobs").read_dir().unwrap().next().is_none());
        assert_eq!(sandbox.scalebox("app list --json").ok(), "");
    }
}

#[test]
fn a_named_map_is_whole_and_in_order_after_its_server_a_worker_and_its_driver_are_killed() {
    let mut fleet = Fleet::new(&[]);
    let program = r#"
import dataclasses
@dataclasses.dataclass
class Square:
    value: int
    ballast: bytes
def work(n):
    with open("runs", "a") as log:
        print(n, os.getpid(), file=log)
    turn = open("runs").read().splitlines().index(f"{n} {os.getpid()}")
    until(lambda: turn < int(pathlib.Path("limit").read_text() or 0))
    return Square(n * n if "odd" in {"odd", "even", "none"} else 0, bytes(100_000 * (n % 7 == 0)))
with scalebox.Executor(2, name="squares") as pool:
    results = list(pool.map(work, range(60)))
assert results == [Square(n * n, bytes(100_000 * (n % 7 == 0))) for n in range(60)]
"#;
    // So many runs may end. Both workers are then held in one more, and this gives the process of one of them.
    let go_to = |fleet: &Fleet, limit: usize| -> u32 {
        fleet.write("limit", limit.to_string());
        fleet.wait_for_lines("runs", limit + 2)[limit].split_once(' ').unwrap().1.parse().unwrap()
    };
    let mut first = driver(&fleet, program).spawn();
    go_to(&fleet, 10);
    fleet.restart_server();
    send_signal(go_to(&fleet, 20), Signal::KILL);
    fleet.wait_for_lines("runs", 23);
    go_to(&fleet, 31);
    fleet.wait_for_tasks(1, "succeeded", 30);
    first.signal(Signal::KILL);
    first.wait();

    let before = fleet.lines("runs").len();
    let mut second = driver(&fleet, program).spawn();
    fleet.wait_for_lines("runs", before + 2);
    fleet.write("limit", "100");
    let ended = second.wait();
    assert_eq!(ended.code, 0, "{}", ended.stderr);
    driver(&fleet, program).ok();
    assert_eq!(fleet.lines("runs").len(), before + 30);
}

#[test]
fn a_named_executor_runs_again_what_has_changed_or_failed_and_nothing_else() {
    let sandbox = Sandbox::new();
    let program = r#"
import library
with scalebox.Executor(name="study", initializer=library.start, initargs=[os.environ["SEED"]]) as pool:
    cf.wait([pool.submit(library.work, argument) for argument in (1, 1, {"a", "b", "c"}, 0, *sys.argv[1:])])
"#;
    let library = "import helpers, threading\nLOCK, OFFSET = threading.Lock(), 1\ndef start(seed): pass\n\
                   def work(n):\n    with LOCK, open('runs', 'a') as log:\n        log.write('x')\n    \
                   return helpers.check(n), OFFSET\ndef unused(): return 5\n";
    let runs = |library: &str, helper: &str, seed: &str, more: &[&str]| {
        sandbox.write("library.py", library);
        sandbox.write("helpers.py", format!("def check(n): return n or {helper}"));
        sandbox.write("runs", "");
        // Python would take a file of the same size and second for unchanged.
        let call = driver(&sandbox, program).env("PYTHONDONTWRITEBYTECODE", "1");
        more.iter().fold(call, |call, word| call.arg(word)).env("SEED", seed).ok();
        sandbox.read("runs").len()
    };
    assert_eq!(runs(library, "1 / n", "1", &[]), 4);
    assert_eq!(runs(&format!("# moved\n{}", library.replace('5', "6")), "1 / n", "1", &["new"]), 2);
    assert_eq!(runs(&library.replace("), 1", "), 2"), "1 / n", "1", &[]), 4);
    assert_eq!(runs(library, "2 / n", "1", &[]), 4);
    assert_eq!(runs(library, "1 / n", "2", &[]), 4);
}

#[test]
fn a_name_counts_only_within_its_directory() {
    check(
        r#"
def read_in(directory):
    os.chdir(directory)
    with scalebox.Executor(1, name="read") as pool:
        return pool.submit(pathlib.Path.read_text, pathlib.Path("data")).result()
for name in "ab":
    os.mkdir(name)
    pathlib.Path(name, "data").write_text(name)
assert [read_in("a"), read_in("../b")] == ["a", "b"]
os.remove("../a/data")
assert read_in("../a") == "a"
"#,
    );
}

#[test]
fn large_values_reach_a_host_that_cannot_see_the_server_and_are_not_kept() {
    let fleet = Fleet::new(&[]);
    let token = fleet.scalebox("server join-token").ok();
    let hidden = "mount -t tmpfs none \"$SERVER_HOME\" && exec scalebox agent --name far --cluster far";
    let agent = fleet.program("unshare").arg("-rm").arg("sh").arg("-c").arg(hidden).env("SERVER_HOME", fleet.home());
    let _agent = agent.env("SCALEBOX_HOME", fleet.agent_home("far")).env("SCALEBOX_JOIN", token.trim()).spawn();
    let program = r#"
import numpy
big = numpy.arange((260 << 20) // 8)
def flip(array):
    array[0] = 7
    return "blobs" in os.listdir(os.environ["SCALEBOX_HOME"]), array
for cluster in ("local", "far"):
    with scalebox.Executor(1, cluster=cluster) as pool:
        sees_server, back = pool.submit(flip, big).result()
        assert sees_server == (cluster == "local") and back[0] == 7 and (back[1:] == big[1:]).all()
        assert blobs() == [] or max(blobs()) < 10_000
        pathlib.Path("go").unlink(missing_ok=True)
        pool.submit(hold, cluster)
        futures = [pool.submit(lambda array, n: int(array[n]), big[:1 << 20], n) for n in range(5)]
        assert [size for size in blobs() if size > 10_000] == [8 << 20]
        # A standby that takes over has none of the files.
        until(pathlib.Path(cluster).exists)
        [path.unlink() for path in pathlib.Path(os.environ["SCALEBOX_HOME"]).glob("blobs/*/*")]
        pathlib.Path("go").touch()
        assert [future.result() for future in futures] == [*range(5)]
until(lambda: not os.listdir(os.environ["SCALEBOX_HOME"] + "/blobs"))
assert sum(path.stat().st_size for path in pathlib.Path(os.environ["SCALEBOX_HOME"]).glob("state.db*")) < 20 << 20
"#;
    driver(&fleet, program).ok();
}

#[test]
fn the_manuals_examples_work() {
    let sandbox = Sandbox::new();
    let read = |path| std::fs::read_to_string(format!("{REPOSITORY}/{path}")).unwrap();
    let page = read("README.md") + &read("docs/executor.md");
    let blocks: Vec<_> = page.split("```").skip(1).step_by(2).collect();
    let examples =
        blocks.windows(2).filter_map(|pair| pair[0].strip_prefix("python\n").zip(pair[1].strip_prefix("text\n")));
    let mut count = 0;
    for (program, output) in examples {
        sandbox.write("example.py", program);
        assert_eq!(with_package(sandbox.shell("python3 example.py")).ok(), output);
        count += 1;
    }
    assert_eq!(count, page.matches("```python").count());
}

#[test]
fn a_resident_function_may_return_numpy_values() {
    let sandbox = Sandbox::new();
    let work = "import numpy, scalebox\n\
                scalebox.resident(lambda _: {'mean': numpy.float32(0.5), 'rows': numpy.eye(2, dtype=int)}).serve()";
    sandbox.write("work.py", work);
    sandbox.app("modules: {work: {run: [python3, work.py], parameters: {resident: yes}}}");
    let program = "app = scalebox.start('.')\napp.add('a')\nprint(next(app.results()).value)";
    assert_eq!(driver(&sandbox, program).ok(), "{'mean': 0.5, 'rows': [[1, 0], [0, 1]]}\n");
}
