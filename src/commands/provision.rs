//! `cluster up`, `down`, `allocate` and `release`. The server does the work; these wait to say how it went.

use crate::context::{Context, variable};
use crate::exit::not_found;
use crate::output;
use anyhow::{Result, bail, ensure};
use scalebox_model::counted;
use scalebox_protocol::{ClusterChange, ClusterView, ask};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// What `ssh` takes from this command rather than from the server, which may be much older than the user's log-in.
const SSH_VARIABLES: [&str; 4] = ["PATH", "HOME", "SSH_AUTH_SOCK", "KRB5CCNAME"];
pub const LOOK_AGAIN: Duration = Duration::from_millis(100);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct OneCluster {
    /// The cluster [default: the only one that this applies to]
    name: Option<String>,
}

impl OneCluster {
    pub fn up(self, context: &mut Context) -> Result<()> {
        let name = self.choose(context, "declares hosts", |cluster| cluster.declared_hosts > 0)?;
        change(context, &name, ClusterChange::Up { environment: ssh_environment()? })?;
        let cluster = wait(context, &name, |it| it.agents.iter().all(|agent| agent.up || agent.problem.is_some()))?;
        let up = cluster.agents.iter().filter(|agent| agent.up).count();
        output::note(format!("cluster {name} has {} up", counted(up as u64, "host")));
        report_agents(&cluster)
    }

    pub fn down(self, context: &mut Context) -> Result<()> {
        let name = self.choose(context, "declares hosts", |cluster| cluster.declared_hosts > 0)?;
        change(context, &name, ClusterChange::Down { environment: ssh_environment()? })?;
        let is_done = |it: &ClusterView| it.agents.iter().all(|agent| !agent.ending || agent.problem.is_some());
        report_agents(&wait(context, &name, is_done)?)?;
        output::note(format!("cluster {name} is down"));
        Ok(())
    }

    pub fn allocate(self, nodes: u32, context: &mut Context) -> Result<()> {
        let name = self.choose(context, "has a backend", |cluster| cluster.backend.is_some())?;
        let earlier = find(context, &name)?.jobs;
        change(context, &name, ClusterChange::Allocate { nodes })?;
        let is_done = |it: &ClusterView| it.problem.is_some() || it.jobs.iter().all(|job| job.id.is_some());
        let ClusterView { mut jobs, problem, .. } = wait(context, &name, is_done)?;
        jobs.retain(|job| job.by_hand && job.id.is_some() && earlier.iter().all(|other| other.id != job.id));
        if !jobs.is_empty() {
            context.format().list(&jobs, &["id", "host", "state"])?;
        }
        ensure!(jobs.len() >= nodes as usize, "{}", problem.unwrap_or("the jobs were released".into()));
        Ok(())
    }

    pub fn release(self, names: Vec<String>, context: &mut Context) -> Result<()> {
        let name = self.choose(context, "has a backend", |cluster| cluster.backend.is_some())?;
        release(context, &name, names)
    }

    fn choose(self, context: &mut Context, what: &str, applies: fn(&ClusterView) -> bool) -> Result<String> {
        if let Some(name) = self.name {
            return Ok(name);
        }
        let clusters = context.client.call(ask::Clusters)?;
        let mut names: Vec<_> = clusters.into_iter().filter(applies).map(|cluster| cluster.name).collect();
        ensure!(names.len() < 2, "which cluster? Name one of {}", names.join(", "));
        names.pop().ok_or_else(|| not_found(format!("no cluster {what}: run `scalebox cluster create FILE`")))
    }
}

/// Returns once the jobs have left the queue.
pub fn release(context: &mut Context, name: &str, names: Vec<String>) -> Result<()> {
    change(context, name, ClusterChange::Release { names })?;
    let began = Instant::now();
    let is_done = |cluster: &ClusterView| cluster.jobs.iter().all(|job| job.state != "leaving");
    let cluster = wait(context, name, |cluster| is_done(cluster) || began.elapsed() > RELEASE_TIMEOUT)?;
    let why = cluster.problem.as_deref().unwrap_or("the server goes on cancelling them");
    ensure!(is_done(&cluster), "the jobs are still in the queue: {why}");
    Ok(())
}

pub fn find(context: &mut Context, name: &str) -> Result<ClusterView> {
    let clusters = context.client.call(ask::Clusters)?;
    let cluster = clusters.into_iter().find(|cluster| cluster.name == name);
    cluster.ok_or_else(|| not_found(format!("there is no cluster `{name}`")))
}

fn change(context: &mut Context, cluster: &str, change: ClusterChange) -> Result<()> {
    context.change(ask::Cluster { cluster: cluster.into(), change })
}

fn wait(context: &mut Context, name: &str, is_done: impl Fn(&ClusterView) -> bool) -> Result<ClusterView> {
    loop {
        let cluster = find(context, name)?;
        if is_done(&cluster) {
            return Ok(cluster);
        }
        std::thread::sleep(LOOK_AGAIN);
    }
}

fn report_agents(cluster: &ClusterView) -> Result<()> {
    let problems = cluster.agents.iter().filter_map(|it| Some(format!("host {}: {}\n", it.host, it.problem.as_ref()?)));
    match problems.collect::<String>() {
        problems if problems.is_empty() => Ok(()),
        problems => bail!("{problems}the server goes on trying, less and less often"),
    }
}

fn ssh_environment() -> Result<BTreeMap<String, String>> {
    let set = |name: &str| variable(name).map(|value| value.map(|value| (name.to_owned(), value))).transpose();
    SSH_VARIABLES.into_iter().filter_map(set).collect()
}
