//! An app's outcome, its `on_end`, and what shows while it runs.

use crate::support::*;

fn outcome(sandbox: &Sandbox, app: u64) -> serde_json::Value {
    sandbox.scalebox(format!("app show --json {app}")).json()["outcome"].clone()
}

#[test]
fn on_end_runs_at_each_rest_with_the_submitters_variables() {
    let sandbox = Sandbox::new();
    sandbox.app(
        r#"
        name: nightly
        on_end: echo "$APP_NAME $APP_OUTCOME ${WHO} $(scalebox task list --json --failed | wc -l)" >> ends
        modules: {work: {run: test -e mended}}
        "#,
    );
    sandbox.scalebox("run --wait a").env("WHO", "me").exits(1);
    assert_eq!((sandbox.wait_for_file("ends"), outcome(&sandbox, 1)), ("nightly failed me 1".into(), "failed".into()));
    sandbox.scalebox("server stop").ok();
    sandbox.write("mended", "");
    sandbox.scalebox("task retry --app-id 1 --failed").ok();
    wait_until("the second end", || sandbox.read("ends").contains("succeeded"));
    assert_eq!(sandbox.read("ends"), "nightly failed me 1\nnightly succeeded me 0\n");
    assert_eq!(table(&sandbox.scalebox("app list --json").rows(), "status outcome"), ["RUNNING succeeded"]);
}

#[test]
fn a_stall_is_an_outcome_and_a_failing_on_end_is_an_event() {
    let sandbox = Sandbox::new();
    sandbox.app(
        r#"
        on_end: [sh, -c, 'echo "cannot tell of $APP_OUTCOME" >&2; exit 1']
        modules: {work: {run: 'true', parameters: {slot_req: {cpu: 100000}}}}
        "#,
    );
    sandbox.scalebox("run a").ok();
    wait_until("the event", || sandbox.scalebox("event list").ok().contains("cannot tell of stalled"));
    assert_eq!(outcome(&sandbox, 1), "stalled");
}

#[test]
fn a_busy_host_shows_its_use_and_a_stuck_stage_leaves_no_time_left() {
    let sandbox = Sandbox::new();
    sandbox.app(
        r#"
        modules:
          first: {for_each: {n: [1, 2, 3]}, slots: [h0], run: 'while [ $n = 3 ] && [ ! -e go ]; do sleep 0.1; done'}
          last: {gather: {from: first}, run: 'true', parameters: {slot_req: {cpu: 100000}}}
        "#,
    );
    sandbox.scalebox("run").ok();
    sandbox.wait_for_tasks(1, "succeeded", 2);
    let report = sandbox.scalebox("app report --json").json();
    assert!(report["seconds_left"].is_null() && report["stuck_modules"][0] == "last", "{report}");
    assert_eq!(report["outcome"], "running");
    wait_until("the host's use", || sandbox.scalebox("host list --json").json()["used"]["mem_gb"].is_number());
    sandbox.write("go", "");
}

#[test]
fn an_app_whose_tasks_are_blocked_by_a_failure_is_not_called_stalled() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {first: {for_each: once, run: 'false'}, last: {gather: {from: first}, run: 'true'}}");
    sandbox.scalebox("run --wait").exits(1);
    let said = sandbox.scalebox("explain").ok();
    assert!(said.contains("last") && !said.contains("stalled"), "{said}");
    assert_eq!(outcome(&sandbox, 1), "failed");
}
