//! Pausing, resuming, cancelling, updating and deleting an app in full flight.

use crate::support::*;

/// Quick tasks come first, so that slots have work prefetched when they reach the held ones.
const APP: &str = r#"
    modules:
      work:
        slots: ["h0:2"]
        environments: [VERSION=1]
        run: |
          echo $1 $VERSION >> starts
          if [ $1 -gt 20 ] && [ ! -e go ]; then echo $$ >> held; ./await go; fi
          echo next,$1 > $WORK_DIR/sink-tasks.txt
      next: {slots: [h0], run: 'true'}
    "#;

fn in_full_flight(fleet: &Fleet) -> (u64, Vec<u32>) {
    let app = fleet.run(APP, &numbers(60));
    (app, fleet.wait_for_lines("held", 2).iter().map(|pid| pid.parse().unwrap()).collect())
}

fn wait_for_no_task(fleet: &Fleet, app: u64, status: &str) {
    wait_until(&format!("no task to be {status}"), || {
        fleet.list(app, format!("task list --status {status}")).is_empty()
    });
}

#[test]
fn a_pause_lets_running_tasks_end_and_starts_no_more() {
    let mut fleet = Fleet::new(&[]);
    let (app, _) = in_full_flight(&fleet);
    fleet.on(app, "app pause");
    wait_for_no_task(&fleet, app, "queued");
    let started = fleet.lines("starts").len();
    fleet.release("go");
    wait_for_no_task(&fleet, app, "running");
    fleet.restart_server();
    fleet.wait_for_reason(app, "PAUSED");
    assert_eq!(fleet.lines("starts").len(), started);
    fleet.on(app, "app resume");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "attempts"), ["1"; 120]);
}

#[test]
fn a_cancel_ends_every_process_and_a_retry_goes_on_from_there() {
    let fleet = Fleet::new(&[]);
    let (app, held) = in_full_flight(&fleet);
    fleet.on(app, "app cancel");
    fleet.finish(app, 1);
    assert!(!held.into_iter().any(is_alive));
    assert_eq!(fleet.lines("held").len(), 2);
    assert!(fleet.table(app, "status").iter().all(|status| status == "succeeded" || status == "cancelled"));
    assert_eq!(table(&fleet.list(app, "slot list"), "status"), ["OFF"; 3]);

    fleet.release("go");
    fleet.on(app, "app resume");
    fleet.on(app, "task retry --status cancelled");
    fleet.finish(app, 0);
    assert_eq!(fleet.tasks(app).len(), 120);
}

#[test]
fn an_update_takes_hold_between_tasks() {
    let fleet = Fleet::new(&[]);
    let (app, _) = in_full_flight(&fleet);
    fleet.app(&APP.replace("VERSION=1", "VERSION=2").replace("h0:2", "h0:3"));
    fleet.on(app, "app update");
    fleet.wait_for_lines("held", 3);
    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "attempts"), ["1"; 120]);
    assert!(fleet.lines("starts").contains(&"60 2".into()));

    fleet.app(&APP.replace("slots: [h0]", "solts: [h0]"));
    assert_contains(&fleet.scalebox(format!("app update --app-id {app}")).fails(1), "solts");
    assert_eq!(fleet.list(app, "slot list --module work").len(), 3);
}

#[test]
fn a_delete_ends_every_process_and_leaves_other_apps_alone() {
    let fleet = Fleet::new(&[]);
    let other = fleet.run("modules: {work: {slots: [h0], run: ./await go}}", "a");
    let (app, held) = in_full_flight(&fleet);
    let mut waiter = fleet.scalebox(format!("app wait --app-id {app}")).spawn();
    fleet.on(app, "app delete");
    wait_until("the deleted app's tasks to end", || !held.iter().copied().any(is_alive));
    assert_ne!(waiter.wait().code, 0);
    fleet.scalebox(format!("task list --app-id {app}")).fails(2);
    fleet.release("go");
    fleet.finish(other, 0);
    assert_eq!(fleet.table(other, "attempts"), ["1"]);
    assert_eq!(fleet.lines("held").len(), 2);
}

#[test]
fn a_command_refuses_an_option_that_names_less_than_it_changes() {
    let fleet = Fleet::new(&[]);
    let app = fleet.run("modules: {work: {slots: [h0], run: ./await go}}", "a");
    for (command, way_out) in [
        ("app cancel 1 --task-id 1", "task cancel --task-id 1"),
        ("app delete 1 --task-id 1", "task cancel --task-id 1"),
        ("app pause 1 --task-id 1", "task cancel --task-id 1"),
        ("app cancel --module-id 1", "task cancel --module-id 1"),
        ("app delete --module-id 1", "task cancel --module-id 1"),
        ("host drain h0 --module-id 1", "task cancel --module-id 1"),
        ("server stop --app-id 1", "app cancel --app-id 1"),
    ] {
        assert_contains(&fleet.scalebox(command).fails(1), way_out);
    }
    fleet.release("go");
    fleet.finish(app, 0);
    fleet.scalebox("app set-finished --module-id 1 --task-id 1").ok();
    fleet.scalebox("app delete").env("MODULE_ID", "1").env("TASK_ID", "1").ok();
}

#[test]
fn a_selection_by_status_acts_or_is_refused() {
    let fleet = Fleet::new(&[]);
    let app = fleet.run("modules: {m: {run: 'exit $1'}}", "0 1 2 3");
    fleet.finish(app, 1);
    assert_contains(&fleet.scalebox("task retry --app-id 1 --status succeeded").fails(1), "scalebox task rerun");
    assert_contains(&fleet.scalebox("task retry --app-id 1 --status running").fails(1), "only a failed");
    assert_contains(
        &fleet.scalebox("task cancel --app-id 1 --status succeeded").fails(1),
        "only an unfinished or failed task",
    );
    assert_eq!(fleet.on(app, "task cancel --module m"), r#"{"num_tasks":0}"#);
    assert_eq!(fleet.on(app, "task cancel 2"), r#"{"num_tasks":1}"#);
    fleet.finish(app, 1);
    assert_eq!(fleet.on(app, "task cancel --failed"), r#"{"num_tasks":2}"#);
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "status"), ["succeeded", "cancelled", "cancelled", "cancelled"]);
}

#[test]
fn cancelling_all_tasks_dismisses_the_failed_ones_too() {
    let fleet = Fleet::new(&[]);
    let app = fleet.run("modules: {m: {run: '[ $1 != hold ] || ./await go; exit $1', slots: [h0]}}", "0 1 hold 2");
    wait_until("the third task", || fleet.table(app, "status")[..3] == ["succeeded", "failed", "running"]);
    assert_eq!(fleet.on(app, "task cancel --all"), r#"{"num_tasks":3}"#);
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "status"), ["succeeded", "cancelled", "cancelled", "cancelled"]);
}
