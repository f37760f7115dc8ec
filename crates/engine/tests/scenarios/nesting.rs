//! Apps that a task starts, and apps that last only as long as their command.

use crate::harness::*;

fn nest(s: &mut Scenario, caller: &str, modules: &str, list: &str, input: Option<InputId>) -> AppId {
    match s.call(caller, Change::CreateApp { spec: Scenario::spec("", modules), tasks: tasks(list), input }) {
        Ok(Reply::Created { app, .. }) => app,
        other => panic!("{other:?}"),
    }
}

fn status(s: &mut Scenario, app: AppId) -> AppStatus {
    let Reply::Apps(apps) = s.query(Query::Apps(Some(app))) else { panic!() };
    apps[0].status
}

#[test]
fn a_nested_app_runs_within_its_tasks_claim_on_a_full_and_drained_host() {
    let mut s = Scenario::new(&["h0 cpu=0", "n1 cpu=2"]);
    s.set_cpu_quota("default", 2);
    s.submit("work: {parameters: {slot_req: {cpu: 2}}}", "outer");
    s.change_host("n1", HostChange::Drain);
    let app = nest(&mut s, "outer", "inner: {}", "a b", None);
    let large = tasks_with("c", "slot_req.cpu", "2");
    s.call("outer", Change::AddTasks { app, tasks: large, direct: true }).unwrap();
    assert_eq!(s.running(), "a@n1 b@n1 outer@n1");
    s.finish("a");
    assert_eq!(s.running(), "b@n1 c@n1 outer@n1");
    ["b", "c", "outer"].into_iter().for_each(|body| s.finish(body));
    assert_eq!((status(&mut s, app), s.history("outer")), (AppStatus::Finished, "ok@n1".into()));
}

#[test]
fn the_newest_app_is_not_a_nested_one() {
    let mut s = Scenario::new(&["h0 cpu=1"]);
    let outer = s.submit("work: {}", "outer");
    nest(&mut s, "outer", "inner: {}", "a", None);
    let is_newest =
        |s: &mut Scenario| matches!(s.query(Query::FindApp { module: None }), Reply::AppId(id) if id == outer);
    assert!(is_newest(&mut s));
    ["a", "outer"].into_iter().for_each(|body| s.finish(body));
    s.restart();
    assert!(is_newest(&mut s));
}

#[test]
fn nested_apps_end_with_the_attempt_even_after_a_restart() {
    let mut s = Scenario::new(&["h0 cpu=1"]);
    s.submit("work: {}", "outer");
    let middle = nest(&mut s, "outer", "inner: {}", "a b", Some(InputId(1)));
    let innermost = nest(&mut s, "a", "inner: {}", "x", None);
    s.restart();
    s.advance(60 * SECOND);
    assert_eq!((status(&mut s, middle), s.running()), (AppStatus::Running, "a@h0 outer@h0 x@h0".into()));
    s.fail("outer");
    s.obey_stop("a");
    s.obey_stop("x");
    assert_eq!([middle, innermost].map(|app| status(&mut s, app)), [AppStatus::Cancelled; 2]);
    assert_eq!(s.running(), "");
}

#[test]
fn a_success_that_leaves_nested_work_undone_is_a_failure() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("work: {}", "outer");
    nest(&mut s, "outer", "inner: {}", "a", None);
    s.finish("outer");
    assert_eq!((s.task("outer").status, s.task("outer").cause), (TaskStatus::Failed, Some(Cause::Background)));
}

#[test]
fn a_task_commands_only_the_apps_that_it_has_started() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    s.submit("work: {}", "owner other");
    let stranger = s.submit_with("project: lab", "work: {}", "");
    let app = nest(&mut s, "owner", "inner: {}", "", None);
    let kind = |answer: Answer| answer.map(drop).map_err(|refusal| refusal.kind);
    assert_eq!(kind(s.call("other", Change::DeleteApp { app })), Err(RefusalKind::Denied));
    let smuggled = vec![NewTask { app: Some(stranger), ..tasks("x").remove(0) }];
    assert_eq!(
        kind(s.call("owner", Change::AddTasks { app, tasks: smuggled, direct: true })),
        Err(RefusalKind::Denied)
    );
    assert!(s.call("owner", Change::UpdateApp { app, spec: Scenario::spec("", "inner: {}") }).is_err());
    assert_eq!(kind(s.call("owner", Change::DeleteApp { app })), Ok(()));
}

#[test]
fn a_task_in_a_container_cannot_start_an_app_outside_its_image() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("work: {base_image: jail, run: work}", "outer");
    let spec = Scenario::spec("", "inner: {base_image: other, run: work}");
    let refusal = s.call("outer", Change::CreateApp { spec, tasks: Vec::new(), input: None }).unwrap_err();
    assert!(refusal.message.contains("runs in that image"), "{refusal}");
    let app = nest(&mut s, "outer", "inner: {run: work}", "", None);
    let Reply::Modules(modules) = s.query(Query::Modules(Some(app))) else { panic!() };
    assert_eq!(modules[0].image.as_deref(), Some("jail"));
}

#[test]
fn an_attended_app_is_cancelled_when_its_command_is_gone() {
    let mut s = Scenario::new(&["h0 cpu=1"]);
    let spec = Box::new(AppSpec { attended: true, ..*Scenario::spec("", "work: {}") });
    let Reply::Created { app, .. } = s.change(Change::CreateApp { spec, tasks: tasks("a b"), input: Some(InputId(1)) })
    else {
        panic!()
    };
    s.hang_up();
    s.obey_stop("a");
    assert_eq!((status(&mut s, app), s.running()), (AppStatus::Cancelled, String::new()));
}
