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
