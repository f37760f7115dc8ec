//! Telling a bad host or slot from bad tasks, and what that means for placement.

use crate::harness::*;

const ON_BOTH: &str = "work: {slots: [h0:1, n1:1]}";
/// Long enough for the first probe of a quarantined host to be due.
const PROBE_PAUSE: u64 = 2 * SECOND;

/// For an app with the tasks `a b c d`. Three fail on `n1`, and then succeed on `h0`, where `d` is left running.
fn quarantine_n1(s: &mut Scenario) {
    assert_eq!(s.running(), "a@h0 b@n1");
    ["b", "c", "d"].into_iter().for_each(|body| s.fail(body));
    ["a", "b", "c"].into_iter().for_each(|body| s.finish(body));
    assert_eq!(s.running(), "d@h0");
    assert_eq!(s.events("quarantine")[0], "host n1 is quarantined for module work");
}

#[test]
fn three_failures_in_a_row_pause_a_host_until_a_result_elsewhere_decides() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(ON_BOTH, "a b c d e");
    ["b", "c", "d"].into_iter().for_each(|body| s.fail(body));
    assert_eq!(s.running(), "a@h0");
    assert!(s.waits(app).contains(&Wait::Suspected { place: "host n1".into(), failures: 3 }));
    s.run_with_bad_host("n1");
    assert_eq!(s.counts(app), "5 succeeded");
    assert_eq!(s.history("b"), "exit1@n1 ok@h0");
}

#[test]
fn tasks_that_fail_elsewhere_too_clear_the_host() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(ON_BOTH, "a b c d");
    ["b", "c", "d"].into_iter().for_each(|body| s.fail(body));
    s.finish("a");
    s.fail("b");
    s.add(app, "e");
    assert_eq!(s.running(), "c@h0 e@n1");
    assert_eq!((s.history("b"), s.status("b")), ("exit1@n1 exit1@h0".into(), TaskStatus::Failed));
}

#[test]
fn a_failed_probe_costs_its_task_nothing_and_a_good_one_ends_the_quarantine() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(ON_BOTH, "a b c d");
    quarantine_n1(&mut s);
    s.add(app, "e f g");
    assert_eq!(s.running(), "d@h0");
    s.advance(PROBE_PAUSE);
    s.fail("e");
    assert_eq!((s.running(), s.status("e")), ("d@h0".into(), TaskStatus::Ready));
    s.advance(2 * PROBE_PAUSE);
    s.finish("f");
    s.finish("e");
    assert_eq!(s.running(), "d@h0 g@n1");
}

#[test]
fn a_quarantine_outlasts_a_restart_and_ends_with_slot_recover() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(ON_BOTH, "a b c d");
    quarantine_n1(&mut s);
    s.restart();
    s.add(app, "e");
    assert_eq!(s.running(), "d@h0");
    let recover = Change::RecoverSlots { app: Some(app), module: None, slot: None, host: None };
    assert_eq!(s.change(recover), Reply::Count(1));
    assert_eq!(s.running(), "d@h0 e@n1");
}

#[test]
fn failures_stand_with_quarantine_off() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit("work: {slots: [h0:1, n1:1], parameters: {quarantine: no}}", "a b c d e");
    ["b", "c", "d", "e"].into_iter().for_each(|body| s.fail(body));
    s.run_to_rest();
    assert_eq!(s.counts(app), "1 succeeded, 4 failed");
}

#[test]
fn a_failing_host_is_found_out_under_a_light_load() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(ON_BOTH, "a b");
    s.fail("b");
    s.finish("a");
    for body in ["c", "d"] {
        s.add(app, body);
        s.run_with_bad_host("n1");
    }
    assert_eq!(s.counts(app), "4 succeeded");
    assert_eq!(s.history("b"), "exit1@n1 ok@h0");
}

#[test]
fn a_failing_host_is_found_out_when_an_elastic_modules_tasks_come_one_at_a_time() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit("work: {}", "");
    for body in ["a", "b", "c", "d"] {
        s.add(app, body);
        s.run_with_bad_host("h0");
    }
    assert_eq!(s.counts(app), "4 succeeded");
    assert_eq!(s.history("a"), "exit1@h0 ok@n1");
}

#[test]
fn a_bad_host_stays_paused_while_permits_hold_the_good_one() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let modules = "
        head: {slots: [h0:1, n1:1], parameters: {vtask_role: head, vtask_size: 1, task_dist_mode: HOST-BOUND}}
        tail: {slots: [h0:1], parameters: {vtask_role: tail}}";
    let app = s.submit(modules, "a b c d e");
    s.finish_and_emit("a", "tail:a2");
    ["b", "c", "d"].into_iter().for_each(|body| s.fail(body));
    assert_eq!(s.running(), "a2@h0");
    s.run_with(|s, body, host| match host {
        "n1" => s.fail(body),
        _ if body.ends_with('2') => s.finish(body),
        _ => s.finish_and_emit(body, &format!("tail:{body}2")),
    });
    assert_eq!(s.counts(app), "10 succeeded");
}

#[test]
fn a_quarantined_host_holds_no_one_back_through_the_progress_gap() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit("work: {slots: [h0:1, n1:1], parameters: {node_progress_gap: 2}}", "a b c d");
    quarantine_n1(&mut s);
    s.finish("d");
    assert_eq!(["b", "c", "d"].map(|body| s.history(body)), ["exit1@n1 ok@h0"; 3]);
}

#[test]
fn a_host_does_not_pause_for_one_whose_cpu_a_service_keeps() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit("server: {run: serve, parameters: {replicas: 1, require: {host: h0}}}", "");
    let app = s.submit("work: {}", "a b c d");
    s.run_with_bad_host("n1");
    assert_eq!(s.counts(app), "4 failed");
}

