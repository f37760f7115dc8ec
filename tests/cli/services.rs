//! Replicas: readiness, restarts, lost hosts, drains and updates.

use crate::placement::{fleet_of, module};
use crate::support::*;

const SERVES: &str =
    "trap 'echo -$HOST_NAME${V-} >> log; exit' TERM; echo +$HOST_NAME${V-} >> log; ./await never & wait";

#[track_caller]
pub fn wait_for_slots_on(fleet: &Fleet, app: u64, hosts: &[&str]) {
    wait_until(&format!("slots on {hosts:?}"), || {
        let slots = fleet.list(app, "slot list --status ON");
        sorted_lines(&column(&slots, "host").join("\n")) == hosts
    });
}

#[test]
fn replicas_keep_to_their_own_zones_and_move_when_a_host_is_lost() {
    let mut fleet = fleet_of(&[("n1", "--label zone=a"), ("n2", "--label zone=a"), ("n3", "")]);
    let app = fleet.run(&module(SERVES, "replicas: 2, spread: zone, prefer: {host: n1}"), "");
    wait_for_slots_on(&fleet, app, &["n1"]);
    assert_contains(&fleet.wait_for_reason(app, "zone a already has one of m"), "n3: spread: it has no zone label");
    fleet.join("n4", "--label zone=b");
    wait_for_slots_on(&fleet, app, &["n1", "n4"]);
    fleet.restart_server();
    fleet.wait_for_host("n1", "up");
    fleet.lose("n1");
    wait_for_slots_on(&fleet, app, &["n2", "n4"]);
    assert_contains(&fleet.scalebox(format!("task add --app-id {app} --sink-module m a")).fails(1), "is a service");
    fleet.on(app, "app cancel");
    wait_for_slots_on(&fleet, app, &[]);
    assert_eq!(sorted_lines(&fleet.read("log")), ["+n1", "+n2", "+n4", "-n1", "-n2", "-n4"]);
}

#[test]
fn a_replica_that_ends_starts_again_after_a_growing_pause() {
    let fleet = Fleet::new(&[]);
    let app = fleet.run(&module("echo $EPOCHREALTIME >> starts; echo no database; exit 3", "replicas: 1"), "");
    let starts: Vec<f64> = fleet.wait_for_lines("starts", 4).iter().map(|time| time.parse().unwrap()).collect();
    assert!(starts[3] - starts[2] >= 0.8, "{starts:?}");
    fleet.wait_for_reason(app, "line 1: `exit 3` exited with code 3: no database");
}

#[test]
fn a_drain_stops_a_replica_only_once_its_replacement_is_ready() {
    let fleet = fleet_of(&[("n1", ""), ("n2", "")]);
    fleet.script("probe", "echo $HOST_NAME >> probes; test -e ready-$HOST_NAME");
    fleet.release("ready-n1");
    let app = fleet.run(&module(SERVES, "replicas: 1, ready: ./probe, prefer: {host: n1}"), "");
    wait_for_slots_on(&fleet, app, &["n1"]);
    fleet.scalebox("host drain n1").ok();
    fleet.wait_for_lines("probes", 4);
    fleet.wait_for_reason(app, "`ready` command has not passed");
    assert_eq!(fleet.wait_for_lines("log", 2), ["+n1", "+n2"]);
    fleet.release("ready-n2");
    assert_eq!(fleet.wait_for_lines("log", 3), ["+n1", "+n2", "-n1"]);
}

#[test]
fn an_update_starts_the_new_replica_first_unless_there_is_no_room_beside_the_old() {
    let fleet = fleet_of(&[("n1", "--resource cpu=2")]);
    let version = |number, cpu| {
        let settings = format!("replicas: 1, slot_req.cpu: {cpu}, ready: 'grep -q +n1$V log'");
        format!("{}\n    environments: [V=v{number}]", module(SERVES, &settings))
    };
    let app = fleet.run(&version(1, 1), "");
    for (number, cpu, lines) in [(2, 1, 3), (3, 2, 5), (4, 3, 5)] {
        wait_until("one ready replica", || {
            let slots = fleet.list(app, "slot list");
            column(&slots, "status").into_iter().filter(|status| *status != "READY").eq(["ON"])
        });
        fleet.app(&version(number, cpu));
        fleet.on(app, "app update");
        fleet.wait_for_lines("log", lines);
    }
    fleet.wait_for_reason(app, "needs 3 cpu, has 2 in all");
    assert_eq!(fleet.lines("log"), ["+n1v1", "+n1v2", "-n1v1", "-n1v2", "+n1v3"]);
}

#[test]
fn a_module_keeps_off_the_hosts_of_another_apps_service_that_it_avoids() {
    let fleet = fleet_of(&[("n1", "--resource cpu=4"), ("n2", "--resource cpu=1")]);
    let web = fleet.run("modules: {web: {run: ./await never, parameters: {replicas: 1, require: {host: n1}}}}", "");
    wait_for_slots_on(&fleet, web, &["n1"]);
    let app = fleet.run(&module("true", "avoid: [web]"), &numbers(8));
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "host"), ["n2"; 8]);
}

#[test]
fn a_replica_that_keeps_crashing_on_one_host_tries_the_others() {
    let fleet = fleet_of(&[("n1", ""), ("n2", "")]);
    let run = "echo $HOST_NAME >> starts; [ $HOST_NAME = n2 ] && ./await never";
    fleet.run(&module(run, "replicas: 1, prefer: {host: n1}"), "");
    assert_eq!(fleet.wait_for_lines("starts", 4), ["n1", "n1", "n1", "n2"]);
}
