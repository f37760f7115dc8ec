//! A vtask is not lost to a host that is alive but fails its tasks, or never lets them start.

use crate::harness::*;

/// Item `a` is the head `a`, and then the tail `a.work` on the same host. `h0` takes no part.
pub fn pipeline(size: u32, work: &str) -> String {
    format!(
        "stage: {{slots: ['n.*:1'], parameters: {{task_dist_mode: HOST-BOUND, pod_id: s, vtask_role: head, vtask_size: {size}}}}}
  work: {{slots: ['n.*:1'], parameters: {{task_dist_mode: HOST-BOUND, pod_id: s, vtask_role: tail, {work}}}}}"
    )
}

pub fn two_hosts() -> Scenario {
    Scenario::new(&["h0", "n1 cpu=2", "n2 cpu=2"])
}

pub fn items(count: usize) -> String {
    (0..count).map(|number| format!("i{number} ")).collect()
}

pub fn stage(s: &mut Scenario, item: &str) {
    s.finish_and_emit(item, &format!("work:{item}.work"));
}

/// Runs everything, with a failure of `work` wherever `fails` says so of its body and host. Gives the heads' hosts.
pub fn run(s: &mut Scenario, mut fails: impl FnMut(&str, &str) -> bool) -> Vec<String> {
    let mut staged_on = Vec::new();
    s.run_with(|s, body, host| match body.ends_with(".work") {
        true if fails(body, host) => s.fail(body),
        true => s.finish(body),
        false => {
            staged_on.push(host.to_owned());
            stage(s, body);
        }
    });
    staged_on
}

fn count(hosts: &[String], host: &str) -> usize {
    hosts.iter().filter(|name| *name == host).count()
}

#[test]
fn every_item_succeeds_though_one_of_three_hosts_fails_a_later_stage() {
    for (size, retries) in [(1, ""), (2, ""), (2, "retry_rules: ['*:2']"), (4, "retry_rules: ['*:1']")] {
        let mut s = Scenario::new(&["h0", "n1 cpu=2", "n2 cpu=2", "n3 cpu=2"]);
        let app = s.submit(&pipeline(size, retries), &items(24));
        let staged_on = run(&mut s, |_, host| host == "n1");
        assert_eq!(s.counts(app), "48 succeeded", "vtask_size {size}, {retries}");
        assert!(count(&staged_on, "n1") <= 3 + size as usize, "{staged_on:?}");
        assert_eq!(s.events("quarantine")[0], "host n1 is quarantined for module work");
        assert_eq!(s.semaphore(app, "host_vtask_size:stage:n1"), i64::from(size));
    }
}

#[test]
fn every_item_succeeds_though_two_of_three_hosts_are_sick() {
    let mut s = Scenario::new(&["h0", "n1 cpu=2", "n2 cpu=2", "n3 cpu=2"]);
    let app = s.submit(&pipeline(2, ""), &items(24));
    run(&mut s, |_, host| host != "n3");
    assert_eq!(s.counts(app), "48 succeeded");
}

#[test]
fn items_that_follow_their_files_leave_a_sick_host_too() {
    let mut s = two_hosts();
    let modules = "stage: {slots: ['n.*:1'], parameters: {vtask_role: head, vtask_size: 3}}
  work: {slots: ['n.*:1'], parameters: {vtask_role: tail}}";
    let app = s.submit(modules, &items(12));
    s.run_with(|s, body, host| match body.ends_with(".work") {
        true if host == "n1" => s.fail(body),
        true => s.finish(body),
        false => {
            s.write_to_vtask_dir(body);
            stage(s, body);
        }
    });
    assert_eq!(s.counts(app), "24 succeeded");
}

#[test]
fn with_no_result_elsewhere_one_item_is_sent_to_bring_one() {
    let mut s = two_hosts();
    let app = s.submit(&pipeline(3, ""), "a@n1 b@n1 c@n1");
    run(&mut s, |_, host| host == "n1");
    assert_eq!(s.counts(app), "6 succeeded");
    assert_eq!(s.history("c.work"), "exit1@n1 ok@n2");
}

#[test]
fn items_that_fail_elsewhere_too_are_at_fault_and_clear_the_host() {
    let mut s = two_hosts();
    let app = s.submit(&pipeline(3, ""), "a@n1 b@n1 c@n1 good@n2");
    run(&mut s, |body, _| body != "good.work");
    assert_eq!(s.counts(app), "5 succeeded, 3 failed");
    for item in ["a", "b", "c"] {
        assert_eq!(s.history(&format!("{item}.work")), "exit1@n1 exit1@n2");
    }
    s.add(app, "d e");
    assert_eq!(s.running(), "d@n1 e@n2");
}

