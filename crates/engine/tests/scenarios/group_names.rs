//! The second name of a SLOT-BOUND head's counters.

use crate::harness::*;

const GROUPS: &str = "
    head:
      slots: [h0:2]
      parameters: {task_dist_mode: SLOT-BOUND, vtask_role: head, vtask_size: 2, vtask_size_sema_copy: yes}";

fn start() -> (Scenario, AppId) {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit(GROUPS, "");
    (s, app)
}

fn names(s: &mut Scenario, app: AppId, pattern: &str) -> String {
    let query = SharedQuery::Semaphores { scope: Scope::App(app), pattern: pattern.into() };
    let Reply::Numbers(found) = s.query(Query::Shared(query)) else { panic!("no list") };
    found.into_iter().map(|(name, _)| name).collect::<Vec<_>>().join(" ")
}

#[test]
fn both_names_mean_one_counter_which_is_a_gate() {
    let (mut s, app) = start();
    for name in ["group_vtask_size:head:0", "group_vtask_size:head:1", ":group_vtask_size:head:1"] {
        assert_eq!(s.change(add_to(app, name, -2)), Reply::Number(0));
    }
    s.add(app, "a");
    assert_eq!((s.running(), s.semaphore(app, ":slot_vtask_size:head:1")), ("".into(), 0));
    s.change(add_to(app, "group_vtask_size:head:1", 1));
    assert_eq!(s.assignment("a").headers["_vtask_size_sema"], "slot_vtask_size:head:1");
    assert!(s.ask(Role::Admin, Request::Change(create_semaphore(app, "group_vtask_size:head:0", 9))).is_err());
}

#[test]
fn only_a_regex_that_names_them_sees_the_second_names_and_it_sees_no_counter_twice() {
    let (mut s, app) = start();
    assert_eq!(names(&mut s, app, "[a-z].*:0"), "slot_vtask_size:head:0");
    assert_eq!(names(&mut s, app, ":group_vtask_size"), ":group_vtask_size:head:0 :group_vtask_size:head:1");
    assert_eq!(names(&mut s, app, "slot|group_vtask_size.*0"), "group_vtask_size:head:0 slot_vtask_size:head:1");
    let step =
        SharedChange::StepGroup { scope: Scope::App(app), pattern: ":group_vtask_size".into(), member: Extreme::Max };
    assert_eq!(s.change(Change::Shared(step)), Reply::Numbers(vec![(":group_vtask_size:head:0".into(), 1)]));
    assert_eq!(s.semaphore(app, ":slot_vtask_size:head:0"), 1);
}

#[test]
fn the_same_kind_of_name_for_another_module_is_an_ordinary_semaphore() {
    let (mut s, app) = start();
    s.change(create_semaphore(app, "group_vtask_size:mine:0", 5));
    assert_eq!(names(&mut s, app, ".*mine"), "group_vtask_size:mine:0");
}

#[test]
fn a_head_takes_the_permit_that_its_emitter_names() {
    let (mut s, app) = start();
    s.add_tasks(app, tasks_with("a b c", "_vtask_size_sema", "group_vtask_size:head:1"));
    assert_eq!(s.running(), "a@h0");
    assert_eq!(["0", "1"].map(|index| s.semaphore(app, &format!("slot_vtask_size:head:{index}"))), [2, 1]);
    s.run_to_rest();
    assert_eq!((s.counts(app), s.semaphore(app, "group_vtask_size:head:1")), ("3 succeeded".into(), 2));
}
