//! Room that is held for a large task or a gang, and lent to tasks that end in time.

use crate::harness::*;

const LARGE: &str = "running/cpu=2/task_max_seconds=100 large/cpu=4";

#[test]
fn held_room_is_lent_only_to_tasks_that_end_before_the_holder_could_start() {
    let mut s = Scenario::new(&["h0 cpu=4"]);
    let app =
        s.submit_asking("work: {}", &format!("{LARGE} long/task_max_seconds=200 endless short/task_max_seconds=60"));
    assert_eq!(s.running(), "running@h0 short@h0");
    s.advance(50 * SECOND);
    let held = Wait::HeldForOther { module: "work".into(), lent_seconds: Some(50.0) };
    assert_eq!(s.waits(app), [Wait::ExpectedStart { seconds: 50.0 }, held]);
    s.add_tasks(app, asking("late/task_max_seconds=60 brief/task_max_seconds=40"));
    assert_eq!(s.running(), "brief@h0 running@h0 short@h0");
    ["short", "brief", "running"].into_iter().for_each(|body| s.finish(body));
    assert_eq!(s.running(), "large@h0");
}

#[test]
fn another_apps_module_borrows_by_its_own_limit() {
    let mut s = Scenario::new(&["h0 cpu=4 mem_gb=8"]);
    s.submit("first: {parameters: {slot_req: {cpu: 2, mem_gb: 2}, task_max_seconds: 100}}", "running");
    s.submit("wide: {parameters: {slot_req: {cpu: 4, mem_gb: 8}}}", "large");
    s.submit("slow: {parameters: {slot_req: {mem_gb: 1}, task_max_seconds: 500}}", "long");
    s.submit("quick: {parameters: {slot_req: {mem_gb: 1}, task_max_seconds: 30}}", "a b c d");
    assert_eq!(s.running(), "a@h0 b@h0 running@h0");
    s.advance(20 * SECOND);
    s.finish("a");
    assert_eq!((s.running(), s.prefetched()), ("b@h0 c@h0 running@h0".into(), "".into()));
    s.advance(55 * SECOND);
    ["b", "c", "running"].into_iter().for_each(|body| s.finish(body));
    assert_eq!(s.running(), "large@h0");
}

#[test]
fn nothing_is_lent_while_a_task_in_the_way_has_no_limit() {
    let mut s = Scenario::new(&["h0 cpu=4"]);
    let app = s.submit_asking("work: {}", "first/cpu=2 large/cpu=4 overtaker/cpu=2");
    s.advance(3 * SECOND);
    s.finish("first");
    s.add_tasks(app, asking("short/task_max_seconds=1"));
    assert_eq!(s.running(), "overtaker@h0");
    assert_eq!(s.waits(app), [Wait::RoomHeld, Wait::HeldForOther { module: "work".into(), lent_seconds: None }]);
}

#[test]
fn a_gangs_free_hosts_are_lent_until_its_last_one_clears() {
    let mut s = Scenario::new(&["h0", "n1", "n2"]);
    let app = s.submit_asking("work: {}", "running/task_max_seconds=100 all/gang=3");
    s.add_tasks(app, asking("long/task_max_seconds=101 pair/gang=2/task_max_seconds=50"));
    assert_eq!(s.running(), "pair#0@n1 pair#1@n2 running@h0");
    ["pair#0", "pair#1", "running"].into_iter().for_each(|run| s.finish(run));
    assert_eq!(s.running(), "all#0@h0 all#1@n1 all#2@n2");
}

#[test]
fn a_slot_that_a_gang_waits_for_is_lent_like_its_room() {
    let mut s = Scenario::new(&["h0 cpu=8", "n1 cpu=1"]);
    let modules = "work: {parameters: {max_per_host: 1}}";
    let app = s.submit_asking(modules, "a/cpu=1/task_max_seconds=100 b/cpu=1/task_max_seconds=100");
    s.advance(20 * SECOND);
    s.add_tasks(app, asking("both/cpu=1/gang=2 long/cpu=1/task_max_seconds=200"));
    s.finish(if s.running().contains("a@h0") { "a" } else { "b" });
    assert_eq!(s.status("long"), TaskStatus::Ready);
}

#[test]
fn a_warm_slot_that_a_gang_counts_on_takes_no_other_task_while_idle_slots_make_way() {
    let mut s = Scenario::new(&["h0 cpu=2 mem_gb=2", "n1 cpu=2 mem_gb=2"]);
    let app = s.submit_asking("work: {parameters: {slot_req: {mem_gb: 2}}}", "a");
    s.submit("other: {parameters: {slot_req: {mem_gb: 2}}}", "b");
    s.advance(20 * SECOND);
    ["a", "b"].into_iter().for_each(|body| s.finish(body));
    s.add_tasks(app, asking("both/gang=2 endless"));
    assert_eq!(s.running(), "both#0@h0 both#1@n1");
}

#[test]
fn a_borrower_whose_slot_is_slow_to_start_gives_the_room_back() {
    let mut s = Scenario::new(&["h0 cpu=4"]);
    let app = s.submit_asking("work: {}", LARGE);
    s.delay_slots("h0");
    s.add_tasks(app, asking("short/task_max_seconds=60"));
    assert_eq!(s.status("short"), TaskStatus::Queued);
    s.advance(41 * SECOND);
    assert_eq!((s.status("short"), s.slots()), (TaskStatus::Ready, "work@h0".into()));
}

#[test]
fn a_holder_starts_no_later_than_explain_has_said_whatever_is_lent() {
    for seed in 0..8 {
        let (mut s, mut random) = (Scenario::new(&["h0 cpu=8", "n1 cpu=8"]), fastrand::Rng::with_seed(seed));
        let large = ["large/cpu=8", "large/cpu=3/gang=4"][seed as usize % 2];
        let limits: Vec<_> = (0..60).map(|_| random.u64(15..200)).collect();
        let task = |at: usize| format!("{at}/cpu={}/task_max_seconds={} ", 1 + at % 3, limits[at]);
        let app = s.submit_asking("work: {}", &(0..7).map(task).collect::<String>());
        s.add_tasks(app, asking(&format!("{large} {}", (7..60).map(task).collect::<String>())));
        let expected = s.waits(app).into_iter().find_map(|wait| match wait {
            Wait::ExpectedStart { seconds } => Some(seconds as u64),
            _ => None,
        });
        let (mut ends, mut now) = (std::collections::BTreeMap::new(), 0);
        while s.status("large") == TaskStatus::Ready {
            for run in s.running().split(' ') {
                let limit = limits[run.split('@').next().unwrap().parse::<usize>().unwrap()];
                ends.entry(run.to_owned()).or_insert_with(|| now + limit.min(random.u64(12..400)));
            }
            let (run, end) = ends.iter().min_by_key(|(_, end)| **end).map(|(run, end)| (run.clone(), *end)).unwrap();
            s.advance((end - now) * SECOND);
            s.finish(&run);
            now = ends.remove(&run).unwrap();
        }
        assert!(now <= expected.unwrap(), "seed {seed}: it started at {now}, and was expected at {expected:?}");
        assert!(s.started().split(' ').count() > 8, "seed {seed}: nothing was lent");
    }
}
