//! What a script leaves running: it is waited for, and its failure is the task's.

use crate::support::*;
use serde_json::{Value, json};

/// Waits until the script, which is `$$` even in a subshell, has ended.
const OUTLIVE: &str = "while kill -0 $$ 2> /dev/null; do sleep 0.01; done";

fn start(sandbox: &Sandbox, settings: Value, script: &str) -> u64 {
    sandbox.script("code/run.sh", &script.replace("OUTLIVE", OUTLIVE));
    let work = json!({"arguments": {"code_path": "./code"}, "parameters": settings, "sink_modules": ["next"]});
    sandbox.app(&json!({"modules": {"work": work, "next": {"run": "true"}}}).to_string());
    sandbox.scalebox("run").stdin("work,one\n").app_id()
}

/// The record of the script's one attempt.
fn run(sandbox: &Sandbox, settings: Value, script: &str, code: i32) -> Value {
    let app = start(sandbox, settings, script);
    sandbox.scalebox(format!("app wait --timeout 60 {app}")).exits(code);
    sandbox.record(sandbox.tasks(app)[0]["id"].as_u64().unwrap())
}

fn patient() -> Value {
    json!({"grace_seconds": 600})
}

fn is_gone(sandbox: &Sandbox) -> bool {
    !is_alive(sandbox.wait_for_file("pid").parse().unwrap())
}

#[test]
fn a_childs_output_calls_and_files_count() {
    let sandbox = Sandbox::new();
    let script = r#"
        (OUTLIVE; sleep 0.3; echo late; scalebox task add called; echo listed > $WORK_DIR/sink-tasks.txt) &
        echo data | tee >(OUTLIVE; sleep 0.3; gzip > packed.gz)"#;
    assert_eq!(run(&sandbox, patient(), script, 0)["stdout"], "data\nlate\n");
    assert_eq!(routes(&sandbox.tasks(1)), ["next:called", "next:listed", "work:one"]);
    assert_eq!(sandbox.shell("gunzip < packed.gz").ok(), "data\n");
}

#[test]
fn a_child_that_fails_fails_the_task_and_is_named() {
    let sandbox = Sandbox::new();
    let record = run(&sandbox, patient(), "echo next > $WORK_DIR/sink-tasks.txt; (OUTLIVE; exit 3) &", 1);
    assert_eq!(table(&sandbox.tasks(1), "cause code"), ["background 3"]);
    assert_contains(record["message"].as_str().unwrap(), "exited with code 3, in the background");
    let record = run(&sandbox, patient(), "sh -c 'sleep 0.5; exit 5' &", 1);
    assert_eq!(record["code"], 5);
    let substitution = "echo data | tee >(echo $BASHPID > pid; exec gzip > /dev/full)
        until [ -s pid ] && [ ! -e /proc/$(< pid) ]; do sleep 0.01; done";
    assert_contains(
        run(&sandbox, patient(), substitution, 1)["message"].as_str().unwrap(),
        "`gzip` exited with code 1",
    );
    let orphan = "(sh -c 'sleep 0.2; exit 4' & echo $! > pid); while kill -0 $(< pid); do sleep 0.01; done";
    assert_contains(run(&sandbox, patient(), orphan, 1)["message"].as_str().unwrap(), "`sh` exited with code 4");
}

#[test]
fn a_shell_line_knows_of_a_child_that_failed_before_its_end() {
    let sandbox = Sandbox::new();
    let outlast = "while [ -e /proc/$first ]; do sleep 0.01; done";
    for (line, named) in [
        (format!("test -e absent & first=$!\n{outlast}"), "line 1: `test -e absent` exited with code 1"),
        (format!("{{ true\nfalse; }} & first=$!\ntrue &\n{outlast}"), "line 2: `false` exited with code 1"),
        (format!("true > >(gzip > absent/f); first=$!; {outlast}"), "`gzip > absent/f` exited with code 1"),
    ] {
        sandbox.app(&json!({"modules": {"work": {"run": line}}}).to_string());
        assert_contains(&sandbox.scalebox("run --wait").stdin("x\n").fails(1), named);
    }
    sandbox.run_app("modules: {work: {run: 'false & wait $! || true'}}", "x\n", 0);
}

