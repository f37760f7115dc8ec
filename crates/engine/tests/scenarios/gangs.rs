//! Tasks that take several slots at once.

use crate::harness::*;

const THREE: [&str; 3] = ["h0 cpu=2", "n1 cpu=2", "n2 cpu=2"];
const SPREAD: &str = "work: {parameters: {gang: 3, spread: host}}";

#[test]
fn members_share_a_host_where_they_fit_and_see_all_of_its_devices() {
    let mut s = Scenario::new(&["h0 cpu=2 gpu=2", "n1 cpu=3 gpu=4", "n2 cpu=1 gpu=1"]);
    s.submit("work: {parameters: {gang: 4, slot_req: {gpu: 1}}}", "a");
    assert_eq!(s.running(), "a#0@n1 a#1@n1 a#2@n1 a#3@n2");
    let member = s.assignment("a#1").gang.unwrap();
    assert_eq!((member.size, member.local_rank, member.local_size, &*member.master), (4, 1, 3, "10.0.0.1"));
    assert_eq!(member.devices, ["a#0", "a#1", "a#2"].map(|run| s.grant(run).devices.remove(0)));
}

#[test]
fn no_member_starts_until_every_one_is_ready() {
    let mut s = Scenario::new(&THREE);
    s.delay_slots("n2");
    let app = s.submit(SPREAD, "a");
    assert_eq!((s.running(), s.waits(app)), ("".into(), vec![Wait::GangGathering { ready: 2, members: 3 }]));
    s.bring_up("work@n2");
    assert_eq!(s.running(), "a#0@h0 a#1@n1 a#2@n2");
}

#[test]
fn a_member_that_is_turned_away_costs_the_task_nothing() {
    let mut s = Scenario::new(&THREE);
    s.fail_check("work@n2");
    s.submit("work: {parameters: {gang: 3, spread: host, rerun: never}}", "a");
    assert_eq!((s.started(), s.task("a").attempts), ("".into(), 0));
    s.open_gate("work@n2");
    s.run_to_rest();
    assert_eq!(s.history("a"), "ok@h0");
}

#[test]
fn a_gang_succeeds_only_once_all_have_and_only_member_0_emits() {
    let mut s = Scenario::new(&THREE);
    let app = s.submit("work: {sink_modules: [next], parameters: {gang: 3, spread: host}}\n  next: {}", "a");
    let refusal = s.call("a#1", add_to(app, "count", 1)).unwrap_err();
    assert!(refusal.message.contains("only member 0"), "{refusal}");
    s.finish_and_emit("a#0", "of0");
    s.finish_and_emit("a#1", "of1");
    s.restart();
    assert_eq!(s.counts(app), "1 running");
    s.finish("a#2");
    s.run_to_rest();
    assert_eq!((s.history("a"), s.started()), ("ok@h0".into(), "a#0 a#1 a#2 of0".into()));
    assert!(["h0", "n1", "n2"].iter().all(|host| s.host(host).unconfirmed.is_empty()));
}

#[test]
fn a_member_that_fails_stops_the_rest_and_the_retry_is_whole() {
    let mut s = Scenario::new(&THREE);
    s.submit("work: {parameters: {gang: 3, spread: host, retry_rules: ['1:1']}}", "a");
    s.finish("a#2");
    s.fail("a#1");
    assert_eq!((s.stopping(), s.status("a")), ("a#0@h0".into(), TaskStatus::Running));
    s.run_to_rest();
    assert_eq!((s.history("a"), s.started()), ("exit1@h0 ok@h0".into(), "a#0 a#1 a#2 a#0 a#1 a#2".into()));
}

#[test]
fn a_lost_member_is_a_loss_and_no_retry_starts_beside_what_is_left() {
    for (lost, left) in [("n1", "a#0@h0 a#2@n2"), ("h0", "a#1@n1 a#2@n2")] {
        let mut s = Scenario::new(&["h0", "n1", "n2", "n3 cpu=3"]);
        s.change_host("n3", HostChange::Drain);
        s.submit("work: {parameters: {gang: 3}}", "a");
        s.change_host("n3", HostChange::Undrain);
        s.kill_slot(&format!("work@{lost}"));
        assert_eq!((s.running(), s.stopping()), (left.into(), left.into()));
        left.split(' ').for_each(|run| s.obey_stop(run));
        assert_eq!(s.running().split(' ').count(), 3);
        s.run_to_rest();
        assert!(s.history("a").starts_with("lost@h0 ok@"));
    }
}

#[test]
fn an_update_lets_a_running_gang_end() {
    let mut s = Scenario::new(&THREE);
    let app = s.submit(SPREAD, "a");
    s.update(app, "work: {parameters: {gang: 3, spread: host, task_max_seconds: 99}}");
    s.run_to_rest();
    assert_eq!((s.history("a"), s.slots()), ("ok@h0".into(), "".into()));
}

