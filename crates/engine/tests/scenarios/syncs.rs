//! Successes that wait until what they wrote is on disk.

use crate::harness::*;

#[test]
fn the_slot_goes_on_while_the_success_and_its_follow_on_tasks_wait() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "a b");
    s.finish_unsynced("a", "work:x");
    assert_eq!(s.running(), "b@h0");
    s.finish_unsynced("b", "");
    s.advance(SECOND);
    assert_eq!((s.counts(app), s.waits(app)), ("2 running".into(), vec![Wait::Syncing]));
    assert!(!s.progress(app).settled);
    s.sync("h0");
    assert_eq!((s.counts(app), s.running()), ("2 succeeded, 1 running".into(), "x@h0".into()));
}

#[test]
fn a_success_that_waits_outlasts_a_restart_and_keeps_no_slot() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "a");
    s.finish_unsynced("a", "");
    s.restart();
    s.add(app, "b");
    assert_eq!(s.running(), "b@h0");
    s.sync("h0");
    assert_eq!(s.history("a"), "ok@h0");
}

#[test]
fn a_success_that_never_reached_the_disk_runs_again() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "a");
    s.finish_unsynced("a", "work:x");
    s.reboot("h0");
    s.run_to_rest();
    assert_eq!((s.history("a"), s.counts(app)), ("lost@h0 ok@h0".into(), "1 succeeded".into()));
}

#[test]
fn ctrl_c_does_not_undo_a_success_that_waits() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "a");
    s.finish_unsynced("a", "");
    s.change(Change::InterruptApp { app });
    s.sync("h0");
    assert_eq!(s.history("a"), "ok@h0");
}
