//! Batch jobs: their successors, the sick nodes that they give back, and where their time goes.

use crate::harness::*;

const SERVICE: &str = "web: {run: serve, parameters: {replicas: 1}}";

fn submit(s: &mut Scenario, modules: &str, tasks: usize) -> AppId {
    s.submit_with("", &modules.replace(": {run", ": {cluster: hpc, run"), &list(tasks))
}

fn list(tasks: usize) -> String {
    (0..tasks).map(|number| format!("t{number} ")).collect()
}

fn work(s: &mut Scenario, tasks: usize) -> AppId {
    submit(s, "work: {run: work}", tasks)
}

fn shut_gate(s: &mut Scenario, node: &str, wait: Wait) {
    s.batch.closed_gates.insert(node.into(), ("work".into(), wait));
}

fn full_disk() -> Wait {
    Wait::FreeSpace {
        dir: "/scratch".into(),
        free_bytes: 0,
        reserved_bytes: 0,
        needed_bytes: 0,
        limit_bytes: 1,
        holders: Default::default(),
    }
}

fn nodes(s: &Scenario) -> String {
    s.nodes_given().iter().map(|(node, _)| *node).collect()
}

fn events_with(s: &Scenario, text: &str) -> Vec<String> {
    s.events("slurm").into_iter().filter(|event| event.contains(text)).collect()
}

/// Useful, redone and idle, in whole seconds.
fn split(s: &mut Scenario, app: AppId) -> [u64; 3] {
    let Reply::Apps(apps) = s.query(Query::Apps(Some(app))) else { panic!("no apps") };
    let time = apps[0].allocated_time.unwrap();
    [time.useful_seconds, time.redone_seconds, time.idle_seconds].map(|seconds| seconds.round() as u64)
}

#[test]
fn a_successor_covers_the_queue_wait_and_starts_only_after_its_predecessor() {
    let mut s = Scenario::with_batch("a b", 1, 100);
    (s.batch.queue_wait, s.run_time) = (30 * SECOND, 7 * SECOND);
    work(&mut s, 100);
    s.work_for(60);
    assert_eq!(s.queue(), "1:n1@a");
    s.work_for(30);
    s.restart();
    assert_eq!(s.queue(), "1:n1@a 2:n1");
    s.work_for(250);
    let starts: Vec<_> = s.nodes_given().iter().map(|(_, second)| *second).collect();
    assert!(starts.len() == 4 && starts.windows(2).all(|pair| pair[1] - pair[0] <= 100), "{starts:?}");
    assert_eq!((s.batch.most_running, events_with(&s, "left the queue")), (1, Vec::new()));
}

#[test]
fn a_wait_queue_that_has_a_slot_asks_for_no_node_of_its_own() {
    let mut s = Scenario::with_batch("a b c", 3, 100);
    let modules = "
        queue: {base_image: 'builtin:wait-queue', cluster: hpc, slots: [h0:1, 'n[0-9]+:1'], sink_modules: [head]}
        head: {slots: [h0:1], parameters: {vtask_role: head, vtask_size: 1}}";
    s.submit(modules, &list(50));
    s.call("t0", Change::BindVtask).unwrap();
    s.finish_and_emit("t0", "first");
    s.advance(60 * SECOND);
    assert_eq!((s.running(), nodes(&s)), ("first@h0".into(), String::new()));
}

#[test]
fn explain_names_the_node_that_a_wait_queue_itself_waits_for() {
    let mut s = Scenario::with_batch("a", 1, 100);
    s.batch.queue_wait = 60 * SECOND;
    let modules = "
        queue: {base_image: 'builtin:wait-queue', cluster: hpc, slots: ['n[0-9]+:1'], sink_modules: [head]}
        head: {slots: [h0:1], parameters: {vtask_role: head, vtask_size: 1}}";
    let app = s.submit(modules, "a");
    s.advance(10 * SECOND);
    assert!(s.waits(app).iter().any(|wait| matches!(wait, Wait::NodeComing { .. })), "{}", s.reasons(app));
}

