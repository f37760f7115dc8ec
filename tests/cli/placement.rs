//! Who gets the hosts: constraints, fairness, quota, preemption, and the reasons for waiting.

use crate::support::*;

/// Only these hosts take work, each with its agent's options.
pub fn fleet_of(hosts: &[(&str, &str)]) -> Fleet {
    let mut fleet = Fleet::new(&[]);
    fleet.scalebox("host drain h0").ok();
    hosts.iter().for_each(|(name, options)| fleet.join(name, options));
    fleet
}

/// An app of one module, `m`.
pub fn module(run: &str, parameters: &str) -> String {
    format!("modules:\n  m:\n    run: {}\n    parameters: {{{parameters}}}", serde_json::json!(run))
}

const HOLDS: &str = "echo $HOST_NAME >> held; ./await go";

#[test]
fn labels_decide_where_slots_go() {
    let fleet = fleet_of(&[
        ("n1", "--resource cpu=4 --label disk=hdd"),
        ("n2", "--resource cpu=4 --label disk=ssd"),
        ("n3", "--resource cpu=4 --label disk=nvme --label dataset=survey"),
    ]);
    let needs = "require: {disk: [ssd, nvme]}, prefer: {dataset: survey}, max_per_host: 1";
    let app = fleet.run(&module(HOLDS, needs), "a");
    assert_eq!(fleet.wait_for_lines("held", 1), ["n3"]);
    fleet.on(app, "task add b");
    fleet.on(app, "task add c");
    assert_eq!(fleet.wait_for_lines("held", 2), ["n3", "n2"]);
    let said = fleet.wait_for_reason(app, "max_per_host: it has 1 of m, and the limit is 1");
    assert_contains(&said, "n1: require: disk must be ssd or nvme, and is hdd");
    fleet.release("go");
    fleet.finish(app, 0);
}

#[test]
fn a_preference_for_a_label_that_no_host_has_is_pointed_out() {
    let fleet = fleet_of(&[("n1", "--label disk=hdd")]);
    fleet.app(&module("true", "prefer: {disk: ssd, host: n1, dsik: ssd}"));
    let said = fleet.scalebox("run --wait a").exits(0).stderr;
    assert_eq!(said.matches("which no host has").count(), 1, "{said}");
    assert_contains(&said, "`dsik`");
}

#[test]
fn a_request_that_no_host_could_meet_is_reported_at_once_and_waits_for_one() {
    let mut fleet = fleet_of(&[("n1", "--resource licence=1")]);
    fleet.app(&module("true", "slot_req: {licence: 2}"));
    let submitted = fleet.scalebox("run a").exits(0);
    assert_contains(&submitted.stderr, "never on the present hosts");
    assert_contains(&submitted.stderr, "nearest miss n1: needs 2 licence, has 1 in all");
    assert_contains(&fleet.wait_for_reason(submitted.app_id(), "never"), "stalled");
    fleet.join("n2", "--resource licence=2");
    fleet.finish(submitted.app_id(), 0);
}

#[test]
fn free_cpu_on_one_host_and_free_memory_on_another_is_fragmentation() {
    let size = "--resource cpu=4 --resource mem_gb=8";
    let fleet = fleet_of(&[("n1", size), ("n2", size)]);
    let memory = fleet.run(&module(HOLDS, "slot_req: {cpu: 0, mem_gb: 8}, require: {host: n1}"), "a");
    fleet.run(&module(HOLDS, "slot_req: {cpu: 4}, require: {host: n2}"), "a");
    fleet.wait_for_lines("held", 2);
    let app = fleet.run(&module("true", "slot_req: {cpu: 2, mem_gb: 4}"), "a");
    let said = fleet.wait_for_reason(app, "fragmentation");
    for part in ["not now", "n1: needs 4 mem_gb, has 0 free of 8", "n2: needs 2 cpu, has 0 free of 4"] {
        assert_contains(&said, part);
    }
    fleet.on(memory, "app cancel");
    fleet.finish(app, 0);
}

