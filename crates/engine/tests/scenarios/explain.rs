//! The reasons that `explain` gives, and when it calls an app stalled.

use crate::harness::*;

#[test]
fn each_group_of_tasks_has_its_count_its_hosts_and_its_reason() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.change_host("n1", HostChange::Drain);
    let app = s.submit("work: {slots: [h0:1, n1:1]}", "a@h0 b@h0 c@h0 d@n1");
    let waiting = s.explain(app).waiting.into_iter();
    let groups: Vec<_> = waiting.map(|group| (group.tasks, group.hosts.join(" "), group.reason)).collect();
    let drained = Wait::HostDrained { host: "n1".into() };
    assert_eq!(groups, [(2, "h0".into(), Wait::SlotsBusy), (1, "n1".into(), drained)]);
    assert_eq!(s.explain(app).stalled, []);
    s.run_to_rest();
    assert_eq!(s.explain(app).stalled, [app]);
}

#[test]
fn a_request_that_no_host_can_meet_names_the_shortfall() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    let app = s.submit("work: {parameters: {slot_req: {cpu: 4}}}", "a");
    let reasons: Vec<_> = s.waits(app).iter().map(Wait::to_string).collect();
    assert_eq!(reasons, ["no fit, and never on the present hosts; nearest miss h0: needs 4 cpu, has 2 in all"]);
    assert_eq!(s.explain(app).stalled, [app]);
}

#[test]
fn waiting_for_another_apps_task_is_no_stall_but_waiting_for_a_replica_is() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("other: {}", "x");
    let app = s.submit("work: {}", "a");
    assert_eq!(s.explain(app).stalled, []);
    s.submit_with("priority: 5", "web: {run: serve, parameters: {replicas: 1}}", "");
    s.obey_stop("x");
    assert_eq!(s.explain(app).stalled, [app]);
}

#[test]
fn check_sh_is_not_blamed_while_another_gate_is_closed() {
    let mut s = Scenario::new(&["h0"]);
    s.fail_check("work@h0");
    let app = s.submit("work: {slots: [h0:1], parameters: {vtask_size: 1}}", "a");
    assert_eq!(s.waits(app), [Wait::Check { code: 1, output: String::new() }]);
    s.change(add_to(app, "vtask_size:work", -1));
    assert_eq!(s.waits(app), [Wait::NoPermit { semaphore: "vtask_size:work".into(), value: 0, holders: 0 }]);
}

#[test]
fn a_disconnected_host_that_holds_a_running_task_is_named() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit("work: {}", "a@n1");
    s.disconnect("n1");
    assert_eq!(s.waits(app), [Wait::HostDown { host: "n1".into(), status: HostStatus::Away }]);
    assert_eq!(s.explain(app).stalled, []);
}

#[test]
fn a_slot_count_of_zero_is_not_blamed_on_the_pattern() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {slots: [h0:0]}", "a");
    assert_eq!(s.waits(app), [Wait::ZeroSlots { patterns: "`h0`".into() }]);
}

fn says_never(s: &mut Scenario, app: AppId) -> bool {
    let waits = s.waits(app);
    let [Wait::NoFit(no_fit)] = &waits[..] else { panic!("{waits:?}") };
    no_fit.never
}

#[test]
fn more_replicas_than_the_hosts_could_hold_never_fit() {
    for settings in ["replicas: 3, spread: zone", "replicas: 4, max_per_host: 1", "replicas: 7"] {
        let mut s = Scenario::new(&["h0 cpu=2 zone=a", "n1 cpu=2 zone=a", "n2 cpu=2 zone=b"]);
        let app = s.submit(&format!("web: {{run: serve, parameters: {{{settings}}}}}"), "");
        assert!(says_never(&mut s, app), "{settings}");
    }
}

#[test]
fn a_spread_that_only_a_task_is_in_the_way_of_is_not_called_never() {
    let mut s = Scenario::new(&["h0 zone=a", "n1 zone=a", "n2 zone=b"]);
    s.submit("work: {}", "x@n2");
    let app = s.submit("web: {run: serve, parameters: {replicas: 2, spread: zone}}", "");
    assert!(!says_never(&mut s, app));
    s.lose("n2");
    assert!(says_never(&mut s, app));
}

#[test]
fn waiting_for_the_declared_slots_of_an_app_at_work_is_no_stall() {
    for (options, is_stalled) in [("", false), (", slot_options: always_running", true)] {
        let mut s = Scenario::new(&["h0"]);
        s.submit(&format!("other: {{slots: [h0:1], parameters: {{slot_req: {{cpu: 1}}{options}}}}}"), "x");
        let app = s.submit("work: {}", "a");
        assert_eq!(s.explain(app).stalled == [app], is_stalled);
        s.finish("x");
        assert_eq!(s.running().is_empty(), is_stalled);
    }
}

#[test]
fn a_departed_host_is_named_only_by_tasks_that_have_no_other() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.lose("n1");
    let lost = Wait::HostDown { host: "n1".into(), status: HostStatus::Lost };
    let anywhere = s.submit("work: {slots: ['.:1']}", "a b");
    assert_eq!(s.waits(anywhere), [Wait::SlotsBusy]);
    let only_there = s.submit("work: {slots: [n1:1]}", "c");
    assert_eq!(s.waits(only_there), [lost]);
}

#[test]
fn many_reasons_of_one_kind_are_one_entry_with_true_counts() {
    let names: Vec<_> = (1..=8).map(|number| format!("n{number}")).collect();
    let hosts: Vec<_> = ["h0"].into_iter().chain(names.iter().map(String::as_str)).collect();
    let mut s = Scenario::new(&hosts);
    hosts.iter().for_each(|host| s.change_host(host, HostChange::Drain));
    let unknown: String = (0..60).map(|number| format!("t{number}@x{} ", number / 2)).collect();
    let app = s.submit("work: {parameters: {task_dist_mode: HOST-BOUND}}", &format!("a b c {unknown}"));
    let waiting = s.explain(app).waiting;
    let groups: Vec<_> = waiting.iter().map(|group| (group.tasks, group.hosts.len(), group.alike)).collect();
    assert_eq!(groups, [(60, 0, 29), (3, 9, 8)]);
    assert_eq!(waiting[0].message(), "bound to host x0, which has not joined (and 29 more reasons like this)");
}

#[test]
fn with_many_apps_the_rest_are_counted() {
    let mut s = Scenario::new(&["h0"]);
    (0..23).for_each(|_| _ = s.submit("work: {slots: [h0:0]}", "a b"));
    let Reply::Explanation(all) = s.query(Query::Explain { app: None, module: None, task: None }) else { panic!() };
    assert_eq!(all.waiting.len(), 20);
    assert!(all.note.unwrap().starts_with("and 3 more apps with 6 unfinished tasks;"));
}
