//! Apps with nothing left to do are kept in the store alone, and no one can tell.

use crate::harness::*;

/// In the app, `a` has succeeded and `b` has failed. Its slots have timed out, and a restart has archived it.
fn archived_app() -> (Scenario, AppId) {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {slots: [h0:1, n1:1], parameters: {slot_timeout_minutes: 0.1}}", "a b");
    s.finish("a");
    s.fail("b");
    s.advance(10 * SECOND);
    s.config.apps_kept_in_memory = 0;
    s.restart();
    assert_eq!(s.slots(), "");
    (s, app)
}

#[test]
fn an_archived_app_is_listed_and_counted_once_however_often_it_comes_back() {
    let (mut s, app) = archived_app();
    let tasks = Counts { succeeded: 1, failed: 1, ..Counts::default() };
    for _ in 0..2 {
        let Reply::Status(status) = s.query(Query::Status) else { panic!() };
        assert_eq!((status.apps, status.tasks), (1, tasks));
        let Reply::Apps(apps) = s.query(Query::Apps(None)) else { panic!() };
        assert_eq!(apps.iter().map(|app| (app.id, app.tasks)).collect::<Vec<_>>(), [(app, tasks)]);
        assert_eq!(s.query(Query::FindApp { module: None }), Reply::AppId(app));
    }
}

#[test]
fn an_archived_app_knows_its_tasks_and_uses_a_host_that_joined_meanwhile() {
    let (mut s, app) = archived_app();
    s.join("n1");
    s.retry("b");
    assert_eq!(s.add(app, "a c"), 1);
    assert_eq!(s.running(), "b@n1 c@h0");
}

#[test]
fn a_follow_on_task_from_another_app_brings_an_archived_one_back() {
    let (mut s, app) = archived_app();
    s.submit("feeder: {}", "f");
    s.end("f", |report| report.emits = vec![NewTask { app: Some(app), body: "x".into(), ..NewTask::default() }]);
    assert_eq!((s.running(), s.task("x").app_id), ("x@h0".into(), app));
}

#[test]
fn a_deleted_app_does_not_come_back_from_the_archive() {
    let (mut s, app) = archived_app();
    s.change(Change::DeleteApp { app });
    s.restart();
    assert_eq!(s.query(Query::Apps(None)), Reply::Apps(Vec::new()));
    assert_eq!(s.cleaned("h0"), [Cleanup::App(app)]);
}

#[test]
fn an_app_that_comes_back_with_work_is_not_stopped_by_its_earlier_slot_timeout() {
    let mut s = Scenario::new(&["h0"]);
    s.config.apps_kept_in_memory = 0;
    s.restart();
    let app = s.submit("work: {parameters: {slot_timeout_minutes: 0.1}}", "");
    s.advance(3 * SECOND);
    s.add(app, "a b");
    s.advance(5 * SECOND);
    s.finish("a");
    assert_eq!((s.running(), s.slots_started()), ("b@h0".into(), "work@h0".into()));
}

#[test]
fn pages_of_apps_join_the_archive_and_memory_in_id_order() {
    let mut s = Scenario::new(&["h0"]);
    s.config.apps_kept_in_memory = 0;
    s.restart();
    let apps = ["", "a", "", "", "b"].map(|list| s.submit("work: {}", list));
    s.change(Change::DeleteApp { app: apps[2] });
    let mut page = |after| match s.query(Query::AppsAfter { after, limit: u32::MAX }) {
        Reply::Apps(views) => Vec::from_iter(views.iter().map(|view| view.id)),
        other => panic!("{other:?}"),
    };
    assert_eq!(page(apps[0]), [apps[1], apps[3], apps[4]]);
    assert_eq!(page(apps[4]), []);
}
