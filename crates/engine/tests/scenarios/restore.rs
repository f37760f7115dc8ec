//! A state that goes back to a backup. Playing the first steps a second time makes the backup.

use crate::harness::*;
use crate::vtask_recovery::WITH_A_MEMBER_THAT_RUNS_ONCE;
use crate::vtasks::PIPELINE;

const APP: AppId = AppId(1);

/// Gives the scenario, and a backup of it.
fn backed_up(hosts: &[&str], first_steps: impl Fn(&mut Scenario)) -> (Scenario, Scenario) {
    let play = || {
        let mut s = Scenario::new(hosts);
        first_steps(&mut s);
        s
    };
    (play(), play())
}

#[test]
fn work_since_the_backup_runs_again_and_no_task_id_is_given_twice() {
    let (mut s, backup) = backed_up(&["h0"], |s| _ = s.submit("work: {}", "a"));
    s.finish("a");
    s.add(APP, "b");
    s.restore(backup);
    assert_eq!(s.stopping(), "b@h0");
    s.add(APP, "c");
    s.run_to_rest();
    assert_eq!((s.started(), s.task("c").id), ("a b a c".into(), TaskId(3)));
    assert_eq!(s.counts(APP), "2 succeeded");
}

#[test]
fn tasks_under_rerun_never_that_may_have_run_since_the_backup_fail() {
    let (mut s, backup) = backed_up(&["h0"], |s| _ = s.submit("work: {parameters: {rerun: never}}", "a b"));
    s.add(APP, "c");
    s.run_to_rest();
    s.restore(backup);
    assert_eq!(s.add(APP, "a b c"), 0);
    s.run_to_rest();
    assert_eq!((s.started(), s.counts(APP)), ("a b c".into(), "3 failed".into()));
    assert_eq!(s.task("c").code, 123);
}

#[test]
fn a_vtask_whose_files_may_be_gone_starts_again_from_its_head() {
    let (mut s, backup) = backed_up(&["h0", "n1"], |s| {
        s.submit(PIPELINE, "a");
        s.finish_and_emit("a", "tail:end");
    });
    s.finish("end");
    s.restore(backup);
    assert_eq!((s.running(), s.vtask("a").restarts), ("a@h0".into(), 1));
}

#[test]
fn a_member_under_rerun_never_that_was_handed_out_at_the_backup_fails_its_vtask() {
    let (mut s, backup) = backed_up(&["h0", "n1", "n2"], |s| {
        s.submit(WITH_A_MEMBER_THAT_RUNS_ONCE, "a");
        s.go_silent("n2");
        s.finish_and_emit("a", "once:x");
    });
    s.restore(backup);
    s.run_to_rest();
    assert_eq!((s.started(), s.vtask("a").status), ("a x".into(), VtaskStatus::Failed));
}

#[test]
fn an_attempt_that_ran_at_the_backup_runs_again_since_its_later_calls_are_gone() {
    let (mut s, backup) = backed_up(&["h0"], |s| _ = s.submit("work: {}\n  next: {}", "a"));
    s.add_from("a", "next:b");
    s.restore(backup);
    s.finish("a");
    assert_eq!(s.running(), "a@h0");
    s.add_from("a", "next:b");
    s.run_to_rest();
    assert_eq!((s.history("a"), s.history("b")), ("interrupted@h0 ok@h0".into(), "ok@h0".into()));
}

#[test]
fn a_later_task_under_rerun_never_is_a_repeat_though_its_emitter_gets_another_id() {
    let (mut s, backup) = backed_up(&["h0"], |s| _ = s.submit("work: {}\n  once: {parameters: {rerun: never}}", ""));
    s.add(APP, "a");
    s.finish_and_emit("a", "once:x");
    s.finish("x");
    s.restore(backup);
    s.add(APP, "a");
    s.finish_and_emit("a", "once:x");
    s.run_to_rest();
    assert_eq!((s.started(), s.history("a"), s.task("x").code), ("a x a".into(), "ok@h0".into(), 123));
}

