//! What tokens and tasks may ask.

use crate::harness::*;

fn kind(answer: Answer) -> Result<(), RefusalKind> {
    answer.map(drop).map_err(|refusal| refusal.kind)
}

fn add(app: AppId, list: &str) -> Change {
    Change::AddTasks { app, tasks: tasks(list), direct: true }
}

#[test]
fn only_an_admin_changes_anything_and_only_a_reader_also_looks() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "");
    let roles = [Role::ReadOnly, Role::Agent, Role::Remote];
    let denied = Err(RefusalKind::Denied);
    assert_eq!(roles.map(|role| kind(s.ask(role, Request::Change(add(app, "a"))))), [denied; 3]);
    assert_eq!(roles.map(|role| kind(s.ask(role, Request::Query(Query::Status)))), [Ok(()), denied, denied]);
    assert_eq!(s.counts(app), "");
}

#[test]
fn a_reader_sees_no_settings() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {parameters: {rerun: never}}", "");
    let settings = [Role::Admin, Role::ReadOnly].map(|role| {
        let Ok(Reply::Modules(modules)) = s.ask(role, Request::Query(Query::Modules(Some(app)))) else { panic!() };
        modules[0].settings.get("rerun").cloned()
    });
    assert_eq!(settings, [Some("never".into()), None]);
    assert_eq!(kind(s.ask(Role::ReadOnly, Request::Query(Query::Invocation(app)))), Err(RefusalKind::Denied));
}

#[test]
fn a_task_may_add_tasks_within_its_project_and_do_nothing_else_to_another_app() {
    let mut s = Scenario::new(&["h0 cpu=4"]);
    s.submit_with("project: lab", "work: {}", "a");
    let neighbour = s.submit_with("project: lab", "work: {}", "");
    let stranger = s.submit("work: {}", "");
    assert_eq!(kind(s.call("a", add(neighbour, "x"))), Ok(()));
    let drain = Change::Host { host: "h0".into(), change: HostChange::Drain };
    for change in [add(stranger, "y"), create_semaphore(neighbour, "s", 1), Change::DeleteApp { app: neighbour }, drain]
    {
        assert_eq!(kind(s.call("a", change)), Err(RefusalKind::Denied));
    }
    let task = s.task("x").id;
    assert_eq!(kind(s.ask_from("a", Request::Read(Read::Task(task)))), Err(RefusalKind::Denied));
    assert_eq!(s.running(), "a@h0 x@h0");
}
