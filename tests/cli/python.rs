//! The Python package, on the real binary.

use crate::support::*;

fn python(sandbox: &Sandbox, arguments: &str) -> Call {
    let call = sandbox.shell(&format!("python3 {arguments}")).env("PYTHONDONTWRITEBYTECODE", "1");
    call.env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/python"))
}

#[test]
fn the_example_counts_words() {
    let sandbox = Sandbox::new();
    (1..=40).for_each(|n| drop(sandbox.write(format!("texts/{n}, a"), format!("One two, TWO\n{}", "many ".repeat(n)))));
    let example = concat!("'", env!("CARGO_MANIFEST_DIR"), "/examples/words/top_words.py' texts/*");
    assert_eq!(python(&sandbox, example).ok(), "820 many\n80 two\n40 one\n");
}

#[test]
fn a_function_emits_joins_fails_and_logs_per_task() {
    for batch in [1, 8] {
        let sandbox = Sandbox::new();
        sandbox.write(
            "work.py",
            r#"
import scalebox
@scalebox.resident
def work(task):
    print("on", task.body)
    left = task.decrement("-left(1)")
    if task.attempt == 1 and task.body == "3":
        raise scalebox.Fail(91, "once")
    if left == 0:
        task.emit("-all, {done}", "merge", {"by": "数"})
    return 10 // int(task.body)
work.serve()
"#,
        );
        let settings = format!("{{resident: yes, task_batch_size: {batch}, retry_rules: ['91']}}");
        sandbox.app(&format!("modules: {{work: {{run: [python3, work.py], slots: [h0], parameters: {settings}}}, merge: {{run: 'echo $1'}}}}"));
        sandbox.write(
            "drive.py",
            r#"
import scalebox
app = scalebox.start(".")
app.create_semaphore("-left(1)", 5)
print(app.add(map(str, range(5))), app.add("4"))
for result in app.results(in_order=True):
    print(result.code, result.stdout.split(), "ZeroDivisionError" in result.stderr, result.headers.get("by"))
print(app.wait(), app.semaphore("-left(1)"))
try:
    app.pull("empty")
except scalebox.NotFound as error:
    print("empty" in str(error))
"#,
        );
        let expected = "5 0\n1 ['on', '0'] True None\n0 ['on', '1', '10'] False None\n0 ['on', '2', '5'] False None\n\
                        0 ['on', '3', '3'] False None\n0 ['on', '4', '2'] False None\n0 ['-all,', '{done}'] False 数\nFalse 0\nTrue\n";
        assert_eq!(python(&sandbox, "drive.py").ok(), expected);
    }
}

/// `body` is that of a resident function of `task`, in an app whose other module is `next`.
fn resident_app(sandbox: &Sandbox, body: &str, settings: &str) {
    let head = "import logging, pathlib, subprocess, sys, time, scalebox\nlogging.basicConfig(format='%(message)s')";
    sandbox.write("work.py", format!("{head}\n@scalebox.resident\ndef work(task):{body}\nwork.serve()\n"));
    let work = format!("{{run: [python3, work.py], slots: [h0], parameters: {{resident: yes, {settings}}}}}");
    sandbox.app(&format!("modules: {{work: {work}, next: }}"));
}

#[test]
fn in_a_batch_each_task_gets_its_own_log_however_it_prints() {
    let sandbox = Sandbox::new();
    let body = r#"
    print(task.body, end=" ", flush=True)
    sys.stdout.buffer.write(b"bytes")
    logging.warning(task.body)
    subprocess.run(["true"], stdout=sys.stdout, check=True)"#;
    resident_app(&sandbox, body, "task_batch_size: 16");
    let drive = "import scalebox\napp = scalebox.start('.')\napp.add(range(100))\n\
                 print(sum((r.stdout, r.stderr) == (f'{r.body} bytes', f'{r.body}\\n') for r in app.results()))";
    assert_eq!(python(&sandbox, "-").stdin(drive).ok(), "100\n");
}