#[test]
fn a_queue_that_has_got_slower_is_covered_from_the_next_successor_on() {
    let mut s = Scenario::with_batch("a", 1, 100);
    s.run_time = 5 * SECOND;
    work(&mut s, 100);
    s.work_for(10);
    s.batch.queue_wait = 40 * SECOND;
    s.work_for(230);
    let [(_, first), (_, second), (_, third)] = s.nodes_given()[..] else { panic!("{:?}", s.nodes_given()) };
    assert!(second - first > 120 && third - second <= 100, "{:?}", s.nodes_given());
}

#[test]
fn a_successor_is_cancelled_once_the_work_is_done() {
    let mut s = Scenario::with_batch("a", 1, 100);
    (s.batch.queue_wait, s.run_time) = (60 * SECOND, 10 * SECOND);
    work(&mut s, 3);
    s.work_for(85);
    assert_eq!(s.queue(), "1:n1@a 2:n1");
    s.work_for(60);
    assert_eq!((s.queue(), nodes(&s)), ("".into(), "a".into()));
}

#[test]
fn a_site_that_refuses_successors_gets_each_job_after_the_last_with_no_pause() {
    let mut s = Scenario::with_batch("a", 1, 100);
    (s.batch.most_jobs, s.run_time) = (Some(1), 5 * SECOND);
    work(&mut s, 100);
    s.work_for(100);
    assert_eq!((s.queue(), events_with(&s, "too many jobs").len()), ("2:n1@a".into(), 1));
}

#[test]
fn a_services_replica_is_replaced_with_no_gap_if_max_nodes_leaves_room() {
    let mut s = Scenario::with_batch("a b c", 2, 100);
    s.batch.queue_wait = 20 * SECOND;
    submit(&mut s, SERVICE, 0);
    s.advance(25 * SECOND);
    let mut seconds_on_two_nodes = 0;
    for _ in 0..300 {
        s.advance(SECOND);
        assert_ne!(s.slots(), "");
        seconds_on_two_nodes += usize::from(s.queue().matches('@').count() > 1);
    }
    assert!(nodes(&s) == "abab" && seconds_on_two_nodes <= 6, "{} {seconds_on_two_nodes}", nodes(&s));
}

#[test]
fn a_service_with_no_node_to_spare_serves_to_the_end_and_goes_on_in_the_successor() {
    let mut s = Scenario::with_batch("a b", 1, 100);
    s.batch.queue_wait = 20 * SECOND;
    submit(&mut s, SERVICE, 0);
    s.advance(120 * SECOND);
    assert_eq!((s.queue(), s.slots()), ("1:n1@a 2:n1".into(), "web@n1".into()));
    s.advance(3 * SECOND);
    assert_eq!((s.queue(), s.slots(), s.batch.most_running), ("2:n1@a".into(), "web@n1".into(), 1));
}

#[test]
fn a_node_whose_gate_stays_shut_is_given_back_and_the_next_job_avoids_it() {
    for (wait, seconds) in [(full_disk(), 100), (full_disk(), 10), (Wait::Check { code: 1, output: "".into() }, 100)] {
        let mut s = Scenario::with_batch("a b", 1, seconds);
        shut_gate(&mut s, "a", wait);
        let app = work(&mut s, 3);
        s.work_for(30);
        assert_eq!((s.counts(app), nodes(&s)), ("3 succeeded".into(), "ab".into()));
        assert_eq!(events_with(&s, "is given back, and its node a is excluded for 60 s: its gate stays shut").len(), 1);
    }
}

#[test]
fn a_gate_that_opens_in_time_costs_no_node() {
    let mut s = Scenario::with_batch("a b", 1, 3_600);
    shut_gate(&mut s, "a", full_disk());
    let app = work(&mut s, 3);
    s.advance(45 * SECOND);
    s.open_gate("work@n1");
    s.work_for(5);
    assert_eq!((s.counts(app), nodes(&s)), ("3 succeeded".into(), "a".into()));
}

#[test]
fn the_only_node_is_tried_again_after_longer_and_longer_exclusions() {
    let mut s = Scenario::with_batch("a", 1, 100);
    shut_gate(&mut s, "a", full_disk());
    let app = work(&mut s, 1);
    s.advance(40 * SECOND);
    s.restart();
    let said = format!("{:?}", s.waits(app));
    assert!(said.contains("node a is excluded for another") && !said.contains("Lost"), "{said}");
    s.advance(200 * SECOND);
    assert_eq!((nodes(&s), events_with(&s, "excluded for 240 s").len()), ("aa".into(), 1));
    s.batch.closed_gates.clear();
    s.work_for(100);
    assert_eq!(s.counts(app), "1 succeeded");
}

