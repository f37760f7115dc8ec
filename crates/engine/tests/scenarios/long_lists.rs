//! A list of tasks that takes many turns is still added whole or not at all, and once.

use crate::harness::*;
use crate::vtasks::{PERMITS, PIPELINE};

const FAN_OUT: &str = "
    split: {slots: [h0:2], sink_modules: [work]}
    work: {slots: [h0:1]}";
const LIST: &str = "t1 t2 t3 t4 t5 t6";
/// Enough for a list of six to be checked and released.
const TURNS: usize = 16;

/// The emitter `a` has ended with this list, and the engine has had so many turns since.
fn emitting(lines: Vec<NewTask>, turns: usize) -> (Scenario, AppId) {
    let mut s = Scenario::with_tiny_pieces(&["h0"]);
    let app = s.submit(FAN_OUT, "a b");
    s.is_stepping = true;
    s.end("a", |report| report.emits = lines);
    s.take_turns(turns);
    (s, app)
}

#[test]
fn follow_on_tasks_come_once_wherever_a_restart_falls() {
    for turns in 0..TURNS {
        let (mut s, app) = emitting(tasks("t1 t2 t3 t1 t4 t1"), turns);
        s.restart();
        s.stop_stepping();
        s.run_to_rest();
        assert_eq!((s.counts(app), s.history("a")), ("8 succeeded".into(), "ok@h0".into()), "after {turns} turns");
    }
}

#[test]
fn a_bad_last_line_fails_the_attempt_and_adds_nothing() {
    for turns in 0..TURNS {
        let (mut s, app) = emitting(tasks("t1 t2 t3 t4 t5 nowhere:t6"), turns);
        s.restart();
        s.stop_stepping();
        assert_eq!(s.task("a").cause, Some(Cause::BadFollowOn));
        s.finish_and_emit("b", "t1");
        s.run_to_rest();
        assert_eq!((s.counts(app), s.started()), ("2 succeeded, 1 failed".into(), "a b t1".into()));
    }
}

#[test]
fn of_two_emitters_that_clash_exactly_one_fails() {
    let mut losers = std::collections::BTreeSet::new();
    for turns in 0..TURNS {
        let (mut s, app) = emitting(tasks(LIST), turns);
        s.finish_and_emit("b", "t4");
        s.stop_stepping();
        s.run_to_rest();
        let loser = if s.status("a") == TaskStatus::Failed { "a" } else { "b" };
        assert_eq!(s.counts(app), if loser == "a" { "2 succeeded, 1 failed" } else { "7 succeeded, 1 failed" });
        losers.insert(loser);
    }
    assert_eq!(losers.len(), 2);
}

#[test]
fn a_line_that_would_be_ignored_is_not_lost_with_a_list_that_is_rejected() {
    for (last, counts) in [("t6", "8 succeeded"), ("nowhere:t6", "2 succeeded, 1 failed")] {
        for turns in 0..TURNS {
            let lines = tasks_with(&format!("t1 t2 t3 t4 t5 {last}"), "conflict_action", "IGNORE");
            let (mut s, app) = emitting(lines, turns);
            s.end("b", |report| report.emits = tasks_with("t2", "conflict_action", "IGNORE"));
            s.stop_stepping();
            s.run_to_rest();
            assert_eq!((s.counts(app), s.history("t2")), (counts.into(), "ok@h0".into()), "after {turns} turns");
        }
    }
}

#[test]
fn the_app_is_not_done_while_any_of_the_list_is_unreleased() {
    let mut s = Scenario::with_tiny_pieces(&["h0"]);
    let app = s.submit(FAN_OUT, "a");
    s.set_status(app, AppStatus::Finished);
    s.is_stepping = true;
    s.finish_and_emit("a", LIST);
    let settled = (0..3 * TURNS).map(|_| s.progress(app)).find(|progress| progress.settled).unwrap();
    assert_eq!(settled.modules[1].tasks.ready, 6);
}

#[test]
fn a_cancel_takes_the_whole_list_or_keeps_it_from_being_added() {
    for turns in 0..TURNS {
        let (mut s, app) = emitting(tasks(LIST), turns);
        s.set_status(app, AppStatus::Cancelled);
        s.stop_stepping();
        s.run_to_rest();
        let counts = s.counts(app);
        assert!(["2 cancelled", "1 succeeded, 7 cancelled"].contains(&counts.as_str()), "{counts} after {turns} turns");
    }
}

