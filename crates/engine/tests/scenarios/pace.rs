//! Hosts that are slow or hung, and inputs that only look so.

use crate::harness::*;

const HOSTS: [&str; 3] = ["h0", "n1", "n2"];
const PIPELINE: &str = "
  stage: {parameters: {task_dist_mode: HOST-BOUND, pod_id: s, vtask_role: head, vtask_size: 4, slot_req: {cpu: 0}, max_per_host: 1}}
  work: {parameters: {task_dist_mode: HOST-BOUND, pod_id: s, vtask_role: tail}}";
const HALF_SECOND: u64 = SECOND / 2;

fn numbers(count: usize) -> String {
    (0..count).map(|number| format!("{number} ")).collect()
}

/// Runs the items through [`PIPELINE`], where `work_time` gives the second stage's time for an item and a host.
fn run_pipeline(hosts: &[&str], items: usize, work_time: impl Fn(usize, &str) -> u64) -> (Scenario, u64) {
    let mut s = Scenario::new(hosts);
    let app = s.submit(PIPELINE, &numbers(items));
    let time = s.run_timed(|body, host| match body.strip_prefix('w') {
        Some(item) => (work_time(item.parse().unwrap(), host), String::new()),
        None => (MILLISECOND, format!("work:w{body}")),
    });
    assert_eq!(s.counts(app), format!("{} succeeded", 2 * items));
    (s, time)
}

#[test]
fn a_slow_hosts_waiting_items_restart_on_hosts_that_would_stand_idle() {
    let (s, time) = run_pipeline(&HOSTS, 36, |_, host| if host == "n2" { 10 * SECOND } else { HALF_SECOND });
    assert!(time < 10 * SECOND + HALF_SECOND, "{time}");
    assert_eq!(s.events("vtask").len(), 3);
    assert!(s.events("slow_host")[0].starts_with("host n2 is slow: a task of module work has taken"));
}

#[test]
fn a_slow_host_works_on_while_it_can_finish_in_time() {
    let mut s = Scenario::new(&HOSTS);
    s.submit("work: {}", &numbers(190));
    let time = s.run_timed(|_, host| (if host == "n2" { 10 * SECOND } else { HALF_SECOND }, String::new()));
    let app = AppId(1);
    assert_eq!((s.counts(app), s.count_on(app, "n2")), ("190 succeeded".into(), 4));
    assert!(time < 47 * SECOND, "{time}");
}

#[test]
fn a_host_that_turns_slow_in_mid_run_is_found_out_even_with_uneven_inputs() {
    let size = |item: usize| [1, 30, 3, 100, 10][item % 5] * 20 * MILLISECOND;
    let (_, alone) = run_pipeline(&HOSTS[..2], 300, |item, _| size(item));
    let (s, time) = run_pipeline(&HOSTS, 300, |item, host| size(item) * if host == "n2" && item > 60 { 20 } else { 1 });
    assert!(!s.events("slow_host").is_empty());
    assert!(time < alone * 4 / 3, "{time} against {alone}");
}

#[test]
fn no_item_moves_when_inputs_vary_a_hundredfold_and_hosts_are_equal() {
    let spreads: [fn(f64, f64) -> f64; 4] = [
        |chance, _| 100_f64.powf(chance),
        |chance, _| if chance < 0.15 { 100.0 } else { 1.0 },
        |_, progress| 100_f64.powf(progress),
        |_, progress| 100_f64.powf(1.0 - progress),
    ];
    for (seed, spread) in spreads.into_iter().cycle().take(8).enumerate() {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let sizes: Vec<_> = (0..90).map(|item| spread(random.f64(), f64::from(item) / 90.0)).collect();
        let (s, _) = run_pipeline(&HOSTS, sizes.len(), |item, _| (sizes[item] * 0.1 * SECOND as f64) as u64);
        assert_eq!(s.events("vtask"), [""; 0], "seed {seed}");
    }
}

/// Six tasks succeed on `h0`, while `a` hangs on `n1`.
fn hang_on_n1(list: &str) -> (Scenario, AppId) {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit("work: {}", &format!("a@n1 {list}"));
    (0..6).for_each(|body| s.finish(&body.to_string()));
    (s, app)
}

fn overdue_hosts(s: &mut Scenario, app: AppId) -> Vec<String> {
    s.waits(app)
        .into_iter()
        .filter_map(|wait| if let Wait::Overdue { host, .. } = wait { Some(host) } else { None })
        .collect()
}

#[test]
fn an_attempt_far_past_the_usual_time_is_named_once_with_its_host() {
    let (mut s, app) = hang_on_n1(&numbers(6));
    assert_eq!(overdue_hosts(&mut s, app), [""; 0]);
    s.advance(60 * SECOND);
    assert_eq!(overdue_hosts(&mut s, app), ["n1"]);
    assert_eq!(
        s.events("overdue"),
        ["module work: task 1 has run for 3 s on host n1, where 0.20 s is usual; it may hang"]
    );
    s.finish("a");
    assert_eq!(s.waits(app), []);
}

#[test]
fn an_attempt_that_hangs_through_a_restart_is_still_named() {
    let (mut s, app) = hang_on_n1(&numbers(6));
    s.restart();
    s.advance(5 * SECOND);
    assert_eq!(overdue_hosts(&mut s, app), ["n1"]);
    assert_eq!(s.events("overdue").len(), 1);
}

#[test]
fn a_slow_host_takes_work_after_all_if_the_others_do_not_begin_on_it() {
    let (mut s, app) = hang_on_n1(&numbers(6));
    s.advance(5 * SECOND);
    s.finish("a");
    s.submit("other: {}", "long@h0");
    s.add(app, "late");
    assert_eq!(s.running(), "long@h0");
    assert!(s.waits(app).iter().any(|wait| matches!(wait, Wait::SlowHost { host, .. } if host == "n1")));
    s.advance(2 * SECOND);
    assert_eq!(s.running(), "late@n1 long@h0");
}

#[test]
fn a_slow_host_still_holds_its_group_back_through_the_progress_gap() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit("work: {slots: [h0:1, n1:1], parameters: {node_progress_gap: 5}}", &format!("a@n1 {}", numbers(9)));
    (0..6).for_each(|body| s.finish(&body.to_string()));
    s.advance(60 * SECOND);
    assert_eq!(s.running(), "a@n1");
}

#[test]
fn an_item_that_was_prefetched_behind_a_hung_attempt_moves_too() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.run_time = MILLISECOND;
    let app = s.submit(PIPELINE, "");
    for item in 0..6 {
        s.add(app, &format!("{item}@h0"));
        s.finish_and_emit(&item.to_string(), &format!("work:w{item}"));
        s.finish(&format!("w{item}"));
    }
    for item in ["hung", "behind"] {
        s.add(app, &format!("{item}@n1"));
        s.finish_and_emit(item, &format!("work:w{item}"));
    }
    assert_eq!(s.prefetched(), "wbehind@n1");
    s.advance(2 * SECOND);
    assert_eq!(s.running(), "behind@h0 whung@n1");
}
