//! Jobs of a `command` backend, whose queue cannot be listed.

use crate::harness::*;

fn site(nodes: &str, max_nodes: u32, seconds: u64, change: impl FnOnce(&mut BatchCommands)) -> Scenario {
    let mut s = Scenario::with_batch(nodes, max_nodes, seconds);
    let mut commands =
        BatchCommands { alive: vec!["alive".into()], queue_timeout_seconds: 1_000, ..BatchCommands::default() };
    change(&mut commands);
    s.batch.commands = Some(commands);
    s.declare_backend(max_nodes);
    s.run_time = 10_000 * SECOND;
    s
}

fn work(s: &mut Scenario, tasks: &str) -> AppId {
    s.submit("work: {cluster: hpc, run: work}", tasks)
}

fn problems(s: &Scenario) -> Vec<String> {
    let is_problem =
        |event: &String| event.contains("given up") || event.contains("cannot") || event.contains("left the");
    s.events("command").into_iter().filter(is_problem).map(|event| event.replace("cluster hpc: ", "")).collect()
}

#[test]
fn a_job_whose_agent_is_lost_is_replaced_and_an_idle_one_goes_quietly() {
    let mut s = site("a", 1, 3_600, |_| {});
    let app = work(&mut s, "t");
    s.work_for(5);
    s.batch.end_job("1");
    s.work_for(30);
    assert_eq!((s.queue(), s.running()), ("2:n1@a".into(), "t@n1".into()));
    s.run_time = 0;
    s.finish("t");
    s.work_for(60);
    let Reply::Clusters(clusters) = s.query(Query::Clusters) else { panic!("no clusters") };
    assert!(s.queue().is_empty() && clusters.iter().all(|cluster| cluster.jobs.is_empty()));
    assert_eq!(
        (s.counts(app), problems(&s)),
        ("1 succeeded".into(), vec!["job 1 (n1) is given up: its agent is lost".into()])
    );
}

#[test]
fn an_outage_ends_no_job_that_has_an_agent_and_a_short_one_none_at_all() {
    let mut s = site("a", 2, 3_600, |_| {});
    work(&mut s, "t u");
    s.work_for(5);
    s.batch.is_down = true;
    s.work_for(280);
    s.restart();
    s.batch.is_down = false;
    s.work_for(60);
    assert_eq!((s.queue(), problems(&s)), ("1:n1@a 2:n2".into(), Vec::new()));
    s.batch.is_down = true;
    s.work_for(340);
    assert_eq!(problems(&s)[0], "job 2 (n2) is given up: for five minutes it has been unconfirmed");
    assert_eq!((s.started(), s.running()), ("t".into(), "t@n1".into()));
}

#[test]
fn where_alive_can_tell_an_outage_a_pending_job_outlasts_a_long_one() {
    let mut s = site("a", 1, 3_600, |commands| commands.gone_text = Some("unknown job".into()));
    s.batch.queue_wait = 20 * SECOND;
    work(&mut s, "t");
    s.work_for(5);
    s.batch.is_down = true;
    s.work_for(400);
    s.batch.is_down = false;
    s.work_for(5);
    assert_eq!((s.queue(), problems(&s)), ("1:n1@a".into(), Vec::new()));
}

#[test]
fn with_no_alive_a_job_that_never_starts_is_replaced_after_the_queue_timeout() {
    let mut s = site("a", 1, 3_600, |commands| (commands.alive, commands.queue_timeout_seconds) = (Vec::new(), 400));
    s.batch.queue_wait = 1_000 * SECOND;
    work(&mut s, "t");
    s.work_for(390);
    assert_eq!(s.queue(), "1:n1");
    s.work_for(30);
    assert_eq!(s.queue(), "2:n1");
    assert_eq!(problems(&s), ["job 1 (n1) is given up: its agent has not joined within the queue_timeout of 400 s"]);
}

#[test]
fn a_cancellation_that_fails_in_an_outage_is_tried_again() {
    let mut s = site("a", 1, 3_600, |_| {});
    s.batch.queue_wait = 1_000 * SECOND;
    let app = work(&mut s, "t");
    s.work_for(5);
    s.batch.is_down = true;
    s.set_status(app, AppStatus::Cancelled);
    s.work_for(100);
    assert_eq!((s.queue(), problems(&s)), ("1:n1".into(), vec!["job 1 (n1) cannot be cancelled: no answer".into()]));
    s.batch.is_down = false;
    s.work_for(35);
    assert_eq!(s.queue(), "");
}

#[test]
fn a_successor_is_queued_only_where_it_can_be_made_to_wait() {
    for (after, queue) in [(Vec::new(), "1:n1@a"), (vec!["-hold".into()], "1:n1@a 2:n1")] {
        let mut s = site("a b", 1, 100, |commands| commands.after = after);
        s.run_time = 7 * SECOND;
        work(&mut s, &(0..40).map(|number| format!("t{number} ")).collect::<String>());
        s.work_for(89);
        assert_eq!(s.queue(), queue);
        s.work_for(40);
        assert_eq!((s.queue(), s.batch.most_running, problems(&s)), ("2:n1@a".into(), 1, Vec::new()));
    }
}

#[test]
fn the_agent_of_a_job_that_is_not_on_record_is_sent_away() {
    let mut s = site("a", 1, 3_600, |_| {});
    work(&mut s, "t");
    s.work_for(5);
    s.run_time = 0;
    s.finish("t");
    s.work_for(60);
    s.start_stray("n1");
    s.work_for(3);
    assert_eq!((s.nodes_given().len(), s.queue()), (2, "".into()));
}

#[test]
fn a_backends_type_cannot_change_under_its_jobs() {
    let mut s = site("a", 1, 3_600, |_| {});
    work(&mut s, "t");
    s.work_for(5);
    let cluster = ClusterSpec { name: "hpc".into(), backend: Some(BackendSpec::default()), ..ClusterSpec::default() };
    let change = Change::CreateClusters { clusters: vec![cluster], only_if_idle: false };
    assert!(s.ask(Role::Admin, Request::Change(change)).unwrap_err().message.contains("cluster release hpc"));
}