#[test]
fn a_slots_end_does_not_overtake_its_result() {
    let (mut s, app) = emitting(tasks(LIST), 1);
    s.kill_slot("split@h0");
    s.stop_stepping();
    s.run_to_rest();
    assert_eq!((s.counts(app), s.history("a")), ("8 succeeded".into(), "ok@h0".into()));
}

#[test]
fn a_vtask_has_all_its_members_wherever_its_host_is_lost() {
    for turns in 0..TURNS {
        let mut s = Scenario::with_tiny_pieces(&["h0", "n1"]);
        let (app, list) = (s.submit(PIPELINE, "a@n1"), "tail:end core:t1 core:t2 core:t3 core:t4 after:mail");
        s.is_stepping = true;
        s.finish_and_emit("a", list);
        s.take_turns(turns);
        s.reboot("n1");
        s.stop_stepping();
        s.run_with(|s, body, _| s.finish_and_emit(body, if body == "a" { list } else { "" }));
        assert_eq!((s.counts(app), s.semaphore(app, PERMITS)), ("7 succeeded".into(), 1), "after {turns} turns");
        assert_eq!((s.vtask("a").status, s.history("mail")), (VtaskStatus::Succeeded, "ok@h0".into()));
    }
}

#[test]
fn a_long_add_overwrites_and_skips_as_a_short_one_does() {
    let mut s = Scenario::with_tiny_pieces(&["h0"]);
    let app = s.submit("work: {}", "t1 t2");
    s.run_to_rest();
    assert_eq!(s.add(app, LIST), 4);
    s.run_to_rest();
    assert_eq!(s.overwrite(app, LIST), 6);
    s.run_to_rest();
    assert_eq!((s.counts(app), s.history("t1")), ("6 succeeded".into(), "ok@h0 ok@h0".into()));
}

#[test]
fn a_long_add_is_answered_only_once_all_its_tasks_show() {
    let mut s = Scenario::with_tiny_pieces(&["h0"]);
    let app = s.submit("work: {slots: [h0:0]}", "");
    let call = s.new_call(Request::Change(Change::AddTasks { app, tasks: tasks(LIST), direct: true }));
    s.is_stepping = true;
    (0..3 * TURNS).find_map(|_| s.try_send(&call)).unwrap().unwrap();
    assert_eq!(s.counts(app), "6 ready");
}

#[test]
fn an_app_with_a_long_list_is_created_once_or_not_at_all() {
    for (list, apps) in [(LIST, 1), ("t1 t2 t3 t4 t5 nowhere:t6", 0)] {
        for turns in 0..TURNS {
            let mut s = Scenario::with_tiny_pieces(&["h0"]);
            let change = Change::CreateApp { spec: Scenario::spec("", "work: {}"), tasks: tasks(list), input: None };
            let call = s.new_call(Request::Change(change));
            s.is_stepping = true;
            assert_eq!(s.try_send(&call), None);
            s.take_turns(turns);
            s.restart();
            s.stop_stepping();
            assert_eq!(s.send(Role::Admin, &call).is_ok(), apps == 1);
            s.run_to_rest();
            let Reply::Status(status) = s.query(Query::Status) else { panic!("no status") };
            assert_eq!((status.apps, status.tasks.succeeded, status.tasks.total()), (apps, 6 * apps, 6 * apps));
        }
    }
}

#[test]
fn many_semaphores_are_created_all_or_none_and_no_call_sees_a_part() {
    for (last, total) in [("s6", 7), ("taken", 1)] {
        for turns in 0..TURNS {
            let mut s = Scenario::with_tiny_pieces(&["h0"]);
            let app = s.submit("work: {}", "");
            s.change(create_semaphore(app, "taken", 1));
            let (scope, values) = (Scope::App(app), ["s1", "s2", "s3", "s4", "s5", last].map(|name| (name.into(), 1)));
            let create = SharedChange::CreateSemaphores { scope, values: values.into(), conflict: None };
            let call = s.new_call(Request::Change(Change::Shared(create)));
            let list = |s: &mut Scenario| {
                s.is_stepping = false;
                match s.query(Query::Shared(SharedQuery::Semaphores { scope, pattern: ".".into() })) {
                    Reply::Numbers(all) => all.len(),
                    other => panic!("{other:?}"),
                }
            };
            s.is_stepping = true;
            assert_eq!(s.try_send(&call), None);
            s.take_turns(turns);
            s.restart();
            assert!([1, total].contains(&list(&mut s)), "after {turns} turns");
            assert_eq!(s.send(Role::Admin, &call).is_ok(), total > 1);
            assert_eq!(list(&mut s), total);
        }
    }
}
