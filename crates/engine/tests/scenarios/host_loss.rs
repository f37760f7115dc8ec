//! Hosts that go silent, are lost and return, and the fencing of what they did meanwhile.

use crate::harness::*;

const ON_BOTH: &str = "work: {slots: [h0:1, n1:1]}";

#[test]
fn a_silent_hosts_task_moves_only_after_the_host_timeout() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(ON_BOTH, "a b");
    s.go_silent("n1");
    s.finish("a");
    s.advance(HOST_TIMEOUT - SECOND);
    assert_eq!(s.running(), "b@n1");
    s.advance(SECOND);
    assert_eq!(s.running(), "b@h0 b@n1");
    assert_eq!(s.history("b"), "lost@n1");
}

#[test]
fn a_result_from_a_short_disconnection_counts() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(ON_BOTH, "a b");
    s.disconnect("n1");
    s.finish("b");
    assert_eq!(s.status("b"), TaskStatus::Running);
    s.reconnect("n1");
    assert_eq!(s.history("b"), "ok@n1");
}

#[test]
fn a_lost_attempts_result_and_follow_on_tasks_are_dropped() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(ON_BOTH, "a b");
    s.go_silent("n1");
    s.finish_and_emit("b", "work:stale");
    s.advance(HOST_TIMEOUT);
    s.reconnect("n1");
    s.run_to_rest();
    assert_eq!(s.history("b"), "lost@n1 ok@n1");
    assert_eq!(s.counts(app), "2 succeeded");
}

#[test]
fn a_lost_attempt_that_still_runs_is_stopped_and_its_calls_are_refused() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(ON_BOTH, "a b");
    s.change(create_semaphore(app, "count", 0));
    s.finish("a");
    s.go_silent("n1");
    s.advance(HOST_TIMEOUT);
    s.reconnect("n1");
    assert_eq!(s.stopping(), "b@n1");
    assert_eq!(s.call("b@n1", add_to(app, "count", 1)).unwrap_err().kind, RefusalKind::Stale);
    assert_eq!(s.call("b@h0", add_to(app, "count", 1)), Ok(Reply::Number(1)));
}

#[test]
fn a_server_that_was_held_up_loses_no_host() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(ON_BOTH, "a b");
    s.freeze_server(3 * HOST_TIMEOUT);
    s.advance(HOST_TIMEOUT);
    s.run_to_rest();
    assert_eq!(s.history("b"), "ok@n1");
}

#[test]
fn a_task_that_is_lost_twice_leaves_its_host() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit("work: {}", "a");
    s.kill_slot("work@h0");
    s.kill_slot("work@h0");
    s.finish("a");
    assert_eq!(s.history("a"), "lost@h0 lost@h0 ok@n1");
}

#[test]
fn a_task_that_keeps_taking_its_agent_down_fails() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("work: {}", "a");
    s.run_with(|s, _, host| s.restart_agent(host));
    let task = s.task("a");
    assert_eq!((task.status, task.code, task.attempts), (TaskStatus::Failed, 123, 5));
}

#[test]
fn a_lost_task_under_rerun_never_fails_even_if_its_start_was_not_heard() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit("work: {slots: [h0:1, n1:1], parameters: {rerun: never}}", "a");
    s.go_silent("n1");
    s.add(app, "b");
    assert_eq!(s.status("b"), TaskStatus::Queued);
    s.advance(HOST_TIMEOUT);
    s.run_to_rest();
    assert_eq!((s.status("b"), s.started()), (TaskStatus::Failed, "a b".into()));
}

#[test]
fn a_drained_host_finishes_its_task_and_takes_no_other() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(ON_BOTH, "a b c");
    s.change_host("n1", HostChange::Drain);
    s.finish("b");
    assert_eq!(s.running(), "a@h0");
    s.change_host("n1", HostChange::Undrain);
    assert_eq!(s.running(), "a@h0 c@n1");
}
