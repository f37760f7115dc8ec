//! What hosts are told of their vtasks' disk space, and when kept directories give way.

use crate::harness::*;

const PIPELINE: &str = "
    head: {slots: [n1:1], parameters: {vtask_role: head, dir_quota_gb: /s~30, task_disk_gb: 12, retry_rules: ['7:1']}}
    tail: {slots: [n1:1], parameters: {vtask_role: tail, quarantine: no}}";

/// The head `a` runs on `n1`.
fn started(item: &str) -> (Scenario, AppId, VtaskDir) {
    let mut s = Scenario::new(&["h0", "n1 cpu=2"]);
    let app = s.submit(PIPELINE, item);
    let dir = s.assignment("a").vtask_dir.unwrap();
    (s, app, dir)
}

/// Its tail `x` runs there.
fn staged() -> (Scenario, AppId, VtaskDir) {
    let (mut s, app, dir) = started("a");
    s.finish_and_emit("a", "tail:x");
    (s, app, dir)
}

fn failed() -> (Scenario, AppId, VtaskDir) {
    let (mut s, app, dir) = staged();
    s.fail("x");
    (s, app, dir)
}

#[test]
fn a_reservation_outlasts_the_server_and_the_agent_and_ends_with_its_vtask() {
    let (mut s, _, dir) = staged();
    s.restart();
    s.restart_agent("n1");
    assert_eq!(s.space("n1", dir), Some(VtaskSpace::Reserved));
    s.finish("x");
    assert_eq!(s.cleaned("n1"), [Cleanup::VtaskDir(dir)]);
}

#[test]
fn a_new_agent_learns_when_each_vtask_failed() {
    let (mut s, app, first) = failed();
    s.advance(SECOND);
    s.add(app, "b");
    let second = s.assignment("b").vtask_dir.unwrap();
    s.fail("b");
    s.restart_agent("n1");
    let spaces = [first, second].map(|dir| s.space("n1", dir));
    assert!(matches!(spaces, [Some(VtaskSpace::Kept(earlier)), Some(VtaskSpace::Kept(later))] if earlier < later));
}

#[test]
fn an_evicted_vtask_loses_its_files_and_its_copies_and_is_retried_from_its_head() {
    let (mut s, _, dir) = failed();
    s.send_from("n1", FromAgent::Evict(vec![dir]));
    assert_eq!(s.cleaned("n1"), [Cleanup::AbandonedVtask(dir)]);
    assert_eq!(s.events("vtask"), ["the kept files of vtask 1 are removed, as work on n1 needs their space"]);
    s.retry("x");
    assert_eq!(s.running(), "a@n1");
}

#[test]
fn a_vtask_that_runs_again_is_not_evicted() {
    let (mut s, _, dir) = failed();
    s.retry("x");
    s.send_from("n1", FromAgent::Evict(vec![dir]));
    assert_eq!((s.running(), s.space("n1", dir)), ("x@n1".into(), Some(VtaskSpace::Reserved)));
    assert_eq!(s.cleaned("n1"), []);
}

#[test]
fn a_retried_vtask_waits_for_its_reservation_and_explain_says_why() {
    let (mut s, app, dir) = failed();
    s.lack_space("n1");
    s.retry("x");
    s.restart();
    assert_eq!((s.running(), s.space("n1", dir)), ("".into(), Some(VtaskSpace::Resuming)));
    assert_eq!(s.explain(app).stalled, []);
    s.send_from("n1", FromAgent::Resumable(dir, Some(full_disk())));
    let shortage = Some(full_disk().to_string());
    assert_eq!(s.waits(app), [Wait::Reservation { vtask: dir.vtask, shortage }]);
    assert_eq!(s.explain(app).stalled, [app]);
    s.send_from("n1", FromAgent::Resumable(dir, None));
    assert_eq!(s.running(), "x@n1");
}

#[test]
fn a_retried_vtask_that_is_evicted_while_it_waits_starts_from_its_head() {
    let (mut s, _, dir) = failed();
    s.lack_space("n1");
    s.retry("x");
    s.send_from("n1", FromAgent::Evict(vec![dir]));
    assert_eq!(s.running(), "a@n1");
}

#[test]
fn a_head_that_will_run_again_on_its_host_gives_its_space_back() {
    let (mut s, _, dir) = started("a@n1");
    s.end("a", |report| report.outcome = Outcome::exit(7));
    assert_eq!((s.running(), s.cleaned("n1")), ("a@n1".into(), &[Cleanup::AbandonedVtask(dir)][..]));
}