#[test]
fn a_large_request_starts_in_an_endless_stream_of_small_ones() {
    let fleet = fleet_of(&[("n1", "--resource cpu=4")]);
    let stream = fleet.run(&module("sleep 0.0$((RANDOM % 9))", ""), &numbers(20_000));
    fleet.wait_for_tasks(stream, "succeeded", 8);
    fleet.finish(fleet.run(&module("true", "slot_req: {cpu: 4}"), "a b"), 0);
    fleet.on(stream, "app cancel");

    let yaml = "modules:
      large: {run: 'echo done > large', parameters: {slot_req: {cpu: 4}}}
      small: {run: 'sleep 0.0$((RANDOM % 9))'}";
    let app = fleet.run(yaml, &numbers(20_000).split(' ').map(|n| format!("small,{n} ")).collect::<String>());
    fleet.wait_for_tasks(app, "succeeded", 8);
    fleet.on(app, "task add large,a");
    fleet.wait_for_file("large");
    assert!(fleet.list(app, "app show")[0]["tasks"]["ready"].as_u64() > Some(0));
}

#[test]
fn what_cannot_start_hides_nothing_that_can() {
    let fleet = fleet_of(&[("n1", "--resource cpu=4 --resource gpu=1")]);
    let gpu_work = fleet.run(&module(HOLDS, "slot_req: {gpu: 1}"), &numbers(10_000));
    fleet.wait_for_lines("held", 1);
    let large = fleet.run(&module("true", "slot_req: {cpu: 4}"), "a");
    fleet.wait_for_reason(large, "needs 4 cpu, has 3 free of 4");
    fleet.finish(fleet.run(&module("true", ""), &numbers(20)), 0);
    fleet.on(gpu_work, "app cancel");
    fleet.finish(large, 0);
}

#[test]
fn apps_share_by_their_dominant_resources() {
    let mut fleet = fleet_of(&[]);
    let apps = ["{cpu: 1, mem_gb: 4}", "{cpu: 3, mem_gb: 1}"]
        .map(|request| fleet.run(&module(HOLDS, &format!("slot_req: {request}, require: {{host: n1}}")), &numbers(9)));
    fleet.scalebox("host set h0 total.cpu=0 total.mem_gb=0").ok();
    fleet.join("n1", "--resource cpu=9 --resource mem_gb=18");
    fleet.wait_for_lines("held", 5);
    assert_eq!(apps.map(|app| fleet.list(app, "slot list").len()), [3, 2]);
}

#[test]
fn stages_that_need_the_same_device_take_turns_without_restarting_for_each_task() {
    let fleet = fleet_of(&[("n1", "--resource cpu=2 --resource gpu=1")]);
    fleet.script("stage/setup.sh", "echo $MODULE_NAME >> starts");
    let stage = "arguments: {code_path: stage, slot_req.gpu: 1}";
    let app = fleet.run(&format!("modules: {{a: {{{stage}, sink_modules: b}}, b: {{{stage}}}}}"), &numbers(200));
    fleet.finish(app, 0);
    assert!(fleet.lines("starts").len() < 100, "{:?}", fleet.lines("starts"));
}

#[test]
fn a_stage_that_is_slow_to_start_gets_a_longer_turn() {
    let fleet = fleet_of(&[("n1", "--resource cpu=2 --resource gpu=1")]);
    fleet.script("stage/setup.sh", "echo $MODULE_NAME >> starts; sleep 1.1");
    let stage = "arguments: {code_path: stage, slot_req.gpu: 1}";
    let app = fleet.run(&format!("modules: {{a: {{{stage}, sink_modules: b}}, b: {{{stage}}}}}"), &numbers(6));
    fleet.finish(app, 0);
    assert_eq!(fleet.lines("starts"), ["a", "b"]);
}

#[test]
fn a_quota_refuses_what_is_above_it_and_holds_what_does_not_fit() {
    let mut fleet = fleet_of(&[("n1", "--resource cpu=8")]);
    fleet.scalebox("quota set survey cpu=2").ok();
    assert_contains(&fleet.scalebox("quota set survey cpu=-1").fails(1), "negative");
    let in_project = |request| format!("parameters: {{project: survey}}\n{}", module(HOLDS, request));
    fleet.app(&in_project("slot_req.cpu: 3"));
    assert_contains(&fleet.scalebox("run a").fails(1), "3 cpu a slot, which is above the quota of project survey: 2");

    let app = fleet.run(&in_project(""), "a b c");
    fleet.wait_for_lines("held", 2);
    fleet.restart_server();
    fleet.wait_for_reason(app, "quota: project survey uses 2 of its 2 cpu, and a slot needs 1");
    assert_eq!(fleet.scalebox("quota show survey --json").json()["used"]["cpu"], 2);
    assert_eq!(fleet.lines("held").len(), 2);
    fleet.scalebox("quota delete survey").ok();
    fleet.wait_for_lines("held", 3);
}