#[test]
fn a_slot_does_not_pause_for_one_that_needs_the_quota_which_it_keeps() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.set_cpu_quota("default", 1);
    let app = s.submit("work: {slots: [h0:1, n1:1], parameters: {slot_req: {cpu: 1}}}", "a b c d");
    assert_eq!(s.slots(), "work@h0");
    s.run_with_bad_host("h0");
    assert_eq!(s.counts(app), "4 failed");
}

#[test]
fn a_task_that_is_bound_to_a_quarantined_host_runs_there_once_nothing_else_does() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(ON_BOTH, "a b c d");
    quarantine_n1(&mut s);
    s.add(app, "bound@n1");
    assert_eq!(s.running(), "d@h0");
    s.finish("d");
    s.fail("bound");
    assert_eq!(s.status("bound"), TaskStatus::Failed);
}

#[test]
fn a_task_that_is_bound_to_a_quarantined_host_takes_no_cpu_from_a_higher_priority() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit("work: {}", "a b c d");
    quarantine_n1(&mut s);
    s.finish("d");
    s.submit_with("priority: 5", "urgent: {}", "u@n1 v@n1");
    s.add(app, "bound@n1");
    s.finish("u");
    assert_eq!(s.running(), "v@n1");
    assert_eq!(s.events("preemption"), [""; 0]);
    s.finish("v");
    assert_eq!(s.running(), "bound@n1");
}

#[test]
fn a_slot_that_starts_for_a_probe_keeps_its_turn() {
    let mut s = Scenario::new(&["h0 gpu=1", "n1 cpu=2 gpu=1"]);
    let app = s.submit("work: {parameters: {slot_req: {gpu: 1}, prefer: {host: h0}}}", "a b c d");
    quarantine_n1(&mut s);
    s.kill_slot("work@n1");
    s.delay_slots("n1");
    s.add(app, "probe");
    s.advance(PROBE_PAUSE);
    s.submit("rival: {parameters: {slot_req: {gpu: 1}}}", "r@n1");
    s.bring_up("work@n1");
    assert_eq!(s.running(), "d@h0 probe@n1");
}

#[test]
fn a_declared_slot_claims_no_room_while_its_host_is_quarantined() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit("work: {slots: [h0:1, n1:1], parameters: {slot_req: {cpu: 1}}}", "a b c d");
    quarantine_n1(&mut s);
    s.kill_slot("work@n1");
    assert_eq!(s.slots(), "work@h0");
}

#[test]
fn a_quarantined_slot_stays_up_under_spread() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit("work: {parameters: {spread: host}}", "a b c d");
    quarantine_n1(&mut s);
    s.add(app, "e");
    s.advance(PROBE_PAUSE);
    assert_eq!(s.running(), "d@h0 e@n1");
    assert_eq!(s.slots_started(), "work@h0 work@n1");
}

#[test]
fn a_task_that_must_leave_its_slot_takes_it_again_if_its_host_gets_no_other() {
    let mut s = Scenario::new(&["h0 cpu=2 gpu=2"]);
    let app = s.submit("work: {parameters: {slot_req: {gpu: 1}}}", "b a c d");
    ["b", "c", "d"].into_iter().for_each(|body| s.fail(body));
    s.finish("a");
    assert_eq!(s.events("quarantine"), ["slot 1 on h0 is quarantined for module work"]);
    s.set_status(app, AppStatus::Paused);
    s.kill_slot("work@h0");
    s.advance(PROBE_PAUSE);
    s.set_status(app, AppStatus::Running);
    s.run_to_rest();
    assert_eq!(s.counts(app), "4 succeeded");
}

#[test]
fn a_task_that_must_leave_its_slot_takes_the_one_that_replaces_it() {
    let mut s = Scenario::new(&["h0 cpu=2 gpu=2"]);
    s.submit("work: {parameters: {slot_req: {gpu: 1}}}", "a b c d");
    ["b", "c", "d"].into_iter().for_each(|body| s.fail(body));
    s.finish("a");
    assert_eq!(s.running(), "b@h0");
    s.kill_slot("work@h0");
    assert_eq!(s.running(), "b@h0 c@h0");
}

#[test]
fn a_pass_ends_while_a_head_behind_a_wait_queue_is_quarantined() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let modules = "
        work: {slots: [h0:1, n1:1], parameters: {vtask_role: head, vtask_size: 9}}
        queue: {base_image: 'builtin:wait-queue', slots: [h0:1], sink_modules: [work]}";
    let app = s.submit(modules, "a b c d");
    quarantine_n1(&mut s);
    s.finish("d");
    s.add(app, "e@n1 f@n1");
    assert_eq!(s.running(), "e@n1");
}

#[test]
fn a_quarantine_holds_through_a_time_with_no_work() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(ON_BOTH, "a b c d");
    quarantine_n1(&mut s);
    s.add(app, "probe");
    for pause in [1, 2, 4, 8] {
        s.advance(pause * PROBE_PAUSE);
        s.add(app, &format!("p{pause}"));
        let on_n1 = s.running().split(' ').find_map(|run| run.strip_suffix("@n1").map(String::from)).unwrap();
        s.fail(&on_n1);
    }
    s.run_with_bad_host("n1");
    s.add(app, "e f");
    assert_eq!(s.running(), "e@h0");
}

#[test]
fn a_quarantined_host_takes_work_once_another_app_has_kept_the_good_one_for_a_while() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit("work: {}", "a b c d");
    quarantine_n1(&mut s);
    s.finish("d");
    s.submit("other: {}", "long@h0");
    s.add(app, "e");
    s.advance(PROBE_PAUSE);
    s.fail("e");
    assert_eq!(s.running(), "long@h0");
    s.advance(5 * SECOND);
    assert_eq!(s.running(), "e@n1 long@h0");
}