#[test]
fn preempting_one_member_stops_the_gang_at_no_cost() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit("low: {parameters: {gang: 2}}", "a");
    s.submit("high: {parameters: {priority: 10}}", "urgent@n1");
    assert_eq!(s.stopping(), "a#0@h0 a#1@n1");
    s.run_to_rest();
    assert_eq!((s.history("a"), s.history("urgent")), ("preempted@h0 ok@h0".into(), "ok@n1".into()));
}

#[test]
fn a_gang_preempts_for_all_of_its_members_or_for_none() {
    let mut s = Scenario::new(&["h0 cpu=2", "n1 cpu=2"]);
    s.submit("top: {parameters: {priority: 20}}", "top");
    s.submit("low: {}", "x y");
    let app = s.submit_asking("high: {parameters: {priority: 10}}", "four/gang=4");
    assert_eq!(s.stopping(), "");
    assert_eq!(s.waits(app), [Wait::GangNoFit { members: 4, room: 1 }]);
    s.cancel("four");
    s.add_tasks(app, asking("two/gang=2"));
    assert_eq!(s.stopping().split(' ').count(), 1, "{}", s.stopping());
}

#[test]
fn two_gangs_that_each_need_most_hosts_take_turns_among_small_tasks() {
    let mut s = Scenario::new(&THREE);
    let small: String = (0..300).map(|number| format!("s{number} ")).collect();
    let apps = [
        s.submit("small: {}", &small),
        s.submit("a: {parameters: {gang: 5}}", "a"),
        s.submit("b: {parameters: {gang: 5}}", "b"),
    ];
    s.run_timed(|body, _| (SECOND + body.bytes().last().unwrap() as u64 % 7 * 130 * MILLISECOND, String::new()));
    let position = |body| s.started().split(' ').position(|run| run == body).unwrap();
    assert!(position("a#0") < 80 && position("b#0") < 80, "{}", s.started());
    assert_eq!(apps.map(|app| s.counts(app)), ["300 succeeded", "1 succeeded", "1 succeeded"]);
}

#[test]
fn a_gang_that_the_hosts_could_not_hold_is_reported_and_holds_nothing_up() {
    let mut s = Scenario::new(&THREE);
    let app = s.submit("work: {}", "");
    let reply = s.change(Change::AddTasks { app, tasks: asking("huge/gang=7 a/gang=2 b"), direct: true });
    let Reply::Added(Added { warning: Some(warning), .. }) = reply else { panic!("{reply:?}") };
    assert!(warning.contains("a gang needs 7 slots at once, and they could hold 6"), "{warning}");
    s.run_to_rest();
    assert_eq!((s.counts(app), s.explain(app).stalled), ("2 succeeded, 1 ready".into(), vec![app]));
    s.join("n3");
    assert_eq!(s.running().split(' ').count(), 7);
}

#[test]
fn a_gang_counts_in_full_towards_its_quota() {
    let mut s = Scenario::new(&THREE);
    s.set_cpu_quota("default", 4);
    let app = s.submit_asking("work: {}", "a/gang=3 b/gang=2");
    assert_eq!(s.running().split(' ').count(), 3);
    assert!(s.reasons(app).contains("quota"));
    let refusal =
        s.ask(Role::Admin, Request::Change(Change::AddTasks { app, tasks: asking("c/gang=5"), direct: true }));
    assert!(refusal.unwrap_err().message.contains("asks for 5 cpu, which is above the quota"));
}

#[test]
fn a_batch_system_is_asked_for_all_the_nodes_that_a_gang_needs() {
    let mut s = Scenario::with_batch("a b c d e", 4, 1_000);
    let app = s.submit_asking("work: {cluster: hpc, run: work}", "t/gang=3");
    s.advance(20 * SECOND);
    assert_eq!((s.queue(), s.running()), ("1:n1@a 2:n2@b 3:n3@c".into(), "t#0@n1 t#1@n2 t#2@n3".into()));
    s.add_tasks(app, asking("u/gang=5"));
    assert!(s.reasons(app).contains("a gang of 5 needs 5 nodes, and max_nodes is 4"), "{}", s.reasons(app));
}

#[test]
fn a_gang_of_a_thousand_starts_whole() {
    let hosts: Vec<_> = (0..125).map(|n| if n == 0 { "h0 cpu=8".into() } else { format!("n{n} cpu=8") }).collect();
    let mut s = Scenario::new(&hosts.iter().map(String::as_str).collect::<Vec<_>>());
    s.submit("work: {parameters: {gang: 1000}}", "a");
    assert_eq!(s.running().split(' ').count(), 1_000);
}

#[test]
fn a_member_that_has_reported_is_confirmed_though_its_slot_ends_before_the_gang() {
    for (member, host) in [("a#0", "h0"), ("a#1", "n1")] {
        let mut s = Scenario::new(&THREE);
        s.submit(SPREAD, "a");
        s.finish(member);
        s.kill_slot(&format!("work@{host}"));
        s.run_to_rest();
        assert_eq!((s.status("a"), s.host(host).unconfirmed.len()), (TaskStatus::Succeeded, 0), "{member}");
    }
}

