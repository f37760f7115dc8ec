//! Replicas that are kept up, and modules whose count of slots is autoscaled.

use crate::harness::*;

fn service(settings: &str) -> String {
    format!("web: {{run: serve, parameters: {{{settings}}}}}")
}

fn autoscaled(settings: &str) -> String {
    format!("work: {{parameters: {{autoscaling: {{enabled: yes, {settings}}}}}}}")
}

fn set_used_cpus(s: &mut Scenario, cpus: &str) {
    s.change_host("h0", HostChange::Set([("used.cpu".into(), cpus.into())].into()));
}

#[test]
fn a_lost_hosts_replica_is_replaced_elsewhere() {
    let mut s = Scenario::new(&["h0 cpu=2", "n1 cpu=2"]);
    s.submit(&service("replicas: 2, spread: host"), "");
    s.join("n2 cpu=2");
    assert_eq!(s.slots(), "web@h0 web@n1");
    s.lose("n1");
    assert_eq!(s.slots(), "web@h0 web@n2");
}

#[test]
fn a_replica_that_keeps_crashing_pauses_longer_each_time_and_then_moves() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(&service("replicas: 1"), "");
    for pause in [200, 400, 800] {
        s.kill_slot("web@h0");
        s.advance(pause * MILLISECOND - 1);
        assert_eq!(s.slots(), "");
        s.advance(1);
    }
    assert_eq!(s.slots(), "web@n1");
}

#[test]
fn a_drained_hosts_replica_serves_until_its_replacement_is_up() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(&service("replicas: 1"), "");
    s.delay_slots("n1");
    s.change_host("h0", HostChange::Drain);
    assert_eq!(s.slots(), "web@h0 web@n1");
    s.bring_up("web@n1");
    assert_eq!(s.slots(), "web@n1");
}

#[test]
fn an_update_on_full_hosts_replaces_one_replica_at_a_time() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(&service("replicas: 2"), "");
    ["h0", "n1"].into_iter().for_each(|host| s.delay_slots(host));
    s.update(app, "web: {run: serve-better, parameters: {replicas: 2}}");
    assert_eq!(s.slots_started(), "web@h0 web@h0 web@n1");
    s.bring_up("web@h0");
    assert_eq!(s.slots_started(), "web@h0 web@h0 web@n1 web@n1");
}

#[test]
fn replicas_outlast_a_restart_and_end_with_their_app() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit(&service("replicas: 1"), "");
    s.restart();
    assert_eq!((s.slots(), s.slots_started()), ("web@h0".into(), "web@h0".into()));
    s.set_status(app, AppStatus::Finished);
    assert_eq!(s.slots(), "");
}

#[test]
fn autoscaling_grows_by_its_step_after_each_cooldown_up_to_its_maximum() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    s.submit(&autoscaled("min_slots: 1, max_slots: 4, scale_up_step: 2"), "a b c d e f");
    assert_eq!(s.running(), "a@h0");
    s.advance(5 * SECOND);
    assert_eq!(s.running(), "a@h0 b@h0 c@h0");
    s.advance(20 * SECOND);
    assert_eq!(s.running(), "a@h0 b@h0 c@h0 d@h0");
}

#[test]
fn autoscaling_shrinks_only_while_no_task_waits_and_the_host_is_little_used() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    s.submit(&autoscaled("min_slots: 1, scale_down_cooldown_seconds: 5"), "a b c");
    set_used_cpus(&mut s, "4");
    s.advance(SECOND);
    s.run_to_rest();
    assert_eq!(s.slots(), "work@h0 work@h0 work@h0");
    set_used_cpus(&mut s, "1");
    s.advance(SECOND);
    assert_eq!(s.slots(), "work@h0 work@h0");
    s.advance(20 * SECOND);
    assert_eq!(s.slots(), "work@h0");
}

#[test]
fn a_module_that_scales_from_zero_is_not_stalled() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit(&autoscaled("min_slots: 0"), "a");
    assert_eq!(s.waits(app), [Wait::ScalingUp { seconds: 1.0 }]);
    assert_eq!(s.explain(app).stalled, []);
    s.advance(SECOND);
    assert_eq!(s.running(), "a@h0");
}
