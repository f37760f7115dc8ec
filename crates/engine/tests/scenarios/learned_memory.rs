//! Modules that name no `mem_gb`, and claim what their tasks have been seen to use.

use crate::harness::*;

const HOST: [&str; 1] = ["h0 cpu=4 mem_gb=9"];
const WORK: &str = "work: {run: work}";

fn numbers(count: usize) -> String {
    (0..count).map(|number| format!("{number} ")).collect()
}

#[test]
fn tasks_that_outgrow_their_host_go_on_and_no_more_start_than_fit() {
    let mut s = Scenario::new(&HOST);
    let app = s.submit(WORK, "a b c d e f g");
    s.grow_to("a", 4.0);
    assert_eq!((s.running(), s.stopping(), s.learned(app)), ("a@h0 b@h0 c@h0 d@h0".into(), "".into(), Some(4.2)));
    s.restart();
    ["c", "d"].into_iter().for_each(|body| s.finish(body));
    assert_eq!(s.running(), "a@h0 b@h0");
    assert!(s.reasons(app).contains("a learned 4.2: the module's tasks have been seen to use up to 4"));
    s.finish("a");
    assert_eq!(s.running(), "b@h0 e@h0");
    assert_eq!(s.grant("e").memory_bytes(), None, "it is no limit");
}

#[test]
fn the_next_run_of_the_same_command_starts_with_what_the_last_one_used() {
    let mut s = Scenario::new(&HOST);
    s.submit(WORK, "first");
    s.finish_using("first", 4.0);
    s.restart();
    let app = s.submit(WORK, "a b c");
    assert_eq!((s.running(), s.learned(app)), ("a@h0 b@h0".into(), Some(4.2)));
    s.run_with(|s, body, _| s.finish_using(body, 1.0));
    let (again, other) = (s.submit(WORK, ""), s.submit("work: {run: other}", ""));
    assert_eq!((s.learned(again), s.learned(other)), (Some(1.05), None));
}

#[test]
fn one_huge_task_does_not_slow_down_all_that_follow() {
    let mut s = Scenario::new(&HOST);
    let app = s.submit(WORK, &numbers(80));
    let mut at_once = Vec::new();
    s.run_with(|s, body, _| {
        at_once.push(s.running().split(' ').count());
        s.finish_using(body, if body == "0" { 8.0 } else { 1.0 });
    });
    assert_eq!((at_once[10], at_once[70], s.learned(app)), (1, 4, Some(1.05)));
}

#[test]
fn nothing_is_learned_of_small_tasks_or_where_memory_is_declared() {
    for (modules, memory) in [
        (WORK, 0.01),
        ("work: {parameters: {slot_req: {mem_gb: 1}}}", 4.0),
        ("work: {parameters: {slot_req: {mem_gb: 0}}}", 4.0),
        ("work: {slots: ['h0:1']}", 4.0),
    ] {
        let mut s = Scenario::new(&HOST);
        let app = s.submit(modules, "a");
        s.finish_using("a", memory);
        assert_eq!(s.learned(app), None, "{modules}");
    }
}

#[test]
fn a_task_that_names_its_memory_keeps_it_beside_those_that_do_not() {
    let mut s = Scenario::new(&HOST);
    let app = s.submit(WORK, "first");
    s.finish_using("first", 6.0);
    s.add_tasks(app, asking("a/cpu=2 b/cpu=2 c/mem_gb=1"));
    assert_eq!(s.running(), "a@h0 c@h0");
    assert_eq!(["a", "c"].map(|body| s.grant(body).learning.is_some()), [true, false]);
    assert_eq!(s.grant("c").resources[MEMORY], Amount::ONE);
}

#[test]
fn a_claim_is_never_more_than_could_be_had() {
    let learned_beside = |prepare: &dyn Fn(&mut Scenario), tasks: &str| {
        let mut s = Scenario::new(&["h0 cpu=4 mem_gb=9", "n1 cpu=4 mem_gb=2"]);
        let app = s.submit(WORK, "first@h0");
        s.finish_using("first", 20.0);
        prepare(&mut s);
        s.add_tasks(app, asking(tasks));
        s.run_to_rest();
        assert_eq!(s.counts(app), "3 succeeded", "{tasks}");
        s.learned(app).unwrap()
    };
    assert_eq!(learned_beside(&|_| {}, "a b"), 9.0);
    assert_eq!(learned_beside(&|_| {}, "a b@n1"), 2.0);
    assert_eq!(learned_beside(&|s| s.change_host("h0", HostChange::Drain), "a b"), 2.0);
    let service = "web: {run: serve, parameters: {replicas: 1, slot_req: {mem_gb: 5}}}";
    assert_eq!(learned_beside(&|s| _ = s.submit(service, ""), "a b"), 4.0);
    let limits = || [(MEMORY.to_owned(), Some(Amount::whole(3)))].into();
    let set_quota = |s: &mut Scenario| _ = s.change(Change::SetQuota { project: "default".into(), limits: limits() });
    assert_eq!(learned_beside(&set_quota, "a b"), 3.0);
    learned_beside(&|_| {}, "a/gang=4 b/gang=8");
}

