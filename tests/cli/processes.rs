//! A task's processes: how they start, how they end, and that none is left.

use crate::support::*;
use serde_json::Value;
use std::os::unix::fs::PermissionsExt;

/// Leaves a background child, one in a session of its own with no variables, and one that ignores TERM.
const UNRULY: &str = r#"
    sleep 600 & plain=$!
    env -i setsid sleep 600 & detached=$!
    (trap '' TERM; echo > ignoring; exec sleep 600) & stubborn=$!
    until [ -e ignoring ]; do sleep 0.01; done
    echo $$ $plain $detached $stubborn > pids
    wait"#;

fn pids(sandbox: &Sandbox, file: &str) -> Vec<u32> {
    sandbox.wait_for_file(file).split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

fn record(sandbox: &Sandbox, task: u64) -> Value {
    sandbox.scalebox(format!("task show {task} --json")).json()["records"][0].take()
}

fn start(sandbox: &Sandbox, settings: &str, script: &str) -> u64 {
    sandbox.script("code/run.sh", script);
    sandbox.app(&format!("modules: {{work: {{slots: [h0], arguments: {{code_path: ./code, {settings}}}}}}}"));
    sandbox.scalebox("run").stdin("one\n").app_id()
}

#[test]
fn a_timeout_ends_the_whole_tree() {
    let sandbox = Sandbox::new();
    let app = start(&sandbox, "task_max_seconds: 3, grace_seconds: 0.2", UNRULY);
    let tree = pids(&sandbox, "pids");
    sandbox.wait_for_tasks(app, "failed", 1);
    assert_eq!(tree.into_iter().filter(|&pid| is_alive(pid)).count(), 0);
    assert_eq!(record(&sandbox, 1)["cause"], "timeout");
}

#[test]
fn a_cancel_ends_the_whole_tree() {
    let sandbox = Sandbox::new();
    start(&sandbox, "grace_seconds: 0.2", UNRULY);
    let tree = pids(&sandbox, "pids");
    sandbox.scalebox("task cancel 1").ok();
    wait_until("the tree to end", || !tree.iter().any(|&pid| is_alive(pid)));
}

#[test]
fn a_script_that_traps_term_gets_its_grace_and_has_not_succeeded() {
    let sandbox = Sandbox::new();
    let script = "trap 'sleep 0.2; echo tidy; exit 0' TERM\nsleep 600 & wait";
    let app = start(&sandbox, "task_max_seconds: 2, grace_seconds: 60", script);
    sandbox.wait_for_tasks(app, "failed", 1);
    let record = record(&sandbox, 1);
    assert_eq!((&record["code"], &record["stdout"]), (&124.into(), &"tidy\n".into()));
}

#[test]
fn a_child_that_holds_stdout_does_not_hold_the_task() {
    let sandbox = Sandbox::new();
    let app = start(&sandbox, "grace_seconds: 600", "setsid sleep 600 &\necho $! > pids\necho done");
    sandbox.wait_for_tasks(app, "succeeded", 1);
    assert!(!is_alive(pids(&sandbox, "pids")[0]));
    assert_eq!(record(&sandbox, 1)["stdout"], "done\n");
}

/// The first attempt leaves an unruly tree. The second notes which of its processes are alive as it starts.
fn retry_after_killing(victims: impl Fn(&Sandbox, u32) -> Vec<u32>) {
    let sandbox = Sandbox::new();
    let retry = r#"
    if [ -e pids ]; then
        for pid in $(cat pids); do grep -s State: /proc/$pid/status | grep -v zombie; done > survivors
        exit 0
    fi
    echo $PPID > runner"#;
    let app = start(&sandbox, "grace_seconds: 600", &format!("{retry}{UNRULY}"));
    pids(&sandbox, "pids");
    let victims = victims(&sandbox, pids(&sandbox, "runner")[0]);
    // Stopped first, so that none of them can clear up after another.
    victims.iter().for_each(|&pid| send_signal(pid, Signal::STOP));
    victims.into_iter().rev().for_each(kill);
    sandbox.wait_for_tasks(app, "succeeded", 1);
    assert!(sandbox.path("survivors").exists());
    assert_eq!(sandbox.read("survivors"), "");
}

#[test]
fn nothing_of_an_attempt_outlives_its_killed_agent() {
    retry_after_killing(|sandbox, _| vec![sandbox.agent_pid("h0")]);
}

#[test]
fn nothing_of_an_attempt_outlives_its_killed_runner() {
    retry_after_killing(|_, runner| vec![runner]);
}

#[test]
fn nothing_of_an_attempt_outlives_both_its_agent_and_its_runner() {
    retry_after_killing(|sandbox, runner| vec![sandbox.agent_pid("h0"), runner]);
}

#[test]
fn a_task_that_kills_its_runner_fails_alone() {
    let sandbox = Sandbox::new();
    sandbox.app(r#"modules: {work: {slots: [h0], run: '[ "$1" != bad ] || kill -9 $PPID'}}"#);
    let app = sandbox.scalebox("run --wait").stdin("a\nb\nbad\nc\nd\n").exits(1).app_id();
    let codes: Vec<_> = sandbox.tasks(app).iter().map(|task| task["code"].as_i64().unwrap()).collect();
    assert_eq!(codes, [0, 0, 123, 0, 0]);
}

#[test]
fn a_code_and_the_event_that_it_stands_for_are_told_apart() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {run: ['./{}'], arguments: {task_max_seconds: 2, quarantine: no}}}");
    for (name, script) in [("a", "exit 137"), ("b", "kill -9 $$"), ("c", "exit 124"), ("d", "sleep 600")] {
        sandbox.script(name, script);
    }
    let app = sandbox.scalebox("run --wait").stdin("a\nb\nc\nd\nmissing\n").exits(1).app_id();
    let ends: Vec<_> = sandbox.tasks(app).iter().map(|task| format!("{} {}", task["code"], task["cause"])).collect();
    assert_eq!(ends.join(" ").replace('"', ""), "137 exit 137 signal 124 exit 124 timeout 125 could_not_start");
    assert_contains(record(&sandbox, 5)["message"].as_str().unwrap(), "./missing: not found");
}

