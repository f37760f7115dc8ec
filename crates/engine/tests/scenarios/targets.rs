//! Tasks that name a host or a slot.

use crate::harness::*;

#[test]
fn a_task_waits_for_its_host_and_holds_up_no_other() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit("work: {}", "a@n1 b@n1 c");
    assert_eq!(s.running(), "a@n1 c@h0");
    s.finish("c");
    assert_eq!(s.running(), "a@n1");
    s.finish("a");
    assert_eq!(s.running(), "b@n1");
}

#[test]
fn a_host_that_has_not_joined_is_waited_for() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "a@n1");
    assert_eq!(s.waits(app), [Wait::UnknownHost { host: "n1".into() }]);
    s.join("n1");
    assert_eq!(s.running(), "a@n1");
}

#[test]
fn a_target_where_the_module_can_have_no_slot_is_passed_over_with_one_event() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit("work: {slots: [h0:2]}", "a@n1");
    s.add(app, "b@n1");
    assert_eq!(s.running(), "a@h0 b@h0");
    assert_eq!(
        s.events("routing"),
        ["the header to_host `n1` is passed over, since module work can have no slot there"]
    );
}

#[test]
fn a_bound_task_is_retried_on_its_own_host() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit("work: {parameters: {retry_rules: ['1:1']}}", "a@n1");
    s.fail("a");
    assert_eq!(s.running(), "a@n1");
}

#[test]
fn a_waiting_task_follows_its_new_target() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit("work: {}", "a@gone");
    let task = s.task("a").id;
    s.change(Change::SetHeader { task, name: "to_host".into(), value: Some("n1".into()) });
    assert_eq!(s.running(), "a@n1");
}

#[test]
fn a_broadcast_reaches_each_host_of_the_module_once() {
    let mut s = Scenario::new(&["h0", "n1", "n2"]);
    let app = s.submit("work: {slots: [n1:2, n2:2]}", "");
    assert_eq!(s.add_tasks(app, tasks_with("a", "host_broadcast", "yes")), 2);
    assert_eq!(s.running(), "a@n1 a@n2");
}

#[test]
fn a_pod_keeps_a_follow_on_task_on_its_producers_host() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let stage = "{slots: [h0:1, n1:1], parameters: {task_dist_mode: HOST-BOUND, pod_id: disk}}";
    s.submit(&format!("{{first: {stage}, second: {stage}}}"), "a@n1");
    s.finish_and_emit("a", "second:x");
    assert_eq!(s.running(), "x@n1");
}