#[test]
fn in_a_batch_output_that_is_not_text_is_kept_exactly() {
    let sandbox = Sandbox::new();
    let body = r#"
    sys.stdout.buffer.write(b"\xff" + task.body.encode())"#;
    resident_app(&sandbox, body, "task_batch_size: 16");
    python(&sandbox, "-").stdin("import scalebox\nscalebox.start('.').add(['a', 'b', 'c'])").ok();
    assert_eq!(sandbox.scalebox("app output -k --follow").exits(0).stdout_bytes, b"\xffa\xffb\xffc");
}

#[test]
fn in_a_batch_a_task_that_exits_or_is_stopped_keeps_its_log() {
    let sandbox = Sandbox::new();
    let body = r#"
    print("on", task.body)
    pathlib.Path(task.body).touch()
    sys.exit(3) if task.body == "leave" else time.sleep(600)"#;
    resident_app(&sandbox, body, "task_batch_size: 16");
    python(&sandbox, "-c 'import scalebox; scalebox.start(\".\").add(\"leave\")'").ok();
    sandbox.wait_for_tasks(1, "failed", 1);
    sandbox.scalebox("task add --app-id 1 hang").ok();
    wait_until("the second task", || sandbox.path("hang").exists());
    sandbox.scalebox("task cancel 2").ok();
    sandbox.wait_for_tasks(1, "cancelled", 1);
    assert_eq!([1, 2].map(|id| sandbox.scalebox(format!("task logs {id}")).ok()), ["on leave\n", "on hang\n"]);
}

#[test]
fn values_become_text_that_a_script_can_read_or_fail_their_task() {
    let sandbox = Sandbox::new();
    let body = r#"
    task.emit({"名": [1]} if task.body == "/a" else b"\xff", "next", {"from": pathlib.Path(task.body), "n": 2})
    if task.body == "/a":
        return scalebox.App(1).add([b"direct"], "next")"#;
    resident_app(&sandbox, body, "quarantine: no");
    let drive = r#"
import pathlib, scalebox
app = scalebox.start(".")
app.add(pathlib.Path("/a"))
app.wait()
app.add([7])
for result in app.results(in_order=True):
    print(result.body, result.stdout.strip() or result.headers.get("from"), "surrogates" in result.stderr)
"#;
    let expected = "/a 1 False\ndirect None False\n{\"名\":[1]} /a False\n7 None True\n";
    assert_eq!(python(&sandbox, "-").stdin(drive).ok(), expected);
}

#[test]
fn a_returned_value_keeps_its_type_whatever_is_printed() {
    let body = r#"
    print('{"printed": 1}', end="")
    return eval(task.body, {"array": __import__("array")})"#;
    let drive = r#"
import scalebox
app = scalebox.start(".")
app.add(['"123"', "123", "None", r'"a\nb"', "[float('nan'), 1e999]", "array.array('i', [1, 2])", "{1}"])
for result in app.results(in_order=True):
    print(repr(result.json()) + " " + repr(result.value) if result.ok else result.stderr.splitlines()[-1])
"#;
    let expected = "'123' '123'\n123 123\nNone None\n'a\\nb' 'a\\nb'\n[nan, inf] [nan, inf]\n[1, 2] [1, 2]\n\
                    TypeError: JSON cannot hold a value of type set\n";
    for batch in [1, 8] {
        let sandbox = Sandbox::new();
        resident_app(&sandbox, body, &format!("task_batch_size: {batch}"));
        assert_eq!(python(&sandbox, "-").stdin(drive).ok(), expected);
    }
}

#[test]
fn a_driver_streams_its_tasks_and_hears_of_warnings_and_stalls() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {train: {run: 'true', parameters: {slot_req: {licence: 4}, own_setting: 1}}}");
    let drive = r#"
import scalebox, time
app = scalebox.start(".")
def bodies():
    yield "first"
    while not app.show()["tasks"]["ready"]:
        time.sleep(0.02)
app.add(bodies())
print(list(app.results()))
"#;
    sandbox.write("drive.py", drive);
    let mut driver = python(&sandbox, "drive.py").spawn();
    wait_until("the stall", || driver.stderr().contains("stalled: app 1, module train"));
    assert_contains(&driver.stderr(), "unknown setting `own_setting`");
    sandbox.scalebox("app cancel 1").ok();
    assert_contains(&driver.wait().stderr, "Incomplete: app 1: cancelling the app");
}

