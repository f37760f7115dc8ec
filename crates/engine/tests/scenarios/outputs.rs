//! Declared outputs: one attempt at a time has a path, and the records say who made what is there.

use crate::harness::*;

const MAKE: &str = "make: {outputs: ['out/{/}'], slots: ['.*']}";

fn claim(s: &Scenario, body: &str) -> OutputClaim {
    *s.assignment(body).claim.unwrap()
}

fn make(s: &mut Scenario, body: &str) {
    s.end(body, |report| report.outputs = OutputFate::Made(Some("record".into())));
}

fn awaits_output(s: &mut Scenario, app: AppId) -> bool {
    matches!(s.waits(app)[..], [Wait::OutputHeld { .. }]) && s.explain(app).stalled.is_empty()
}

#[test]
fn a_success_is_offered_to_a_later_app_until_the_cache_is_cleared() {
    let mut s = Scenario::new(&["h0"]);
    let first = s.submit(MAKE, "1/a");
    assert_eq!(claim(&s, "1/a").origins, [Origin::Unknown]);
    make(&mut s, "1/a");
    s.change(Change::DeleteApp { app: first });
    s.restart();
    s.submit(MAKE, "2/a");
    assert_eq!((claim(&s, "2/a").origins, claim(&s, "2/a").last_success), (vec![Origin::Task], Some("record".into())));
    s.end("2/a", |report| (report.outcome, report.outputs) = (Outcome::of(Cause::Cached), OutputFate::Untouched));
    assert_eq!(s.status("2/a"), TaskStatus::Succeeded);
    s.change(Change::ClearCache { dir: "/".into(), after: String::new() });
    s.submit(MAKE, "3/a");
    assert_eq!((claim(&s, "3/a").origins, claim(&s, "3/a").last_success), (vec![Origin::Task], None));
}

#[test]
fn a_task_waits_for_the_attempt_that_has_its_output_and_others_pass_it() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    s.submit(MAKE, "1/a");
    let second = s.submit(MAKE, "2/a 2/b");
    assert_eq!(s.running(), "1/a@h0 2/b@h0");
    s.finish("2/b");
    s.restart();
    assert!(awaits_output(&mut s, second));
    make(&mut s, "1/a");
    assert!(claim(&s, "2/a").last_success.is_some());
}

#[test]
fn a_directory_and_what_lies_in_it_are_held_together_and_a_reader_waits_too() {
    let mut s = Scenario::new(&["h0 cpu=4"]);
    s.submit(MAKE, "1/a");
    let above = s.submit("m: {outputs: [out], slots: [h0]}", "above");
    let reader = s.submit("m: {inputs: [out/a], slots: [h0]}", "reader");
    assert!(awaits_output(&mut s, above) && awaits_output(&mut s, reader));
    make(&mut s, "1/a");
    assert!(claim(&s, "above").inner[0].ends_with("/out/a"));
}

#[test]
fn an_attempt_of_a_deleted_app_keeps_its_path_until_it_has_ended() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    let first = s.submit(MAKE, "1/a");
    s.change(Change::DeleteApp { app: first });
    let second = s.submit(MAKE, "2/a");
    s.restart();
    assert!(awaits_output(&mut s, second));
    s.obey_stop("1/a");
    assert_eq!(s.running(), "2/a@h0");
}

#[test]
fn after_a_loss_a_file_is_a_tasks_only_if_it_is_newer_than_the_first_attempt() {
    let mut s = Scenario::new(&["h0 cpu=0", "n1", "n2"]);
    s.submit("make: {outputs: [out], slots: ['^n']}", "a");
    s.lose("n1");
    let [Origin::TaskSince(since)] = claim(&s, "a@n2").origins[..] else { panic!() };
    s.advance(SECOND);
    s.kill_slot("make@n2");
    assert_eq!(claim(&s, "a@n2").origins, [Origin::TaskSince(since)]);
}

#[test]
fn an_attempt_that_made_nothing_leaves_no_record() {
    for fate in [OutputFate::Untouched, OutputFate::Removed] {
        let mut s = Scenario::new(&["h0"]);
        s.submit("make: {outputs: [out], parameters: {retry_rules: ['1:1']}}", "a");
        s.end("a", |report| (report.outcome, report.outputs) = (Outcome::exit(1), fate));
        assert_eq!(claim(&s, "a").origins, [Origin::Unknown]);
    }
}

#[test]
fn a_success_that_the_engine_refuses_is_not_offered_again() {
    let mut s = Scenario::new(&["h0"]);
    s.submit(MAKE, "1/a");
    s.end("1/a", |report| {
        (report.emits, report.outputs) = (tasks("nowhere:x"), OutputFate::Made(Some("record".into())))
    });
    s.submit(MAKE, "2/a");
    assert_eq!((claim(&s, "2/a").origins, claim(&s, "2/a").last_success), (vec![Origin::Task], None));
}

#[test]
fn two_tasks_of_an_app_cannot_share_an_output() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("make: {outputs: ['{}'], slots: [h0]}", "d/a ./d/a d d/a/inner");
    make(&mut s, "d/a");
    for body in ["./d/a", "d", "d/a/inner"] {
        assert!(claim(&s, body).refusal.unwrap().contains("task 1 has `d/a`"));
        s.end(body, |report| report.outcome = Outcome::of(Cause::CouldNotStart));
    }
}
