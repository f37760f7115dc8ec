//! Changes that let other work start at once, and not only at the next event that happens to wake it.

use crate::harness::*;

#[test]
fn a_warm_slot_whose_cpu_comes_free_takes_the_task_that_a_slot_is_starting_for() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit("work: {}\n  other: {}", "a@h0");
    s.finish_and_emit("a", "other:x@h0");
    s.delay_slots("n1");
    s.add(app, "b");
    assert_eq!(s.slots(), "other@h0 work@h0 work@n1");
    s.finish("x");
    assert_eq!(s.running(), "b@h0");
}

#[test]
fn a_task_gets_another_slot_when_the_one_that_started_for_it_cannot_take_it() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    s.delay_slots("h0");
    s.submit("work: {}", "a b");
    s.join("n1");
    s.change_host("h0", HostChange::Drain);
    s.bring_up("work@h0");
    assert_eq!(s.running(), "a@n1");
}

#[test]
fn a_waiter_counts_on_the_room_of_a_slot_that_is_evicted_for_another() {
    let mut s = Scenario::new(&["h0 cpu=2 gpu=1"]);
    s.submit("warm: {parameters: {slot_req: {gpu: 1}}}", "a");
    s.finish("a");
    s.submit("wide: {parameters: {slot_req: {cpu: 2}}}", "w");
    s.submit("waiter: {parameters: {slot_req: {gpu: 1}}}", "b");
    assert_eq!(s.slots(), "warm@h0 wide@h0");
    s.submit("urgent: {parameters: {priority: 10}}", "u");
    assert_eq!((s.stopping(), s.slots()), ("w@h0".into(), "wide@h0".into()));
}

#[test]
fn held_room_is_given_up_when_its_task_starts_elsewhere() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    s.join("n1 cpu=2");
    s.submit("low: {}", "a@h0");
    let urgent = s.submit("urgent: {parameters: {priority: 10, slot_req: {cpu: 2}}}", "u@n1 v w@absent");
    s.submit("small: {}", "s@h0");
    assert_eq!((s.stopping(), s.running()), ("a@h0".into(), "a@h0 u@n1".into()));
    s.finish("u");
    assert_eq!(s.running(), "a@h0 s@h0 v@n1");
    assert!(!s.waits(urgent).contains(&Wait::RoomHeld));
}

#[test]
fn quota_is_kept_for_every_slot_that_room_is_held_for() {
    let mut s = Scenario::new(&["h0", "n1", "n2"]);
    s.set_cpu_quota("team", 2);
    s.submit("low: {}", "a@h0 b@n1");
    s.submit_with("project: team", "urgent: {parameters: {priority: 10}}", "u@h0 v@n1");
    s.submit_with("project: team", "small: {}", "s@n2");
    assert_eq!(s.slots_started(), "low@h0 low@n1");
}

#[test]
fn what_a_broken_hold_leaves_over_goes_to_other_waiters() {
    let mut s = Scenario::new(&["h0 cpu=3 gpu=1 licence=1"]);
    s.submit("low: {parameters: {slot_req: {licence: 1}}}", "a");
    s.submit("middle: {parameters: {priority: 5, slot_req: {gpu: 1, licence: 1}}}", "m");
    s.submit("small: {parameters: {slot_req: {gpu: 1}}}", "s");
    assert_eq!(s.running(), "a@h0");
    s.submit("high: {parameters: {priority: 10, slot_req: {licence: 1}}}", "u");
    assert_eq!(s.running(), "a@h0 s@h0");
}

#[test]
fn a_declared_slot_under_rerun_never_is_evicted_between_two_tasks() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("once: {slots: [h0:1], parameters: {rerun: never, slot_req: {cpu: 1}}}", "a b");
    s.submit("urgent: {parameters: {priority: 10}}", "u");
    assert_eq!((s.running(), s.stopping()), ("a@h0".into(), "".into()));
    s.finish("a");
    assert_eq!(s.running(), "u@h0");
}

#[test]
fn a_slot_that_comes_up_with_no_task_lets_its_module_evict_on_another_host() {
    let mut s = Scenario::new(&["h0", "n1", "n2"]);
    s.submit("low: {}", "a@h0");
    s.delay_slots("n1");
    s.delay_slots("n2");
    let urgent = s.submit("urgent: {parameters: {priority: 10}}", "x@n1 y@n2");
    s.cancel("x");
    s.add(urgent, "u@h0");
    s.bring_up("urgent@n1");
    assert_eq!(s.stopping(), "a@h0");
}

#[test]
fn held_room_is_given_up_when_higher_work_takes_the_quota_for_it() {
    let mut s = Scenario::new(&["h0 cpu=2", "n1"]);
    s.set_cpu_quota("team", 2);
    s.submit("low: {}", "a@h0");
    s.submit_with("project: team", "middle: {parameters: {priority: 5, slot_req: {cpu: 2}}}", "m@h0");
    s.submit("small: {}", "s@h0");
    assert_eq!(s.running(), "a@h0");
    s.delay_slots("n1");
    s.submit_with("project: team", "high: {parameters: {priority: 10}}", "u@n1");
    assert_eq!(s.running(), "a@h0 s@h0");
}

#[test]
fn quota_is_kept_for_every_module_that_room_is_held_for() {
    let mut s = Scenario::new(&["h0", "n1", "n2"]);
    s.set_cpu_quota("team", 2);
    s.submit("low: {}", "a@h0 b@n1");
    s.submit_with("project: team", "urgent: {parameters: {priority: 10}}", "u@h0");
    s.submit_with("project: team", "middle: {parameters: {priority: 5}}", "m@n1");
    s.submit_with("project: team", "small: {}", "s@n2");
    assert_eq!(s.slots_started(), "low@h0 low@n1");
}