/// `raised(call)` prints what the call raises.
const RAISED: &str = r#"
import scalebox
app = scalebox.start(".")
def raised(call):
    try:
        print("gave", call())
    except (scalebox.Error, TypeError, ValueError) as error:
        print(type(error).__name__, error)
"#;

#[test]
fn a_driver_takes_no_part_for_the_whole() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {run: 'seq -s, 99999; false', slots: [h0], parameters: {max_failures: 1}}}");
    let drive = r#"
raised(lambda: app.add([""]))
raised(lambda: app.add([None]))
app.add(range(100))
raised(lambda: next(app.results()).json())
raised(lambda: list(app.results()))
raised(app.wait)
raised(lambda: scalebox.start(".").wait(float("nan")))
"#;
    let printed = python(&sandbox, "-").stdin(RAISED.to_owned() + drive).ok();
    let expected = ["cannot be empty", "TypeError", "is no JSON", "max_failures", "gave False", "Error"];
    assert_eq!(printed.lines().count(), expected.len(), "{printed}");
    printed.lines().zip(expected).for_each(|(line, part)| assert_contains(line, part));
}

#[test]
fn a_name_is_never_a_regex() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: }");
    let drive = r#"
app.create_semaphore("a1 数-#", 5)
raised(lambda: app.decrement("a(1) 数-#"))
raised(lambda: app.variable("a(1)"))
app.create_semaphore("a(1) 数-#", 3)
app.set_variable("a(1)", "{}")
print(app.decrement("a(1) 数-#"), app.semaphore("a1 数-#"), app.variable("a(1)"))
"#;
    let expected = "NotFound there is no semaphore `a(1) 数-#`\nNotFound there is no variable `a(1)`\n2 5 {}\n";
    assert_eq!(python(&sandbox, "-").stdin(RAISED.to_owned() + drive).ok(), expected);
}

#[test]
fn equal_bodies_of_one_add_each_give_a_result() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {run: 'echo $1'}}");
    let drive = r#"
bodies = [f"sentence {n % 19}" for n in range(50)]
print(app.add(iter(bodies)), app.add(bodies))
print([result.stdout.strip() for result in app.results(in_order=True)] == bodies)
"#;
    assert_eq!(python(&sandbox, "-").stdin(RAISED.to_owned() + drive).ok(), "50 0\nTrue\n");
}

