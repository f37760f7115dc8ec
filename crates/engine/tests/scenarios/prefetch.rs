//! Tasks that a slot holds ahead, and taking them back.

use crate::harness::*;

/// Task `a` has shown that tasks are short, so `h0` runs `b` and holds `c` and `d`.
fn slot_with_tasks_ahead() -> (Scenario, AppId) {
    let mut s = Scenario::new(&["h0"]);
    s.run_time = MILLISECOND;
    let app = s.submit("work: {slots: [h0:1, n1:1]}", "a b c d");
    assert_eq!(s.prefetched(), "");
    s.finish("a");
    assert_eq!((s.running(), s.prefetched()), ("b@h0".into(), "c@h0 d@h0".into()));
    (s, app)
}

#[test]
fn long_tasks_are_not_prefetched() {
    let mut s = Scenario::new(&["h0"]);
    s.run_time = SECOND;
    let app = s.submit("work: {}", "a b c");
    s.finish("a");
    assert_eq!(s.counts(app), "1 succeeded, 1 running, 1 ready");
}

#[test]
fn an_idle_slot_takes_over_what_a_busy_one_holds() {
    let (mut s, _) = slot_with_tasks_ahead();
    s.join("n1");
    assert_eq!(s.running(), "b@h0 c@n1");
    s.finish("c");
    assert_eq!(s.running(), "b@h0 d@n1");
    assert_eq!(s.history("c"), "ok@n1");
}

#[test]
fn a_recalled_task_moves_only_once_its_host_has_returned_it() {
    let (mut s, _) = slot_with_tasks_ahead();
    s.go_silent("h0");
    s.join("n1");
    assert_eq!(s.running(), "b@h0");
    s.reconnect("h0");
    assert_eq!(s.running(), "b@h0 c@n1");
}

#[test]
fn a_pause_takes_back_prefetched_tasks() {
    let (mut s, app) = slot_with_tasks_ahead();
    s.set_status(app, AppStatus::Paused);
    s.finish("b");
    assert_eq!(s.counts(app), "2 succeeded, 2 ready");
}

#[test]
fn a_modules_first_tagged_task_overtakes_prefetched_ones() {
    let (mut s, app) = slot_with_tasks_ahead();
    s.add_tasks(app, tasks_with("tagged", "sort_tag", "1"));
    s.run_to_rest();
    assert_eq!(s.started(), "a b tagged c d");
}

#[test]
fn a_dead_slot_costs_only_its_running_task_an_attempt() {
    let (mut s, _) = slot_with_tasks_ahead();
    s.kill_slot("work@h0");
    s.run_to_rest();
    assert_eq!(s.history("b"), "lost@h0 ok@h0");
    assert_eq!(s.history("c"), "ok@h0");
}

#[test]
fn nothing_is_prefetched_where_each_start_must_be_checked() {
    for setting in ["rerun: never", "task_min_seconds: 1", "slot_max_tasks: 9"] {
        let mut s = Scenario::new(&["h0"]);
        s.run_time = MILLISECOND;
        let app = s.submit(&format!("work: {{parameters: {{{setting}}}}}"), "a b c");
        s.finish("a");
        assert_eq!(s.counts(app), "1 succeeded, 1 running, 1 ready", "{setting}");
    }
}

#[test]
fn a_slot_holds_nothing_behind_its_last_task_and_then_starts_afresh() {
    for (options, ahead, starts) in [("", "c@h0", 2), ("always_running: yes", "c@h0 d@h0", 1)] {
        let mut s = Scenario::new(&["h0"]);
        s.run_time = MILLISECOND;
        let app = s.submit(&format!("work: {{slots: [h0], parameters: {{{options}}}}}"), "a b");
        s.add_tasks(app, [tasks_with("c", "slot_last_task", "yes"), tasks("d")].concat());
        s.finish("a");
        assert_eq!(s.prefetched(), ahead, "{options}");
        s.finish("b");
        s.finish("c");
        assert_eq!((s.running(), s.slots_started().split(' ').count()), ("d@h0".into(), starts), "{options}");
    }
}

fn numbers(count: usize) -> String {
    Vec::from_iter((1..=count).map(|number| number.to_string())).join(" ")
}

