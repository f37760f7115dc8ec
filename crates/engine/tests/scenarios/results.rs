//! What a client needs that waits for each task: results as they come, withdrawing tasks, and blobs.

use crate::harness::*;

fn read(s: &mut Scenario, app: AppId, cursor: ResultCursor) -> (Call, Option<Answer>) {
    let call = s.new_call(Request::Read(Read::Results { app, cursor }));
    let answer = s.try_send(&call);
    (call, answer)
}

fn page(answer: Option<Answer>) -> ResultPage {
    ResultPage::from_answer(answer.expect("the read is answered")).unwrap()
}

#[test]
fn a_read_of_results_waits_for_an_end_and_gives_only_last_attempts() {
    let mut s = Scenario::new(&["h0 cpu=1"]);
    let app = s.submit("work: {parameters: {retry_rules: ['1:1']}}", "a b");
    let start = page(read(&mut s, app, ResultCursor::default()).1);
    let (waiting, answer) = read(&mut s, app, start.next);
    assert_eq!((start.results, answer), (Vec::new(), None));
    s.fail("a");
    assert_eq!(s.late_answer(&waiting), None);
    s.end("a", |report| report.measured.details_mut().result = Some("7".into()));
    let first = page(s.late_answer(&waiting));
    assert_eq!(Vec::from_iter(first.results.iter().map(|ended| ended.result.as_deref())), [Some("7")]);

    s.finish("b");
    s.restart();
    let second = page(read(&mut s, app, first.next).1);
    assert_eq!(Vec::from_iter(second.results.iter().map(|ended| ended.task)), [s.task("b").id]);
    let (waiting, _) = read(&mut s, app, second.next);
    s.change(Change::DeleteApp { app });
    assert_eq!(s.late_answer(&waiting).unwrap().unwrap_err().kind, RefusalKind::NotFound);
}

#[test]
fn only_tasks_that_no_slot_has_or_is_starting_for_are_withdrawn() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    let app = s.submit("work: {}", "runs");
    s.delay_slots("h0");
    s.add(app, "awaited waits");
    let tasks = ["runs", "awaited", "waits"].map(|body| s.task(body).id);
    let reply = s.change(Change::WithdrawTasks { app, tasks: [&tasks[..], &[TaskId(99)]].concat() });
    assert_eq!(reply, Reply::TaskIds(vec![tasks[2]]));
    assert_eq!([s.status("runs"), s.status("waits")], [TaskStatus::Running, TaskStatus::Cancelled]);
}

#[test]
fn a_task_that_a_slot_holds_ahead_is_asked_back_and_can_then_be_withdrawn() {
    let mut s = Scenario::new(&["h0"]);
    s.run_time = MILLISECOND;
    let app = s.submit("work: {slots: [h0]}", "a b c d");
    s.finish("a");
    assert_eq!(s.prefetched(), "c@h0 d@h0");
    let tasks = vec![s.task("c").id];
    assert_eq!(s.change(Change::WithdrawTasks { app, tasks: tasks.clone() }), Reply::TaskIds(Vec::new()));
    assert_eq!(s.change(Change::WithdrawTasks { app, tasks: tasks.clone() }), Reply::TaskIds(tasks));
    s.run_to_rest();
    assert_eq!(s.counts(app), "3 succeeded, 1 cancelled");
}

#[test]
fn an_apps_blobs_go_with_it_and_no_other_apps_task_reaches_them_or_its_results() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    let spec = Box::new(AppSpec { blobs: Some(BlobDirId(7)), ..*Scenario::spec("", "work: {}") });
    let Reply::Created { app, .. } = s.change(Change::CreateApp { spec, tasks: Vec::new(), input: None }) else {
        panic!("no app")
    };
    s.submit("other: {}", "stranger");
    let blob = BlobRequest::ReadBlob { app, name: "a".into(), offset: 0 };
    for request in [Request::Blob(blob), Request::Read(Read::Results { app, cursor: ResultCursor::default() })] {
        assert_eq!(s.ask_from("stranger", request).unwrap_err().kind, RefusalKind::Denied);
    }
    s.change(Change::DeleteApp { app });
    assert!(matches!(s.cleaned("h0"), [Cleanup::Paths(paths)] if paths[0].0.ends_with(b"blobs/7")));
}