#[test]
fn a_task_under_rerun_never_is_not_repeated_though_its_app_was_archived() {
    let (mut s, backup) = backed_up(&["h0"], |s| {
        s.config.apps_kept_in_memory = 0;
        s.restart();
        s.submit("work: {parameters: {rerun: never, slot_timeout_minutes: 0.01}}", "");
    });
    s.add(APP, "a");
    s.run_to_rest();
    s.restore(backup);
    assert_eq!(s.add(APP, "a"), 0);
}

#[test]
fn a_vtask_whose_member_under_rerun_never_has_run_since_the_backup_fails() {
    let (mut s, backup) = backed_up(&["h0", "n1", "n2"], |s| _ = s.submit(WITH_A_MEMBER_THAT_RUNS_ONCE, "a"));
    s.finish_and_emit("a", "once:x");
    s.restore(backup);
    s.run_to_rest();
    assert_eq!((s.started(), s.vtask("a").status), ("a x".into(), VtaskStatus::Failed));
}

#[test]
fn a_head_fails_in_place_of_a_member_under_rerun_never_whose_vtask_the_backup_lacks() {
    let (mut s, backup) = backed_up(&["h0", "n1", "n2"], |s| _ = s.submit(WITH_A_MEMBER_THAT_RUNS_ONCE, ""));
    s.add(APP, "a");
    s.finish_and_emit("a", "once:x");
    s.restore(backup);
    assert_eq!(s.add(APP, "a"), 0);
    s.run_to_rest();
    assert_eq!((s.started(), s.counts(APP), s.task("a").code), ("a x".into(), "1 failed".into(), 123));
}

#[test]
fn a_vtask_fails_whose_router_has_since_sent_a_task_under_rerun_never_to_a_host() {
    let modules = "
    route: {slots: [h0:1]}
    head: {slots: [h0:1, n1:1], parameters: {vtask_role: head, vtask_size: 1}}
    once: {slots: [h0:1, n1:1], parameters: {rerun: never}}";
    let (mut s, backup) = backed_up(&["h0", "n1"], |s| _ = s.submit_with("main_router: route", modules, "head:a"));
    s.finish_and_emit("a", "route:r");
    s.finish_and_emit("r", "once:x@n1");
    s.finish("x");
    s.restore(backup);
    assert_eq!((s.running(), s.vtask("a").status), ("".into(), VtaskStatus::Failed));
}

#[test]
fn a_task_under_rerun_never_that_came_after_the_backup_keeps_its_request() {
    let (mut s, backup) = backed_up(&["h0 cpu=2"], |s| _ = s.submit("work: {parameters: {rerun: never}}", ""));
    s.add_tasks(APP, asking("a/gang=2"));
    s.run_to_rest();
    s.restore(backup);
    s.retry("a");
    assert_eq!(s.running(), "a#0@h0 a#1@h0");
}

#[test]
fn a_router_under_rerun_never_does_not_run_again_between_a_bind_and_its_head() {
    let modules = "
    route: {slots: [h0:1], parameters: {rerun: never}}
    bind: {slots: [h0:1]}
    head: {slots: [h0:1], parameters: {vtask_role: head, vtask_size: 1}}";
    let script = |s: &mut Scenario, body: &str, _: &str| match body {
        "a" => {
            s.call("a", Change::BindVtask).unwrap();
            s.finish_and_emit("a", "route:r");
        }
        "r" => s.finish_and_emit("r", "head:h"),
        _ => s.finish(body),
    };
    let (mut s, backup) = backed_up(&["h0"], |s| _ = s.submit_with("main_router: route", modules, "bind:a"));
    s.run_with(script);
    s.restore(backup);
    s.run_with(script);
    assert_eq!((s.started(), s.task("a").code), ("a r h".into(), 123));
}
