//! Which lines are new tasks, which are repeats, and what OVERWRITE runs again.

use crate::harness::*;

const TWO_STAGES: &str = "{first: {sink_modules: [second]}, second: {}}";

#[test]
fn equal_lines_are_separate_tasks_and_a_list_sent_again_adds_only_its_surplus() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "a a b");
    assert_eq!(s.add(app, "a a b"), 0);
    assert_eq!(s.add(app, "a b a a"), 1);
    s.run_to_rest();
    assert_eq!(s.started(), "a a b a");
}

#[test]
fn ignore_drops_equal_lines() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "");
    assert_eq!(s.add_tasks(app, tasks_with("a a b", "conflict_action", "IGNORE")), 2);
}

#[test]
fn equal_lines_each_get_their_own_follow_on_task() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit(TWO_STAGES, "a a");
    s.run_with(|s, body, _| s.finish_and_emit(body, if body == "a" { "x" } else { "" }));
    assert_eq!(s.counts(app), "4 succeeded");
}

#[test]
fn the_equal_lines_of_equal_emitters_do_not_clash() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit(TWO_STAGES, "a a a");
    s.run_with(|s, body, _| s.finish_and_emit(body, if body == "a" { "x x x" } else { "" }));
    assert_eq!(s.counts(app), "12 succeeded");
}

#[test]
fn the_second_of_two_emitters_of_one_body_fails_and_adds_nothing() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    let app = s.submit(TWO_STAGES, "a b");
    s.finish_and_emit("a", "x");
    s.finish_and_emit("b", "y x");
    assert_eq!(s.task("b").code, 112);
    assert_eq!(s.counts(app), "1 succeeded, 1 failed, 1 running");
}

#[test]
fn a_retry_does_not_add_a_direct_task_again() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {parameters: {retry_rules: ['1:1']}}", "a");
    s.add_from("a", "work:x");
    s.fail("a");
    s.add_from("a", "work:x");
    s.run_to_rest();
    assert_eq!((s.started(), s.counts(app)), ("a a x".into(), "2 succeeded".into()));
}

#[test]
fn overwrite_runs_a_task_again_and_what_it_emits_too() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit(TWO_STAGES, "a");
    s.finish_and_emit("a", "x");
    s.finish("x");
    s.overwrite(app, "a");
    s.finish_and_emit("a", "x");
    s.finish("x");
    assert_eq!((s.history("x"), s.counts(app)), ("ok@h0 ok@h0".into(), "2 succeeded".into()));
}

#[test]
fn a_task_that_is_overwritten_while_it_runs_runs_again_afterwards() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    let app = s.submit("work: {}", "a");
    s.overwrite(app, "a");
    assert_eq!((s.running(), s.stopping()), ("a@h0".into(), "".into()));
    s.run_to_rest();
    assert_eq!(s.history("a"), "ok@h0 ok@h0");
}

#[test]
fn an_overwritten_task_emits_anew_even_if_it_is_not_the_first_of_its_batch() {
    let mut s = Scenario::new(&["h0"]);
    let modules = "
        first: {slots: [h0:1], sink_modules: [second], parameters: {batch_atomic: yes, task_batch_size: 2}}
        second: {}";
    let app = s.submit(modules, "a");
    s.fail("a");
    s.add(app, "b");
    s.finish_and_emit("b", "x");
    s.finish("x");
    s.set_status(app, AppStatus::Paused);
    s.retry("a");
    s.overwrite(app, "b");
    s.set_status(app, AppStatus::Running);
    s.finish_and_emit("a+b", "x");
    assert_eq!((s.status("b"), s.running()), (TaskStatus::Succeeded, "x@h0".into()));
}
