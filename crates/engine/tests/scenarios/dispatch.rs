//! Which task goes to which slot, and in which order.

use crate::harness::*;

#[test]
fn one_slot_runs_tasks_in_the_order_of_their_arrival() {
    let mut s = Scenario::new(&["h0 cpu=4"]);
    let app = s.submit("work: {slots: [h0:1]}", "c a");
    s.add(app, "b");
    assert_eq!(s.running(), "c@h0");
    s.run_to_rest();
    assert_eq!(s.started(), "c a b");
    assert_eq!(s.counts(app), "3 succeeded");
    assert!(s.progress(app).settled);
}

#[test]
fn a_slot_gets_no_task_until_it_is_up() {
    let mut s = Scenario::new(&["h0"]);
    s.delay_slots("h0");
    let app = s.submit("work: {slots: [h0:1]}", "a");
    assert_eq!(s.counts(app), "1 ready");
    assert_eq!(s.waits(app), [Wait::SlotStarting]);
    s.bring_up("work@h0");
    assert_eq!(s.running(), "a@h0");
}

#[test]
fn an_elastic_module_starts_a_slot_per_task_as_far_as_the_cpus_go() {
    let mut s = Scenario::new(&["h0 cpu=3"]);
    let app = s.submit("work: {}", "a b");
    assert_eq!(s.slots(), "work@h0 work@h0");
    s.add(app, "c d");
    assert_eq!(s.running(), "a@h0 b@h0 c@h0");
    s.join("n1 cpu=2");
    assert_eq!(s.running(), "a@h0 b@h0 c@h0 d@n1");
    assert_eq!(s.slots(), "work@h0 work@h0 work@h0 work@n1");
}

#[test]
fn a_later_stage_gets_a_free_cpu_before_an_earlier_one() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("{first: {sink_modules: [second]}, second: {}}", "a b");
    s.finish_and_emit("a", "a2");
    assert_eq!(s.running(), "a2@h0");
    s.finish("a2");
    assert_eq!(s.running(), "b@h0");
    assert_eq!(s.slots_started(), "first@h0 second@h0");
}

#[test]
fn tagged_tasks_go_first_in_the_order_of_their_tags() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {slots: [h0:1]}", "busy plain");
    s.add_tasks(app, tasks_with("late", "sort_tag", "2"));
    s.add_tasks(app, tasks_with("early", "sort_tag", "1"));
    s.run_to_rest();
    assert_eq!(s.started(), "busy early late plain");
}

#[test]
fn group_regex_orders_tasks_by_what_it_captures() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("work: {slots: [h0:1], parameters: {group_regex: '-([0-9])'}}", "other a-3 b-1 c-2 d-1");
    s.run_to_rest();
    assert_eq!(s.started(), "b-1 d-1 c-2 a-3 other");
}

#[test]
fn a_paused_app_finishes_what_runs_and_starts_nothing() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "a b");
    s.set_status(app, AppStatus::Paused);
    s.run_to_rest();
    assert_eq!(s.counts(app), "1 succeeded, 1 ready");
    assert_eq!(s.waits(app), [Wait::AppNotRunning(AppStatus::Paused)]);
    s.set_status(app, AppStatus::Running);
    assert_eq!(s.running(), "b@h0");
}

#[test]
fn a_cancelled_task_keeps_its_slot_until_it_has_ended() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "a b");
    s.cancel("a");
    assert_eq!((s.running(), s.stopping()), ("a@h0".into(), "a@h0".into()));
    s.obey_stop("a");
    s.finish("b");
    assert_eq!(s.counts(app), "1 succeeded, 1 cancelled");
    assert_eq!(s.progress(app).problems, [""; 0]);
}

#[test]
fn a_task_that_check_sh_refuses_is_offered_again_at_no_cost() {
    let mut s = Scenario::new(&["h0"]);
    s.fail_check("work@h0");
    s.submit("work: {}", "a");
    s.advance(5 * SECOND);
    assert_eq!(s.started(), "");
    s.open_gate("work@h0");
    s.advance(SECOND);
    assert_eq!(s.assignment("a").number, 1);
}

#[test]
fn a_host_runs_no_further_ahead_than_the_progress_gap() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit("work: {slots: [h0:1, n1:1], parameters: {node_progress_gap: 2}}", "a b c d e f");
    ["a", "c", "d"].into_iter().for_each(|body| s.finish(body));
    assert_eq!(s.running(), "b@n1");
    s.finish("b");
    assert_eq!(s.running(), "e@n1 f@h0");
}

#[test]
fn a_new_slot_timeout_applies_to_an_app_that_is_idle_already() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {slots: [h0:1]}", "a");
    s.finish("a");
    s.update(app, "work: {slots: [h0:1], parameters: {slot_timeout_minutes: 0.1}}");
    s.advance(5 * SECOND);
    assert_eq!(s.slots(), "work@h0");
    s.advance(2 * SECOND);
    assert_eq!(s.slots(), "");
    s.add(app, "b");
    assert_eq!(s.running(), "b@h0");
}

#[test]
fn a_batch_expects_only_the_slots_that_the_last_commit_has_set_going() {
    let mut s = Scenario::new(&["h0 cpu=3"]);
    s.run_time = 0;
    s.submit("work: {slots: [h0:3], parameters: {rerun: never}}", "long a b c d e f");
    s.finish_in_one_batch(&["a", "b"]);
    assert_eq!(s.finish_in_one_batch(&["c", "d"]), [true, false]);
    // A slot that is left with no task is not waited for either.
    assert_eq!(s.finish_in_one_batch(&["e", "f"]), [true, false]);
    assert_eq!(s.running(), "long@h0");
}
