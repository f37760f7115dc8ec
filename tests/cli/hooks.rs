//! `setup.sh`, `teardown.sh` and `check.sh`, and slots that cannot start.

use crate::support::*;

const APP: &str = "modules: {work: {slots: [h0], arguments: {code_path: ./code}}}";

#[test]
fn setup_and_teardown_frame_the_tasks_and_may_call_scalebox() {
    let sandbox = Sandbox::new();
    sandbox.app(APP);
    sandbox.script("code/setup.sh", "echo setup >> log; echo warm; scalebox variable set ready $MODULE_NAME");
    sandbox.script("code/run.sh", "echo $1 $(scalebox variable get ready) >> log");
    sandbox.script("code/teardown.sh", "echo teardown >> log");
    let app = sandbox.scalebox("run --wait").stdin("a\nb\n").app_id();
    assert_eq!(sandbox.scalebox("slot show 1 --json").json()["hook_output"]["setup.sh"], "warm\n");
    sandbox.scalebox(format!("app set-finished --app-id {app}")).ok();
    wait_until("the teardown", || sandbox.read("log").ends_with("teardown\n"));
    assert_eq!(sandbox.read("log"), "setup\na work\nb work\nteardown\n");
}

#[test]
fn a_daemon_from_setup_lasts_as_long_as_the_slot() {
    let sandbox = Sandbox::new();
    sandbox.app(APP);
    sandbox.script("code/setup.sh", "setsid sleep 600 &\necho $! > daemon");
    sandbox.script("code/run.sh", "kill -0 $(cat daemon) || exit 1\nsetsid sleep 600 &\necho $! > stray");
    sandbox.scalebox("run --wait").stdin("a\nb\n").ok();
    let [daemon, stray] = ["daemon", "stray"].map(|file| sandbox.wait_for_file(file).parse().unwrap());
    assert!(is_alive(daemon) && !is_alive(stray));
    sandbox.scalebox("server stop").ok();
    assert!(!is_alive(daemon));
}

#[test]
fn a_failed_setup_stops_the_slot_and_fails_no_task() {
    let sandbox = Sandbox::new();
    sandbox.app(APP);
    sandbox.script("code/setup.sh", "[ -e licence ] || { echo no licence >&2; exit 3; }");
    let app = sandbox.scalebox("run").stdin("a\n").app_id();
    assert_eq!(sandbox.slot_error(app), "setup.sh failed with code 3: no licence");
    assert_eq!(sandbox.tasks(app)[0]["status"], "ready");
    sandbox.write("licence", "");
    sandbox.scalebox("slot recover 1").ok();
    sandbox.wait_for_tasks(app, "succeeded", 1);
}

#[test]
fn each_pass_of_check_admits_one_task() {
    let sandbox = Sandbox::new();
    sandbox.app(APP);
    sandbox.script("code/check.sh", "rm ticket 2> /dev/null || { echo no ticket; exit 7; }");
    sandbox.script("code/run.sh", "echo $1 >> log");
    let app = sandbox.scalebox("run").stdin("a\nb\n").app_id();
    for (done, log) in [(0, ""), (1, "a\n")] {
        wait_until("the gate to close", || sandbox.scalebox("explain").ok().contains("check.sh exited 7: no ticket"));
        assert_eq!(sandbox.read("log"), log);
        sandbox.write("ticket", "");
        sandbox.wait_for_tasks(app, "succeeded", done + 1);
    }
}

#[test]
fn a_slot_that_cannot_be_launched_says_why() {
    let sandbox = Sandbox::new();
    sandbox.script("launcher", "echo out of cards >&2; exit 9");
    for (key, cause) in [
        ("environments: ['A=((@v:absent))']".into(), "`absent` is not set"),
        ("environments: ['A=((1/@seq))']".into(), "division by zero"),
        ("command: no-such-launcher goagent".into(), "cannot run no-such-launcher"),
        (format!("command: {} goagent", sandbox.path("launcher").display()), "out of cards"),
    ] {
        sandbox.app(&format!("modules: {{work: {{slots: [h0], run: 'true', {key}}}}}"));
        let app = sandbox.scalebox("run").stdin("a\n").app_id();
        assert_contains(&sandbox.slot_error(app), cause);
        assert_eq!(sandbox.tasks(app)[0]["status"], "ready");
    }
}

#[test]
fn a_missing_container_engine_is_named() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {slots: [h0], base_image: survey/reduce:2}}");
    let app = sandbox.scalebox("run").env("PATH", "/nonexistent").stdin("a\n").app_id();
    assert_contains(&sandbox.slot_error(app), "docker or podman is not found");
}