#[test]
fn a_higher_priority_evicts_a_task_which_then_resumes_from_its_checkpoint() {
    let fleet = fleet_of(&[("n1", "--resource cpu=1")]);
    let script = r#"
        if [ -e "$CHECKPOINT_DIR/step" ]; then echo "resumed at $(cat "$CHECKPOINT_DIR/step")" >> log; exit; fi
        trap 'sleep 0.2; echo 7 > "$CHECKPOINT_DIR/step"; echo saved >> log; exit 0' TERM
        echo "$CHECKPOINT_DIR" > dir; ./await never & wait"#;
    let low = fleet.run(&module(script, "grace_seconds: 60"), "a");
    let dir = std::path::PathBuf::from(fleet.wait_for_file("dir"));
    assert!(dir.starts_with(fleet.home().join("data")), "{dir:?}");
    fleet.finish(fleet.run(&module("echo urgent >> log", "priority: 100"), "a"), 0);
    fleet.finish(low, 0);
    assert_eq!(fleet.lines("log"), ["saved", "urgent", "resumed at 7"]);
    assert_eq!(fleet.table(low, "status attempts"), ["succeeded 2"]);
    assert_contains(&fleet.on(low, "event list"), "preempted for module m");
    assert!(!dir.exists());
}

#[test]
fn a_preemptor_keeps_its_quota_while_its_victim_leaves() {
    let fleet = fleet_of(&[("n1", "--resource cpu=1"), ("n2", "")]);
    fleet.scalebox("quota set small cpu=1").ok();
    let slow = "trap 'echo up > leaving; ./await go; exit' TERM; echo up > victim; ./await go & wait";
    fleet.run(&module(slow, "require: {host: n1}, grace_seconds: 60"), "a");
    fleet.wait_for_file("victim");
    let in_project = |needs| format!("parameters: {{project: small}}\n{}", module("echo $1 >> order", needs));
    fleet.run(&in_project("priority: 9, require: {host: n1}"), "urgent");
    fleet.wait_for_file("leaving");
    let later = fleet.run(&in_project("require: {host: n2}"), "later");
    fleet.wait_for_reason(later, "quota");
    fleet.release("go");
    assert_eq!(fleet.wait_for_lines("order", 2), ["urgent", "later"]);
}

#[test]
fn each_further_urgent_task_evicts_for_itself() {
    let fleet = fleet_of(&[("n1", "--resource cpu=1"), ("n2", "--resource cpu=1")]);
    let slow_to_go = "trap 'echo told >> told; ./await go' TERM; echo up >> held; ./await go & wait";
    fleet.run(&module(slow_to_go, "grace_seconds: 600"), "a b");
    fleet.wait_for_lines("held", 2);
    let urgent = fleet.run(&module("true", "priority: 1"), "a");
    fleet.wait_for_reason(urgent, "room is held");
    assert_eq!(fleet.wait_for_lines("told", 1).len(), 1);
    fleet.on(urgent, "task add b");
    fleet.wait_for_lines("told", 2);
    fleet.release("go");
    fleet.finish(urgent, 0);
}

#[test]
fn nothing_is_evicted_in_vain_nor_what_must_not_repeat() {
    let fleet = fleet_of(&[("n1", "--resource cpu=2")]);
    let never = fleet.run(&module("echo >> held; ./await last", "rerun: never"), "a");
    let apps = [never, fleet.run(&module(HOLDS, ""), "a")];
    fleet.wait_for_lines("held", 2);
    let urgent = fleet.run(&module("true", "priority: 100, slot_req.cpu: 2"), "a");
    fleet.wait_for_reason(urgent, "needs 2 cpu, has 0 free of 2");
    // The other way round, evicting the task that is left would make room.
    fleet.release("go");
    fleet.finish(apps[1], 0);
    fleet.release("last");
    fleet.finish(urgent, 0);
    assert_eq!(apps.map(|app| fleet.table(app, "status attempts").remove(0)), ["succeeded 1"; 2]);
}

#[test]
fn a_declared_slot_claims_only_what_it_names() {
    let fleet = fleet_of(&[("n1", "--resource cpu=2")]);
    let declared = |settings| format!("{}\n    slots: ['n1:3']", module(HOLDS, settings));
    fleet.run(&declared(""), "a b c");
    fleet.wait_for_lines("held", 3);
    let app = fleet.run(&declared("slot_req.cpu: 1"), "a b c");
    fleet.wait_for_lines("held", 5);
    fleet.wait_for_reason(app, "needs 1 cpu, has 0 free of 2");
    assert_eq!(column(&fleet.list(app, "slot list"), "status"), ["ON", "ON", "READY"]);
}