#[test]
fn a_stage_that_fails_everywhere_moves_nothing() {
    let mut s = two_hosts();
    let app = s.submit(&pipeline(2, ""), &items(12));
    let staged_on = run(&mut s, |_, _| true);
    assert_eq!((s.counts(app), staged_on.len()), ("12 succeeded, 12 failed".into(), 12));
}

#[test]
fn an_item_whose_member_under_rerun_never_has_failed_is_not_moved() {
    let mut s = two_hosts();
    let app = s.submit(&pipeline(3, "rerun: never"), "a@n1 b@n1 c@n1 good@n2");
    run(&mut s, |_, host| host == "n1");
    assert_eq!((s.counts(app), s.history("a.work")), ("5 succeeded, 3 failed".into(), "exit1@n1".into()));
}

/// `n1` is quarantined for `work`, and nothing runs.
pub fn quarantine_n1(s: &mut Scenario) -> AppId {
    let app = s.submit(&pipeline(1, ""), "a@n1 b@n1 c@n1 good@n2");
    run(s, |_, host| host == "n1");
    assert_eq!(s.counts(app), "8 succeeded");
    app
}

#[test]
fn a_quarantined_host_admits_one_item_as_a_probe_after_a_pause_and_explain_names_the_stage() {
    let mut s = two_hosts();
    let app = quarantine_n1(&mut s);
    s.restart();
    s.add(app, "d e f");
    assert_eq!(s.running(), "d@n2");
    let is_blamed = |wait: &Wait| matches!(wait, Wait::LaterStage { stage, .. } if stage == "work");
    assert!(s.waits(app).iter().any(is_blamed));
    s.advance(30 * SECOND);
    stage(&mut s, "e");
    s.fail("e.work");
    assert_eq!((s.running(), s.status("e")), ("d@n2".into(), TaskStatus::Ready));
    s.advance(30 * SECOND);
    stage(&mut s, "f");
    s.finish("f.work");
    assert_eq!(s.running(), "d@n2 e@n1");
}

#[test]
fn a_quarantined_host_that_is_the_last_one_takes_items_again() {
    let mut s = two_hosts();
    let app = quarantine_n1(&mut s);
    s.lose("n2");
    s.add(app, "d");
    run(&mut s, |_, _| true);
    assert_eq!(s.history("d.work"), "exit1@n1");
}

#[test]
fn a_doubted_item_restarts_when_its_host_is_lost() {
    let mut s = two_hosts();
    let app = s.submit(&pipeline(3, ""), "a@n1 b@n1 c@n1 slow@n2");
    for item in ["a", "b", "c"] {
        stage(&mut s, item);
        s.fail(&format!("{item}.work"));
    }
    s.lose("n1");
    run(&mut s, |_, _| false);
    assert_eq!(s.counts(app), "8 succeeded");
}

#[test]
fn an_item_leaves_a_host_whose_disk_gate_stays_shut() {
    let mut s = two_hosts();
    let app = s.submit(&pipeline(1, ""), "a");
    s.fill_disk("work@n1");
    stage(&mut s, "a");
    assert_eq!((s.running(), s.explain(app).stalled), ("".into(), vec![]));
    s.advance(10 * SECOND);
    s.add(app, "b");
    assert_eq!(s.running(), "a@n2");
    s.open_gate("work@n1");
    assert_eq!(s.running(), "a@n2 b@n1");
}

#[test]
fn an_item_leaves_ten_seconds_after_its_hosts_gate_has_last_closed() {
    let mut s = two_hosts();
    s.submit(&pipeline(1, ""), "a");
    s.fill_disk("work@n1");
    stage(&mut s, "a");
    s.advance(2 * SECOND);
    // The server takes every gate of a host that comes back to be open.
    s.disconnect("n1");
    s.reconnect("n1");
    s.advance(9 * SECOND);
    assert_eq!(s.running(), "");
    s.advance(SECOND);
    assert_eq!(s.running(), "a@n2");
}

#[test]
fn a_head_stops_avoiding_a_sick_host_when_the_only_other_one_stays_shut() {
    let mut s = two_hosts();
    s.submit(&pipeline(1, ""), "a");
    s.fill_disk("work@n1");
    s.fill_disk("stage@n2");
    stage(&mut s, "a");
    s.advance(10 * SECOND);
    s.advance(9 * SECOND);
    assert_eq!((s.running(), s.vtask("a").restarts), ("".into(), 1));
    s.advance(SECOND);
    assert_eq!(s.running(), "a@n1");
}

