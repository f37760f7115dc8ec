use crate::{Files, THREE_HOSTS, assert_has};
use serde_json::json;

fn web_and_batch(spread: &str) -> Files {
    let rows = format!("web-a,1,2,web,{spread}\nweb-b,1,2,web,{spread}\nbatch,2,4,,\n");
    Files::new(THREE_HOSTS, &format!("name,cpu,mem_gb,group,spread\n{rows}"))
}

#[test]
fn one_host_holds_all_two_keep_replicas_apart_and_one_zone_cannot() {
    let files = web_and_batch("");
    assert_has(&files.run("plan"), json!({"feasible": true, "hosts_used": 1, "optimal": true, "lower_bound": 1}));
    assert_eq!(files.read("out.csv"), "name,host,gpus\nweb-a,a,\nweb-b,a,\nbatch,a,\n");
    assert_has(&web_and_batch("host").run("plan"), json!({"hosts_used": 2, "optimal": true, "moves": 0}));
    let reason = "no plan, proved impossible: spread: the 2 requests of group web each need their own zone, \
                  and the hosts that could take them have 1";
    assert_has(&web_and_batch("zone").run("plan"), json!({"feasible": false, "optimal": false, "reason": reason}));
}

#[test]
fn cpu_on_one_host_and_memory_on_another_is_fragmentation() {
    let answer = Files::new("name,cpu,mem_gb\na,4,0\nb,0,8\n", "name,cpu,mem_gb\nbatch,2,4\n").run("plan");
    assert!(answer["reason"].as_str().unwrap().contains("fragmentation"), "{answer}");
}

#[test]
fn a_move_is_made_only_if_it_costs_less_than_the_host_it_frees() {
    let files = Files::new(THREE_HOSTS, "name,cpu,host\nx,1,b\ny,1,c\nz,1,c\n");
    let moved = json!([{"name": "x", "from": "b", "to": "c"}]);
    assert_has(&files.run("plan --move-penalty 0.6"), json!({"hosts_used": 1, "moved": moved, "cost": 1.6}));
    assert_has(&files.run("plan --move-penalty 1.1"), json!({"hosts_used": 2, "moves": 0, "optimal": true}));
}

#[test]
fn running_out_of_time_is_not_a_proof() {
    let files = Files::new("name,cpu\na,5\nb,5\n", "name,cpu\nx,3\ny,3\nz,3\n");
    assert_has(&files.run("plan --time-limit 0"), json!({"feasible": false, "proved_impossible": false}));
    assert_has(&files.run("plan"), json!({"feasible": false, "proved_impossible": true}));
}

#[test]
fn shares_get_devices_on_which_they_fit() {
    let files = Files::new("name,gpu\na,3\nb,3\n", "name,gpu\nw,1\np,0.5\nq,0.4\nr,0.3\ns,0.3\nt,0.3\nu,0.2\n");
    assert_has(&files.run("plan"), json!({"hosts_used": 1}));
    assert_eq!(files.read("out.csv"), "name,host,gpus\nw,a,2\np,a,0\nq,a,1\nr,a,0\ns,a,1\nt,a,1\nu,a,0\n");
}

#[test]
fn nothing_needs_no_host() {
    assert_has(&Files::new(THREE_HOSTS, "name,cpu\n").run("plan"), json!({"hosts_used": 0, "optimal": true}));
}