#[test]
fn the_running_cluster_can_be_exported_and_planned() {
    let fleet = fleet_of(&[("n1", "--resource cpu=4 --label zone=a"), ("n2", "--resource cpu=4 --label zone=b")]);
    fleet.run(&module(HOLDS, "replicas: 2, spread: zone"), "");
    fleet.run(&module(HOLDS, "slot_req.cpu: 2"), "a");
    fleet.wait_for_lines("held", 3);
    fleet.write("hosts.csv", fleet.scalebox("host list --csv").ok());
    fleet.write("slots.csv", fleet.scalebox("slot list --csv").ok());
    assert_eq!((fleet.lines("hosts.csv").len(), fleet.lines("slots.csv").len()), (3, 4));
    for source in ["--live", "--hosts hosts.csv --requests slots.csv"] {
        let plan = fleet.scalebox(format!("plan {source} --move-penalty 0.1 --json")).rows();
        assert_eq!(table(&plan, "hosts_used moves optimal"), ["2 0 true"]);
    }
}

#[test]
fn an_idle_slot_is_exported_only_if_it_still_claims_something() {
    let fleet = fleet_of(&[("n1", "--resource cpu=4 --resource licence=1")]);
    fleet.finish(fleet.run(&module("true", ""), &numbers(12)), 0);
    let licensed = fleet.run(&module("true", "slot_req.licence: 1"), "a");
    fleet.finish(licensed, 0);
    // A slot that was started for a task that another took has its CPU until it is up.
    let csv =
        wait_for("one row", || Some(fleet.scalebox("slot list --csv").ok()).filter(|csv| csv.lines().count() == 2));
    assert!(csv.contains(&format!("{licensed}.m.")) && csv.contains("licence"), "{csv}");
    assert_eq!(table(&fleet.scalebox("plan --live --json").rows(), "hosts_used moves"), ["1 0"]);
}

#[test]
fn declared_slots_and_replicas_that_keep_the_room_are_named() {
    let fleet = fleet_of(&[("n1", "--resource cpu=2 --resource licence=1")]);
    let yaml = "modules:
      a: {run: 'true', slots: ['n1:1'], parameters: {slot_req: {licence: 1}}}
      b: {run: 'true', slots: ['n1:1'], parameters: {slot_req: {licence: 1}}}";
    let declared = fleet.run(yaml, "a,x");
    let said = fleet.wait_for_reason(declared, "stalled");
    assert_contains(&said, "needs 1 licence, has 0 free of 1; the room is kept");
    assert_contains(&said, &format!("by 1 declared slot of module b of app {declared} on n1"));

    let yaml = "modules:
      work: {run: 'true'}
      web: {run: 'echo up >> up; ./await go', parameters: {replicas: 2}}";
    let app = fleet.run(yaml, "work,x");
    fleet.wait_for_lines("up", 2);
    let said = fleet.wait_for_reason(app, "stalled");
    assert_contains(&said, &format!("by 2 replicas of module web of app {app} on n1"));
    assert!(!said.contains("declared"), "a licence is not what it lacks: {said}");
}

#[test]
fn a_replica_is_not_blamed_for_room_that_a_task_will_free() {
    let fleet = fleet_of(&[("n1", "--resource cpu=2")]);
    fleet.run(&module(HOLDS, "replicas: 1"), "");
    fleet.run(&module(HOLDS, ""), "a");
    fleet.wait_for_lines("held", 2);
    let said = fleet.wait_for_reason(fleet.run(&module("true", ""), "a"), "has 0 free of 2");
    assert!(!said.contains("replica") && !said.contains("stalled"), "{said}");
}

#[test]
fn a_slot_count_of_zero_is_told_from_a_pattern_that_matches_no_host() {
    let fleet = Fleet::new(&[]);
    for (slots, is_unmatched) in [("'h0:0'", false), ("'h0:0', 'n9:2'", true)] {
        let app = fleet.run(&format!("{}\n    slots: [{slots}]", module("true", "")), "a");
        let said = fleet.wait_for_reason(app, "the slot count of `h0` is 0");
        assert_contains(&said, "stalled");
        assert_eq!(said.contains("matches"), is_unmatched, "{said}");
        assert_eq!(said.contains("matches the slot pattern `n9`"), is_unmatched, "{said}");
    }
}

