//! Hosts that the server gets for itself. This file answers the engine's commands from the model Slurm and SSH.

mod slurm;
mod ssh;

use crate::checks::{Check, Checked, ensure};
use crate::network::{Event, Network};
use crate::site::{Site, Supply};
use crate::world::World;
use scalebox_engine::{
    CommandId, Effect, EndedJob, Input, JobState, MILLISECOND, Micros, ProviderCommand, ProviderResult, QueuedJob,
    SECOND,
};
use scalebox_model::*;
use scalebox_protocol::*;
use slurm::{Phase, Slurm};
use ssh::Ssh;

const COMMAND_TIME: Micros = 200 * MILLISECOND;
/// How long giving hosts back may take when nothing has gone wrong, beyond the cluster's `idle_seconds`.
const RELEASE_TIME: Micros = 10 * SECOND;

pub struct Provider {
    pub is_declared: bool,
    slurm: Slurm,
    ssh: Ssh,
    troubles_left: u32,
    /// Until then, every command fails.
    outage_ends: Micros,
    /// All that has gone wrong, each of which may double the engine's pause before it tries again.
    pub setbacks: u32,
    restored_in: u32,
}

/// A command's number is that of the server's process which runs it. A later process does not get the result.
#[derive(Debug)]
pub enum Step {
    CommandRuns(u32, CommandId, Box<ProviderCommand>),
    CommandEnds {
        process: u32,
        command_id: CommandId,
        result: Result<ProviderResult, String>,
        is_poll: bool,
    },
    JobStarts(usize),
    /// The job has waited for the end of another, and starts if that has come.
    JobIsHeldBack(usize),
    /// The job's agent leaves, a little before the time limit.
    JobRunsOut(usize),
}

impl Step {
    pub fn is_background(&self) -> bool {
        match self {
            Self::CommandRuns(_, _, command) => matches!(**command, ProviderCommand::List(_)),
            Self::CommandEnds { is_poll, .. } => *is_poll,
            Self::JobStarts(_) => false,
            Self::JobIsHeldBack(_) | Self::JobRunsOut(_) => true,
        }
    }
}

impl Provider {
    pub fn new(net: &mut Network, site: &Site) -> Self {
        Self {
            is_declared: site.supply == Supply::ByHand,
            slurm: Slurm::new(net, site),
            ssh: Ssh::default(),
            troubles_left: net.rng.u32(..4),
            outage_ends: 0,
            setbacks: 0,
            restored_in: 0,
        }
    }

    fn has_trouble(&mut self, net: &mut Network, chances: u32, what: &'static str) -> bool {
        let has_trouble = self.troubles_left > 0 && net.one_in(chances);
        if has_trouble {
            net.count(what);
            (self.troubles_left, self.setbacks) = (self.troubles_left - 1, self.setbacks + 1);
        }
        has_trouble
    }

    /// The engine has forgotten whatever it had not committed.
    pub fn note_engine_gone(&mut self) {
        self.slurm.doubt_new_jobs();
    }

    /// `process` is the first that has the restored state.
    pub fn note_restore(&mut self, process: u32) {
        self.slurm.doubt_all_jobs();
        self.ssh.forget_directories();
        self.restored_in = process;
    }
}

impl World {
    pub fn declare_cluster(&mut self) {
        let mut cluster = ClusterSpec { name: LOCAL_CLUSTER.into(), ..ClusterSpec::default() };
        let declared = |name: &String| HostSpec { name: name.clone(), ..HostSpec::default() };
        match self.site.supply {
            Supply::ByHand => return,
            Supply::Ssh => cluster.hosts = self.site.hosts.iter().map(declared).collect(),
            Supply::Slurm => cluster.backend = Some(self.provider.slurm.spec.clone()),
        }
        self.ask(0, Change::CreateClusters { clusters: vec![cluster], only_if_idle: false });
    }

    pub fn note_cluster_declared(&mut self) {
        self.provider.is_declared = true;
        if self.site.supply == Supply::Ssh {
            self.ask(0, cluster_up());
        }
    }

    /// What a user may ask of the cluster at any time.
    pub fn any_cluster_change(&mut self) -> Option<Change> {
        match (self.site.supply, self.net.rng.bool()) {
            (Supply::ByHand, _) => None,
            (Supply::Ssh, true) => Some(cluster_up()),
            (Supply::Ssh, false) => Some(cluster_down()),
            (Supply::Slurm, true) => Some(of_cluster(ClusterChange::Allocate { nodes: self.net.rng.u32(1..3) })),
            (Supply::Slurm, false) => {
                let names = self.net.rng.choice(&self.site.hosts[1..]).into_iter().cloned().collect();
                Some(of_cluster(ClusterChange::Release { names }))
            }
        }
    }

    /// How long the engine may rightly leave work waiting for a host, or a host waiting for its release.
    pub fn longest_provision_pause(&self) -> Micros {
        match self.provider.setbacks {
            _ if self.site.supply == Supply::ByHand => 0,
            0 => 0,
            setbacks => (30 * SECOND) << setbacks.min(5),
        }
    }

    fn cluster(&mut self) -> Checked<ClusterView> {
        let clusters = self.query(ask::Clusters)?;
        Ok(clusters.into_iter().find(|cluster| cluster.name == LOCAL_CLUSTER).expect("the local cluster is listed"))
    }

    /// `cluster up`, if a user has taken agents down or deleted their hosts.
    pub fn cluster_remedy(&mut self) -> Checked<Option<Change>> {
        if self.site.supply != Supply::Ssh {
            return Ok(None);
        }
        let kept = self.cluster()?.agents.iter().filter(|agent| !agent.ending).count();
        Ok((kept + 1 < self.site.hosts.len()).then(cluster_up))
    }

