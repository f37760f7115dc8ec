//! Where slots go, and how modules of equal priority share a host.

use crate::harness::*;

const ON_A_GPU: &str = "{parameters: {slot_req: {gpu: 1}}}";
const DECLARED_WITH_A_CPU: &str = "declared: {slots: [h0:1], parameters: {slot_req: {cpu: 1}}}";

#[test]
fn slots_go_only_where_their_requests_and_labels_are_met() {
    let mut s = Scenario::new(&["h0 cpu=8 gpu=2", "n1 cpu=8 zone=a", "n2 cpu=8 gpu=2 zone=a"]);
    s.submit("work: {parameters: {slot_req: {gpu: 1}, require: {zone: a}}}", "a b c");
    assert_eq!(s.running(), "a@n2 b@n2");
}

#[test]
fn a_module_waits_for_one_that_it_avoids() {
    let mut s = Scenario::new(&["h0 cpu=4"]);
    s.submit("{noisy: {}, quiet: {parameters: {avoid: [noisy]}}}", "noisy:a");
    s.finish_and_emit("a", "quiet:b");
    assert_eq!((s.running(), s.slots()), ("b@h0".into(), "quiet@h0".into()));
}

#[test]
fn equal_apps_come_to_share_a_host_evenly() {
    let mut s = Scenario::new(&["h0 cpu=4"]);
    let first = s.submit("one: {}", "a b c d e f g h i j");
    let second = s.submit("two: {}", "u v w x y z");
    ["a", "b", "c", "d"].into_iter().for_each(|body| s.finish(body));
    assert_eq!(s.counts(first), "4 succeeded, 2 running, 4 ready");
    assert_eq!(s.counts(second), "2 running, 4 ready");
}

#[test]
fn room_is_held_for_a_large_request_that_small_ones_overtake() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    s.run_time = SECOND;
    s.submit("small: {}", "a b c d e f g h i j k l");
    s.submit("large: {parameters: {slot_req: {cpu: 2}}}", "big");
    s.run_to_rest();
    let order = s.started();
    assert!(order.find("big") < order.find('h'), "{order}");
    assert_eq!(s.history("big"), "ok@h0");
    assert_eq!(s.events("preemption"), [""; 0]);
}

#[test]
fn a_slot_that_was_slow_to_start_gets_a_turn_three_times_as_long() {
    let mut s = Scenario::new(&["h0 cpu=2 gpu=1"]);
    s.run_time = SECOND;
    s.delay_slots("h0");
    s.submit(&format!("{{first: {ON_A_GPU}, second: {ON_A_GPU}}}"), "a b c d e f g h");
    s.advance(1_500 * MILLISECOND);
    s.bring_up("first@h0");
    for body in ["a", "b", "c", "d", "e"] {
        assert_eq!(s.slots(), "first@h0");
        s.finish_and_emit(body, &format!("second:{body}2"));
    }
    assert_eq!(s.slots(), "second@h0");
}

#[test]
fn a_finished_apps_declared_slot_stops_only_when_it_is_in_the_way() {
    let mut s = Scenario::new(&["h0"]);
    s.submit(DECLARED_WITH_A_CPU, "a");
    s.finish("a");
    assert_eq!(s.slots(), "declared@h0");
    s.submit("work: {}", "b");
    assert_eq!((s.running(), s.slots()), ("b@h0".into(), "work@h0".into()));
}

#[test]
fn a_paused_apps_declared_slot_gives_way_when_its_last_task_is_cancelled() {
    let mut s = Scenario::new(&["h0"]);
    let paused = s.submit(DECLARED_WITH_A_CPU, "a b");
    s.set_status(paused, AppStatus::Paused);
    s.finish("a");
    s.submit("work: {}", "x");
    assert_eq!(s.running(), "");
    s.cancel("b");
    assert_eq!(s.running(), "x@h0");
}

#[test]
fn a_finished_app_gives_its_cpu_to_a_slot_that_must_run_check_sh_again() {
    let mut s = Scenario::new(&["h0"]);
    s.fail_check("work@h0");
    s.submit("work: {}", "a");
    s.submit(DECLARED_WITH_A_CPU, "x");
    s.finish("x");
    s.open_gate("work@h0");
    s.advance(2 * SECOND);
    assert_eq!(s.running(), "a@h0");
}

#[test]
fn a_slot_that_a_full_disk_holds_stays_up_under_spread() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    s.fill_disk("work@h0");
    s.submit("work: {parameters: {spread: host}}", "a");
    s.open_gate("work@h0");
    assert_eq!((s.running(), s.slots_started()), ("a@h0".into(), "work@h0".into()));
}

#[test]
fn an_idle_slot_on_a_drained_host_leaves_its_zone_to_another_host() {
    let mut s = Scenario::new(&["h0", "n1 zone=a"]);
    s.fill_disk("work@n1");
    s.submit("work: {parameters: {spread: zone}}", "a");
    s.join("n2 zone=a");
    s.change_host("n1", HostChange::Drain);
    assert_eq!((s.running(), s.slots()), ("a@n2".into(), "work@n2".into()));
}

#[test]
fn an_idle_slot_on_a_drained_host_leaves_its_zone_to_a_task_with_a_request_of_its_own() {
    let mut s = Scenario::new(&["h0", "n1 cpu=2 zone=a"]);
    let app = s.submit_asking("work: {parameters: {spread: zone}}", "a/cpu=2");
    s.finish("a");
    s.join("n2 cpu=2 zone=a");
    s.change_host("n1", HostChange::Drain);
    s.add_tasks(app, asking("b/cpu=2"));
    assert_eq!((s.running(), s.slots()), ("b@n2".into(), "work@n2".into()));
}

#[test]
fn a_host_keeps_a_bounded_number_of_slots_warm_and_a_stopped_one_comes_back_for_a_task() {
    for modules in ["work: {}", "work: {slots: [h0:1]}"] {
        let mut s = Scenario::new(&["h0"]);
        let apps: Vec<_> =
            (0..100).map(|n| (s.submit(modules, &format!("t{n}")), s.finish(&format!("t{n}"))).0).collect();
        assert_eq!(s.slots().split(' ').count(), 64 + 2 + 1);
        s.add(apps[0], "again");
        assert_eq!(s.running(), "again@h0");
    }
}

#[test]
fn many_apps_that_wait_for_one_cpu_get_it_in_turn() {
    let mut s = Scenario::new(&["h0"]);
    s.advance(SECOND);
    for n in 0..30 {
        s.submit("work: {}", &format!("a{n:02} b{n:02}"));
    }
    s.run_to_rest();
    let round = |letter: char| (0..30).map(move |n| format!("{letter}{n:02}"));
    assert_eq!(s.started(), round('a').chain(round('b')).collect::<Vec<_>>().join(" "));
}