#[test]
fn declaring_the_cluster_again_ends_its_exclusions() {
    let mut s = Scenario::with_batch("a", 1, 100);
    shut_gate(&mut s, "a", full_disk());
    let app = work(&mut s, 1);
    s.advance(20 * SECOND);
    s.batch.closed_gates.clear();
    s.declare_backend(1);
    s.work_for(3);
    assert_eq!(s.counts(app), "1 succeeded");
}

#[test]
fn a_quarantined_node_is_given_back() {
    let mut s = Scenario::with_batch("a b c", 2, 1_000);
    s.run_time = 2 * SECOND;
    let app = work(&mut s, 40);
    s.run_with(|s, body, host| if s.queue().contains(&format!("{host}@a")) { s.fail(body) } else { s.finish(body) });
    assert_eq!((s.counts(app), nodes(&s)), ("40 succeeded".into(), "abc".into()));
    assert_eq!(events_with(&s, "node a is excluded for 60 s: it is quarantined for module work").len(), 1);
}

#[test]
fn a_drained_node_finishes_its_task_and_no_job_that_was_pending_gets_it() {
    for (refuses_changes, last_job) in [(false, "2:n2@b"), (true, "3:n2@b")] {
        let mut s = Scenario::with_batch("a b", 2, 1_000);
        let app = work(&mut s, 1);
        s.advance(5 * SECOND);
        (s.batch.queue_wait, s.batch.refuses_changes) = (20 * SECOND, refuses_changes);
        s.change_host("n1", HostChange::Drain);
        s.add(app, "next");
        s.advance(5 * SECOND);
        assert_eq!(s.queue(), "1:n1@a 2:n2");
        s.finish("t0");
        s.advance(30 * SECOND);
        assert_eq!(s.queue().replace("n1", "n2"), last_job);
        assert_eq!(
            events_with(&s, "job 1 (n1) is given back, and its node a is excluded for 60 s: it is drained").len(),
            1
        );
    }
}

#[test]
fn a_node_with_no_time_for_another_task_is_given_back_at_once() {
    let mut s = Scenario::with_batch("a", 1, 100);
    s.run_time = 30 * SECOND;
    let app = work(&mut s, 12);
    s.work_for(366);
    let [useful, redone, idle] = split(&mut s, app);
    assert_eq!((s.counts(app), nodes(&s), redone), ("12 succeeded".into(), "aaaa".into(), 0));
    assert!((360..364).contains(&useful) && idle <= 5, "{useful} {idle}");
}

#[test]
fn what_a_restarted_vtask_had_done_is_redone_time() {
    let mut s = Scenario::with_batch("a", 1, 100);
    let stage = |role| format!("{role}: {{run: x, parameters: {{vtask_role: {role}, task_dist_mode: HOST-BOUND}}}}");
    let app = submit(&mut s, &format!("{}\n  {}", stage("head"), stage("tail")), 0);
    s.add(app, "head:x");
    s.advance(2 * SECOND);
    s.run_time = 20 * SECOND;
    s.finish_and_emit("x", "tail:y");
    s.advance(81 * SECOND);
    s.restart();
    s.finish_and_emit("x", "tail:y");
    s.finish("y");
    s.advance(100 * SECOND);
    let [useful, redone, idle] = split(&mut s, app);
    assert!(useful == 40 && (99..=101).contains(&redone) && (20..=22).contains(&idle), "{useful} {redone} {idle}");
}

#[test]
fn apps_that_share_a_job_each_pay_for_their_own_work() {
    let mut s = Scenario::with_batch("a", 1, 1_000);
    s.run_time = 10 * SECOND;
    let first = work(&mut s, 1);
    s.advance(2 * SECOND);
    s.finish("t0");
    s.advance(5 * SECOND);
    let second = work(&mut s, 2);
    s.fail("t0");
    s.finish("t1");
    s.advance(15 * SECOND);
    assert_eq!((split(&mut s, first), split(&mut s, second)), ([10, 0, 5], [10, 10, 15]));
}
