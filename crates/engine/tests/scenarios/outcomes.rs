//! An app's outcome, and the `on_end` that runs each time the app comes to rest.

use crate::harness::*;
use scalebox_engine::{Input, SPECS, Store};

const ON_END: &str = "on_end: notify";

fn outcome(s: &mut Scenario, app: AppId) -> AppOutcome {
    s.listed(app).unwrap().outcome
}

#[test]
fn the_outcome_follows_the_work_and_the_status_stays() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "a b");
    assert_eq!(outcome(&mut s, app), AppOutcome::Running);
    s.set_status(app, AppStatus::Paused);
    s.fail("a");
    assert_eq!(outcome(&mut s, app), AppOutcome::Stalled);
    s.set_status(app, AppStatus::Running);
    s.finish("b");
    assert_eq!(outcome(&mut s, app), AppOutcome::Failed);
    s.retry("a");
    s.finish("a");
    let view = s.listed(app).unwrap();
    assert_eq!((view.status, view.outcome), (AppStatus::Running, AppOutcome::Succeeded));
}

#[test]
fn a_stage_that_fits_nowhere_is_known_to_be_stuck_before_it_gets_a_task() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("first: {}\n  second: {arguments: {slot_req: {gpu: 1}}}", "a");
    assert_eq!(s.explain(app).stuck_modules, ["second"]);
    s.join("n1 gpu=1");
    assert_eq!(s.explain(app).stuck_modules, [""; 0]);
}

#[test]
fn on_end_runs_once_for_each_rest_and_not_again_after_a_restart() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit_with(ON_END, "work: {}", "");
    s.advance(5 * SECOND);
    s.add(app, "a b");
    s.finish("a");
    assert_eq!(s.ends, "");
    s.fail("b");
    assert_eq!(s.ends, "failed");
    s.restart();
    s.advance(5 * SECOND);
    s.retry("b");
    s.finish("b");
    s.add(app, "c");
    s.finish("c");
    s.set_status(app, AppStatus::Finished);
    s.advance(5 * SECOND);
    assert_eq!(s.ends, "failed succeeded succeeded");
    s.input(Input::EndCommandResult(app, Err("no mail".into())));
    assert_eq!(s.events("on_end").last().unwrap(), "on_end has failed: no mail");
}

#[test]
fn on_end_tells_of_a_failure_once_though_the_outcome_changes_with_no_further_work() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit_with(ON_END, "work: {}", "a");
    s.fail("a");
    s.cancel("a");
    s.advance(5 * SECOND);
    assert_eq!(outcome(&mut s, app), AppOutcome::Succeeded);
    for state in [InputState::Open, InputState::Broken("cut off".into())] {
        s.change(Change::SetInput { app, input: InputId(1), state });
    }
    s.advance(5 * SECOND);
    assert_eq!((outcome(&mut s, app), s.ends.as_str()), (AppOutcome::Failed, "failed"));
}

#[test]
fn on_end_hears_of_a_stall_but_not_of_a_retry_delay_or_an_open_input() {
    let mut s = Scenario::new(&["h0"]);
    let spec = Scenario::spec(ON_END, "work: {arguments: {retry_rules: \"['1:1']\", retry_delay_seconds: 8}}");
    let Reply::Created { app, .. } = s.change(Change::CreateApp { spec, tasks: tasks("a"), input: Some(InputId(1)) })
    else {
        panic!("no app")
    };
    s.fail("a");
    s.advance(20 * SECOND);
    s.finish("a");
    s.advance(10 * SECOND);
    assert_eq!(s.ends, "");
    s.change(Change::SetInput { app, input: InputId(1), state: InputState::Closed });
    assert_eq!(s.ends, "succeeded");

    s.ends.clear();
    s.submit_with(ON_END, "work: {arguments: {slot_req: {gpu: 1}}}", "b");
    s.advance(30 * SECOND);
    assert_eq!(s.ends, "stalled");
    s.join("n1 gpu=1");
    s.finish("b");
    assert_eq!(s.ends, "stalled succeeded");
}

#[test]
fn a_cancelled_app_keeps_its_variables_until_on_end_has_them() {
    let mut s = Scenario::new(&["h0"]);
    s.config.apps_kept_in_memory = 0;
    s.restart();
    let mut spec = Scenario::spec(ON_END, "work: {}");
    spec.submitter.environment = vec![("TOKEN".into(), "s3cret".into())];
    let Reply::Created { app, .. } = s.change(Change::CreateApp { spec, tasks: tasks("a"), input: None }) else {
        panic!("no app")
    };
    let has_secret = |s: &Scenario| s.store.writer().document(SPECS, "1").unwrap().unwrap().contains("s3cret");
    s.set_status(app, AppStatus::Cancelled);
    assert!(has_secret(&s) && s.ends.is_empty());
    s.obey_stop("a");
    s.advance(3 * SECOND);
    assert_eq!((has_secret(&s), s.ends.as_str()), (false, "failed"));
}