#[test]
fn a_child_that_outlasts_the_grace_is_killed_and_named() {
    let sandbox = Sandbox::new();
    let record = run(&sandbox, json!({"grace_seconds": 1}), "trap '' TERM; sleep 600 & echo $! > pid", 1);
    assert_eq!(table(&sandbox.tasks(1), "cause code"), ["background 137"]);
    assert_contains(record["message"].as_str().unwrap(), "`sleep 600` still ran 1 s after the script's end");
    assert!(is_gone(&sandbox));
}

#[test]
fn a_child_that_someone_else_kills_has_failed() {
    let sandbox = Sandbox::new();
    // The first child's output shows that the runner has been at work since the script's end.
    let app = start(&sandbox, patient(), "sleep 600 & (OUTLIVE; scalebox global set seen yes; echo $! > pid) &");
    kill(sandbox.wait_for_file("pid").parse().unwrap());
    sandbox.wait_for_tasks(app, "failed", 1);
    assert_contains(sandbox.record(1)["message"].as_str().unwrap(), "was ended by signal 9");
}

#[test]
fn a_script_may_end_its_own_helpers() {
    let sandbox = Sandbox::new();
    for script in [
        "sleep 600 & pid=$!; until [ $(< /proc/$pid/comm) = sleep ]; do :; done; trap 'kill $pid' EXIT",
        "sleep 600 & kill -9 $!",
        "(trap 'OUTLIVE; exit 143' TERM; : > up; while :; do sleep 0.01; done) & until [ -e up ]; do :; done; kill $!",
        "head -1 < <(yes)",
        "cat <(grep absent /dev/null) | sort",
        "while read -r line; do :; done < <(grep absent /dev/null)",
    ] {
        run(&sandbox, patient(), script, 0);
    }
}

#[test]
fn a_daemon_is_ended_with_a_note_and_setups_daemons_are_no_tasks() {
    let sandbox = Sandbox::new();
    sandbox.script("code/setup.sh", "sleep 601 & (until [ -e pid ]; do sleep 0.01; done; exit 9) & echo $! > failing");
    let script = "setsid sleep 600 & echo $! > pid; while kill -0 $(< failing); do sleep 0.01; done
        until [ $(< /proc/$!/comm) = sleep ]; do :; done";
    let notes = run(&sandbox, patient(), script, 0)["notes"].to_string();
    assert_contains(&notes, "a daemon was ended with the script: `sleep 600`;");
    assert!(is_gone(&sandbox));
}

#[test]
fn nothing_is_awaited_after_a_failure_or_under_background_kill() {
    for (background, code) in [("wait", 1), ("kill", 0)] {
        let sandbox = Sandbox::new();
        let settings = json!({"grace_seconds": 600, "background": background});
        let record = run(&sandbox, settings, &format!("sleep 600 & echo $! > pid; (false &); exit {code}"), code);
        assert_eq!(record["cause"], "exit");
        assert!(is_gone(&sandbox));
    }
}

#[test]
fn the_time_limit_and_a_cancel_hold_during_the_grace() {
    let sandbox = Sandbox::new();
    let settings = json!({"grace_seconds": 600, "task_max_seconds": 1});
    assert_eq!(run(&sandbox, settings, "sleep 600 &", 1)["cause"], "timeout");
    let app = start(&sandbox, patient(), "(OUTLIVE; echo $BASHPID > pid; exec sleep 600) &");
    sandbox.wait_for_file("pid");
    sandbox.scalebox("task cancel 2").ok();
    sandbox.wait_for_tasks(app, "cancelled", 1);
    wait_until("the child to end", || is_gone(&sandbox));
}

#[test]
fn the_children_of_teardown_and_of_a_resident_script_may_finish() {
    let sandbox = Sandbox::new();
    let late = |file: &str| format!("({OUTLIVE}; sleep 0.3; echo done > {file}) &");
    sandbox.script("code/teardown.sh", &late("torn-down"));
    let script = format!(r#"read -r task; echo '{{"id":1,"code":0}}' >&3; {}"#, late("served"));
    run(&sandbox, json!({"grace_seconds": 600, "resident": "yes"}), &script, 0);
    sandbox.scalebox("app set-finished --app-id 1").ok();
    assert_eq!([sandbox.wait_for_file("served"), sandbox.wait_for_file("torn-down")], ["done", "done"]);
}
