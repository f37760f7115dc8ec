//! Priorities, evictions, and the room that is held until a victim has ended.

use crate::harness::*;

const HIGH: &str = "priority: 5";
const TWO_CPUS: &str = "large: {parameters: {slot_req: {cpu: 2}}}";

#[test]
fn a_higher_priority_starts_once_its_victim_has_ended_and_the_victim_loses_no_retry() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("low: {}", "a");
    let urgent = s.submit_with(HIGH, "high: {}", "u");
    assert_eq!((s.running(), s.stopping()), ("a@h0".into(), "a@h0".into()));
    assert_eq!(s.waits(urgent), [Wait::RoomHeld]);
    s.obey_stop("a");
    assert_eq!(s.running(), "u@h0");
    s.run_to_rest();
    assert_eq!(s.history("a"), "preempted@h0 ok@h0");
}

#[test]
fn an_equal_priority_and_a_task_under_rerun_never_are_not_evicted() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    s.submit_with(HIGH, "equal: {}", "a");
    s.submit("once: {parameters: {rerun: never}}", "b c");
    s.submit_with(HIGH, "high: {}", "u");
    assert_eq!(s.stopping(), "");
    s.finish("b");
    assert_eq!(s.running(), "a@h0 u@h0");
}

#[test]
fn a_free_host_is_used_before_anything_is_evicted() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit("low: {}", "a");
    s.submit_with(HIGH, "high: {}", "u");
    assert_eq!((s.running(), s.stopping()), ("a@h0 u@n1".into(), "".into()));
}

#[test]
fn best_effort_work_yields_whatever_its_priority() {
    let mut s = Scenario::new(&["h0 mem_gb=4"]);
    s.submit_with(HIGH, "spare: {parameters: {best_effort: yes, slot_req: {mem_gb: 4}}}", "a");
    s.submit("work: {parameters: {slot_req: {mem_gb: 4}}}", "b");
    assert_eq!(s.stopping(), "a@h0");
    s.obey_stop("a");
    assert_eq!(s.running(), "b@h0");
}

#[test]
fn held_room_goes_to_no_one_else_while_it_clears() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    s.submit("low: {}", "a b c");
    s.submit_with(HIGH, TWO_CPUS, "u");
    s.obey_stop("a");
    assert_eq!(s.running(), "b@h0");
    s.obey_stop("b");
    assert_eq!(s.running(), "u@h0");
}

#[test]
fn each_further_urgent_task_evicts_one_more() {
    let mut s = Scenario::new(&["h0 cpu=3"]);
    s.submit("low: {}", "a b c");
    let urgent = s.submit_with(HIGH, "high: {}", "u");
    assert_eq!(s.events("preemption").len(), 1);
    s.add(urgent, "v");
    assert_eq!(s.events("preemption").len(), 2);
}

#[test]
fn a_module_that_only_has_to_break_a_lower_hold_starts_at_once() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    s.submit("low: {}", "a");
    s.submit_with("priority: 2", TWO_CPUS, "m");
    assert_eq!(s.stopping(), "a@h0");
    s.submit_with(HIGH, "high: {}", "u");
    assert_eq!(s.running(), "a@h0 u@h0");
}

#[test]
fn nothing_is_evicted_for_a_warm_slot_that_a_gate_holds() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    let urgent = s.submit_with(HIGH, "high: {parameters: {autoscaling: {enabled: yes, min_slots: 2}}}", "u");
    s.fill_disk("high@h0");
    s.add(urgent, "v");
    s.submit("low: {}", "a");
    s.add(urgent, "w");
    assert_eq!((s.running(), s.stopping()), ("a@h0 u@h0".into(), "".into()));
}

#[test]
fn nothing_is_evicted_for_a_warm_slot_while_room_that_is_held_for_another_keeps_it_idle() {
    let mut s = Scenario::new(&["h0 cpu=2 mem_gb=8"]);
    let urgent = s.submit_with(HIGH, "high: {parameters: {slot_req: {mem_gb: 2}}}", "warm");
    s.finish("warm");
    s.submit("large: {parameters: {slot_req: {mem_gb: 6}}}", "a");
    s.submit("small: {}", "b");
    s.submit_with("priority: 10", "top: {parameters: {slot_req: {mem_gb: 6}}}", "t");
    s.add(urgent, "u");
    assert_eq!(s.stopping(), "a@h0");
    s.obey_stop("a");
    s.obey_stop("b");
    assert_eq!(s.running(), "t@h0 u@h0");
}