#[test]
fn scripts_run_as_people_save_them() {
    let sandbox = Sandbox::new();
    let body = "if [[ -f $(dirname \"$0\")/run.sh ]]; then\n  echo \"got $1\"\nfi\n";
    for (text, mode) in [
        (format!("#!/usr/bin/env bash\n{body}"), 0o644),
        (body.into(), 0o755),
        (format!("#!/usr/bin/env bash\n{body}").replace('\n', "\r\n"), 0o755),
        (format!("\u{feff}#!/bin/bash -e\n{body}").replace('\n', "\r\n"), 0o644),
    ] {
        std::fs::set_permissions(sandbox.write("code/run.sh", &text), PermissionsExt::from_mode(mode)).unwrap();
        sandbox.app("modules: {work: {arguments: {code_path: ./code}}}");
        let app = sandbox.scalebox("run --wait").stdin("x\n").app_id();
        assert_eq!(record(&sandbox, sandbox.tasks(app)[0]["id"].as_u64().unwrap())["stdout"], "got x\n", "{text:?}");
    }
}

#[test]
fn a_script_that_cannot_run_has_the_cause_named() {
    let sandbox = Sandbox::new();
    for (text, cause) in [
        ("#!/no/such/python\n", "/no/such/python"),
        ("#!/bin/bash\r\necho ${BASH_SOURCE[0]}\r\n", "CRLF"),
        ("\x7fELF\0\0", "no run bit"),
    ] {
        sandbox.write("code/run.sh", text);
        sandbox.app("modules: {work: {arguments: {code_path: ./code}}}");
        assert_contains(&sandbox.scalebox("run --wait").stdin("x\n").fails(1), cause);
    }
}

#[test]
fn endless_output_is_capped_and_the_timeout_still_comes() {
    let sandbox = Sandbox::new();
    let app = start(&sandbox, "task_max_seconds: 1, output_text_size: 1000", "echo first\ncat /dev/zero >&2 &\nyes");
    sandbox.wait_for_tasks(app, "failed", 1);
    let record = record(&sandbox, 1);
    let (stdout, stderr) = (record["stdout"].as_str().unwrap(), record["stderr"].as_str().unwrap());
    assert!(stdout.starts_with("first\ny\n") && stdout.len() == 1000 && stderr.len() == 1000, "{record}");
    assert_contains(stdout, "truncated from");
}

#[test]
fn a_filters_long_output_is_whole() {
    let sandbox = Sandbox::new();
    let counts = [3, 400_000, 12_775, 0];
    let output = sandbox.scalebox("run --wait -k -- seq").stdin(counts.map(|count| format!("{count}\n")).concat()).ok();
    let expected: String = counts.into_iter().flat_map(|count| 1..=count).map(|number| format!("{number}\n")).collect();
    assert!(output == expected, "{} bytes instead of {}", output.len(), expected.len());
}

#[test]
fn a_filters_endless_output_fails_at_the_limit() {
    let sandbox = Sandbox::new();
    assert_contains(&sandbox.scalebox("run --wait -- cat").stdin("/dev/zero\n").fails(1), "limit of 256 MiB");
}

