//! The gates that the engine keeps, the order of tasks, and what `explain` says of each kind of waiting.

use crate::support::*;

#[test]
fn a_plain_vtask_size_returns_on_failure_and_otherwise_by_script() {
    let fleet = Fleet::new(&[]);
    let yaml = "modules: {work: {slots: ['h0:3'], run: 'test $1 != bad', parameters: {vtask_size: 2, vtask_size_sema_copy: yes}}}";
    let app = fleet.run(yaml, "bad a b c");
    assert_contains(&fleet.wait_for_reason(app, "stalled"), "vtask_size:work is 0");
    assert_eq!(fleet.table(app, "status"), ["failed", "succeeded", "succeeded", "ready"]);
    assert_eq!(fleet.on(app, "semaphore get :vtask_size:work"), "2");
    fleet.on(app, "semaphore increment vtask_size:work");
    fleet.finish(app, 1);
    assert_eq!(fleet.on(app, "semaphore get vtask_size:work"), "0");
}

fn gapped(fleet: &Fleet, settings: &str, tasks: usize) -> u64 {
    let run = "echo $HOST_NAME >> starts; [ $HOST_NAME != a1 ] || ./await go";
    let yaml = format!("modules: {{work: {{slots: ['^[ab]'], run: '{run}', parameters: {{{settings}}}}}}}");
    fleet.run(&yaml, &numbers(tasks))
}

fn starts_on(fleet: &Fleet, host: &str) -> usize {
    fleet.lines("starts").iter().filter(|line| *line == host).count()
}

#[test]
fn no_host_runs_further_ahead_than_the_gap_and_a_drained_one_holds_nobody_back() {
    let mut fleet = Fleet::new(&["a1", "a2"]);
    let app = gapped(&fleet, "node_progress_gap: 2", 20);
    fleet.wait_for_tasks(app, "succeeded", 3);
    fleet.wait_for_reason(app, "node_progress_gap: a2 is 2 ahead of a1");
    assert_eq!(fleet.on(app, "semaphore get node_progress:work:a2"), "3");

    fleet.join("a3", "");
    fleet.wait_for_tasks(app, "succeeded", 5);
    fleet.wait_for_reason(app, "a3 is 2 ahead of a1");
    assert_eq!([starts_on(&fleet, "a2"), starts_on(&fleet, "a3")], [3, 2]);

    fleet.scalebox("host drain a1").ok();
    fleet.wait_for_tasks(app, "succeeded", 19);
    fleet.release("go");
    fleet.finish(app, 0);
}

