//! Work on many tasks or vtasks goes a piece per turn, and ends as if it had been one step.

use crate::harness::*;

const VTASKS: &str = "
    head: {slots: [h0:1, n1:1], parameters: {vtask_role: head, vtask_size: 100}}
    tail: {slots: [h0:1], parameters: {vtask_role: tail}}";

fn numbered(count: usize, suffix: &str) -> String {
    (1..=count).map(|number| format!("t{number}{suffix} ")).collect()
}

fn cancel_on(s: &mut Scenario, app: AppId, host: &str) -> Call {
    let filter = TaskFilter { app, host: Some(host.into()), ..TaskFilter::default() };
    s.new_call(Request::Change(Change::CancelTasks(TaskSelection::Matching(filter))))
}

#[test]
fn a_cancel_by_host_answers_with_the_true_count_wherever_a_restart_falls() {
    for turns in 0..8 {
        let mut s = Scenario::with_tiny_pieces(&["h0"]);
        let app = s.submit("work: {parameters: {task_dist_mode: HOST-BOUND}}", "a@x b@y c@x d@y e@x f@x");
        let call = cancel_on(&mut s, app, "x");
        s.is_stepping = true;
        assert_eq!(s.try_send(&call), None);
        s.take_turns(turns);
        s.restart();
        s.is_stepping = false;
        assert_eq!(s.send(Role::Admin, &call), Ok(Reply::Count(4)));
        assert_eq!(s.counts(app), "4 cancelled, 2 ready");
    }
}

#[test]
fn a_lost_host_restarts_every_vtask_before_any_task_starts_on_its_successor() {
    for turns in 0..6 {
        let mut s = Scenario::with_tiny_pieces(&["h0", "n1"]);
        let app = s.submit(VTASKS, &numbered(6, "@n1"));
        s.run_to_rest();
        s.is_stepping = true;
        s.reboot("n1");
        s.take_turns(turns / 2);
        assert_eq!((s.running(), s.progress(app).settled), ("".into(), false));
        if turns % 2 == 1 {
            s.restart();
        }
        s.stop_stepping();
        assert!((1..=6).all(|number| s.vtask(&format!("t{number}")).restarts == 1));
        assert_ne!(s.running(), "");
    }
}

#[test]
fn vtasks_are_counted_truly_across_a_restart_and_a_cancel() {
    let mut s = Scenario::with_tiny_pieces(&["h0"]);
    let app = s.submit(VTASKS, &numbered(13, ""));
    s.run_to_rest();
    s.restart();
    let awaiting = Wait::VtasksAwaitTail { vtasks: 13, tail: "tail".into(), joins: String::new() };
    assert_eq!(s.waits(app), [awaiting]);
    assert!(s.progress(app).problems[0].contains("(`t10`) and 3 more never reached"));
    s.set_status(app, AppStatus::Cancelled);
    s.restart();
    let problems = s.progress(app).problems;
    assert!(problems.len() == 1 && problems[0].ends_with("(`t10`) and 3 more unfinished"), "{problems:?}");
    assert_eq!(s.semaphore(app, "vtask_size:head"), 100);
}

#[test]
fn a_deleted_apps_lanes_go_in_pieces_wherever_a_restart_falls() {
    for turns in 0..4 {
        let mut s = Scenario::with_tiny_pieces(&["h0"]);
        let app = s.submit("work: {parameters: {task_dist_mode: HOST-BOUND}}", "a@u b@v c@w d@x e@y f@z");
        let lanes = |s: &Scenario| s.documents("lane");
        s.is_stepping = true;
        s.change(Change::DeleteApp { app });
        s.take_turns(turns);
        assert!(lanes(&s) > 0);
        s.restart();
        s.query(Query::Hosts);
        s.stop_stepping();
        assert_eq!(lanes(&s), 0);
    }
}