#[test]
fn the_umask_is_the_submitters_whoever_started_the_server() {
    let sandbox = Sandbox::new();
    sandbox.shell("umask 022; scalebox status").ok();
    assert_eq!(sandbox.shell("umask 077; echo 1 | scalebox run --wait -- sh -c umask").ok(), "0077\n");
}

#[test]
fn a_task_inherits_the_umask_and_nothing_stray() {
    let sandbox = Sandbox::new();
    sandbox.write("tasks", "grep -E '^(Umask|SigBlk|SigIgn)' /proc/self/status\nls /proc/self/fd\n");
    let line =
        "umask 027; trap '' HUP QUIT USR1; scalebox run --wait -k -- sh -c 'eval \"exec $1\"' sh {} < tasks 7< tasks";
    let output = sandbox.shell(line).ok();
    assert_eq!(output, "Umask:\t0027\nSigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n0\n1\n2\n3\n");
}

#[test]
fn awkward_text_reaches_the_script_and_is_not_executed() {
    let sandbox = Sandbox::new();
    let text = "-n a  'b' \"c\" $(touch x) `touch x` {}, {d} 数据";
    sandbox.script("a (b)/code/run.sh", r#"printf '%s\n' "$1" "$FROM_YAML" "$FROM_FILE" "$PWD" > seen"#);
    sandbox.write("a (b)/scalebox.env", format!("VALUE='{}'\n", text.replace('\'', r"'\''")));
    let yaml = serde_json::json!({"modules": {"work": {
        "arguments": {"code_path": "./code"}, "environments": {"FROM_YAML": text, "FROM_FILE": "${VALUE}"}}}});
    sandbox.write("a (b)/app.yaml", yaml.to_string());
    let (dir, home) = (sandbox.path("a (b)"), sandbox.root().join("c (d)"));
    sandbox.scalebox("run --wait").dir(&dir).env("SCALEBOX_HOME", &home).stdin(format!("{text}\n")).ok();
    assert_eq!(sandbox.read("a (b)/seen"), format!("{text}\n{text}\n{text}\n{}\n", dir.display()));
    assert!(!dir.join("x").exists());
}

#[test]
fn tasks_find_scalebox_after_the_binary_is_renamed_and_replaced() {
    let sandbox = Sandbox::new();
    sandbox.program("cp").arg(BINARY).arg("other-name").ok();
    sandbox.app("modules: {work: {run: 'scalebox global set seen \"$1\"', environments: ['PATH=/usr/bin:/bin']}}");
    let app = sandbox.shell("echo old | ./other-name run --wait && rm other-name && echo junk > other-name").app_id();
    sandbox.scalebox("run --wait").stdin("new\n").ok();
    assert_eq!(sandbox.tasks(app)[0]["status"], "succeeded");
    assert_eq!(sandbox.scalebox("global get seen").ok(), "new\n");
}

#[test]
fn a_command_wraps_a_plain_slot_and_expressions_differ_by_slot() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("global set version '1 $(2)'").ok();
    sandbox.script("code/setup.sh", r#"echo "$CARD $VERSION" > slot$SLOT_SEQ"#);
    sandbox.app(
        "modules:
           work:
             command: env CARD=(( n * 5 + 11 )) goagent
             environments: ['VERSION=v((@v:version))']
             arguments: {code_path: ./code, always_running: yes}
             slots: ['h0:2']",
    );
    sandbox.scalebox("run").ok();
    assert_eq!([sandbox.wait_for_file("slot0"), sandbox.wait_for_file("slot1")], ["11 v1 $(2)", "16 v1 $(2)"]);
}

#[test]
fn a_tasks_peak_memory_is_not_that_of_an_earlier_ones_report() {
    let sandbox = Sandbox::new();
    sandbox.app(
        "modules:
           work:
             slots: [h0]
             sink_modules: [never]
             arguments: {output_text_size: 16000000}
             run: 'seq -f $1%01000g ${1%-*} > $WORK_DIR/sink-tasks.txt; head -c ${1#*-} /dev/zero'
           never: {slots: [nowhere], run: 'true'}",
    );
    let app = sandbox.scalebox("run").stdin("1-0\n20000-0\n0-0\n0-16000000\n0-1\n").app_id();
    sandbox.wait_for_tasks(app, "succeeded", 5);
    let peak = |task| record(&sandbox, task)["peak_memory_kb"].as_u64().unwrap();
    assert!(peak(3).max(peak(5)) < peak(1) + 8_000, "{:?} KiB", [1, 3, 5].map(peak));
}
