//! A head starts only where the later stages of its vtask can run too.

use crate::harness::*;

fn pipeline(pod: &str, needs: &str, slots: &str) -> String {
    let bound = format!("task_dist_mode: HOST-BOUND, {pod}");
    format!(
        "stage: {{parameters: {{{bound} vtask_role: head, vtask_size: 1}}}}
  work: {{parameters: {{{bound} vtask_role: tail, {needs}}}, slots: [{slots}]}}"
    )
}

fn timed(head: u32, core: u32, tail: u32) -> String {
    let module = |name: &str, role: &str, limit: u32| {
        format!("{name}: {{slots: ['n.*:1'], parameters: {{vtask_role: {role}, task_max_seconds: {limit}}}}}\n  ")
    };
    module("stage", "head", head) + &module("core", "core", core) + &module("tail", "tail", tail)
}

#[test]
fn a_head_goes_where_a_later_stages_request_constraint_and_slots_fit() {
    for (pod, needs, slots) in [
        ("pod_id: s,", "slot_req: {gpu: 1}", ""),
        ("pod_id: s,", "require: {zone: b}", ""),
        ("pod_id: s,", "", "n2:1"),
        ("", "slot_req: {gpu: 1}", ""),
    ] {
        let mut s = Scenario::new(&["h0", "n1 cpu=2 zone=a", "n2 cpu=2 gpu=1 zone=b"]);
        let app = s.submit(&pipeline(pod, needs, slots), "a b");
        assert_eq!(s.running(), "a@n2", "{pod} {needs} {slots}");
        let is_blamed = |wait: &Wait| matches!(wait, Wait::LaterStage { stage, .. } if stage == "work");
        assert!(s.waits(app).iter().any(is_blamed));
    }
}

#[test]
fn a_head_waits_for_a_host_that_fits_its_pod() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit(&pipeline("pod_id: s,", "slot_req: {gpu: 1}", ""), "a");
    assert_eq!((s.running(), s.explain(app).stalled), ("".into(), vec![app]));
    s.join("n1 gpu=1");
    assert_eq!(s.running(), "a@n1");
}

#[test]
fn a_stage_that_is_placed_elsewhere_on_purpose_holds_no_head_back() {
    let mut s = Scenario::new(&["h0 cpu=2", "n1"]);
    s.submit(&pipeline("", "", "h0:1"), "a b");
    assert_eq!(s.running(), "a@h0 b@n1");
}

#[test]
fn a_head_needs_the_time_limits_of_all_its_stages() {
    let mut s = Scenario::new(&["h0", "n1 cpu=3"]);
    s.give_lifetime("n1", 1_000);
    s.advance(880 * SECOND);
    let app = s.submit(&timed(10, 60, 40), "a");
    s.advance(11 * SECOND);
    s.finish("a");
    s.add(app, "b");
    assert!(s.waits(app).contains(&Wait::VtaskTimeLeft { host: "n1".into(), seconds: 109, needed: 110.0 }));
    s.join("n2 cpu=3");
    assert_eq!(s.running(), "b@n2");
}

#[test]
fn limits_that_add_up_to_more_than_any_host_has_let_a_fresh_host_try() {
    let mut s = Scenario::new(&["h0", "n1 cpu=3", "n2 cpu=3"]);
    s.give_lifetime("n1", 100);
    let app = s.submit(&timed(10, 60, 60), "a b");
    assert_eq!(s.running(), "a@n2");
    s.change_host("n2", HostChange::Drain);
    assert_eq!(s.running(), "a@n2 b@n1");
    s.advance(41 * SECOND);
    s.finish("b");
    s.add(app, "c");
    assert_eq!(s.running(), "a@n2");
}
