//! What a failure costs a task and its module.

use crate::harness::*;

#[test]
fn a_failure_with_no_rule_is_final_until_a_person_retries_it() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "a");
    s.fail("a");
    s.run_to_rest();
    assert_eq!(s.counts(app), "1 failed");
    s.retry("a");
    assert_eq!(s.assignment("a").number, 2);
}

#[test]
fn each_exit_code_has_its_own_retries() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("work: {parameters: {retry_rules: ['7:2', '*:1']}}", "a");
    for code in [7, 1, 7, 2] {
        s.end("a", |report| report.outcome = Outcome::exit(code));
    }
    assert_eq!(s.history("a"), "exit7@h0 exit1@h0 exit7@h0 exit2@h0");
    assert_eq!(s.status("a"), TaskStatus::Failed);
}

#[test]
fn the_retry_delay_doubles_and_gains_at_most_a_quarter() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("work: {parameters: {retry_rules: ['1:2'], retry_delay_seconds: 4}}", "a");
    for delay in [4 * SECOND, 8 * SECOND] {
        s.fail("a");
        s.advance(delay - 1);
        assert_eq!(s.running(), "");
        s.advance(delay / 4 + 1);
        assert_eq!(s.running(), "a@h0");
    }
}

#[test]
fn a_retry_delay_goes_on_across_a_restart() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("work: {parameters: {retry_rules: ['1:1'], retry_delay_seconds: 8}}", "a");
    s.fail("a");
    s.advance(5 * SECOND);
    s.restart();
    s.advance(2 * SECOND);
    assert_eq!(s.running(), "");
    s.advance(3 * SECOND);
    assert_eq!(s.running(), "a@h0");
}

#[test]
fn each_delayed_retry_comes_at_its_own_time_even_behind_one_of_a_deleted_app() {
    let mut s = Scenario::new(&["h0 cpu=3"]);
    let apps = [("a", 2), ("b", 4), ("c", 8)].map(|(body, seconds)| {
        s.submit(&format!("work: {{parameters: {{retry_rules: ['1:1'], retry_delay_seconds: {seconds}}}}}"), body)
    });
    ["a", "b", "c"].into_iter().for_each(|body| s.fail(body));
    s.change(Change::DeleteApp { app: apps[0] });
    for running in ["", "b@h0", "b@h0 c@h0"] {
        s.advance(3_500 * MILLISECOND);
        assert_eq!(s.running(), running);
    }
}

#[test]
fn a_retry_goes_to_another_host() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit("work: {parameters: {retry_rules: ['1:2']}}", "a");
    s.run_with(|s, body, _| s.fail(body));
    assert_eq!(s.history("a"), "exit1@h0 exit1@n1 exit1@h0");
}

#[test]
fn a_retry_that_must_leave_its_host_does_not_count_on_a_slot_that_starts_there() {
    let mut s = Scenario::new(&["h0 cpu=2 disk=fast", "n1"]);
    let app = s.submit("work: {parameters: {retry_rules: ['1:1'], prefer: {disk: fast}}}", "a");
    s.delay_slots("h0");
    s.add(app, "b");
    assert_eq!(s.slots(), "work@h0 work@h0");
    s.fail("a");
    s.bring_up("work@h0");
    assert_eq!(s.running(), "a@n1 b@h0");
}

#[test]
fn a_retry_waits_only_a_moment_for_a_host_that_the_progress_gap_holds() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit("work: {slots: [h0:1, n1:1], parameters: {node_progress_gap: 2, retry_rules: ['1:1']}}", "a b c d");
    ["a", "c", "d"].into_iter().for_each(|body| s.finish(body));
    s.fail("b");
    s.advance(2 * SECOND);
    assert_eq!(s.running(), "b@n1");
}

#[test]
fn a_retry_prefers_a_busy_host_to_its_own_idle_one_only_for_a_moment_and_explain_says_so() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit("work: {parameters: {retry_rules: ['1:1']}}", "long flaky");
    s.fail("flaky");
    assert_eq!(s.running(), "long@h0");
    assert!(s.waits(app).contains(&Wait::Elsewhere { place: "host n1".into(), seconds: 2.0 }));
    s.advance(2 * SECOND);
    assert_eq!(s.running(), "flaky@n1 long@h0");
}

#[test]
fn max_failures_pauses_the_module_and_a_resume_forgives_them() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {parameters: {max_failures: 2}}", "a b c d");
    s.fail("a");
    s.fail("b");
    assert_eq!(s.waits(app), [Wait::MaxFailures { failed: 2 }]);
    assert!(s.progress(app).settled);
    s.set_status(app, AppStatus::Running);
    s.fail("c");
    assert_eq!(s.running(), "d@h0");
}

#[test]
fn a_percentage_of_failures_counts_the_tasks_that_earlier_stages_still_hold() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("{first: {sink_modules: [last]}, last: {parameters: {max_failures: 50%}}}", "a b c d");
    s.finish_and_emit("a", "a2");
    s.fail("a2");
    assert_eq!(s.events("max_failures"), [""; 0]);
    s.finish_and_emit("b", "b2");
    s.fail("b2");
    s.finish_and_emit("c", "c2");
    assert_eq!(s.waits(app), [Wait::MaxFailures { failed: 2 }]);
}

#[test]
fn a_task_that_ran_out_of_memory_runs_again_with_more_as_far_as_its_host_has() {
    let mut s = Scenario::new(&["h0 mem_gb=3"]);
    s.submit("work: {parameters: {slot_req: {mem_gb: 1}, oom_growth: 2}}", "a");
    s.run_with(|s, body, _| s.end(body, |report| report.outcome = Outcome::of(Cause::OutOfMemory)));
    let grown = ["1 mem_gb, and now asks for 2", "2 mem_gb, and now asks for 3"];
    assert_eq!(s.events("oom_growth"), grown.map(|text| format!("task 1 of module work ran out of its {text}")));
    assert_eq!((s.task("a").attempts, s.status("a")), (3, TaskStatus::Failed));
}

#[test]
fn an_interrupted_task_runs_again_with_no_retry_rule() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit("work: {}", "a");
    s.change(Change::InterruptApp { app });
    s.obey_stop("a");
    assert_eq!(s.counts(app), "1 ready");
    s.set_status(app, AppStatus::Running);
    s.finish("a");
    assert_eq!(s.history("a"), "interrupted@h0 ok@h0");
}