/// Task 1 has succeeded, so the only slot runs task 2 and holds as many of the others as it may.
fn slot_with_backlog(parameters: &str, tasks: usize) -> (Scenario, AppId) {
    let mut s = Scenario::new(&["h0"]);
    s.run_time = MILLISECOND;
    let app = s.submit(&format!("work: {{slots: [h0:1], parameters: {{{parameters}}}}}"), &numbers(tasks));
    s.finish("1");
    (s, app)
}

#[test]
fn a_slot_keeps_its_tasks_through_scattered_failures() {
    let (mut s, app) = slot_with_backlog("", 9);
    // Nothing that the slot gave back could be handed out again.
    s.go_silent("h0");
    ["2", "3"].into_iter().for_each(|body| s.fail(body));
    s.finish("4");
    ["5", "6"].into_iter().for_each(|body| s.fail(body));
    assert_eq!((s.running(), s.prefetched()), ("7@h0".into(), "8@h0 9@h0".into()));
    s.reconnect("h0");
    s.run_to_rest();
    assert_eq!(s.counts(app), "5 succeeded, 4 failed");
}

#[test]
fn a_slot_stops_by_itself_at_the_third_failure_in_a_row_and_takes_nothing_until_the_server_knows() {
    let (mut s, app) = slot_with_backlog("", 9);
    s.go_silent("h0");
    ["2", "3", "4"].into_iter().for_each(|body| s.fail(body));
    assert_eq!((s.running(), s.prefetched()), ("".into(), "".into()));
    s.add(app, "x@h0");
    assert_eq!((s.status("x"), s.running()), (TaskStatus::Queued, "".into()));
    s.reconnect("h0");
    assert_eq!(s.running(), "5@h0");
}

#[test]
fn a_slot_stops_by_itself_at_a_failure_that_is_no_exit_code() {
    let (mut s, _) = slot_with_backlog("", 9);
    s.go_silent("h0");
    s.end("2", |report| report.outcome = Outcome::of(Cause::CouldNotStart));
    assert_eq!(s.running(), "");
}

#[test]
fn a_slot_that_the_server_cannot_hear_stops_short_of_max_failures() {
    for (most, failures) in [(1, 1), (2, 1), (9, 5)] {
        let (mut s, _) = slot_with_backlog(&format!("max_failures: {most}"), 30);
        s.go_silent("h0");
        for pair in 1..=failures {
            s.fail(&(2 * pair).to_string());
            if pair < failures {
                s.finish(&(2 * pair + 1).to_string());
            }
        }
        assert_eq!(s.running(), "", "max_failures: {most}");
    }
}

#[test]
fn max_failures_is_exact_with_tasks_ahead() {
    let (mut s, app) = slot_with_backlog("max_failures: 20", 200);
    s.run_with(|s, body, _| if body.ends_with(['0', '5']) { s.fail(body) } else { s.finish(body) });
    assert_eq!(s.counts(app), "80 succeeded, 20 failed, 100 ready");
}

#[test]
fn a_slot_that_keeps_failing_holds_ever_less_and_successes_restore_it() {
    let (mut s, _) = slot_with_backlog("", 200);
    let ahead = |s: &Scenario| s.prefetched().split_whitespace().count();
    assert_eq!(ahead(&s), 40);
    (2..=4).for_each(|body| s.fail(&body.to_string()));
    assert_eq!(ahead(&s), 19);
    (5..=9).for_each(|body| s.fail(&body.to_string()));
    assert_eq!(ahead(&s), 0);
    (10..=60).for_each(|body| s.finish(&body.to_string()));
    assert!(ahead(&s) >= 30, "{} ahead", ahead(&s));
}

#[test]
fn a_bad_host_with_tasks_ahead_fails_three_and_costs_none() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.run_time = MILLISECOND;
    let app = s.submit("work: {slots: [h0:1, n1:1]}", &numbers(100));
    let mut failures = 0;
    s.run_with(|s, body, host| {
        failures += usize::from(host == "n1");
        if host == "n1" { s.fail(body) } else { s.finish(body) }
    });
    assert_eq!((failures, s.counts(app)), (3, "100 succeeded".into()));
}

