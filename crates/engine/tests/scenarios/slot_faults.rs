//! Slots that fail, and hosts that are short of processes, memory or files.

use crate::harness::*;

const REASON: &str = "Too many open files";

#[test]
fn a_slot_whose_setup_failed_stays_in_error_until_it_is_recovered() {
    let mut s = Scenario::new(&["h0"]);
    s.delay_slots("h0");
    let app = s.submit("work: {}", "a");
    s.end_slot("work@h0", SlotEnd::Failed("setup.sh exited 1".into()));
    s.restart();
    s.advance(60 * SECOND);
    assert_eq!(s.waits(app), [Wait::SlotError { reason: "setup.sh exited 1".into() }]);
    assert_eq!(s.explain(app).stalled, [app]);
    s.change(Change::RecoverSlots { app: Some(app), module: None, slot: None, host: None });
    s.bring_up("work@h0");
    assert_eq!(s.running(), "a@h0");
}

#[test]
fn a_slot_whose_host_was_not_ready_tries_again_by_itself() {
    let mut s = Scenario::new(&["h0"]);
    s.delay_slots("h0");
    s.submit("work: {}", "a");
    s.end_slot("work@h0", SlotEnd::HostUnready("the disk is full".into()));
    assert_eq!(s.slots(), "");
    s.advance(SECOND);
    s.bring_up("work@h0");
    assert_eq!(s.running(), "a@h0");
}

#[test]
fn two_quick_failures_put_a_slot_in_error_before_a_third_task_runs() {
    let mut s = Scenario::new(&["h0"]);
    s.run_time = MILLISECOND;
    let app = s.submit("work: {slots: [h0:1], parameters: {task_min_seconds: 1}}", "a b c");
    s.run_with_bad_host("h0");
    assert_eq!((s.counts(app), s.slots()), ("2 failed, 1 ready".into(), "".into()));
}

#[test]
fn a_start_that_a_shortage_prevented_costs_nothing_even_under_rerun_never() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("work: {parameters: {rerun: never}}", "a");
    s.end("a", |report| (report.outcome, report.never_ran) = (Outcome::of(Cause::CouldNotStart), true));
    assert_eq!(s.assignment("a").number, 1);
    s.finish("a");
    assert_eq!(s.history("a"), "ok@h0");
}

#[test]
fn a_shortage_rests_the_slot_and_stops_idle_ones_until_they_have_work() {
    let mut s = Scenario::new(&["h0"]);
    let idle = s.submit("idle: {slots: [h0:2]}", "");
    s.delay_slots("h0");
    let app = s.submit("work: {slots: [h0:1]}", "a");
    s.end_slot("work@h0", SlotEnd::Shortage(REASON.into()));
    assert_eq!((s.slots(), s.waits(app)), ("".into(), vec![Wait::Shortage { reason: REASON.into() }]));
    s.advance(SECOND);
    assert_eq!(s.slots(), "work@h0");
    s.add(idle, "x");
    assert_eq!(s.slots(), "idle@h0 work@h0");
}