#[test]
fn the_declared_slots_of_a_finished_app_give_way() {
    for (cpus, quota) in [(1, 9), (9, 1)] {
        let fleet = fleet_of(&[("n1", &format!("--resource cpu={cpus}"))]);
        fleet.scalebox(format!("quota set default cpu={quota}")).ok();
        let declared = format!("{}\n    slots: [n1]", module(HOLDS, "slot_req.cpu: 1"));
        let first = fleet.run(&declared, "a");
        fleet.wait_for_lines("held", 1);
        let second = fleet.run(&declared, "a");
        fleet.wait_for_reason(second, "1 cpu");
        fleet.release("go");
        fleet.finish(second, 0);
        fleet.on(first, "task add b");
        fleet.finish(first, 0);
    }
}

#[test]
fn the_declared_slots_of_a_finished_app_give_way_to_a_check() {
    let fleet = fleet_of(&[("n1", "--resource cpu=1")]);
    fleet.script("code/check.sh", "test -e open");
    let checked = fleet.run(&module("true", "code_path: code"), "a");
    fleet.wait_for_reason(checked, "check.sh");
    fleet.finish(fleet.run(&format!("{}\n    slots: [n1]", module("true", "slot_req.cpu: 1")), "a"), 0);
    fleet.release("open");
    fleet.finish(checked, 0);
}

#[test]
fn the_declared_slots_of_a_paused_app_give_way_once_its_tasks_are_cancelled() {
    let fleet = fleet_of(&[("n1", "--resource cpu=1")]);
    let first = fleet.run(&format!("{}\n    slots: [n1]", module(HOLDS, "slot_req.cpu: 1")), "a b");
    fleet.wait_for_lines("held", 1);
    fleet.on(first, "app pause");
    fleet.release("go");
    fleet.wait_for_tasks(first, "succeeded", 1);
    let second = fleet.run(&module("true", ""), "a");
    fleet.wait_for_reason(second, "1 cpu");
    fleet.on(first, "task cancel 2");
    fleet.finish(second, 0);
}

#[test]
fn an_update_of_an_idle_app_brings_its_new_slot_timeout_into_force() {
    let fleet = fleet_of(&[("n1", "")]);
    let app = fleet.run(&module("true", ""), "a");
    fleet.finish(app, 0);
    fleet.app(&format!("{}\n    slots: [n1]", module("true", "slot_timeout_minutes: 0.001")));
    fleet.on(app, "app update");
    wait_until("the slots to go", || table(&fleet.list(app, "slot list"), "status").iter().all(|it| it == "READY"));
}

#[test]
fn labels_can_be_set_on_a_running_host() {
    let fleet = fleet_of(&[("n1", "--label disk=ssd")]);
    let app = fleet.run(&module("true", "require: {disk: ssd}"), "a");
    fleet.finish(app, 0);
    fleet.scalebox("host set n1 label.disk=hdd").ok();
    fleet.scalebox("host set h0 label.disk=ssd").ok();
    fleet.on(app, "task add b");
    assert_contains(&fleet.wait_for_reason(app, "n1: require: disk must be ssd, and is hdd"), "h0 is drained");
    fleet.scalebox("host undrain h0").ok();
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "host"), ["n1", "h0"]);
}

#[test]
fn nothing_is_evicted_for_a_warm_slot_that_a_gate_holds() {
    let fleet = fleet_of(&[("n1", "--resource cpu=1 --resource gpu=2")]);
    fleet.run(&module("echo up > web; ./await never", "replicas: 1, priority: 9, slot_req: {cpu: 0, gpu: 1}"), "");
    fleet.wait_for_file("web");
    // Its second slot has no device, and so has not met the gate.
    let scaled = "autoscaling.enabled: yes, autoscaling.min_slots: 2, priority: 5, slot_req: {cpu: 0.5, gpu: 1}";
    let gated = fleet.run(&module("true", &format!("{scaled}, free_space_gb: {{/: 1000000}}")), "a b");
    fleet.wait_for_reason(gated, "free_space_gb");
    let app = fleet.run(&module(HOLDS, ""), "a");
    fleet.wait_for_lines("held", 1);
    fleet.on(gated, "task add c");
    fleet.release("go");
    fleet.finish(app, 0);
    assert!(!fleet.on(app, "event list").contains("preempted"));
}
