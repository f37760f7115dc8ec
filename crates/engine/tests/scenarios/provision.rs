//! Hosts that the server gets for itself.

use crate::harness::*;
use scalebox_engine::{Input, ProviderCommand, ProviderResult};

fn declare(s: &mut Scenario, cluster: ClusterSpec) {
    let clusters = vec![ClusterSpec { name: LOCAL_CLUSTER.into(), ..cluster }];
    s.change(Change::CreateClusters { clusters, only_if_idle: false });
}

fn change_cluster(s: &mut Scenario, change: ClusterChange) {
    s.change(Change::Cluster { cluster: LOCAL_CLUSTER.into(), change });
    s.advance(SECOND);
}

/// The log-in that starts `n1`'s agent is under way. Gives its directory too.
fn logging_in() -> (Scenario, String) {
    let mut s = Scenario::new(&["h0"]);
    let hosts = ["h0", "n1"].map(|name| HostSpec { name: name.into(), ..HostSpec::default() }).into();
    declare(&mut s, ClusterSpec { hosts, ..ClusterSpec::default() });
    change_cluster(&mut s, ClusterChange::Up { environment: Default::default() });
    let [(_, ProviderCommand::StartAgent(login))] = &s.commands[..] else { panic!("{:?}", s.commands) };
    let directory = login.directory.clone();
    (s, directory)
}

fn directory_removed_by_down(s: &mut Scenario) -> Option<String> {
    change_cluster(s, ClusterChange::Down { environment: Default::default() });
    if let Some((_, ProviderCommand::RemoveAgent(login))) = s.commands.pop() { Some(login.directory) } else { None }
}

#[test]
fn a_second_cluster_up_keeps_the_directory_of_a_log_in_that_is_under_way() {
    let (mut s, directory) = logging_in();
    change_cluster(&mut s, ClusterChange::Up { environment: Default::default() });
    let (id, _) = s.commands.remove(0);
    s.input(Input::ProviderResult(id, Ok(ProviderResult::LogTail(String::new()))));
    assert_eq!(directory_removed_by_down(&mut s), Some(directory));
}

#[test]
fn a_directory_is_removed_though_a_restart_lost_the_result_of_its_log_in() {
    let (mut s, directory) = logging_in();
    s.restart();
    s.advance(5 * SECOND);
    let (id, _) = s.commands.remove(1);
    s.input(Input::ProviderResult(id, Err("Connection timed out".into())));
    assert_eq!(directory_removed_by_down(&mut s), Some(directory));
}

#[test]
fn nothing_is_removed_from_a_host_that_refused_every_log_in() {
    let (mut s, _) = logging_in();
    let (id, _) = s.commands.remove(0);
    s.input(Input::ProviderResult(id, Err("Permission denied".into())));
    assert_eq!(directory_removed_by_down(&mut s), None);
}

fn with_batch_system() -> Scenario {
    let mut s = Scenario::new(&["h0"]);
    let backend = Some(BackendSpec { max_nodes: 1, time_limit_seconds: 3_600, ..BackendSpec::default() });
    declare(&mut s, ClusterSpec { backend, ..ClusterSpec::default() });
    s
}

/// Answers for a batch system with an empty queue, until a job is submitted. Gives that job's host name.
fn next_job(s: &mut Scenario) -> Option<String> {
    for _ in 0..30 {
        s.advance(SECOND);
        for (id, command) in std::mem::take(&mut s.commands) {
            let finding = match command {
                ProviderCommand::Submit { job, .. } => return Some(job.host),
                ProviderCommand::NodeSizes(_) => ProviderResult::NodeSizes(vec![[(CPU.into(), Amount::ONE)].into()]),
                ProviderCommand::List { .. } => {
                    ProviderResult::Jobs { listed: Default::default(), gone: Default::default() }
                }
                _ => ProviderResult::Done,
            };
            s.input(Input::ProviderResult(id, Ok(finding)));
        }
    }
    None
}

#[test]
fn the_name_of_a_job_that_a_restore_forgot_serves_again() {
    let (mut s, backup) = (with_batch_system(), with_batch_system());
    s.submit("work: {}", "a@n1");
    assert_eq!(next_job(&mut s), Some("n1".into()));
    s.restore(backup);
    s.join("n1");
    s.lose("n1");
    s.submit("work: {}", "b@n1");
    assert_eq!(next_job(&mut s), Some("n1".into()));
}

#[test]
fn a_slot_in_error_that_a_bound_task_could_not_use_costs_it_no_node() {
    let mut s = with_batch_system();
    s.delay_slots("h0");
    let app = s.submit("work: {slots: [h0:1, n1:1]}", "");
    s.end_slot("work@h0", SlotEnd::Failed("setup.sh exited 1".into()));
    s.add(app, "a@n1");
    assert_eq!(next_job(&mut s), Some("n1".into()));
}