    /// When all work is done. Nodes that the engine asked for must go by themselves, and the rest when a user says so.
    pub fn give_hosts_back(&mut self) -> Checked {
        self.storm.calm();
        match self.site.supply {
            Supply::ByHand => return Ok(()),
            Supply::Ssh => self.ask(0, cluster_down()),
            Supply::Slurm => {
                for job in self.cluster()?.jobs.into_iter().filter(|job| job.by_hand) {
                    self.ask(0, of_cluster(ClusterChange::Release { names: vec![job.host] }));
                }
            }
        }
        let idle_time = (self.provider.slurm.spec.idle_seconds * SECOND as f64) as Micros;
        let due = self.net.now + idle_time + RELEASE_TIME;
        loop {
            let (jobs, directories) = (self.queued_jobs(), &self.provider.ssh.directories);
            if jobs.is_empty() && directories.is_empty() && self.net.is_quiet() {
                return Ok(());
            }
            let is_in_time = self.net.now < due + self.longest_provision_pause();
            ensure!(is_in_time, Check::NoLeak, "all is done, and jobs {jobs:?} and agents in {directories:?} are left");
            self.advance()?;
        }
    }

    /// Takes the effects that are not for peers or other servers.
    pub fn start_command(&mut self, effect: Effect) -> Checked {
        let Effect::ProviderCommand(command_id, command) = effect else {
            return Err(Check::Answers.violated(format!("nobody asked for {effect:?}")));
        };
        self.net.within(COMMAND_TIME, Event::Provision(Step::CommandRuns(self.server.process, command_id, command)));
        Ok(())
    }

    pub fn provide(&mut self, step: Step) -> Checked {
        match step {
            Step::CommandRuns(process, command_id, command) => {
                let is_poll = matches!(*command, ProviderCommand::List(_));
                let result = self.run_command(*command, process)?;
                self.net
                    .within(COMMAND_TIME, Event::Provision(Step::CommandEnds { process, command_id, result, is_poll }));
                Ok(())
            }
            Step::CommandEnds { process, command_id, result, .. } if process == self.server.process => {
                self.serve(Input::ProviderResult(command_id, result))
            }
            Step::CommandEnds { .. } => Ok(()),
            Step::JobStarts(job) | Step::JobIsHeldBack(job) => self.start_job(job),
            Step::JobRunsOut(job) => self.run_out(job),
        }
    }

    fn run_command(&mut self, command: ProviderCommand, process: u32) -> Checked<Result<ProviderResult, String>> {
        let (is_orphan, is_of_replaced_state) = (process != self.server.process, process < self.provider.restored_in);
        if self.provider.has_trouble(&mut self.net, 12, "an outage of Slurm or SSH") {
            self.provider.outage_ends = self.net.now + self.net.a_while(8 * SECOND);
        }
        let is_down = self.net.now < self.provider.outage_ends;
        self.provider.setbacks += u32::from(is_down);
        Ok(match command {
            ProviderCommand::List(queue) if queue.spec.system.runs_commands() => {
                Ok(self.ask_after_each(queue, is_down))
            }
            _ if is_down => Err("Connection timed out".into()),
            ProviderCommand::StartAgent(login) => {
                self.start_agent(&login.host, login.directory, is_of_replaced_state)?.map(ProviderResult::LogTail)
            }
            ProviderCommand::RemoveAgent(login) => {
                self.remove_agent(&login.host, &login.directory)?.map(|()| ProviderResult::Done)
            }
            ProviderCommand::NodeSizes(_) => Ok(ProviderResult::NodeSizes(self.node_sizes())),
            ProviderCommand::Submit { job, .. } => {
                self.submit_job(job, is_orphan)?.map(|id| ProviderResult::Submitted(id, Default::default()))
            }
            ProviderCommand::Exclude { job, nodes, .. } => {
                self.exclude_nodes(&job, nodes).map(|()| ProviderResult::Done)
            }
            ProviderCommand::List(queue) => Ok(self.list_jobs(&Vec::from_iter(queue.jobs.into_keys()))),
            ProviderCommand::Cancel { jobs, .. } => self.cancel_jobs(&jobs).map(|()| Ok(ProviderResult::Done))?,
        })
    }

    fn list_jobs(&mut self, known: &[String]) -> ProviderResult {
        let (mut listed, mut gone) = (std::collections::BTreeMap::new(), std::collections::BTreeMap::new());
        for (id, state) in self.job_states(known) {
            let line = |state, description: &str, seconds_left| QueuedJob {
                state,
                description: description.into(),
                seconds_left,
            };
            match state {
                Phase::Pending => drop(listed.insert(id, line(JobState::Pending, "pending (Priority)", None))),
                Phase::Running { ends } => {
                    listed.insert(
                        id,
                        line(JobState::Running, "running", Some(ends.saturating_sub(self.net.now) / SECOND)),
                    );
                }
                Phase::Ended(state) if known.contains(&id) => {
                    gone.insert(id, EndedJob { state: Some(state.into()), log_tail: String::new() });
                }
                Phase::Ended(_) => {}
            }
        }
        ProviderResult::Jobs { listed, gone }
    }
}

fn of_cluster(change: ClusterChange) -> Change {
    Change::Cluster { cluster: LOCAL_CLUSTER.into(), change }
}

fn cluster_up() -> Change {
    of_cluster(ClusterChange::Up { environment: Default::default() })
}

fn cluster_down() -> Change {
    of_cluster(ClusterChange::Down { environment: Default::default() })
}
