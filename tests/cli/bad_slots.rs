//! Slots that go to ERROR, and places that are quarantined.

use crate::placement::{fleet_of, module};
use crate::services::wait_for_slots_on;
use crate::support::*;

#[test]
fn a_slot_that_is_too_quick_goes_to_error_until_it_is_recovered() {
    let fleet = Fleet::new(&[]);
    let app =
        fleet.run("modules: {work: {slots: [h0], run: 'true', parameters: {max_tasks_per_minutes: 3}}}", &numbers(7));
    assert_contains(&fleet.wait_for_reason(app, "stalled"), "max_tasks_per_minutes");
    assert_eq!(table(&fleet.list(app, "slot list"), "id status"), ["1 ERROR"]);
    assert_eq!(fleet.list(app, "task list --status succeeded").len(), 4);
    fleet.scalebox("slot recover 1").ok();
    fleet.finish(app, 0);
}

#[test]
fn two_quick_failures_in_a_row_put_a_slot_in_error() {
    let fleet = Fleet::new(&[]);
    let yaml = "modules: {work: {slots: [h0], run: 'test $1 = ${1#bad}', parameters: {task_min_seconds: 600}}}";
    let app = fleet.run(yaml, "a bad1 b c bad2 bad3 d e");
    fleet.wait_for_reason(app, "task_min_seconds");
    assert_eq!(fleet.table(app, "code"), ["0", "1", "0", "0", "1", "1", "-1", "-1"]);
    fleet.scalebox("host recover h0").ok();
    fleet.finish(app, 1);
    assert_eq!(fleet.table(app, "code")[6..], ["0", "0"]);
}

#[test]
fn one_host_of_three_that_fails_everything_costs_no_task() {
    for slots in [r#"slots: ["n[123]:2"],"#, r#"slots: ["n[123]"],"#, ""] {
        let fleet = Fleet::new(&["n1", "n2", "n3"]);
        let app = fleet
            .run(&format!("modules: {{work: {{{slots} run: '[ $HOST_NAME != n2 ] && sleep 0.01'}}}}"), &numbers(200));
        fleet.finish(app, 0);
        assert!(!fleet.table(app, "host").contains(&"n2".into()));
        assert_contains(&fleet.on(app, "event list --json"), "n2 is quarantined");
    }
}

#[test]
fn a_host_that_kills_every_runner_costs_no_task() {
    let fleet = fleet_of(&[("n1", "--resource cpu=1"), ("n2", "--resource cpu=1")]);
    let run = "if [ $HOST_NAME = n1 ]; then echo $1 >> lost; kill -9 $PPID; else ./await go; fi";
    let app = fleet.run(&module(run, ""), &numbers(5));
    fleet.wait_for_lines("lost", 6);
    fleet.release("go");
    fleet.finish(app, 0);
}

#[test]
fn a_bad_declared_slot_is_quarantined_and_comes_back_after_a_probe() {
    let fleet = Fleet::new(&[]);
    let app = fleet.run(
        r#"
        modules:
          work:
            slots: ["h0:2"]
            run: if [ $SLOT_SEQ = 1 ]; then test -e mended; else ./await go-$1; fi
        "#,
        &numbers(8),
    );
    fleet.wait_for_reason(app, "quarantine");
    assert_eq!(fleet.list(app, "task list --status failed").len(), 0);
    fleet.release("mended");
    let running = table(&fleet.list(app, "task list --status running"), "body");
    fleet.release(&format!("go-{}", running[0]));
    // The good slot may take a fresh task while its result waits for the disk. That leaves three for the mended one.
    fleet.wait_for_tasks(app, "succeeded", 4);
    assert_eq!(table(&fleet.list(app, "slot list"), "reason"), ["null", "null"]);
    (1..=8).for_each(|body| fleet.release(&format!("go-{body}")));
    fleet.finish(app, 0);
}

#[test]
fn tasks_that_fail_everywhere_fail_and_leave_no_place_paused() {
    let fleet = Fleet::new(&["n1", "n2"]);
    for (bad, run) in [(30, "exit 3"), (10, "[ $1 -gt 10 ] || exit 3"), (10, "[ $1 -le 20 ] || exit 3")] {
        let app = fleet.run(&format!("modules: {{work: {{slots: ['n[12]:2'], run: '{run}'}}}}"), &numbers(30));
        fleet.finish(app, 1);
        let failed = fleet.list(app, "task list --status failed");
        assert_eq!(table(&failed, "code"), vec!["3"; bad]);
        assert!(failed.iter().all(|task| task["attempts"].as_u64() <= Some(2)), "{failed:?}");
    }
}

