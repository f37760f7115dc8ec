//! A task's calls count once, however often the task runs.

use crate::harness::*;

/// Tasks `a` and `b` run, may each be retried, and share the semaphore `left`.
fn join_of_two() -> (Scenario, AppId) {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    let app = s.submit("work: {parameters: {retry_rules: ['1:3']}}", "a b");
    s.change(create_semaphore(app, "left", 2));
    (s, app)
}

#[test]
fn a_retry_gets_the_answer_that_the_first_attempt_got() {
    let (mut s, app) = join_of_two();
    assert_eq!(s.call("a", add_to(app, "left", -1)), Ok(Reply::Number(1)));
    assert_eq!(s.call("b", add_to(app, "left", -1)), Ok(Reply::Number(0)));
    s.fail("a");
    assert_eq!(s.call("a", add_to(app, "left", -1)), Ok(Reply::Number(1)));
    assert_eq!(s.semaphore(app, "left"), 0);
}

#[test]
fn equal_calls_of_one_attempt_each_count_even_across_a_restart() {
    let (mut s, app) = join_of_two();
    assert_eq!(s.call("a", add_to(app, "left", 1)), Ok(Reply::Number(3)));
    s.restart();
    assert_eq!(s.call("a", add_to(app, "left", 1)), Ok(Reply::Number(4)));
}

#[test]
fn a_call_with_each_attempt_counts_each_time() {
    let (mut s, app) = join_of_two();
    s.ask_from("a", Request::ChangeEachAttempt(add_to(app, "left", 1))).unwrap();
    s.fail("a");
    assert_eq!(s.ask_from("a", Request::ChangeEachAttempt(add_to(app, "left", 1))), Ok(Reply::Number(4)));
}

#[test]
fn a_change_that_the_success_did_not_repeat_is_taken_back() {
    let (mut s, app) = join_of_two();
    s.call("a", add_to(app, "left", -1)).unwrap();
    s.fail("a");
    s.run_to_rest();
    assert_eq!(s.semaphore(app, "left"), 2);
    assert_eq!(s.progress(app).problems, [""; 0]);
}

#[test]
fn taking_back_the_change_that_fired_a_join_is_a_problem_of_the_app() {
    let (mut s, app) = join_of_two();
    s.call("a", add_to(app, "left", -1)).unwrap();
    s.call("b", add_to(app, "left", -1)).unwrap();
    s.fail("a");
    s.run_to_rest();
    let problem = "task 1 succeeded without repeating an earlier attempt's change of semaphore `left`, which was taken \
                   back from 0 to 1: a join may have been missed or fired early";
    assert_eq!(s.progress(app).problems, [problem]);
}

#[test]
fn a_retry_does_not_clash_with_a_semaphore_that_its_task_created() {
    let (mut s, app) = join_of_two();
    s.call("a", create_semaphore(app, "parts", 3)).unwrap();
    s.call("b", add_to(app, "parts", -1)).unwrap();
    s.fail("a");
    assert_eq!(s.call("a", create_semaphore(app, "parts", 5)), Ok(Reply::Done));
    assert_eq!(s.semaphore(app, "parts"), 4);
    assert_eq!(s.call("b", create_semaphore(app, "parts", 5)).unwrap_err().kind, RefusalKind::Clash);
}

#[test]
fn a_retry_pulls_the_same_item_from_a_queue() {
    let (mut s, _) = join_of_two();
    for (value, priority) in [("first", 1.0), ("second", 1.0)] {
        s.change(Change::Shared(SharedChange::Push { queue: "q".into(), value: value.into(), priority }));
    }
    let pull = Change::Shared(SharedChange::Pull { queue: "q".into() });
    assert_eq!(s.call("a", pull.clone()), Ok(Reply::Text("first".into())));
    s.fail("a");
    assert_eq!(s.call("a", pull.clone()), Ok(Reply::Text("first".into())));
    assert_eq!(s.call("b", pull), Ok(Reply::Text("second".into())));
}

#[test]
fn an_overwritten_task_counts_once() {
    let (mut s, app) = join_of_two();
    s.call("a", add_to(app, "left", -1)).unwrap();
    s.finish("a");
    s.overwrite(app, "a");
    assert_eq!(s.call("a", add_to(app, "left", -1)), Ok(Reply::Number(1)));
    s.finish("a");
    assert_eq!(s.semaphore(app, "left"), 1);
}

#[test]
fn an_overwritten_task_counts_again_on_a_semaphore_that_was_created_anew() {
    let (mut s, app) = join_of_two();
    s.call("a", add_to(app, "left", -1)).unwrap();
    s.finish("a");
    s.change(Change::Shared(SharedChange::DeleteSemaphore { scope: Scope::App(app), name: "left".into() }));
    s.change(create_semaphore(app, "left", 5));
    s.overwrite(app, "a");
    assert_eq!(s.call("a", add_to(app, "left", -1)), Ok(Reply::Number(4)));
}

#[test]
fn several_semaphores_change_together_and_once() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {parameters: {retry_rules: ['1:1']}}", "a");
    let add = |pairs: &[(&str, i64)]| {
        let deltas = pairs.iter().map(|(name, delta)| (name.to_string(), *delta)).collect();
        Change::Shared(SharedChange::AddToSemaphores { scope: Scope::App(app), deltas, auto_create: false })
    };
    s.change(create_semaphore(app, "x", 5));
    s.change(create_semaphore(app, "y", 5));
    assert_eq!(s.call("a", add(&[("x", 1), ("z", 1)])).unwrap_err().kind, RefusalKind::NotFound);
    for _ in 0..2 {
        assert_eq!(
            s.call("a", add(&[("x", -1), ("y", 2)])),
            Ok(Reply::Numbers(vec![("x".into(), 4), ("y".into(), 7)]))
        );
        s.fail("a");
    }
    assert_eq!((s.semaphore(app, "x"), s.semaphore(app, "y")), (4, 7));
}

#[test]
fn a_retry_does_not_purge_a_queue_again() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("work: {parameters: {retry_rules: ['1:1']}}", "a");
    let push =
        |value: &str| Change::Shared(SharedChange::Push { queue: "q".into(), value: value.into(), priority: 0.0 });
    let purge = Change::Shared(SharedChange::Purge { queue: "q".into() });
    s.change(push("old"));
    s.call("a", purge.clone()).unwrap();
    s.change(push("new"));
    s.fail("a");
    s.call("a", purge).unwrap();
    assert_eq!(
        s.query(Query::Shared(SharedQuery::Peek { queue: "q".into(), count: 9 })),
        Reply::Names(vec!["new".into()])
    );
}
