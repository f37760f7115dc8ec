//! What a project's slots may claim in all.

use crate::harness::*;

#[test]
fn a_projects_apps_share_its_quota_and_others_are_not_bound_by_it() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    s.set_cpu_quota("lab", 2);
    s.submit_with("project: lab", "one: {}", "a b");
    let second = s.submit_with("project: lab", "two: {}", "c");
    s.submit("other: {}", "x");
    assert_eq!(s.running(), "a@h0 b@h0 x@h0");
    let (needed, used, limit) = (Amount::ONE, Amount::whole(2), Amount::whole(2));
    assert_eq!(s.waits(second), [Wait::Quota { project: "lab".into(), resource: CPU.into(), needed, used, limit }]);
    s.finish("a");
    assert_eq!(s.running(), "b@h0 c@h0 x@h0");
}

#[test]
fn a_raised_quota_starts_tasks_and_a_lowered_one_stops_none() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    s.set_cpu_quota("default", 1);
    s.submit("work: {}", "a b c");
    s.set_cpu_quota("default", 2);
    s.set_cpu_quota("default", 1);
    assert_eq!((s.running(), s.stopping()), ("a@h0 b@h0".into(), "".into()));
    s.finish("a");
    assert_eq!(s.running(), "b@h0");
}

#[test]
fn an_app_whose_slot_is_above_the_quota_is_refused() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    s.set_cpu_quota("default", 1);
    let spec = Scenario::spec("", "work: {parameters: {slot_req: {cpu: 2}}}");
    let answer = s.ask(Role::Admin, Request::Change(Change::CreateApp { spec, tasks: tasks("a"), input: None }));
    let message = "module work asks for 2 cpu a slot, which is above the quota of project default: 1";
    assert_eq!(answer, Err(RefusalKind::Invalid.because(message)));
    assert_eq!(s.query(Query::Apps(None)), Reply::Apps(Vec::new()));
}

#[test]
fn quota_is_kept_for_a_module_whose_room_is_being_cleared() {
    let mut s = Scenario::new(&["h0 cpu=2", "n1"]);
    s.set_cpu_quota("lab", 2);
    s.submit("victim: {}", "x@h0");
    s.submit_with("project: lab, priority: 5", "high: {parameters: {slot_req: {cpu: 2}}}", "u");
    let low = s.submit_with("project: lab", "low: {}", "a@n1");
    assert_eq!(s.waits(low), [Wait::QuotaKept { project: "lab".into(), module: "high".into() }]);
    s.obey_stop("x");
    assert_eq!(s.running(), "u@h0");
}

/// Project `lab` has used up its quota of `cpus` with tasks of priority 0.
fn full_quota(hosts: &[&str], cpus: u64, low: &str, list: &str) -> Scenario {
    let mut s = Scenario::new(hosts);
    s.set_cpu_quota("lab", cpus);
    s.submit_with("project: lab", low, list);
    s
}

#[test]
fn a_higher_priority_takes_quota_from_its_projects_youngest_task_and_from_no_other_project() {
    let mut s = full_quota(&["h0 cpu=8"], 2, "low: {}", "a b c");
    s.submit("other: {}", "x");
    s.submit_with("project: lab", "equal: {}", "e");
    assert_eq!(s.stopping(), "");
    s.submit_with("project: lab, priority: 5", "high: {}", "u");
    s.advance(5 * SECOND);
    assert_eq!(s.stopping(), "b@h0");
    s.obey_stop("b");
    assert_eq!((s.running(), s.stopping()), ("a@h0 u@h0 x@h0".into(), "".into()));
    s.run_to_rest();
    assert_eq!(s.history("b"), "preempted@h0 ok@h0");
}

#[test]
fn quota_is_kept_until_all_victims_have_ended_even_across_a_restart() {
    let mut s = full_quota(&["h0 cpu=8"], 3, "low: {}", "a b c d");
    s.submit_with("project: lab, priority: 5", "high: {parameters: {slot_req: {cpu: 2}}}", "u");
    s.restart();
    assert_eq!(s.stopping(), "b@h0 c@h0");
    s.obey_stop("c");
    assert_eq!(s.running(), "a@h0 b@h0");
    s.obey_stop("b");
    assert_eq!((s.running(), s.stopping()), ("a@h0 u@h0".into(), "".into()));
}

#[test]
fn quota_is_taken_only_for_the_slots_that_have_room() {
    let mut s = full_quota(&["h0 cpu=8"], 3, "low: {}", "a b c");
    s.submit_with("project: lab, priority: 5", "nowhere: {parameters: {require: {zone: a}}}", "x");
    assert_eq!(s.stopping(), "");
    s.submit_with("project: lab, priority: 5", "high: {parameters: {max_per_host: 2}}", "u v w");
    assert_eq!(s.stopping(), "b@h0 c@h0");
}

#[test]
fn two_waiters_do_not_count_on_the_same_victim() {
    let mut s = full_quota(&["h0 cpu=8"], 3, "low: {}", "a b c");
    s.submit_with("project: lab, priority: 5", "one: {}", "u");
    s.submit_with("project: lab, priority: 5", "two: {}", "v");
    assert_eq!(s.stopping(), "b@h0 c@h0");
}

#[test]
fn one_victim_gives_both_room_and_quota() {
    let mut s = full_quota(&["h0 cpu=2"], 1, "low: {}", "a");
    s.submit("other: {}", "x");
    s.submit_with("project: lab, priority: 5", "high: {}", "u");
    assert_eq!(s.stopping(), "a@h0");
}

#[test]
fn nothing_is_evicted_if_what_may_go_frees_too_little_quota() {
    let mut s = full_quota(&["h0 cpu=8"], 2, "once: {parameters: {rerun: never}}", "a");
    s.submit_with("project: lab", "low: {}", "b");
    s.submit_with("project: lab, priority: 5", "high: {parameters: {slot_req: {cpu: 2}}}", "u");
    assert_eq!(s.stopping(), "");
    s.finish("a");
    assert_eq!(s.stopping(), "b@h0");
}