#[test]
fn with_no_other_place_nothing_pauses_and_nothing_runs_twice() {
    let fleet = Fleet::new(&[]);
    for slots in ["slots: [h0],", ""] {
        let app = fleet.run(&format!("modules: {{work: {{{slots} run: 'test $1 -gt 6'}}}}"), &numbers(10));
        fleet.finish(app, 1);
        assert_eq!(fleet.table(app, "attempts"), ["1"; 10]);
    }
}

#[test]
fn bound_tasks_and_those_that_must_not_repeat_get_no_free_run() {
    let fleet = Fleet::new(&["n1", "n2"]);
    let bound = (1..=12).map(|body| format!(r#"{body},{{"to_host":"n{}"}}"#, 1 + body % 2)).collect::<Vec<_>>();
    for (setting, tasks) in [("task_dist_mode: HOST-BOUND", bound.join(" ")), ("rerun: never", numbers(12))] {
        let work = format!("{{slots: ['n[12]'], parameters: {{{setting}}}, run: '[ $HOST_NAME = n1 ] && sleep 0.05'}}");
        let app = fleet.run(&format!("modules: {{work: {work}}}"), &tasks);
        fleet.finish(app, 1);
        for row in fleet.table(app, "host status attempts") {
            assert!(["n1 succeeded 1", "n2 failed 1"].contains(&row.as_str()), "{setting}: {row}");
        }
    }
}

#[test]
fn a_bad_host_costs_no_task_while_gates_hold_the_good_one() {
    let fleet = Fleet::new(&["n1", "n2"]);
    for gate in ["vtask_role: head, vtask_size: 1, task_dist_mode: HOST-BOUND", "node_progress_gap: 2"] {
        let yaml = format!(
            r#"
            modules:
              stage:
                slots: ["n[12]"]
                parameters: {{{gate}}}
                run: if [ $HOST_NAME = n1 ]; then echo use,$1 > $WORK_DIR/sink-tasks.txt; else sleep 0.02; exit 1; fi
              use: {{slots: [n1], parameters: {{vtask_role: core}}, run: sleep 0.1}}
            "#
        );
        let yaml = if gate.contains("head") { yaml } else { yaml.replace("vtask_role: core", "") };
        fleet.finish(fleet.run(&yaml, &numbers(12)), 0);
    }
}

#[test]
fn a_bad_host_costs_no_task_when_tasks_come_one_at_a_time() {
    let fleet = Fleet::new(&["n1", "n2"]);
    let app = fleet.run("modules: {work: {slots: ['n[12]:2'], run: '[ $HOST_NAME = n2 ]'}}", "");
    wait_until("the slots to start", || fleet.list(app, "slot list --status ON").len() == 4);
    for body in 1..=8 {
        fleet.on(app, format!("task add {body}"));
        fleet.scalebox("app wait").run();
    }
    fleet.finish(app, 0);
}

#[test]
fn an_elastic_module_does_not_keep_feeding_its_only_slot_on_a_bad_host() {
    let fleet = Fleet::new(&["n1"]);
    // Whichever host gets the first task is the bad one.
    let run = "test -e bad || echo $HOST_NAME > bad; [ $HOST_NAME != $(cat bad) ]";
    let app = fleet.run(&format!("modules: {{work: {{run: '{run}'}}}}"), "");
    for body in 1..=8 {
        fleet.on(app, format!("task add {body}"));
        fleet.scalebox("app wait").run();
    }
    fleet.finish(app, 0);
}

/// Keeps a task running throughout, so that the cluster never stands still.
fn keep_busy(fleet: &Fleet, settings: &str) {
    fleet.run(&module("echo up > busy; ./await never", settings), "a");
    fleet.wait_for_file("busy");
}

#[test]
fn nothing_pauses_for_a_host_that_can_never_get_the_room() {
    let fleet = fleet_of(&[("n1", "--resource cpu=2 --label zone=a"), ("n2", "--resource cpu=4 --label zone=a")]);
    keep_busy(&fleet, "require: {host: n2}");
    let fails = |settings| {
        let app = fleet.run(&module("exit 3", &format!("prefer: {{host: n1}}, {settings}")), &numbers(6));
        fleet.finish(app, 1);
        assert_eq!(fleet.table(app, "host status attempts"), ["n1 failed 1"; 6], "{settings}");
        fleet.on(app, "app cancel");
    };
    // Its own slot has the zone, and then a service has the CPUs.
    fails("spread: zone");
    fleet.run(&module("echo up > service; ./await never", "replicas: 1, slot_req.cpu: 3"), "");
    fleet.wait_for_file("service");
    fails("slot_req.cpu: 2");
}

#[test]
fn nothing_pauses_for_a_host_whose_slot_the_quota_keeps_down() {
    let fleet = fleet_of(&[("n1", "--resource cpu=1"), ("n2", "--resource cpu=2")]);
    keep_busy(&fleet, "require: {host: n2}");
    fleet.scalebox("quota set small cpu=1").ok();
    let yaml = format!("parameters: {{project: small}}\n{}\n    slots: ['n[12]']", module("exit 3", "slot_req.cpu: 1"));
    let app = fleet.run(&yaml, &numbers(6));
    fleet.finish(app, 1);
    assert_eq!(fleet.table(app, "status attempts"), ["failed 1"; 6]);
}

/// `n1` fails every task until the file `mended` exists, and is quarantined while `n2` holds one.
fn quarantine_n1(fleet: &Fleet, settings: &str) -> u64 {
    let run = "if [ $HOST_NAME = n1 ]; then echo $1 >> tried$APP_ID; test -e mended; \
               elif mkdir first$APP_ID; then ./await go$APP_ID; else ./await last; fi";
    let app = fleet.run(&module(run, settings), &numbers(8));
    fleet.wait_for_lines(&format!("tried{app}"), 3);
    fleet.release(&format!("go{app}"));
    fleet.wait_for_reason(app, "quarantine");
    app
}

#[test]
fn a_quarantined_slot_stays_up_under_spread_and_frees_its_zone_when_drained() {
    let mut fleet = fleet_of(&[("n1", "--label zone=a"), ("n2", "--label zone=b")]);
    let app = quarantine_n1(&fleet, "spread: zone");
    fleet.join("n3", "--label zone=a");
    wait_for_slots_on(&fleet, app, &["n1", "n2"]);
    fleet.scalebox("host drain n1").ok();
    wait_for_slots_on(&fleet, app, &["n2", "n3"]);
    fleet.release("last");
    fleet.finish(app, 0);
}

#[test]
fn a_slot_that_was_started_for_a_probe_is_not_evicted_before_it() {
    let fleet = fleet_of(&[("n1", "--resource gpu=1"), ("n2", "--resource gpu=1")]);
    fleet.script("code/setup.sh", "if [ -e mended ]; then echo up > again; ./await set-up; fi");
    let app = quarantine_n1(&fleet, "slot_req.gpu: 1, code_path: code");
    let run = format!("wc -l < tried{app} >> seen; ./await go");
    let rival = fleet.run(&module(&run, "slot_req.gpu: 1, require: {host: n1}"), "a");
    fleet.wait_for_lines("seen", 1);
    fleet.release("mended");
    fleet.release("go");
    fleet.wait_for_file("again");
    fleet.on(rival, "task add b");
    fleet.release("set-up");
    let seen = fleet.wait_for_lines("seen", 2);
    assert_ne!(seen[0], seen[1]);
}

#[test]
fn a_declared_slot_is_not_started_again_while_it_may_take_no_task() {
    let fleet = fleet_of(&[("n1", ""), ("n2", "")]);
    let settings = "slot_req.cpu: 1, slot_max_tasks: 3";
    let yaml = format!("{}\n    slots: ['n[12]']", module("[ $HOST_NAME = n2 ] && ./await go", settings));
    let app = fleet.run(&yaml, &numbers(8));
    fleet.wait_for_reason(app, "host n1");
    wait_until("n1 to have its CPU back", || fleet.scalebox("host show n1 --json").json()["claimed"]["cpu"].is_null());
    wait_for_slots_on(&fleet, app, &["n2"]);
    fleet.release("go");
    fleet.finish(app, 0);
}

#[test]
fn a_task_that_is_bound_to_a_quarantined_host_does_not_jump_the_line() {
    let fleet = fleet_of(&[("n1", "--resource cpu=1"), ("n2", "")]);
    let run = "[ $1 = late ] || { [ $HOST_NAME = n2 ] && ./await go; }";
    let bound = fleet.run(&module(run, "task_dist_mode: HOST-BOUND"), "");
    let add = |host: &str, body: &str| fleet.on(bound, format!("task add --header to_host={host} {body}"));
    add("n2", "good");
    for body in ["a", "b", "c"] {
        add("n1", body);
    }
    fleet.wait_for_tasks(bound, "failed", 3);
    fleet.release("go");
    wait_until("the quarantine", || fleet.on(bound, "event list").contains("host n1 is quarantined"));

    let needs = "priority: 9, require: {host: n1}, rerun: never";
    let urgent = fleet.run(&module("echo up > urgent; ./await on", needs), &numbers(4));
    fleet.wait_for_file("urgent");
    add("n1", "late");
    fleet.release("on");
    fleet.finish(urgent, 0);
    fleet.finish(bound, 1);
    let events = fleet.on(bound, "event list");
    assert!(!events.contains("preempted"), "{events}");
}
