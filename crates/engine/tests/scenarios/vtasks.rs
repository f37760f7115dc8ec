//! A vtask's permit, its members and its `VTASK_DIR`.

use crate::harness::*;

/// One vtask at a time. Each module has a slot on `h0` and on `n1`.
pub const PIPELINE: &str = "
    head: {slots: [h0:1, n1:1], parameters: {vtask_role: head, vtask_size: 1}}
    core: {slots: [h0:1, n1:1], parameters: {vtask_role: core}}
    tail: {slots: [h0:1, n1:1], parameters: {vtask_role: tail}}
    after: {slots: [h0:1]}";
pub const PERMITS: &str = "vtask_size:head";

fn head_per_host(slots: &str, size: u32) -> String {
    format!(
        "
        head: {{slots: [{slots}], parameters: {{vtask_role: head, vtask_size: {size}, task_dist_mode: HOST-BOUND}}}}
        core: {{slots: [h0:1], parameters: {{vtask_role: core}}}}"
    )
}

#[test]
fn a_permit_returns_when_the_tail_and_all_other_members_have_succeeded() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(PIPELINE, "a b");
    s.finish_and_emit("a", "core:slow tail:end");
    s.finish_and_emit("end", "after:next");
    assert_eq!(s.running(), "slow@h0");
    assert_eq!(s.waits(app), [Wait::NoPermit { semaphore: PERMITS.into(), value: 0, holders: 1 }]);
    s.finish("slow");
    assert_eq!(s.running(), "b@h0 next@h0");
    assert_eq!(s.vtask("a").status, VtaskStatus::Succeeded);
}

#[test]
fn a_failed_vtask_returns_its_permit_and_a_retry_gets_one_before_a_new_head() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(PIPELINE, "a b c");
    s.finish_and_emit("a", "tail:a2");
    s.fail("a2");
    assert_eq!((s.vtask("a").status, s.running()), (VtaskStatus::Failed, "b@h0".into()));
    s.retry("a2");
    s.restart();
    s.finish_and_emit("b", "tail:b2");
    s.run_to_rest();
    assert_eq!(s.started(), "a a2 b b2 a2 c");
}

#[test]
fn a_vtask_that_never_reaches_its_tail_is_a_problem_of_the_app() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(PIPELINE, "a");
    s.finish("a");
    let progress = s.progress(app);
    assert!(progress.settled);
    assert_eq!(progress.problems, ["vtask 1 (`a`) never reached tail module tail"]);
}

#[test]
fn a_head_is_retried_where_another_member_has_taken_the_permit_again() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(&head_per_host("h0:1, n1:1", 1), "a");
    s.add_from("a", "core:x");
    s.fail("a");
    s.fail("x");
    s.retry("x");
    s.retry("a");
    assert_eq!(s.running(), "a@h0 x@h0");
}

#[test]
fn a_new_vtask_size_reaches_a_host_that_has_no_slot_at_the_time() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(&head_per_host("h0:1, n1:1", 3), "");
    s.update(app, &head_per_host("h0:1", 3));
    s.update(app, &head_per_host("h0:1", 1));
    s.update(app, &head_per_host("h0:1, n1:3", 1));
    s.add(app, "a@n1 b@n1");
    assert_eq!(s.running(), "a@n1");
}

#[test]
fn a_cancelled_vtask_keeps_a_member_that_it_gains() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(PIPELINE, "a");
    s.set_status(app, AppStatus::Cancelled);
    s.add_from("a", "tail:end");
    s.obey_stop("a");
    s.set_status(app, AppStatus::Running);
    s.retry_all(app, TaskStatus::Cancelled);
    s.run_to_rest();
    assert_eq!(s.vtask("end").status, VtaskStatus::Succeeded);
    assert_eq!(s.semaphore(app, PERMITS), 1);
}

