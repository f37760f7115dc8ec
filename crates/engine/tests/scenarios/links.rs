//! Tasks that go to an app on another server.

use crate::harness::*;
use scalebox_engine::Input;

/// Each scenario has one app.
const APP: AppId = AppId(1);

fn receiver() -> Scenario {
    let mut s = Scenario::new(&["h0"]);
    s.submit("work: {}", "");
    s
}

fn sender() -> Scenario {
    let mut s = receiver();
    s.change(Change::Remote(RemoteChange::AddServer { name: "far".into(), token: "secret".into() }));
    s.change(Change::Remote(RemoteChange::Link { app: APP, server: "far".into(), to: RemoteApp::Id(APP), stream: 7 }));
    s
}

fn post(sender: &mut Scenario, list: &str) {
    sender.add_tasks(APP, tasks_with(list, REMOTE_CLUSTER, "far"));
}

/// Hands the sender's next delivery to the receiver, and gives the answer for the sender.
fn carry(sender: &mut Scenario, receiver: &mut Scenario) -> Input {
    let delivery = sender.deliveries.remove(0);
    let last = delivery.first + delivery.tasks.len() as u64 - 1;
    let answer = receiver.ask(Role::Remote, Request::Change(Change::Remote(RemoteChange::Deliver(delivery))));
    Input::Delivered { app: APP, server: "far".into(), last, answer: FromReply::from_answer(answer) }
}

fn deliver(sender: &mut Scenario, receiver: &mut Scenario) {
    let answer = carry(sender, receiver);
    sender.input(answer);
}

#[test]
fn tasks_arrive_in_order_and_the_sender_settles_only_then() {
    let (mut near, mut far) = (sender(), receiver());
    post(&mut near, "b a a");
    post(&mut near, "c");
    deliver(&mut near, &mut far);
    assert!(!near.progress(APP).settled);
    deliver(&mut near, &mut far);
    assert!(near.progress(APP).settled);
    far.run_to_rest();
    assert_eq!(far.started(), "b a a c");
}

#[test]
fn a_delivery_whose_answer_was_lost_adds_nothing_the_second_time() {
    let (mut near, mut far) = (sender(), receiver());
    let mut overwrite = tasks_with("a", REMOTE_CLUSTER, "far");
    overwrite[0].headers.insert("conflict_action".into(), "OVERWRITE".into());
    near.add_tasks(APP, overwrite);
    carry(&mut near, &mut far);
    far.finish("a");
    far.restart();
    near.restart();
    deliver(&mut near, &mut far);
    assert_eq!(far.started(), "a");
    assert!(near.progress(APP).settled);
}

#[test]
fn tasks_wait_in_the_outbox_while_the_receiver_refuses_them_all() {
    let (mut near, mut far) = (sender(), receiver());
    far.set_status(APP, AppStatus::Finished);
    post(&mut near, "a");
    deliver(&mut near, &mut far);
    let error = Some("its app 1 is FINISHED and takes no tasks".into());
    assert_eq!(near.waits(APP), [Wait::Outbox { cluster: "far".into(), error }]);
    far.set_status(APP, AppStatus::Running);
    near.advance(SECOND);
    deliver(&mut near, &mut far);
    assert_eq!(far.running(), "a@h0");
}

#[test]
fn one_bad_task_holds_up_no_other_and_is_a_problem_of_the_sender() {
    let (mut near, mut far) = (sender(), receiver());
    post(&mut near, "a missing:b c");
    deliver(&mut near, &mut far);
    far.run_to_rest();
    assert_eq!(far.started(), "a c");
    let problems = near.progress(APP).problems;
    assert!(matches!(&problems[..], [problem] if problem.contains("first `b`")), "{problems:?}");
}

#[test]
fn a_restored_senders_new_tasks_are_not_taken_for_repeats() {
    let (mut near, mut far) = (sender(), receiver());
    post(&mut near, "a");
    deliver(&mut near, &mut far);
    near.advance(SECOND);
    near.restore(sender());
    post(&mut near, "b");
    deliver(&mut near, &mut far);
    far.run_to_rest();
    assert_eq!(far.started(), "a b");
}
