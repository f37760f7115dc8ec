//! The wall clock jumps, by libfaketime, under the server, its agent and their runners.

use crate::support::*;
use std::time::{Duration, Instant};

const HOST_TIMEOUT: Duration = Duration::from_secs(5);

fn set_clock(sandbox: &Sandbox, offset: &str) {
    std::fs::rename(sandbox.write("next-offset", offset), sandbox.path("offset")).unwrap();
}

fn start_server_on_false_clock(sandbox: &Sandbox) -> Process {
    set_clock(sandbox, "+0");
    let library = sandbox.shell("faketime -m now printenv LD_PRELOAD").ok();
    let server = sandbox
        .scalebox(format!("server start --host-timeout {}", HOST_TIMEOUT.as_secs()))
        .env("LD_PRELOAD", library.trim())
        .env("FAKETIME_TIMESTAMP_FILE", sandbox.path("offset"))
        .env("FAKETIME_NO_CACHE", "1")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
        .spawn();
    wait_until("the server to start", || sandbox.has_server());
    server
}

fn seconds(time: &serde_json::Value) -> i64 {
    time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second()
}

fn a_jump_causes_no_timeout_or_loss(offset: &str, jump_seconds: i64) {
    let sandbox = Sandbox::new();
    let _server = start_server_on_false_clock(&sandbox);
    sandbox.script("work", "echo started >> runs; until [[ -e go ]]; do sleep 0.02; done");
    let app = sandbox.scalebox("run --task-max-seconds 600 -- ./work").stdin("a\n").app_id();
    sandbox.wait_for_file("runs");
    set_clock(&sandbox, offset);
    let jumped = Instant::now();
    wait_until("a whole host timeout to pass", || {
        assert_eq!(sandbox.scalebox("host show h0 --json").json()["status"], "up");
        jumped.elapsed() > HOST_TIMEOUT + Duration::from_secs(1)
    });
    sandbox.write("go", "");
    sandbox.scalebox("app wait").ok();
    assert_eq!(sandbox.read("runs"), "started\n");
    let record = &sandbox.scalebox(format!("task show --json {}", sandbox.tasks(app)[0]["id"])).json()["records"][0];
    assert!((0.0..600.0).contains(&record["seconds"].as_f64().unwrap()), "{record}");
    assert!((0..600).contains(&(seconds(&record["ended"]) - seconds(&record["started"]))), "{record}");

    sandbox.scalebox("run -- true").ok();
    let seen = seconds(&sandbox.scalebox("app show --json").json()["created"]) - jiff::Timestamp::now().as_second();
    assert!((seen - jump_seconds).abs() < 600, "the server's clock is {seen} s ahead");
}

#[test]
fn an_hour_forward_causes_no_timeout_or_loss() {
    a_jump_causes_no_timeout_or_loss("+1h", 3_600);
}

#[test]
fn an_hour_back_causes_no_timeout_or_loss() {
    a_jump_causes_no_timeout_or_loss("-1h", -3_600);
}

#[test]
fn an_hour_back_does_not_delay_a_real_timeout() {
    let sandbox = Sandbox::new();
    let _server = start_server_on_false_clock(&sandbox);
    sandbox.script("work", "echo -1h > next-offset; mv next-offset offset; sleep 600");
    sandbox.scalebox("run --wait --task-max-seconds 2 -- ./work").stdin("a\n").exits(1);
    assert_eq!(sandbox.tasks(1)[0]["cause"], "timeout");
}

#[test]
fn a_server_that_started_by_itself_stays_while_a_task_waits_and_leaves_when_idle() {
    const SPEED: u32 = 200;
    const IDLE_TIME: Duration = Duration::from_secs(600);
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {slots: [absent], run: 'true'}}");
    sandbox.shell("scalebox run a && scalebox server stop").ok();
    let library = sandbox.shell("faketime -m now printenv LD_PRELOAD").ok();
    sandbox.scalebox("status").env("LD_PRELOAD", library.trim()).env("FAKETIME", format!("+0 x{SPEED}")).ok();
    let (server, started) = (sandbox.server_pid(), Instant::now());
    wait_until("twice the idle time to pass", || started.elapsed() > 2 * IDLE_TIME / SPEED);
    assert!(is_alive(server));
    sandbox.scalebox("app cancel --app-id 1").ok();
    wait_until("the server and its agent to leave", || sandbox.processes().is_empty());
    assert_eq!(sandbox.tasks(1)[0]["status"], "cancelled");
}

#[test]
fn a_teardown_that_hangs_is_ended_at_its_limit() {
    let sandbox = Sandbox::new();
    sandbox.script("code/teardown.sh", "echo $$ > pid; exec env -u LD_PRELOAD sleep 6000");
    sandbox.app("modules: {m: {slots: [h0], command: faketime -f '+0 x200' goagent, arguments: {code_path: ./code}}}");
    let app = sandbox.scalebox("run --wait a").app_id();
    sandbox.scalebox(format!("app set-finished --app-id {app}")).ok();
    let pid = sandbox.wait_for_file("pid").parse().unwrap();
    wait_until("the limit to be named", || sandbox.scalebox("event list").ok().contains("past the limit of 600 s"));
    assert!(!is_alive(pid));
}