#[test]
fn a_waiter_that_holds_a_busy_host_takes_the_gpu_of_an_idle_slot_on_another() {
    let mut s = Scenario::new(&["h0 cpu=2 gpu=1", "n1 cpu=2 gpu=1"]);
    s.submit("other: {parameters: {slot_req: {cpu: 2, gpu: 1}}}", "x@n1");
    s.submit("small: {}", "a@h0 b@h0 c@h0 d@h0");
    let wide = s.submit("wide: {parameters: {slot_req: {cpu: 2, gpu: 1}}}", "w");
    s.advance(2 * SECOND);
    ["a", "b"].into_iter().for_each(|body| s.finish(body));
    assert!(s.waits(wide).contains(&Wait::RoomHeld));
    s.finish("x");
    assert_eq!(s.running(), "c@h0 d@h0 w@n1");
}

#[test]
fn a_waiter_that_has_evicted_on_one_host_stops_nothing_on_another() {
    let mut s = Scenario::new(&["h0 gpu=1", "n1 gpu=1"]);
    let with_priority =
        |name, priority| format!("{name}: {{parameters: {{priority: {priority}, slot_req: {{gpu: 1}}}}}}");
    s.submit(&with_priority("low", 0), "a@h0");
    s.submit(&with_priority("peer", 10), "p@n1");
    let urgent = s.submit(&with_priority("urgent", 10), "u");
    s.finish("p");
    s.set_status(urgent, AppStatus::Running);
    assert_eq!(s.stopping(), "a@h0");
    assert!(s.slots().contains("peer@n1"));
}

#[test]
fn a_waiter_evicts_elsewhere_when_higher_work_takes_the_room_that_it_holds() {
    let mut s = Scenario::new(&["h0 cpu=2", "n1 cpu=2"]);
    let high = s.submit("high: {parameters: {priority: 10}}", "warm@h0");
    s.finish("warm");
    s.submit("low: {}", "a@h0");
    s.submit("dearer: {parameters: {priority: 1, slot_req: {cpu: 2}}}", "b@n1");
    s.submit("middle: {parameters: {priority: 5, slot_req: {cpu: 2}}}", "m");
    assert_eq!(s.stopping(), "a@h0");
    s.add(high, "u@h0");
    assert_eq!(s.stopping(), "a@h0 b@n1");
}

#[test]
fn a_modules_own_hold_does_not_keep_it_out_of_a_zone() {
    let mut s = Scenario::new(&["h0 zone=a", "n1 zone=a"]);
    s.submit("low: {}", "a@n1");
    let urgent = s.submit("urgent: {parameters: {priority: 10, spread: zone}}", "u@n1");
    s.add(urgent, "v@h0");
    assert_eq!(s.running(), "a@n1 v@h0");
}

#[test]
fn nothing_is_evicted_for_a_warm_slot_that_the_tasks_keep_away_from() {
    let mut s = Scenario::new(&["h0 cpu=2 gpu=2"]);
    s.submit("work: {parameters: {priority: 10, slot_req: {gpu: 1}}}", "b a c d");
    ["b", "c", "d"].into_iter().for_each(|body| s.fail(body));
    s.finish("a");
    s.submit("low: {}", "l");
    s.advance(3 * SECOND);
    assert_eq!((s.running(), s.stopping()), ("b@h0 l@h0".into(), "".into()));
}

#[test]
fn nothing_is_evicted_on_one_host_for_a_task_that_is_bound_to_another() {
    let mut s = Scenario::new(&["h0 cpu=2", "n1"]);
    s.submit("low: {}", "a@h0");
    s.delay_slots("h0");
    let urgent = s.submit("urgent: {slots: [h0:2, n1:1], parameters: {priority: 10, slot_req: {cpu: 1}}}", "");
    s.add(urgent, "x@h0 y@n1 z@n1");
    s.set_status(urgent, AppStatus::Running);
    assert_eq!((s.running(), s.stopping()), ("a@h0 y@n1".into(), "".into()));
}

#[test]
fn a_free_cpu_takes_a_task_that_is_prefetched_on_its_host_whatever_other_hosts_hold() {
    let mut s = Scenario::new(&["h0", "n1 cpu=2"]);
    s.run_time = MILLISECOND;
    s.submit("other: {}", "x@n1");
    let app = s.submit("work: {}", "a@h0 b@h0 c@h0");
    s.add(app, "d@n1 e@n1 f@n1");
    ["a", "d"].into_iter().for_each(|body| s.finish(body));
    assert_eq!(s.prefetched(), "c@h0 f@n1");
    s.finish("x");
    assert_eq!(s.running(), "b@h0 e@n1 f@n1");
}

#[test]
fn an_idle_slot_leaves_its_zone_to_a_sized_task_for_another_host() {
    let mut s = Scenario::new(&["h0 cpu=2 zone=a", "n1 cpu=2 zone=a"]);
    let app = s.submit_asking("work: {parameters: {spread: zone}}", "a@n1/cpu=2");
    s.finish("a");
    s.add_tasks(app, asking("b@h0/cpu=0.5"));
    assert_eq!(s.running(), "b@h0");
}

#[test]
fn a_slot_that_a_full_disk_holds_leaves_its_cpu_to_an_idle_sibling() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    let app = s.submit("work: {}", "a b");
    s.run_to_rest();
    s.submit("other: {}", "x");
    s.add(app, "c d");
    s.fill_disk_under("c");
    assert_eq!(s.running(), "c@h0 x@h0");
    s.finish("c");
    assert_eq!(s.running(), "d@h0 x@h0");
}
