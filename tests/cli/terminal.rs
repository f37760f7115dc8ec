//! What changes when the command runs on a terminal.

use crate::support::*;
use std::os::unix::process::CommandExt;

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

#[test]
fn nohup_runs_an_app_from_a_terminal_and_outlasts_a_hangup() {
    let fleet = Fleet::new(&[]);
    fleet.app("modules: {work: {run: './await go; echo $1 > done'}}");
    let line = "nohup scalebox run --wait item < /dev/tty > log 2>&1 & echo $! > pid; wait $!; echo $? > code";
    let _terminal = on_terminal(&fleet, line).spawn();
    wait_until("the app", || fleet.read("log").contains("app_id"));
    send_signal(fleet.wait_for_file("pid").parse().unwrap(), Signal::HUP);
    fleet.release("go");
    assert_eq!((fleet.wait_for_file("code"), fleet.read("done")), ("0".into(), "item\n".into()));
}

#[test]
fn a_closed_or_write_only_standard_input_is_no_list() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {run: 'true'}}");
    for redirection in ["<&-", "0> /dev/null"] {
        let said = sandbox.shell(&format!("scalebox run --wait . item {redirection}")).exits(0).stderr;
        assert!(said.starts_with("app ") && said.contains("1 succeeded"), "{said}");
    }
    assert_contains(&sandbox.shell("scalebox task add --app-id 1 0> /dev/null").fails(1), "no task to add");
}

#[test]
fn run_with_a_body_says_when_it_also_reads_standard_input() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: }");
    let said = sandbox.shell("while read -r body; do scalebox run . $body; done").stdin("a\nb\n").exits(0).stderr;
    assert_contains(&said, "also reading start tasks from standard input");
    assert_eq!(sandbox.scalebox("run . a").exits(0).stderr, "");
    assert_eq!(sandbox.scalebox("run .").stdin("a\n").exits(0).stderr, "");
}

/// `run --wait` as a job of its own, as a shell starts it, with its first task running.
fn start_job(fleet: &Fleet) -> Process {
    fleet.app("modules: {work: {slots: [h0], run: 'echo $1 >> started; ./await go'}}");
    let mut run = fleet.scalebox("run --wait").configure(|command| _ = command.process_group(0)).spawn();
    run.send("a\nb\nc\n");
    run.close_stdin();
    fleet.wait_for_file("started");
    run
}

fn press_ctrl_z(job: &mut Process) {
    job.signal(Signal::TSTP);
    let status = format!("/proc/{}/status", job.pid());
    wait_until("the command to stop", || std::fs::read_to_string(&status).unwrap().contains("T (stopped)"));
}

#[test]
fn ctrl_z_starts_no_task_until_fg() {
    let fleet = Fleet::new(&[]);
    let mut run = start_job(&fleet);
    press_ctrl_z(&mut run);
    wait_until("the slot to give its stock back", || fleet.table(1, "status") == ["running", "ready", "ready"]);
    fleet.release("go");
    fleet.wait_for_reason(1, "stalled");
    assert_eq!(fleet.lines("started"), ["a"]);
    run.signal(Signal::CONT);
    assert_eq!((run.wait().code, fleet.lines("started").len()), (0, 3));
    assert_eq!(fleet.list(1, "app show")[0]["status"], "RUNNING");
}

#[test]
fn fg_does_not_end_a_pause_that_someone_else_has_made() {
    let fleet = Fleet::new(&[]);
    let mut run = start_job(&fleet);
    press_ctrl_z(&mut run);
    fleet.on(1, "app pause");
    fleet.on(1, "task cancel --all");
    run.signal(Signal::CONT);
    assert_eq!(run.wait().code, 0);
    assert_eq!(fleet.list(1, "app show")[0]["status"], "PAUSED");
}
