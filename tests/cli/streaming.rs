//! Piped lines that come over time, and waiting for an app.

use crate::support::*;

const APP: &str = "modules: {work: {run: 'echo $1'}}";

#[test]
fn lines_run_as_they_come_and_the_wait_lasts_until_the_pipe_closes() {
    let sandbox = Sandbox::new();
    sandbox.app(APP);
    let mut run = sandbox.scalebox("run").spawn();
    let app = run.app_id();
    run.send("first\nsec");
    sandbox.wait_for_tasks(app, "succeeded", 1);
    assert_contains(&sandbox.scalebox("app wait --timeout 0.2").fails(124), "timed out");
    assert_contains(&sandbox.scalebox("explain").ok(), "input stream");
    run.send("ond");
    run.close_stdin();
    assert_eq!(run.wait().stdout, "{\"app_id\":1}\n");
    sandbox.scalebox("app wait").ok();
    assert_eq!(column(&sandbox.tasks(app), "body"), ["first", "second"]);
}

#[test]
fn task_add_holds_a_stream_open_too() {
    let sandbox = Sandbox::new();
    sandbox.app(APP);
    let app = sandbox.scalebox("run").app_id();
    let mut add = sandbox.scalebox("task add --app-id 1").spawn();
    add.send("a\n");
    sandbox.wait_for_tasks(app, "succeeded", 1);
    sandbox.scalebox("app wait --timeout 0").exits(124);
    add.send("b\na\n");
    add.close_stdin();
    let ended = add.wait();
    assert_eq!(ended.stdout, "{\"num_tasks\":3}\n");
    sandbox.scalebox("app wait").ok();
    assert_eq!(column(&sandbox.tasks(app), "body"), ["a", "b", "a"]);
}

#[test]
fn a_late_bad_line_breaks_the_stream_and_keeps_what_came_before() {
    let sandbox = Sandbox::new();
    sandbox.app(APP);
    let mut run = sandbox.scalebox("run --wait").spawn();
    run.send("a\n");
    sandbox.wait_for_tasks(run.app_id(), "succeeded", 1);
    run.send("b\nc,{\"level\":}\nd\n");
    let ended = run.wait();
    assert_eq!(ended.code, 1);
    assert_contains(&ended.stderr, "standard input, line 3");
    assert_eq!(column(&sandbox.tasks(1), "body"), ["a", "b"]);
}

#[test]
fn a_submitter_that_dies_makes_the_wait_fail() {
    let sandbox = Sandbox::new();
    sandbox.app(APP);
    let mut run = sandbox.scalebox("run").spawn();
    run.send("a\n");
    sandbox.wait_for_tasks(run.app_id(), "succeeded", 1);
    run.kill();
    assert_contains(&sandbox.scalebox("app wait").fails(1), "input");
}

#[test]
fn only_a_list_that_begins_after_a_break_makes_it_good() {
    let sandbox = Sandbox::new();
    sandbox.app(APP);
    let app = sandbox.scalebox("run").app_id();
    let [mut healthy, mut dying] = ["a\n", "b\n"].map(|line| {
        let mut add = sandbox.scalebox("task add --app-id 1").spawn();
        add.send(line);
        add
    });
    sandbox.wait_for_tasks(app, "succeeded", 2);
    dying.kill();
    wait_until("the break", || sandbox.scalebox("app show").ok().contains("input stream broke"));
    healthy.close_stdin();
    assert_eq!(healthy.wait().code, 0);
    assert_contains(&sandbox.scalebox("app wait").fails(1), "input stream broke");
    sandbox.scalebox("task add --app-id 1").stdin("b\nc\n").ok();
    assert_contains(&sandbox.scalebox("app wait").exits(0).stderr, "3 succeeded");
}

#[test]
fn a_quiet_stream_outlasts_a_crash_of_the_server() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.scalebox("run --wait -k -- echo").spawn();
    run.send("a\n");
    wait_until("the first output", || run.stdout() == "a\n");
    kill(sandbox.server_pid());
    sandbox.scalebox("app wait --timeout 0.5").exits(124);
    run.send("b\n");
    run.close_stdin();
    let ended = run.wait();
    assert_eq!((ended.code, ended.stdout.as_str()), (0, "a\nb\n"), "{}", ended.stderr);
}

#[test]
fn a_stall_prints_its_reason_and_the_wait_goes_on() {
    let sandbox = Sandbox::new();
    sandbox.app("{parameters: {initial_status: PAUSED}, modules: {work: {run: 'true'}}}");
    let mut run = sandbox.scalebox("run --wait item").spawn();
    run.close_stdin();
    wait_until("the reason", || run.stderr().contains("stalled: app 1") && run.stderr().contains("PAUSED"));
    sandbox.scalebox("app resume 1").ok();
    assert_eq!(run.wait().code, 0);
}

#[test]
fn vtasks_that_never_reached_their_tail_fail_the_wait() {
    let sandbox = Sandbox::new();
    sandbox
        .app("modules: {first: {run: 'true', parameters: {vtask_role: head}}, last: {parameters: {vtask_role: tail}}}");
    let named = "vtasks 1 (`a`), 2 (`b`) never reached tail module last";
    assert_contains(&sandbox.scalebox("run --wait").stdin("a\nb\n").fails(1), named);
    sandbox.scalebox("app set-finished --app-id 1").ok();
    assert_contains(&sandbox.scalebox("app wait").fails(1), named);
    sandbox.scalebox("app cancel 1").ok();
    assert_contains(&sandbox.scalebox("app wait").fails(1), "has left vtasks 1 (`a`), 2 (`b`) unfinished");
}

#[test]
fn the_timeout_leaves_the_app_running() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("run --wait --timeout 0.3 -- sleep").stdin("600\n").exits(124);
    sandbox.wait_for_tasks(1, "running", 1);
    sandbox.scalebox("app cancel 1").ok();
    assert_contains(&sandbox.scalebox("app wait").fails(1), "1 cancelled");
}