#[test]
fn an_item_stays_while_its_hosts_gate_opens_in_time_or_there_is_no_other_host() {
    let mut s = two_hosts();
    let app = s.submit(&pipeline(1, ""), "a");
    s.fill_disk("work@n1");
    stage(&mut s, "a");
    s.advance(9 * SECOND);
    s.change_host("n2", HostChange::Drain);
    s.advance(60 * SECOND);
    assert_eq!(s.explain(app).stalled, [app]);
    s.open_gate("work@n1");
    assert_eq!((s.running(), s.vtask("a").restarts), ("a.work@n1".into(), 0));
}

#[test]
fn an_item_leaves_a_host_where_a_later_stage_has_no_working_slot() {
    let mut s = two_hosts();
    let app = s.submit(&pipeline(1, ""), "a");
    s.end_slot("work@n1", SlotEnd::Failed("no image".into()));
    stage(&mut s, "a");
    s.add(app, "b c");
    s.advance(10 * SECOND);
    assert_eq!(count(&run(&mut s, |_, _| false), "n1"), 0);
    assert_eq!(s.counts(app), "6 succeeded");
}

#[test]
fn a_group_with_a_sick_member_gives_its_items_to_another_group() {
    let mut s = two_hosts();
    let modules = "stage: {slots: ['h0:2'], parameters: {task_dist_mode: SLOT-BOUND, vtask_role: head, vtask_size: 1}}
  work: {slots: ['n.*:1'], parameters: {task_dist_mode: HOST-BOUND, vtask_role: tail}}";
    s.change_host("h0", HostChange::Set([("total.cpu".into(), "2".into())].into()));
    let app = s.submit(modules, &items(12));
    s.run_with(|s, body, host| match body.ends_with(".work") {
        true if host == "n1" => s.fail(body),
        true => s.finish(body),
        false => {
            let is_first_group = s.assignment(body).headers["_vtask_size_sema"].ends_with(":0");
            s.finish_and_emit(body, &format!("work:{body}.work@{}", if is_first_group { "n1" } else { "n2" }));
        }
    });
    assert_eq!(s.counts(app), "24 succeeded");
}

fn find_disk_full(s: &mut Scenario, body: &str) {
    s.end(body, |report| {
        report.outcome = Outcome::exit(1);
        report.measured.stderr = "cp: error writing 'raw': No space left on device\n".into();
    });
}

#[test]
fn one_failure_on_a_full_disk_moves_an_item_and_a_second_elsewhere_is_its_own() {
    for failing in ["a", "a.work"] {
        let mut s = two_hosts();
        s.submit(&pipeline(1, ""), "a");
        s.run_with(|s, body, _| if body == failing { find_disk_full(s, body) } else { stage(s, body) });
        assert_eq!((s.history(failing), s.status(failing)), ("exit1@n1 exit1@n2".into(), TaskStatus::Failed));
    }
}

#[test]
fn every_item_succeeds_though_one_hosts_disk_is_full_for_every_other_task() {
    let mut s = two_hosts();
    let (app, mut is_full) = (s.submit(&pipeline(2, ""), &items(24)), false);
    s.run_with(|s, body, host| {
        is_full ^= host == "n1";
        match body.ends_with(".work") {
            _ if host == "n1" && is_full => find_disk_full(s, body),
            true => s.finish(body),
            false => stage(s, body),
        }
    });
    assert_eq!(s.counts(app), "48 succeeded");
}

#[test]
fn items_whose_quick_failures_have_put_the_slot_in_error_move_too() {
    let mut s = two_hosts();
    let app = s.submit(&pipeline(1, "task_min_seconds: 5"), &items(8));
    run(&mut s, |_, host| host == "n1");
    assert_eq!(s.counts(app), "16 succeeded");
}

#[test]
fn doubted_items_wait_for_a_host_that_is_away_for_a_moment() {
    let mut s = two_hosts();
    let app = s.submit(&pipeline(3, ""), "a@n1 b@n1 c@n1 good@n2");
    s.disconnect("n2");
    for item in ["a", "b", "c"] {
        stage(&mut s, item);
        s.fail(&format!("{item}.work"));
    }
    s.advance(HOST_TIMEOUT / 2);
    s.reconnect("n2");
    run(&mut s, |_, host| host == "n1");
    assert_eq!(s.counts(app), "8 succeeded");
}
