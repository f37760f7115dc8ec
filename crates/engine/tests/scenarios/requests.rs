//! Tasks of one module that differ in what they ask for.

use crate::harness::*;

fn many(prefix: &str, count: usize, request: &str) -> String {
    (0..count).map(|number| format!("{prefix}{number}{request} ")).collect()
}

#[test]
fn a_header_replaces_one_amount_of_the_module_and_keeps_the_others() {
    let mut s = Scenario::new(&["h0 cpu=8 mem_gb=16 gpu=2"]);
    s.submit_asking("work: {parameters: {slot_req: {mem_gb: 2}}}", "a b/cpu=4/gpu=1 c/mem_gb=8/task_max_seconds=1.5");
    let amounts = |body| s.grant(body).resources.iter().map(|(name, it)| format!("{name}={it} ")).collect::<String>();
    assert_eq!(["a", "b", "c"].map(amounts), ["cpu=1 mem_gb=2 ", "cpu=4 gpu=1 mem_gb=2 ", "cpu=1 mem_gb=8 "]);
    assert_eq!(["a", "b"].map(|body| s.grant(body).limits_cpu), [false, true]);
    assert_eq!(["a", "c"].map(|body| s.assignment(body).max_ms), [None, Some(1_500)]);
}

#[test]
fn a_large_task_does_not_hold_up_the_small_ones_behind_it() {
    let mut s = Scenario::new(&["h0 cpu=4"]);
    let app = s.submit_asking("work: {}", "a/cpu=2 large/cpu=4 b c");
    assert_eq!(s.running(), "a@h0 b@h0 c@h0");
    assert!(s.reasons(app).contains("needs 4 cpu, has 0 free of 4"));
    s.run_to_rest();
    assert_eq!(s.counts(app), "4 succeeded");
}

#[test]
fn a_stream_of_small_tasks_does_not_starve_a_large_one_of_cpu_or_of_memory() {
    for (host, small, large) in [("h0 cpu=4", "", "/cpu=4"), ("h0 cpu=16 mem_gb=8", "/mem_gb=2", "/mem_gb=8")] {
        let mut s = Scenario::new(&[host]);
        let list = format!("{} large{large} {}", many("a", 4, small), many("b", 200, small));
        let app = s.submit_asking("work: {}", &list);
        s.run_timed(|body, _| (SECOND + body.bytes().last().unwrap() as u64 % 7 * 130 * MILLISECOND, String::new()));
        let position = s.started().split(' ').position(|body| body == "large").unwrap();
        assert!(position < 30, "{host}: {position}");
        assert_eq!(s.counts(app), "205 succeeded");
    }
}

#[test]
fn a_module_that_holds_room_for_memory_is_not_starved_by_warm_slots() {
    let mut s = Scenario::new(&["h0 cpu=16 mem_gb=8"]);
    s.submit("small: {parameters: {slot_req: {mem_gb: 2}}}", &many("a", 200, ""));
    s.submit("large: {parameters: {slot_req: {mem_gb: 8}}}", "large");
    s.run_timed(|body, _| (SECOND + body.bytes().last().unwrap() as u64 % 7 * 130 * MILLISECOND, String::new()));
    assert!(s.started().split(' ').position(|body| body == "large").unwrap() < 30, "{}", s.started());
}

#[test]
fn short_tasks_of_many_sizes_keep_a_host_busy() {
    let mut s = Scenario::new(&["h0 cpu=16"]);
    let mut random = fastrand::Rng::with_seed(1);
    let work: Vec<_> = (0..300).map(|_| (random.u64(1..=12), random.u64(100..500) * MILLISECOND)).collect();
    let list: String = work.iter().enumerate().map(|(at, (cpus, _))| format!("{at}/cpu={cpus} ")).collect();
    s.submit_asking("work: {}", &list);
    let took = s.run_timed(|body, _| (work[body.parse::<usize>().unwrap()].1, String::new()));
    let busy = work.iter().map(|(cpus, time)| cpus * time).sum::<u64>() as f64 / (16 * took) as f64;
    assert!(busy > 0.9, "{busy}");
    assert!(s.slots_started().split(' ').count() < 60, "warm slots are used again");
}

