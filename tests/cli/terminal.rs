//! What changes when the command runs on a terminal.

use crate::support::*;

/// All that the command line shows on a terminal of its own.
fn on_terminal(sandbox: &Sandbox, line: &str) -> Call {
    sandbox.program("script").arg("-qec").arg(format!("stty cols 100 rows 30; {line}")).arg("/dev/null")
}

#[test]
fn run_does_not_read_a_terminal() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {run: 'true'}}");
    let mut run = on_terminal(&sandbox, "scalebox run --wait item; scalebox task add --app-id 1").spawn();
    let ended = run.wait();
    assert_contains(&ended.stdout, "1 succeeded");
    assert_contains(&ended.stdout, "no task to add");
}

#[test]
fn progress_has_a_bar_for_each_module() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {stage: {run: 'sleep 600'}, gather: {run: 'true'}}");
    let run = on_terminal(&sandbox, "scalebox run --wait item").env("TERM", "xterm").env("NO_COLOR", "1").spawn();
    wait_until("both bars", || ["0/1  1 running", "gather"].iter().all(|part| run.stdout().contains(part)));
    assert!(!run.stdout().contains("\x1b[32m"));
}

#[test]
fn control_characters_are_escaped_only_on_a_terminal() {
    let sandbox = Sandbox::new();
    let body = "a\x1b[2J\u{9b}b";
    assert_eq!(sandbox.scalebox("run --wait -- echo").stdin(body).ok(), format!("{body}\n"));
    for command in ["task list", "task list --json", "task show 1", "task logs 1", "app output"] {
        assert_contains(&on_terminal(&sandbox, &format!("scalebox {command}")).ok(), "a\\u001b[2J\\u009bb");
    }
}