#[test]
fn a_head_that_will_run_again_leaves_its_members_their_files_until_they_are_in_the_way() {
    let (mut s, _, dir) = started("a@n1");
    s.add_from("a", "tail:x");
    s.fill_disk("head@n1");
    s.end("a", |report| report.outcome = Outcome::exit(7));
    assert_eq!((s.space("n1", dir), s.cleaned("n1")), (Some(VtaskSpace::Unreserved), &[][..]));
    s.send_from("n1", FromAgent::Evict(vec![dir]));
    s.obey_stop("x");
    assert_eq!(s.cleaned("n1"), [Cleanup::AbandonedVtask(dir)]);
}

#[test]
fn a_host_that_returns_is_cleared_of_the_vtask_that_has_moved() {
    let (mut s, _, dir) = staged();
    s.disconnect("n1");
    s.advance(2 * HOST_TIMEOUT);
    s.restart_agent("n1");
    assert_eq!(s.cleaned("n1"), [Cleanup::AbandonedVtask(dir)]);
}

#[test]
fn a_directory_that_no_vtask_owns_is_removed_when_its_host_joins() {
    let (mut s, _, dir) = staged();
    s.disconnect("n1");
    s.change_host("n1", HostChange::Delete);
    s.restart_agent("n1");
    assert_eq!(s.cleaned("n1"), [Cleanup::VtaskDir(dir)]);
}

#[test]
fn a_retried_vtask_holds_no_space_while_it_waits_for_a_permit() {
    let mut s = Scenario::new(&["h0", "n1 cpu=2"]);
    s.submit(&PIPELINE.replace("vtask_role: head", "vtask_role: head, vtask_size: 1"), "a b");
    let dir = s.assignment("a").vtask_dir.unwrap();
    s.finish_and_emit("a", "tail:x");
    s.fail("x");
    s.retry("x");
    assert!(matches!(s.space("n1", dir), Some(VtaskSpace::Kept(_))));
    s.finish_and_emit("b", "tail:y");
    s.finish("y");
    assert_eq!((s.running(), s.space("n1", dir)), ("x@n1".into(), Some(VtaskSpace::Reserved)));
}

#[test]
fn a_retried_vtask_that_waits_for_a_permit_gives_up_its_space_when_its_last_member_ends() {
    let mut s = Scenario::new(&["h0", "n1 cpu=2"]);
    s.submit(&PIPELINE.replace("vtask_role: head", "vtask_role: head, vtask_size: 1"), "a b");
    let dir = s.assignment("a").vtask_dir.unwrap();
    s.finish_and_emit("a", "tail:x tail:y");
    s.fail("x");
    s.retry("x");
    assert_eq!((s.running(), s.space("n1", dir)), ("b@n1 y@n1".into(), None));
    s.finish("y");
    assert!(matches!(s.space("n1", dir), Some(VtaskSpace::Kept(_))));
    s.finish_and_emit("b", "tail:z");
    s.finish("z");
    assert_eq!((s.running(), s.space("n1", dir)), ("x@n1".into(), Some(VtaskSpace::Reserved)));
}

#[test]
fn a_vtask_that_cannot_restart_fails_when_its_files_are_in_the_way_and_its_head_waits() {
    let mut s = Scenario::new(&["h0", "n1 cpu=2"]);
    s.submit(&PIPELINE.replace("vtask_role: tail", "vtask_role: tail, rerun: never"), "a@n1");
    let dir = s.assignment("a").vtask_dir.unwrap();
    s.add_from("a", "tail:x");
    s.finish("x");
    s.fill_disk("head@n1");
    s.end("a", |report| report.outcome = Outcome::exit(7));
    s.send_from("n1", FromAgent::Evict(vec![dir]));
    assert_eq!((s.vtask("a").status, s.status("a")), (VtaskStatus::Failed, TaskStatus::Failed));
    assert!(s.events("vtask")[0].contains("work on n1 needs their space"), "{:?}", s.events("vtask"));
    // The agent asks again, now for the files of a failed vtask.
    s.send_from("n1", FromAgent::Evict(vec![dir]));
    assert_eq!(s.cleaned("n1"), [Cleanup::AbandonedVtask(dir)]);
}