#[test]
fn small_tasks_run_beside_the_large_ones_and_are_not_used_up_before_them() {
    let mut s = Scenario::new(&["h0 cpu=16"]);
    s.submit_asking("work: {}", &format!("{} {}", many("small", 20, "/cpu=4"), many("large", 16, "/cpu=12")));
    let took = s.run_timed(|body, _| (300 * MILLISECOND + u64::from(body.as_bytes()[5]) * 100, String::new()));
    // One round of four small tasks, and then sixteen of a large one with a small one.
    assert!(took < 18 * 310 * MILLISECOND, "{took}");
}

#[test]
fn a_host_does_not_wait_for_a_small_task_that_turns_out_long() {
    let mut s = Scenario::new(&["h0 cpu=4"]);
    let app = s.submit_asking("work: {}", "a/cpu=2 long/cpu=2 b/cpu=2 large/cpu=4");
    s.advance(200 * MILLISECOND);
    s.finish("a");
    assert_eq!(s.running(), "long@h0");
    assert!(s.waits(app).contains(&Wait::HeldForOther { module: "work".into(), lent_seconds: None }));
    s.advance(500 * MILLISECOND);
    assert_eq!(s.running(), "b@h0 long@h0");
}

#[test]
fn an_idle_slot_gives_its_memory_to_a_task_of_another_size() {
    let mut s = Scenario::new(&["h0 cpu=4 mem_gb=8"]);
    s.submit_asking("work: {}", "a/mem_gb=6 b/mem_gb=7 c/mem_gb=5");
    s.run_to_rest();
    assert_eq!((s.started(), s.slots()), ("a b c".into(), "work@h0".into()));
}

#[test]
fn declared_slots_take_the_size_of_their_tasks_and_stay_as_many() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let app = s.submit_asking("work: {slots: ['h0:2']}", "a/cpu=2 b/cpu=3 c d/cpu=1");
    assert_eq!(s.running().split(' ').count(), 2);
    s.run_with(|s, body, _| {
        assert!(s.slots().split(' ').count() <= 2);
        assert_eq!(s.grant(body).resources.contains_key(CPU), body != "c");
        s.finish(body);
    });
    assert_eq!(s.counts(app), "4 succeeded");
}

#[test]
fn a_request_that_no_host_could_meet_is_reported_at_once_and_holds_nothing_up() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    let app = s.submit("work: {}", "");
    let reply = s.change(Change::AddTasks { app, tasks: asking("huge/cpu=64 odd/licence=1 a b"), direct: true });
    let Reply::Added(Added { warning: Some(warning), .. }) = reply else { panic!("{reply:?}") };
    assert!(warning.contains("`huge`") && warning.contains("needs 64 cpu, has 2 in all"), "{warning}");
    assert_eq!(s.running(), "a@h0 b@h0");
    s.run_to_rest();
    assert!(s.reasons(app).contains("never on the present hosts"));
    assert_eq!(s.explain(app).stalled, [app]);
    s.join("n1 cpu=65 licence=1");
    assert_eq!(s.running(), "huge@n1 odd@n1");
}

#[test]
fn a_bad_request_refuses_the_list_and_names_its_task() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    s.set_cpu_quota("default", 4);
    let app = s.submit("work: {}", "");
    for (list, cause) in [
        ("a b/cpu=-1", "task `b`: bad `slot_req.cpu`: `-1` is negative"),
        ("c/cpu=5", "task `c`: it asks for 5 cpu, which is above the quota of project default: 4"),
        ("d/cpu=0", "task `d`: it would claim nothing"),
    ] {
        let refusal = s
            .ask(Role::Admin, Request::Change(Change::AddTasks { app, tasks: asking(list), direct: true }))
            .unwrap_err();
        assert!(refusal.message.contains(cause), "{refusal}");
    }
    assert_eq!(s.counts(app), "");
}

#[test]
fn quota_counts_each_tasks_own_request_and_is_kept_for_a_large_one() {
    let mut s = Scenario::new(&["h0 cpu=16"]);
    s.set_cpu_quota("default", 4);
    s.submit_asking("work: {}", &format!("a/cpu=3 large/cpu=4 {}", many("b", 100, "")));
    assert_eq!(s.running(), "a@h0 b0@h0");
    s.run_timed(|body, _| (SECOND + body.bytes().last().unwrap() as u64 % 7 * 130 * MILLISECOND, String::new()));
    assert!(s.started().split(' ').position(|body| body == "large").unwrap() < 30, "{}", s.started());
}