#[test]
fn the_manual_names_every_call() {
    let list = "import scalebox\nfor name in vars(scalebox).keys() & scalebox.__all__:\n    \
                print(name, *(member for member in vars(getattr(scalebox, name)) if member[0] != '_'))";
    let names = python(&Sandbox::new(), "-").stdin(list).ok();
    let code = include_str!("../../docs/resident.md").split('`').skip(1).step_by(2);
    let words: Vec<_> = code.flat_map(|code| code.split(|c: char| !c.is_alphanumeric() && c != '_')).collect();
    assert_eq!(names.split_whitespace().filter(|name| !words.contains(name)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn results_can_be_narrowed_to_a_module_that_exists() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {first: {sink_modules: [last]}, last: }");
    let drive = r#"
app.add(["a"])
raised(lambda: [result.module for result in app.results("last")])
raised(lambda: list(app.results("lst")))
"#;
    assert_contains(&python(&sandbox, "-").stdin(RAISED.to_owned() + drive).ok(), "gave ['last']\nNotFound ");
}

#[test]
fn long_output_is_whole_and_output_that_was_cut_raises() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {data: {run: seq 100000}, log: {run: seq 100000, parameters: {output_text_size: 200}}}");
    let drive = r#"
app.add(["log,a"]), app.add(["b"], "log")
raised(lambda: [(result.body, len(result.stdout.split())) for result in app.results("data")])
raised(lambda: next(app.results("log")).stdout)
raised(lambda: list(app.results()))
"#;
    let printed = python(&sandbox, "-").stdin(RAISED.to_owned() + drive).ok();
    assert!(printed.starts_with("gave [('log,a', 100000)]\nIncomplete "), "{printed}");
    assert_eq!(printed.matches("the standard output of task 2 was cut").count(), 2, "{printed}");
}

#[test]
fn a_body_and_an_output_that_are_not_text_come_back_exactly() {
    let sandbox = Sandbox::new();
    sandbox.app(r#"modules: {print: {run: 'printf "\377\0%s" "$1"'}}"#);
    let drive = r#"
import os
app.add([b"caf\xe9"])
raised(lambda: [(os.fsencode(result.body), os.fsencode(result.stdout)) for result in app.results()])
"#;
    let printed = python(&sandbox, "-").stdin(RAISED.to_owned() + drive).ok();
    assert_eq!(printed.trim_end(), r"gave [(b'caf\xe9', b'\xff\x00caf\xe9')]");
}

#[test]
fn a_wait_raises_for_a_vtask_that_never_reached_its_tail() {
    let sandbox = Sandbox::new();
    sandbox
        .app("modules: {first: {run: 'true', parameters: {vtask_role: head}}, last: {parameters: {vtask_role: tail}}}");
    let printed = python(&sandbox, "-").stdin(RAISED.to_owned() + "app.add('a')\nraised(app.wait)").ok();
    assert_eq!(printed, "Incomplete app 1: vtask 1 (`a`) never reached tail module last\n");
}

#[test]
fn ctrl_c_pauses_the_app_that_a_driver_started_wherever_it_strikes() {
    let caught = "with contextlib.suppress(KeyboardInterrupt): print('ready', flush=True); app.wait()";
    let in_a_loop = "for result in app.results(): print('ready', flush=True); time.sleep(600)";
    for rest in [caught, in_a_loop] {
        let fleet = Fleet::new(&[]);
        fleet.app("modules: {work: {slots: [h0], run: '[ $1 = a ] || ./await go'}}");
        let start = "import contextlib, scalebox, signal, time\n\
                     signal.signal(signal.SIGINT, signal.default_int_handler)\n\
                     app = scalebox.start('.')\napp.add(['a', 'b', 'c'])";
        fleet.write("drive.py", format!("{start}\n{rest}"));
        let mut driver = python(&fleet, "drive.py").spawn();
        wait_until("the driver", || driver.stdout().contains("ready"));
        wait_until("the second task", || fleet.table(1, "status")[1] == "running");
        driver.signal(Signal::INT);
        assert_contains(&driver.wait().stderr, "scalebox app resume --app-id 1");
        assert_eq!(fleet.table(1, "status"), ["succeeded", "ready", "ready"]);
        fleet.release("go");
        let go_on = "import scalebox\napp = scalebox.App(1)\napp.resume()\nprint(app.wait())";
        assert_eq!(python(&fleet, "-").stdin(go_on).ok(), "True\n");
    }
}

#[test]
fn a_driver_finds_tasks_reads_the_outcome_and_prunes() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {run: 'test $1 = a'}}");
    sandbox.write(
        "drive.py",
        r#"
import datetime, scalebox
app = scalebox.start(".")
app.add(["a", "b"], fields={"lane": 1})
app.wait()
print(app.outcome(), [task["body"] for task in app.tasks(status="failed", fields={"lane": 1})], app.tasks(body="c*"))
print(scalebox.prune("0s"), [gone["id"] for gone in scalebox.prune(datetime.timedelta(0), failed=True)])
"#,
    );
    assert_eq!(python(&sandbox, "drive.py").ok(), "failed ['b'] []\n[] [1]\n");
}

#[test]
fn only_a_module_that_has_lost_results_to_keep_days_is_incomplete() {
    let sandbox = Sandbox::new();
    sandbox.app("{keep_days: 0.00001, modules: {old: {run: 'true'}, kept: {run: 'false'}}}");
    sandbox.scalebox("run --wait --sink-module old a").ok();
    sandbox.scalebox("task add --app-id 1 --sink-module kept b").ok();
    wait_until("the sweep", || table(&sandbox.tasks(1), "body") == ["b"]);
    let read = |module| {
        python(&sandbox, "-").stdin(format!("import scalebox\nprint(len([*scalebox.App(1).results({module})]))"))
    };
    assert_eq!(read("'kept'").ok(), "1\n");
    for module in ["'old'", "None"] {
        assert_contains(&read(module).exits(1).stderr, "`keep_days` has deleted 1 of");
    }
}