#[test]
fn memory_that_outside_work_uses_is_not_handed_out_but_one_task_always_runs() {
    let mut s = Scenario::new(&HOST);
    let app = s.submit(WORK, "first");
    s.finish_using("first", 2.0);
    s.leave_memory("h0", 1.0, false);
    s.add_tasks(app, asking("a b c d"));
    assert_eq!(s.running(), "a@h0");
    assert!(s.reasons(app).contains("the host is short of memory"), "{}", s.reasons(app));
    s.leave_memory("h0", 5.0, false);
    s.finish("a");
    assert_eq!(s.running(), "b@h0 c@h0");
}

#[test]
fn on_a_host_that_other_tasks_have_nearly_filled_only_declared_and_small_tasks_start() {
    let mut s = Scenario::new(&HOST);
    let small = s.submit("small: {}", "first");
    s.finish("first");
    s.leave_memory("h0", 0.6, true);
    let app = s.submit_asking(WORK, "unknown declared/mem_gb=0.1");
    s.add_tasks(small, asking("small"));
    assert_eq!((s.running(), s.explain(app).stalled), ("declared@h0 small@h0".into(), vec![]));
    s.leave_memory("h0", 9.0, false);
    assert_eq!(s.status("unknown"), TaskStatus::Running);
}

#[test]
fn a_learned_claim_preempts_and_is_not_starved() {
    for priority in [0, 10] {
        let mut s = Scenario::new(&HOST);
        let large = s.submit(&format!("large: {{run: large, parameters: {{priority: {priority}}}}}"), "first");
        s.finish_using("first", 8.0);
        s.submit(WORK, &numbers(100));
        s.grow_to("0", 2.0);
        s.add_tasks(large, asking("large"));
        assert_eq!(s.stopping().is_empty(), priority == 0);
        s.run_timed(|body, _| (SECOND + body.bytes().last().unwrap() as u64 % 7 * 130 * MILLISECOND, String::new()));
        assert!(s.started().split(' ').position(|body| body == "large").unwrap() < 30, "{}", s.started());
    }
}

#[test]
fn lower_work_is_preempted_for_measured_memory_only_if_the_hosts_report_included_it() {
    let mut s = Scenario::new(&HOST);
    let urgent = s.submit_with("priority: 10", WORK, "first");
    s.finish_using("first", 2.0);
    s.leave_memory("h0", 1.0, true);
    s.submit("low: {parameters: {slot_req: {cpu: 4, mem_gb: 4}}}", "low");
    s.add(urgent, "a");
    assert_eq!((s.running(), s.stopping()), ("low@h0".into(), "".into()));
    // With `low` in this report, its end would leave 5.
    s.leave_memory("h0", 1.0, true);
    assert_eq!(s.stopping(), "low@h0");
}

/// The module's claim of 8.4 fits only `h0`, where its slot is idle.
fn too_large_for_n1() -> (Scenario, AppId) {
    let mut s = Scenario::new(&["h0 cpu=4 mem_gb=9"]);
    let app = s.submit(WORK, "first");
    s.finish_using("first", 8.0);
    s.join("n1 cpu=4 mem_gb=4");
    (s, app)
}

#[test]
fn a_waiting_claim_shrinks_when_a_replica_takes_memory_on_the_only_host_that_it_fitted() {
    let (mut s, app) = too_large_for_n1();
    s.submit("other: {parameters: {slot_req: {mem_gb: 2}}}", "x@h0");
    s.add(app, "a");
    assert_eq!(s.running(), "x@h0");
    // Its app has a task, since the slots of an idle app are offered to every waiter anyway.
    s.submit("job: {slots: [h0]}\n  web: {run: serve, parameters: {replicas: 1, slot_req: {mem_gb: 5}}}", "y");
    assert_eq!((s.running(), s.learned(app)), ("a@n1 x@h0 y@h0".into(), Some(4.0)));
}

#[test]
fn a_claim_is_not_fitted_to_a_host_where_the_modules_slot_is_in_error() {
    let (mut s, app) = too_large_for_n1();
    s.end_slot("work@h0", SlotEnd::Failed("broken".into()));
    s.add(app, "a");
    assert_eq!((s.running(), s.learned(app)), ("a@n1".into(), Some(4.0)));
}

#[test]
fn a_claim_is_not_fitted_to_a_host_where_the_modules_slot_is_off() {
    let (mut s, app) = too_large_for_n1();
    let Reply::Slots(slots) = s.query(Query::Slots(Some(app))) else { panic!("no list") };
    s.change(Change::SwitchSlot { slot: slots[0].id, is_off: true });
    s.add(app, "a");
    assert_eq!((s.running(), s.learned(app)), ("a@n1".into(), Some(4.0)));
}

#[test]
fn a_host_that_is_short_of_memory_opens_once_the_tasks_are_known_to_be_small() {
    let mut s = Scenario::new(&["h0 cpu=1 mem_gb=8", "n1 cpu=1 mem_gb=8"]);
    s.leave_memory("n1", 0.1, true);
    s.submit(WORK, "a b c");
    assert_eq!(s.running(), "a@h0");
    s.finish("a");
    assert_eq!(s.running(), "b@h0 c@n1");
}