#[test]
fn what_a_tail_adds_in_a_cancelled_app_runs_once_and_only_after_its_vtask() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(PIPELINE, "a");
    s.finish_and_emit("a", "tail:end");
    s.set_status(app, AppStatus::Cancelled);
    s.add_from("end", "after:next");
    s.obey_stop("end");
    s.set_status(app, AppStatus::Running);
    s.retry_all(app, TaskStatus::Cancelled);
    assert_eq!(s.running(), "end@h0");
    s.add_from("end", "after:next");
    s.run_to_rest();
    assert_eq!(s.started(), "a end end next");
}

#[test]
fn an_atomic_batch_holds_members_of_one_vtask() {
    let mut s = Scenario::new(&["h0"]);
    let modules = "
        head: {slots: [h0:1], parameters: {vtask_role: head}}
        core: {slots: [h0:1], parameters: {vtask_role: core, batch_atomic: yes, task_batch_size: 9}}";
    s.submit(modules, "a b c");
    for head in ["a", "b", "c"] {
        s.finish_and_emit(head, &format!("core:{head}1 core:{head}2"));
    }
    s.finish("a1+a2");
    assert_eq!(s.running(), "b1+b2@h0");
}

#[test]
fn members_spread_over_hosts_until_one_leaves_files_and_then_follow_those() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(PIPELINE, "a");
    s.finish_and_emit("a", "core:x core:y");
    assert_eq!(s.running(), "x@h0 y@n1");
    s.finish("x");
    s.write_to_vtask_dir("y");
    s.finish_and_emit("y", "core:v core:w");
    assert_eq!(s.running(), "v@n1");
}

#[test]
fn a_member_that_left_files_on_the_wrong_host_runs_again_on_the_right_one() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(PIPELINE, "a");
    s.finish_and_emit("a", "core:x core:y");
    ["x", "y"].into_iter().for_each(|body| s.write_to_vtask_dir(body));
    s.run_to_rest();
    assert_eq!(s.history("y"), "interrupted@n1 ok@h0");
}

#[test]
fn a_call_from_a_member_with_files_on_the_wrong_host_does_not_count() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(PIPELINE, "a");
    s.change(create_semaphore(app, "left", 2));
    s.finish_and_emit("a", "core:x core:y");
    ["x", "y"].into_iter().for_each(|body| s.write_to_vtask_dir(body));
    assert_eq!(s.call("x", add_to(app, "left", -1)), Ok(Reply::Number(1)));
    assert_eq!(s.call("y", add_to(app, "left", -1)).unwrap_err().kind, RefusalKind::Stale);
    s.finish("x");
    assert_eq!(s.call("y@h0", add_to(app, "left", -1)), Ok(Reply::Number(0)));
}

#[test]
fn a_directory_is_deleted_on_a_host_whose_start_was_never_heard() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(PIPELINE, "a");
    s.go_silent("n1");
    s.finish_and_emit("a", "core:x@n1 tail:end");
    let directory = s.assignment("x").vtask_dir.unwrap();
    s.kill_slot("core@n1");
    let task = s.task("x").id;
    s.change(Change::SetHeader { task, name: "to_host".into(), value: Some("h0".into()) });
    s.reconnect("n1");
    s.run_to_rest();
    assert_eq!(s.history("x"), "ok@h0");
    assert_eq!(s.cleaned("n1"), [Cleanup::VtaskDir(directory)]);
}

#[test]
fn a_members_input_is_deleted_only_once_its_vtask_has_succeeded() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(PIPELINE, "a");
    let removals = vec![Removal { path: "/data/input".into(), in_scratch: false }];
    s.end("a", |report| (report.emits, report.removals) = (tasks("tail:end"), removals));
    assert_eq!(s.cleaned("h0"), []);
    s.finish("end");
    assert!(s.cleaned("h0").contains(&Cleanup::Paths(vec!["/data/input".into()])));
}

#[test]
fn members_follow_the_files_of_a_head_that_was_retried_on_another_host() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(PIPELINE, "a");
    s.write_to_vtask_dir("a");
    s.call("a", create_semaphore(app, "staged", 1)).unwrap();
    s.fail("a");
    s.retry("a");
    assert_eq!(s.running(), "a@n1");
    s.write_to_vtask_dir("a");
    s.finish_and_emit("a", "core:x");
    assert_eq!(s.running(), "x@n1");
}