#[test]
fn a_router_runs_a_task_once_whatever_it_asks_for() {
    let mut s = Scenario::new(&THREE);
    let app = s.submit_with("main_router: route", "route: {slots: [h0:1]}\n  work: {}", "");
    s.add_tasks(app, asking("a/gang=3/cpu=64"));
    assert_eq!(s.running(), "a@h0");
}

#[test]
fn a_gang_asks_check_sh_again_though_it_needs_new_slots_beside_the_one_that_said_no() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    s.fail_check("work@h0");
    let app = s.submit_asking("work: {}", "single");
    s.add_tasks(app, asking("pair/gang=2"));
    s.cancel("single");
    s.open_gate("work@h0");
    s.run_to_rest();
    assert_eq!(s.history("pair"), "ok@h0");
}

#[test]
fn a_loss_that_the_other_members_notice_first_is_still_a_loss() {
    for (lost, noticing) in [("n1", "a#0"), ("h0", "a#1")] {
        let mut s = Scenario::new(&THREE);
        s.submit(SPREAD, "a");
        s.fail(noticing);
        s.kill_slot(&format!("work@{lost}"));
        s.run_to_rest();
        assert!(s.history("a").starts_with("lost@h0 ok@"), "{}", s.history("a"));
    }
}

#[test]
fn a_gang_starts_on_its_warm_slots_though_other_work_has_outgrown_the_hosts_memory() {
    for other in ["other: {run: grow, parameters: {best_effort: yes}}", "other: {run: grow}"] {
        let mut s = Scenario::new(&["h0 cpu=3 mem_gb=8"]);
        s.submit(other, "x");
        s.submit("work: {parameters: {gang: 2, slot_req: {mem_gb: 2}}}", "a b");
        s.grow_to("x", 7.0);
        ["a#0", "a#1"].into_iter().for_each(|run| s.finish(run));
        assert_eq!((s.running(), s.stopping()), ("b#0@h0 b#1@h0 x@h0".into(), "".into()), "{other}");
    }
}

#[test]
fn a_waiting_gang_does_not_move_a_member_behind_longer_work() {
    let mut s = Scenario::new(&["h0 cpu=2", "n1 cpu=2"]);
    s.submit("endless: {}", "endless@h0");
    let small = s.submit("small: {parameters: {task_max_seconds: 100}}", "a@h0 b@n1 c@n1");
    let app = s.submit("work: {parameters: {gang: 3}}", "gang");
    s.add(small, "d e f");
    s.advance(50 * SECOND);
    s.finish("b");
    assert_eq!(s.waits(app), [Wait::ExpectedStart { seconds: 50.0 }]);
    ["c", "a"].into_iter().for_each(|body| s.finish(body));
    assert_eq!(s.running(), "endless@h0 gang#0@n1 gang#1@n1 gang#2@h0");
}

#[test]
fn a_later_waiter_leaves_alone_a_host_that_is_held_for_a_gang() {
    let mut s = Scenario::new(&["h0 cpu=2", "n1"]);
    s.submit("low: {parameters: {slot_req: {cpu: 2}, task_max_seconds: 100}}", "low");
    s.submit("equal: {parameters: {priority: 5, task_max_seconds: 100}}", "equal");
    s.submit("wide: {parameters: {priority: 5, gang: 2, spread: host}}", "gang");
    s.advance(SECOND);
    s.submit("later: {parameters: {priority: 5}}", "later");
    assert_eq!(s.stopping(), "");
    s.run_to_rest();
    assert!(["low", "gang", "later"].iter().all(|body| s.status(body) == TaskStatus::Succeeded));
}

#[test]
fn a_gang_and_a_lower_waiter_do_not_chase_each_other_from_host_to_host() {
    let mut s = Scenario::new(&["h0 cpu=4", "n1 cpu=4"]);
    s.submit("low: {parameters: {slot_req: {cpu: 4}}}", "x y");
    // The gang fits best beside this one's hold, which must then go elsewhere.
    s.submit("middle: {parameters: {priority: 5, slot_req: {cpu: 2}}}", "m");
    s.submit("high: {parameters: {priority: 10, gang: 2}}", "gang");
    s.stopping().split(' ').for_each(|run| s.obey_stop(run));
    assert_eq!(["gang", "m"].map(|body| s.status(body)), [TaskStatus::Running; 2]);
}

#[test]
fn a_host_that_comes_back_without_member_0_after_another_member_has_ended_runs_the_gang_again() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    let app = s.submit("work: {parameters: {gang: 2}}", "a");
    s.finish("a#1");
    s.disconnect("h0");
    s.host("h0").slots.clear();
    s.reconnect("h0");
    s.run_to_rest();
    assert_eq!(s.counts(app), "1 succeeded");
}