#[test]
fn a_task_preempts_only_as_much_as_it_asks_for() {
    let mut s = Scenario::new(&["h0 cpu=4"]);
    s.submit("low: {}", "a b c d");
    s.submit_asking("high: {parameters: {priority: 10}}", "urgent/cpu=3");
    assert_eq!(s.stopping(), "b@h0 c@h0 d@h0");
    ["b", "c", "d"].into_iter().for_each(|body| s.obey_stop(body));
    assert_eq!(s.running(), "a@h0 urgent@h0");
}

#[test]
fn only_the_task_that_ran_out_of_memory_asks_for_more() {
    let mut s = Scenario::new(&["h0 mem_gb=8"]);
    s.submit("work: {parameters: {slot_req: {mem_gb: 1}, oom_growth: 2}}", "a b");
    s.end("a", |report| report.outcome = Outcome::of(Cause::OutOfMemory));
    s.restart();
    s.run_with(|s, body, _| {
        assert_eq!(s.grant(body).resources[MEMORY], Amount::whole(if body == "a" { 2 } else { 1 }));
        s.finish(body);
    });
    assert_eq!(s.history("a"), "out_of_memory@h0 ok@h0");
}

#[test]
fn requests_and_their_claims_survive_a_restart() {
    let mut s = Scenario::new(&["h0 cpu=4"]);
    s.submit_asking("work: {}", "a/cpu=3 b/cpu=2");
    s.restart();
    assert_eq!(s.running(), "a@h0");
    s.finish("a");
    assert_eq!(s.grant("b").resources[CPU], Amount::whole(2));
}

#[test]
fn a_tasks_own_time_limit_decides_whether_a_host_lasts_long_enough() {
    let mut s = Scenario::new(&["h0 cpu=4"]);
    s.give_lifetime("h0", 100);
    let app = s.submit_asking("work: {parameters: {task_max_seconds: 500}}", "long short/task_max_seconds=50");
    assert_eq!(s.running(), "short@h0");
    assert!(s.reasons(app).contains("task_max_seconds is 500"));
}

#[test]
fn nodes_are_asked_for_by_what_the_tasks_request() {
    let mut s = Scenario::with_batch("a b c d e", 5, 1_000);
    s.submit_asking("work: {cluster: hpc, run: work}", &many("t", 4, "/cpu=0.5"));
    s.advance(10 * SECOND);
    assert_eq!((s.queue(), s.running().split(' ').count()), ("1:n1@a 2:n2@b".into(), 4));
}

#[test]
fn an_idle_slot_of_another_size_does_not_hide_a_slot_in_error() {
    let mut s = Scenario::new(&["h0 cpu=2 mem_gb=8"]);
    let app = s.submit_asking("work: {parameters: {task_min_seconds: 600}}", "a/mem_gb=1");
    s.finish("a");
    s.add_tasks(app, asking("b/cpu=2/mem_gb=2 c/cpu=2/mem_gb=2 d/cpu=2/mem_gb=2"));
    s.fail("b");
    s.fail("c");
    let waits = s.waits(app);
    assert!(matches!(waits[..], [Wait::SlotError { .. }]), "{waits:?}");
}

#[test]
fn a_slot_that_autoscaling_adds_takes_a_waiting_task_of_any_size() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    s.submit_asking("work: {parameters: {autoscaling: {enabled: yes, min_slots: 1}}}", "a/cpu=2 b/cpu=3");
    assert_eq!(s.running(), "a@h0");
    s.advance(60 * SECOND);
    assert_eq!(s.running(), "a@h0 b@h0");
}

#[test]
fn a_slot_whose_check_said_no_makes_way_once_the_last_task_of_its_size_is_prefetched() {
    let mut s = Scenario::new(&["h0", "n1 cpu=2"]);
    s.run_time = MILLISECOND;
    s.fail_check("work@n1");
    // `first` stays at the front, since a module is served again anyway when its first task leaves.
    let app = s.submit_asking("work: {}", "a@h0 first@h0/cpu=0.5 b c");
    s.add_tasks(app, asking("large/cpu=2"));
    s.open_gate("work@n1");
    assert_eq!(s.running(), "a@h0");
    s.finish("a");
    assert_eq!((s.running(), s.prefetched()), ("b@h0 large@n1".into(), "c@h0".into()));
}
