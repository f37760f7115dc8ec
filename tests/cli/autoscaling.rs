//! The three rules of autoscaling, on a host whose usage an outside monitor sets.

use crate::placement::{fleet_of, module};
use crate::support::*;
use serde_json::Value;

/// A host that holds 10 slots, of which the app starts with some.
fn scaled(slots: u32, used: f64, tasks: &str) -> (Fleet, u64) {
    let fleet = Fleet::new(&[]);
    fleet.scalebox(format!("host set h0 total.licence=10 used.licence={used}")).ok();
    let settings = "slot_req.licence: 1, autoscaling: {enabled: yes, check_interval_seconds: 0.05, \
                    scale_up_cooldown_seconds: 600, scale_down_cooldown_seconds: 600}";
    let yaml = format!("{}\n    slots: ['h0:{slots}']", module("echo $1 >> started; ./await go", settings));
    let app = fleet.run(&yaml, tasks);
    (fleet, app)
}

/// Waits for this many decisions, and gives their numbers.
fn decisions(fleet: &Fleet, app: u64, count: usize) -> Vec<String> {
    wait_for("a decision", || {
        let mut events = fleet.list(app, "event list");
        events.retain(|event| event["tag"] == "autoscaling");
        let parse = |json: &Value| json.as_str().map_or(json.clone(), |text| serde_json::from_str(text).unwrap());
        let numbers: Vec<_> = events.iter().map(|event| parse(&event["json"])).collect();
        (numbers.len() >= count).then(|| table(&numbers, "rule from to capacity usage"))
    })
}

fn wait_for_slots(fleet: &Fleet, app: u64, count: usize) {
    wait_until(&format!("{count} slots"), || column(&fleet.list(app, "slot list"), "status") == vec!["ON"; count]);
}

#[test]
fn it_grows_by_a_step_while_tasks_wait_and_shrinks_to_capacity_whatever_the_cooldown() {
    let (fleet, app) = scaled(3, 9.0, &numbers(8));
    assert_eq!(decisions(&fleet, app, 1), ["grow 3 5 10 0.9"]);
    fleet.wait_for_lines("started", 5);

    fleet.scalebox("host set h0 total.licence=1 used.licence=0.5").ok();
    assert_eq!(decisions(&fleet, app, 2)[1], "over_capacity 5 1 1 0.5");
    fleet.release("go");
    fleet.finish(app, 0);
    wait_for_slots(&fleet, app, 1);
    assert_eq!(fleet.table(app, "status attempts"), ["succeeded 1"; 8]);
}

#[test]
fn it_shrinks_by_a_step_when_no_task_waits_and_usage_is_low() {
    let (fleet, app) = scaled(8, 2.0, "");
    assert_eq!(decisions(&fleet, app, 1), ["shrink 8 7 10 0.2"]);
    wait_for_slots(&fleet, app, 7);
    assert_contains(&fleet.scalebox("host set h0 used.licence=lots").fails(1), "`lots` is not a number");
}

#[test]
fn with_no_slots_and_no_monitor_it_starts_at_the_minimum_and_follows_the_backlog() {
    let fleet = Fleet::new(&[]);
    fleet.scalebox("host set h0 total.cpu=3").ok();
    let settings = "autoscaling: {enabled: yes, check_interval_seconds: 0.05}";
    let app = fleet.run(&module("echo $1 >> started; ./await go", settings), &numbers(5));
    fleet.wait_for_lines("started", 3);
    assert!(decisions(&fleet, app, 1)[0].starts_with("grow 1 3 3"));
    wait_until("a measurement", || fleet.scalebox("host show h0 --json").json()["used"]["mem_gb"].is_number());
}

#[test]
fn tasks_that_wait_for_the_first_slot_are_not_stalled() {
    let fleet = fleet_of(&[("n1", "--resource cpu=4"), ("n2", "--resource cpu=4")]);
    let scaling = "autoscaling: {enabled: yes, min_slots: 0, check_interval_seconds: 600}";
    for (require, hosts) in [("", "on n1 n2"), ("require: {host: n2},", "on n2")] {
        let app = fleet.run(&module("true", &format!("{require} {scaling}")), "a b");
        let said = fleet.wait_for_reason(app, &format!("{hosts}: autoscaling: it has 0 slots"));
        assert!(!said.contains("stalled") && !said.contains("never"), "{said}");
    }
    let app = fleet.run(&module("true", &format!("slot_req.cpu: 5, {scaling}")), "a");
    assert_contains(&fleet.wait_for_reason(app, "needs 5 cpu, has 4 in all"), "stalled");
    let too_large = module("true", "slot_req.cpu: 5, autoscaling: {enabled: yes, check_interval_seconds: 0.05}");
    let app = fleet.run(&format!("{too_large}\n    slots: [n1]"), "a");
    assert!(decisions(&fleet, app, 1)[0].starts_with("over_capacity 1 0"));
    assert_contains(&fleet.wait_for_reason(app, "n1: needs 5 cpu, has 4 in all"), "stalled");

    fleet.app(&module("true", "autoscaling: {enabled: yes, min_slots: 0}"));
    let said = fleet.scalebox("run --wait a").exits(0).stderr;
    assert!(!said.contains("stalled"), "{said}");
}

#[test]
fn slots_that_a_service_leaves_no_cpu_are_a_stall() {
    let fleet = fleet_of(&[("n1", "--resource cpu=1")]);
    let warm = fleet.run(&module("true", "autoscaling: {enabled: yes}"), "a");
    fleet.finish(warm, 0);
    let service = fleet.run(&module("echo up >> up; ./await go", "replicas: 1"), "");
    fleet.wait_for_lines("up", 1);
    let holder = format!("1 replica of module m of app {service} on n1");
    fleet.on(warm, "task add b");
    assert_contains(&fleet.wait_for_reason(warm, &holder), "stalled");

    fleet.app(&module("true", "autoscaling: {enabled: yes, min_slots: 0}"));
    let waiter = fleet.scalebox("run --wait a").spawn();
    wait_until("the stall", || waiter.stderr().contains(&holder));
}
