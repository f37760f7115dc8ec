//! A vtask that loses a host with its data starts again from its head.

use crate::harness::*;
use crate::vtasks::{PERMITS, PIPELINE};

/// The head can run only on `n1` or `n3`, and its `rerun: never` member only on `n2`.
pub const WITH_A_MEMBER_THAT_RUNS_ONCE: &str = "
    head: {slots: [n1:1, n3:1], parameters: {vtask_role: head, vtask_size: 1}}
    once: {slots: [n2:1], parameters: {vtask_role: core, rerun: never}}";

#[test]
fn a_lost_host_restarts_the_vtask_in_a_fresh_directory_and_stops_its_other_members() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(PIPELINE, "a");
    let first_directory = s.assignment("a").vtask_dir;
    s.finish_and_emit("a", "core:x core:y");
    s.lose("n1");
    assert_eq!((s.running(), s.stopping()), ("a@h0 x@h0".into(), "x@h0".into()));
    assert_ne!(s.assignment("a").vtask_dir, first_directory);
    s.finish_and_emit("a", "core:x core:y tail:end");
    s.run_to_rest();
    let vtask = s.vtask("a");
    assert_eq!((vtask.status, vtask.restarts), (VtaskStatus::Succeeded, 1));
    assert_eq!((s.counts(app), s.semaphore(app, PERMITS)), ("4 succeeded".into(), 1));
}

#[test]
fn a_reboot_restarts_a_vtask_and_a_new_agent_on_the_same_boot_does_not() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(PIPELINE, "a@n1");
    s.finish_and_emit("a", "core:x@n1");
    s.restart_agent("n1");
    assert_eq!(s.running(), "x@n1");
    s.reboot("n1");
    assert_eq!(s.vtask("a").restarts, 1);
    assert_eq!(s.started(), "a x x a");
}

#[test]
fn a_task_that_left_the_vtask_is_not_added_again_after_a_restart() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(PIPELINE, "a@n1");
    s.finish_and_emit("a", "core:x after:mail");
    s.finish("mail");
    s.lose("n1");
    s.finish_and_emit("a", "core:x after:mail tail:end");
    s.run_to_rest();
    assert_eq!((s.history("mail"), s.vtask("a").status), ("ok@h0".into(), VtaskStatus::Succeeded));
}

#[test]
fn a_join_that_the_vtask_created_counts_from_the_start_after_a_restart() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(PIPELINE, "a");
    s.call("a", create_semaphore(app, "left", 2)).unwrap();
    s.finish_and_emit("a", "core:x core:y");
    assert_eq!(s.call("y", add_to(app, "left", -1)), Ok(Reply::Number(1)));
    s.finish("y");
    s.lose("n1");
    s.obey_stop("x");
    s.call("a", create_semaphore(app, "left", 2)).unwrap();
    s.finish_and_emit("a", "core:x core:y");
    assert_eq!(s.call("x", add_to(app, "left", -1)), Ok(Reply::Number(1)));
    s.finish("x");
    assert_eq!(s.call("y", add_to(app, "left", -1)), Ok(Reply::Number(0)));
}

#[test]
fn a_vtask_fails_if_a_member_under_rerun_never_may_have_started_unheard() {
    let mut s = Scenario::new(&["h0", "n1", "n2", "n3"]);
    let app = s.submit(WITH_A_MEMBER_THAT_RUNS_ONCE, "a");
    s.go_silent("n2");
    s.finish_and_emit("a", "once:x");
    s.lose("n1");
    assert_eq!((s.vtask("a").status, s.started()), (VtaskStatus::Failed, "a x".into()));
    assert_eq!(s.semaphore(app, PERMITS), 1);
}

#[test]
fn retrying_the_lost_member_under_rerun_never_restarts_its_vtask() {
    let mut s = Scenario::new(&["h0", "n1", "n2", "n3"]);
    s.submit(WITH_A_MEMBER_THAT_RUNS_ONCE, "a");
    s.finish_and_emit("a", "once:x");
    s.lose("n2");
    assert_eq!((s.vtask("a").status, s.running()), (VtaskStatus::Failed, "".into()));
    s.retry("x");
    assert_eq!((s.vtask("a").restarts, s.running()), (1, "a@n1".into()));
}