#[test]
fn the_matched_text_names_a_group_and_a_lost_host_holds_nobody_back() {
    let mut fleet = Fleet::new(&["a1", "a2", "b1"]);
    let app = gapped(&fleet, r#"node_progress_gap: '{"[ab]":1,".*1|.*2":9}'"#, 20);
    fleet.wait_for_tasks(app, "succeeded", 19);
    assert!(starts_on(&fleet, "a2") <= 2);
    fleet.lose("b1");
    fleet.lose("a1");
    fleet.shell(&format!("seq 21 25 | scalebox task add --app-id {app}")).ok();
    fleet.finish(app, 0);
}

#[test]
fn a_failure_is_no_progress_and_a_script_may_keep_the_counters() {
    let fleet = Fleet::new(&["a1", "a2"]);
    let app =
        fleet.run("modules: {work: {slots: [a1], run: 'test $1 = 2', parameters: {node_progress_gap: 1}}}", "1 2 3");
    fleet.finish(app, 1);
    assert_eq!(fleet.on(app, "semaphore get node_progress:work:a1"), "1");

    let app = gapped(&fleet, "node_progress_gap: 1, progress_by: script, task_dist_mode: HOST-BOUND", 0);
    fleet.on(app, "semaphore increment node_progress:work:a2");
    fleet.shell(&format!("seq 5 | scalebox task add --to-host a2 --app-id {app}")).ok();
    assert_contains(&fleet.wait_for_reason(app, "stalled"), "a2 is 1 ahead of a1");
    fleet.on(app, "semaphore increment node_progress:work:a1");
    fleet.finish(app, 0);
    assert_eq!(fleet.on(app, "semaphore get node_progress:work:a2"), "1");
}

#[test]
fn a_tagged_task_overtakes_those_that_a_slot_has_prefetched() {
    let fleet = Fleet::new(&[]);
    let app =
        fleet.run("modules: {work: {slots: [h0], run: 'echo $1 >> starts; [ $1 != 20 ] || ./await go'}}", &numbers(40));
    fleet.wait_for_lines("starts", 20);
    fleet.on(app, "task add -H sort_tag=0 urgent");
    wait_until("prefetched tasks to return", || fleet.list(app, "task list --status queued").is_empty());
    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(fleet.lines("starts")[19..22], ["20", "urgent", "21"]);
}

#[test]
fn later_stages_go_first_on_a_host_that_they_compete_for() {
    let mut fleet = Fleet::new(&[]);
    fleet.join("n1", "--cluster small --resource cpu=1");
    let app = fleet.run(
        r#"
        cluster: small
        modules:
          make:
            run: echo + >> log; echo use,$1 > $WORK_DIR/sink-tasks.txt; sleep 0.05
            # While a result waits for the disk, its follow-on task does not exist and the slot goes on.
            parameters: {sync_outputs: no}
          use: {run: 'echo - >> log'}
        "#,
        &numbers(12),
    );
    fleet.finish(app, 0);
    assert!(most_at_once(&fleet.lines("log")) <= 2, "{:?}", fleet.lines("log"));
}

#[test]
fn every_kind_of_waiting_is_explained() {
    let mut fleet = Fleet::new(&["gone", "drained", "bare"]);
    fleet.lose("gone");
    fleet.scalebox("host drain drained").ok();
    fleet.script("broken/setup.sh", "exit 7");
    fleet.script("slow/setup.sh", "./await go");
    let bound = "run: 'true', slots: [gone, drained], parameters: {task_dist_mode: HOST-BOUND}";
    for (module, tasks, reason, is_stalled) in [
        ("run: 'true', slots: [gpu]", "a", "`gpu`", true),
        ("run: 'true', cluster: far", "a", "cluster far", true),
        ("run: 'true', parameters: {initial_task_status: INITIAL}", "a", "initial_task_status", true),
        (bound, r#"a,{"to_host":"gone"}"#, "host gone is lost", true),
        (bound, r#"a,{"to_host":"drained"}"#, "host undrain drained", true),
        (bound, r#"a,{"to_host":"bare"}"#, "host bare, where the module has no slot", true),
        (bound, r#"a,{"to_host":"typo"}"#, "typo, which has not joined", true),
        ("slots: [h0], arguments: {code_path: ./broken}", "a", "setup.sh", true),
        ("slots: [h0], arguments: {code_path: ./slow}", "a", "a slot is starting", false),
        ("run: ./await go, slots: [h0]", "a b", "busy", false),
    ] {
        let app = fleet.run(&format!("modules: {{work: {{{module}}}}}"), tasks);
        let said = fleet.wait_for_reason(app, reason);
        assert_eq!(said.contains("stalled"), is_stalled, "{said}");
        let last = &fleet.tasks(app).pop().unwrap()["id"];
        assert_contains(&fleet.on(app, format!("explain --task-id {last}")), reason);
    }
    fleet.release("go");
}

#[test]
fn a_join_that_needs_more_items_than_the_limit_admits_is_reported() {
    let fleet = Fleet::new(&[]);
    let app = fleet.run(
        r#"
        modules:
          stage:
            parameters: {vtask_role: head, vtask_size: 3}
            run: |
              scalebox semaphore create --conflict-action IGNORE parts 4
              [ $(scalebox semaphore decrement parts) != 0 ] || scalebox task add --sink-module merge all
          merge: {parameters: {vtask_role: tail}, run: 'true'}
        "#,
        "a b c d",
    );
    let waiter = fleet.scalebox(format!("app wait --app-id {app}")).spawn();
    wait_until("the stall to be reported", || waiter.stderr().contains("parts is 1"));
    for report in [waiter.stderr(), fleet.on(app, "explain")] {
        ["stalled", "vtask_size:stage is 0", "3 unfinished vtasks"]
            .iter()
            .for_each(|part| assert_contains(&report, part));
    }
}