#[test]
fn retries_of_bad_tasks_do_not_come_in_a_row_and_put_good_slots_in_quarantine() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    s.run_time = MILLISECOND / 4;
    let app = s.submit("work: {slots: [h0:2], parameters: {retry_rules: ['1:1']}}", &numbers(700));
    let is_bad = |body: &str| body.ends_with('0') && body.parse::<u32>().unwrap() <= 200;
    s.run_with(|s, body, _| if is_bad(body) { s.fail(body) } else { s.finish(body) });
    assert_eq!((s.counts(app), s.events("quarantine")), ("680 succeeded, 20 failed".into(), vec![]));
}

#[test]
fn a_slot_that_a_shortage_stopped_starts_again_for_what_a_busy_one_holds() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.run_time = MILLISECOND;
    let app = s.submit("work: {slots: [h0:1, n1:1]}", "");
    s.end_slot("work@n1", SlotEnd::Shortage("Resource temporarily unavailable".into()));
    s.add(app, "a b c");
    s.finish("a");
    assert_eq!(s.prefetched(), "c@h0");
    s.advance(SECOND);
    assert_eq!(s.running(), "b@h0 c@n1");
}

#[test]
fn explain_counts_the_tasks_that_wait_in_a_slot() {
    let mut s = Scenario::new(&["h0"]);
    s.run_time = MILLISECOND;
    let app = s.submit("work: {slots: [h0:1]}", "a b c d");
    s.finish("a");
    assert_eq!(s.prefetched(), "c@h0 d@h0");
    let waiting: Vec<_> = s.explain(app).waiting.into_iter().map(|entry| (entry.tasks, entry.reason)).collect();
    assert_eq!(waiting, [(2, Wait::SlotsBusy)]);
}

#[test]
fn tasks_behind_a_long_run_take_the_room_of_another_apps_idle_slot() {
    let mut s = Scenario::new(&["h0 gpu=1", "n1 gpu=1"]);
    s.run_time = MILLISECOND;
    s.submit("rival: {parameters: {slot_req: {gpu: 1}}}", "r@n1");
    s.submit("work: {parameters: {slot_req: {gpu: 1}}}", "a b c");
    s.advance(MILLISECOND);
    s.finish("a");
    s.finish("r");
    assert_eq!((s.running(), s.prefetched()), ("b@h0".into(), "c@h0".into()));
    s.advance(2 * SECOND);
    assert_eq!(s.running(), "b@h0 c@n1");
}

#[test]
fn explain_names_the_failed_slot_that_tasks_behind_a_long_run_could_use() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.run_time = MILLISECOND;
    let app = s.submit("work: {slots: [h0:1, n1:1]}", "");
    s.end_slot("work@n1", SlotEnd::Failed("setup.sh exited 1".into()));
    s.add(app, "a b c");
    s.finish("a");
    assert_eq!(s.prefetched(), "c@h0");
    s.advance(2 * SECOND);
    assert!(s.waits(app).contains(&Wait::SlotError { reason: "setup.sh exited 1".into() }));
}

#[test]
fn a_batch_stays_behind_a_long_run_while_there_is_no_other_place() {
    let mut s = Scenario::new(&["h0"]);
    s.submit("work: {parameters: {task_batch_size: 3}}", "a b c");
    s.advance(5 * SECOND);
    assert_eq!(s.prefetched(), "b@h0 c@h0");
}

/// Three apps of one command on one CPU. The first has shown that its tasks are quick, and the second has just got the CPU.
fn apps_that_take_turns() -> Scenario {
    let mut s = Scenario::new(&["h0 cpu=1"]);
    ["a", "b1 b2 b3", "c1"].into_iter().for_each(|list| _ = s.submit("work: {}", list));
    s.run_time = MILLISECOND;
    s.delay_slots("h0");
    s.finish("a");
    s
}

#[test]
fn where_apps_take_turns_a_new_slot_of_a_quick_command_has_its_tasks_before_it_is_up() {
    let mut s = apps_that_take_turns();
    assert_eq!(["b1", "b2", "b3"].map(|body| s.status(body)), [TaskStatus::Queued; 3]);
}

#[test]
fn tasks_that_were_expected_to_be_quick_and_are_not_spread_over_further_slots() {
    let mut s = apps_that_take_turns();
    s.bring_up("work@h0");
    s.join("n1 cpu=4");
    assert_eq!(s.running(), "b1@h0 c1@n1");
    s.advance(101 * MILLISECOND);
    assert_eq!(s.running(), "b1@h0 b2@n1 b3@n1 c1@n1");
}
