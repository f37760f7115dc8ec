//! Tasks that a slot holds ahead, and taking them back.

use crate::harness::*;

/// Task `a` has shown that tasks are short, so `h0` runs `b` and holds `c` and `d`.
fn slot_with_tasks_ahead() -> (Scenario, AppId) {
    let mut s = Scenario::new(&["h0"]);
    s.run_time = MILLISECOND;
    let app = s.submit("work: {slots: [h0:1, n1:1]}", "a b c d");
    assert_eq!(s.prefetched(), "");
    s.finish("a");
    assert_eq!((s.running(), s.prefetched()), ("b@h0".into(), "c@h0 d@h0".into()));
    (s, app)
}

#[test]
fn long_tasks_are_not_prefetched() {
    let mut s = Scenario::new(&["h0"]);
    s.run_time = SECOND;
    let app = s.submit("work: {}", "a b c");
    s.finish("a");
    assert_eq!(s.counts(app), "1 succeeded, 1 running, 1 ready");
}

#[test]
fn an_idle_slot_takes_over_what_a_busy_one_holds() {
    let (mut s, _) = slot_with_tasks_ahead();
    s.join("n1");
    assert_eq!(s.running(), "b@h0 c@n1");
    s.finish("c");
    assert_eq!(s.running(), "b@h0 d@n1");
    assert_eq!(s.history("c"), "ok@n1");
}

#[test]
fn a_recalled_task_moves_only_once_its_host_has_returned_it() {
    let (mut s, _) = slot_with_tasks_ahead();
    s.go_silent("h0");
    s.join("n1");
    assert_eq!(s.running(), "b@h0");
    s.reconnect("h0");
    assert_eq!(s.running(), "b@h0 c@n1");
}

#[test]
fn a_pause_takes_back_prefetched_tasks() {
    let (mut s, app) = slot_with_tasks_ahead();
    s.set_status(app, AppStatus::Paused);
    s.finish("b");
    assert_eq!(s.counts(app), "2 succeeded, 2 ready");
}

#[test]
fn a_modules_first_tagged_task_overtakes_prefetched_ones() {
    let (mut s, app) = slot_with_tasks_ahead();
    s.add_tasks(app, tasks_with("tagged", "sort_tag", "1"));
    s.run_to_rest();
    assert_eq!(s.started(), "a b tagged c d");
}

#[test]
fn a_dead_slot_costs_only_its_running_task_an_attempt() {
    let (mut s, _) = slot_with_tasks_ahead();
    s.kill_slot("work@h0");
    s.run_to_rest();
    assert_eq!(s.history("b"), "lost@h0 ok@h0");
    assert_eq!(s.history("c"), "ok@h0");
}

#[test]
fn nothing_is_prefetched_where_each_start_must_be_checked() {
    for setting in ["rerun: never", "task_min_seconds: 1", "slot_max_tasks: 9"] {
        let mut s = Scenario::new(&["h0"]);
        s.run_time = MILLISECOND;
        let app = s.submit(&format!("work: {{parameters: {{{setting}}}}}"), "a b c");
        s.finish("a");
        assert_eq!(s.counts(app), "1 succeeded, 1 running, 1 ready", "{setting}");
    }
}
