//! A server that starts again from its store, and reconciles with its agents.

use crate::harness::*;

#[test]
fn running_tasks_and_their_slots_outlast_a_restart() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit("work: {}", "a b c");
    s.restart();
    assert_eq!(s.counts(app), "2 running, 1 ready");
    s.run_to_rest();
    assert_eq!(s.started(), "a b c");
    assert_eq!(s.slots_started(), "work@h0 work@n1");
}

#[test]
fn a_result_that_the_old_server_never_heard_is_sent_again() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("work: {}", "a");
    s.go_silent("h0");
    s.finish_and_emit("a", "work:b");
    s.restart();
    assert_eq!((s.history("a"), s.running()), ("ok@h0".into(), "b@h0".into()));
}

#[test]
fn a_slot_that_came_up_unheard_is_used_after_a_restart() {
    let mut s = Scenario::new(&["h0"]);
    s.go_silent("h0");
    s.submit("work: {}", "a");
    s.restart();
    assert_eq!((s.running(), s.slots_started()), ("a@h0".into(), "work@h0".into()));
}

#[test]
fn a_task_under_rerun_never_whose_slot_ended_unseen_does_not_run_again() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {slots: [h0:1], parameters: {rerun: never}}", "");
    s.go_silent("h0");
    s.add(app, "a");
    s.kill_slot("work@h0");
    s.restart();
    s.run_to_rest();
    assert_eq!((s.history("a"), s.started()), ("lost@h0".into(), "a".into()));
}

#[test]
fn a_stop_that_a_host_missed_is_sent_again() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("work: {}", "a");
    s.disconnect("h0");
    s.cancel("a");
    s.restart();
    s.reconnect("h0");
    s.obey_stop("a");
    assert_eq!(s.status("a"), TaskStatus::Cancelled);
}

#[test]
fn claims_outlast_a_restart() {
    let mut s = Scenario::new(&["h0 cpu=2 gpu=1"]);
    s.submit("one: {parameters: {slot_req: {gpu: 1}}}", "a");
    s.restart();
    s.submit("two: {parameters: {slot_req: {gpu: 1}}}", "b");
    assert_eq!(s.slots(), "one@h0");
    s.finish("a");
    assert_eq!((s.slots(), s.running()), ("two@h0".into(), "b@h0".into()));
}

#[test]
fn a_request_that_is_sent_again_gets_its_first_answer_even_after_a_restart() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "");
    s.change(create_semaphore(app, "count", 0));
    let call = s.new_call(Request::Change(add_to(app, "count", 1)));
    assert_eq!(s.send(Role::Admin, &call), Ok(Reply::Number(1)));
    s.change(add_to(app, "count", 10));
    assert_eq!(s.send(Role::Admin, &call), Ok(Reply::Number(1)));
    s.restart();
    assert_eq!(s.send(Role::Admin, &call), Ok(Reply::Number(1)));
    assert_eq!(s.semaphore(app, "count"), 11);
}

#[test]
fn a_server_that_cannot_write_answers_queries_and_loses_no_result() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "a b");
    s.config.server.unwritable = Some("the disk is full".into());
    s.restart();
    s.finish("a");
    let refusal = s.ask(Role::Admin, Request::Change(create_semaphore(app, "count", 0))).unwrap_err();
    assert_eq!(refusal.kind, RefusalKind::Unwritable);
    assert_eq!(s.waits(app), [Wait::Unwritable { why: "the disk is full".into() }]);
    s.config.server.unwritable = None;
    s.restart();
    s.reconnect("h0");
    assert_eq!((s.history("a"), s.running()), ("ok@h0".into(), "b@h0".into()));
}

#[test]
fn a_stopping_server_exits_as_soon_as_its_own_host_is_lost() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("work: {parameters: {grace_seconds: 600}}", "a");
    s.input(scalebox_engine::Input::Stop);
    s.go_silent("h0");
    s.advance(HOST_TIMEOUT / 2);
    assert!(!s.has_exited);
    s.advance(HOST_TIMEOUT);
    assert!(s.has_exited);
}

#[test]
fn a_restart_while_a_slot_starts_does_not_lengthen_its_turn() {
    let mut s = Scenario::new(&["h0"]);
    s.advance(1_000 * SECOND);
    s.delay_slots("h0");
    s.submit("first: {}", &(0..50).map(|n| format!("a{n} ")).collect::<String>());
    s.restart();
    s.bring_up("first@h0");
    s.submit("second: {}", "b");
    (0..3).for_each(|n| {
        if s.running() == format!("a{n}@h0") {
            s.finish(&format!("a{n}"))
        }
    });
    s.bring_up("second@h0");
    assert_eq!(s.running(), "b@h0");
}
