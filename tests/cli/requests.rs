//! Requests per task: flags and headers, what a task gets for them, and bad amounts.

use crate::placement::{fleet_of, module};
use crate::support::*;

#[test]
fn each_task_gets_the_threads_devices_and_time_that_it_asks_for() {
    let fleet = fleet_of(&[("n1", "--resource cpu=8 --resource gpu=2")]);
    let run =
        "echo $1 $OMP_NUM_THREADS/${CUDA_VISIBLE_DEVICES:-}/$TASK_MAX_SECONDS >> seen; [ $1 != slow ] || sleep 60";
    let app = fleet.run(&module(run, "task_max_seconds: 100"), "plain");
    fleet.on(app, "task add --cpu 4 --gpu 2 --mem 500M wide");
    fleet.on(app, "task add -H task_max_seconds=0.2 slow");
    fleet.finish(app, 1);
    assert_eq!(sorted_lines(&fleet.read("seen")), ["plain 1//100", "slow 1//0.2", "wide 4/0,1/100"]);
    assert_eq!(fleet.table(app, "body code"), ["plain 0", "wide 0", "slow 124"]);
}

#[test]
fn a_command_takes_its_request_from_flags() {
    let fleet = fleet_of(&[("n1", "--resource cpu=6")]);
    let shown = fleet.scalebox("run --wait --cpu 3 --mem 1G -- printenv").stdin("OMP_NUM_THREADS\n").ok();
    assert_eq!(shown, "3\n");
    let requests = fleet.list(1, "app show")[0]["requests"][0].take();
    assert_eq!(requests["request"], serde_json::json!({"cpu": 3, "mem_gb": 1}));
}

#[test]
fn a_bad_amount_is_refused_and_one_that_fits_no_host_is_reported() {
    let fleet = fleet_of(&[("n1", "--resource cpu=2")]);
    let app = fleet.run(&module("true", ""), "");
    let add = |words: &str| fleet.scalebox(format!("task add --app-id {app} {words}"));
    assert_contains(&add("--cpu -1 a").fails(1), "`-1` is negative");
    assert_contains(&add("--mem lots a").fails(1), "not an amount of memory");
    let list = "a\nb,{\"slot_req.mem_gb\":\"1e12\"}\n";
    assert_contains(&add("").stdin(list).run().stderr, "task `b`: bad `slot_req.mem_gb`");
    assert_contains(&add("--cpu 64 huge").exits(0).stderr, "(`huge`) will wait for a host that fits");
    fleet.wait_for_reason(app, "needs 64 cpu, has 2 in all");
}

#[test]
fn a_field_sets_the_request_of_a_task_and_of_those_that_follow_it() {
    let fleet = fleet_of(&[("n1", "--resource cpu=8")]);
    let stage = "run: echo $1 $OMP_NUM_THREADS >> seen, parameters: {slot_req: {cpu: '{threads}'}}";
    let yaml = format!("modules: {{a: {{for_each: {{table: t.csv}}, {stage}}}, b: {{from: a, {stage}}}}}");
    fleet.write("t.csv", "name,threads\nx,3\ny,\n");
    fleet.finish(fleet.run(&yaml, ""), 0);
    assert_eq!(sorted_lines(&fleet.read("seen")), ["x 3", "x 3", "y 1", "y 1"]);

    fleet.write("t.csv", "name,threads\nx,3\nz,-2\n");
    assert_contains(
        &fleet.scalebox("run").run().stderr,
        "task `z`: bad field `threads` for `slot_req.cpu`: `-2` is neg",
    );
    fleet.app(&format!("modules: {{a: {{for_each: {{table: t.csv}}, run: echo}}, b: {{from: a, {stage}}}}}"));
    let said = fleet.scalebox("run").fails(1);
    assert!(said.contains("t.csv") && said.contains("task `z`: bad field `threads`"), "{said}");
    fleet.write("t.csv", "name,thread\nx,3\n");
    assert_contains(&fleet.scalebox("run").run().stderr, "unknown field `threads`");
}
