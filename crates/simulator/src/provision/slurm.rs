//! A model batch system: jobs wait, start an agent on the first free node that they may have, and end with it
//! or at their time limit.

use super::Step;
use crate::Focus;
use crate::agent::{Agent, Keeper};
use crate::checks::{Check, Checked, ensure};
use crate::network::{Event, Network};
use crate::site::Site;
use crate::world::World;
use scalebox_engine::{BatchQueue, EndedJob, JobRequest, JobState, Micros, ProviderResult, QueuedJob, SECOND};
use scalebox_model::*;
use std::collections::{BTreeMap, BTreeSet};

const LONGEST_QUEUE_WAIT: Micros = 2 * SECOND;
/// How often a job looks whether the one that it comes after has ended.
const DEPENDENCY_PAUSE: Micros = SECOND / 2;

pub struct Slurm {
    pub spec: BackendSpec,
    /// A job's id is its place here.
    jobs: Vec<Job>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Pending,
    Running { ends: Micros },
    Ended(&'static str),
}

struct Job {
    request: JobRequest,
    node: Option<String>,
    state: Phase,
    agent: Option<usize>,
    /// It stays in the queue when its agent has gone, as on a node that hangs.
    lingers: bool,
    knowledge: Knowledge,
}

/// Whether the server has the job's id.
#[derive(Clone, Copy, PartialEq)]
enum Knowledge {
    Told,
    /// It has asked after the job by its id.
    Shown,
    /// The id may have been lost, so the job may pass `max_nodes` until the server finds it in the queue.
    Doubtful,
}

impl Job {
    fn is_queued(&self) -> bool {
        !matches!(self.state, Phase::Ended(_))
    }
}

impl Slurm {
    pub fn new(net: &mut Network, site: &Site) -> Self {
        let commands = (net.focus == Some(Focus::Commands)).then(|| BatchCommands {
            after: Vec::from_iter(net.rng.bool().then(|| "{id}".into())),
            alive: vec!["alive".into()],
            gone_text: net.rng.bool().then(|| "gone".into()),
            queue_timeout_seconds: 20,
            ..BatchCommands::default()
        });
        let spec = BackendSpec {
            system: if commands.is_some() { BatchSystem::Command } else { BatchSystem::Slurm },
            commands,
            max_nodes: site.hosts.len() as u32 - 1,
            time_limit_seconds: [4, 10, 36_000]
                [net.rng.usize(..if net.focus == Some(Focus::Allocations) { 2 } else { 3 })],
            idle_seconds: [0.0, 0.5, 3.0][net.rng.usize(..3)],
            ..BackendSpec::default()
        };
        Self { spec, jobs: Vec::new() }
    }

    fn is_held_back(&self, request: &JobRequest) -> bool {
        request.after.as_ref().is_some_and(|id| self.jobs[job_number(id)].is_queued())
    }

    /// The jobs that the server knows of, and that run or could start.
    fn nodes_held(&self) -> u32 {
        let known = self.jobs.iter().filter(|job| job.is_queued() && job.knowledge != Knowledge::Doubtful);
        known.filter(|job| !self.is_held_back(&job.request)).count() as u32
    }

    pub fn doubt_new_jobs(&mut self) {
        let told = self.jobs.iter_mut().filter(|job| job.knowledge == Knowledge::Told);
        told.for_each(|job| job.knowledge = Knowledge::Doubtful);
    }

    pub fn doubt_all_jobs(&mut self) {
        self.jobs.iter_mut().for_each(|job| job.knowledge = Knowledge::Doubtful);
    }
}

impl World {
    pub(super) fn node_sizes(&self) -> Vec<Resources> {
        self.site.cpus[1..].iter().map(|cpus| [(CPU.into(), Amount::whole(*cpus))].into()).collect()
    }

    fn end_finished_jobs(&mut self) {
        let finds_strays = !self.provider.slurm.spec.system.runs_commands();
        for job in &mut self.provider.slurm.jobs {
            // Nothing but its time limit could end such a job that hangs.
            let is_out_of_reach = !finds_strays && job.knowledge == Knowledge::Doubtful;
            let Phase::Running { ends } = job.state else { continue };
            let agent = job.agent.map(|agent| &mut self.agents[agent]);
            if self.net.now >= ends {
                agent.into_iter().for_each(|agent| agent.kill(&mut self.net));
                job.state = Phase::Ended("TIMEOUT");
            } else if (!job.lingers || is_out_of_reach) && agent.is_none_or(|agent| !agent.is_alive()) {
                job.state = Phase::Ended("COMPLETED");
            }
        }
    }

    pub(super) fn queued_jobs(&mut self) -> Vec<usize> {
        self.end_finished_jobs();
        let jobs = &self.provider.slurm.jobs;
        (0..jobs.len()).filter(|id| jobs[*id].is_queued()).collect()
    }

    /// Of every job. `known` are those that the server asks after.
    pub(super) fn job_states(&mut self, known: &[String]) -> Vec<(String, Phase)> {
        self.end_finished_jobs();
        let jobs = &mut self.provider.slurm.jobs;
        known.iter().for_each(|id| jobs[job_number(id)].knowledge = Knowledge::Shown);
        jobs.iter().enumerate().map(|(id, job)| (id.to_string(), job.state)).collect()
    }

    /// As the provider of commands does. `alive` fails in an outage, and for a job that has ended.
    pub(super) fn ask_after_each(&mut self, queue: BatchQueue, is_down: bool) -> ProviderResult {
        self.end_finished_jobs();
        let (mut listed, mut gone) = (BTreeMap::new(), BTreeMap::new());
        let tells_gone = !is_down && queue.spec.commands.is_some_and(|commands| commands.gone_text.is_some());
        for (id, known) in queue.jobs {
            let job = &mut self.provider.slurm.jobs[job_number(&id)];
            job.knowledge = if known.is_forgotten { Knowledge::Doubtful } else { Knowledge::Shown };
            let state = match () {
                () if known.has_agent => JobState::Running,
                () if known.is_forgotten || tells_gone && !job.is_queued() => {
                    self.net.count(if known.is_forgotten {
                        "a job is forgotten"
                    } else {
                        "`alive` says that a job has gone"
                    });
                    gone.insert(id, EndedJob { state: None, log_tail: String::new() });
                    continue;
                }
                () if is_down || !job.is_queued() => JobState::Unconfirmed,
                () if job.state == Phase::Pending => JobState::Pending,
                () => JobState::Running,
            };
            listed.insert(id, QueuedJob { state, description: format!("{state:?}"), seconds_left: None });
        }
        ProviderResult::Jobs { listed, gone }
    }

    /// An orphan's server has gone, and will not hear the job's id.
    pub(super) fn submit_job(&mut self, request: JobRequest, is_orphan: bool) -> Checked<Result<String, String>> {
        self.end_finished_jobs();
        let (provider, net) = (&mut self.provider, &mut self.net);
        let (held, most, host) = (provider.slurm.nodes_held(), provider.slurm.spec.max_nodes, &request.host);
        let has_room = held < most || provider.slurm.is_held_back(&request);
        ensure!(has_room || is_orphan, Check::MaxNodes, "a job is submitted beside {held}, of at most {most}");
        ensure!(self.site.hosts.contains(host), Check::MaxNodes, "a job is submitted for {host}, of at most {most}");
        if provider.has_trouble(net, 8, "sbatch refuses a job") {
            return Ok(Err("sbatch: error: QOSMaxSubmitJobPerUserLimit".into()));
        }
        let times_out = provider.has_trouble(net, 8, "sbatch times out, and its job is queued");
        let knowledge = if times_out || is_orphan { Knowledge::Doubtful } else { Knowledge::Told };
        let (id, lingers) = (provider.slurm.jobs.len(), net.one_in(6));
        provider.slurm.jobs.push(Job { request, node: None, state: Phase::Pending, agent: None, lingers, knowledge });
        net.count("a job is submitted");
        net.within(LONGEST_QUEUE_WAIT, Event::Provision(Step::JobStarts(id)));
        Ok(if times_out { Err("sbatch: error: Socket timed out".into()) } else { Ok(id.to_string()) })
    }

    pub(super) fn exclude_nodes(&mut self, id: &str, nodes: BTreeSet<String>) -> Result<(), String> {
        let job = &mut self.provider.slurm.jobs[job_number(id)];
        if job.state != Phase::Pending {
            return Err("Job is no longer pending execution".into());
        }
        self.net.count("a pending job's exclusions change");
        job.request.excluded = nodes;
        Ok(())
    }

    pub(super) fn start_job(&mut self, id: usize) -> Checked {
        self.end_finished_jobs();
        if self.provider.slurm.jobs[id].state != Phase::Pending {
            return Ok(());
        }
        let slurm = &self.provider.slurm;
        let request = &slurm.jobs[id].request;
        if slurm.is_held_back(request) {
            self.net.after(DEPENDENCY_PAUSE, Event::Provision(Step::JobIsHeldBack(id)));
            return Ok(());
        }
        let (held, most) = (slurm.nodes_held(), slurm.spec.max_nodes);
        ensure!(held <= most, Check::MaxNodes, "job {id} starts as one of {held}, of at most {most}");
        let is_taken = |node: &String| slurm.jobs.iter().any(|job| job.is_queued() && job.node.as_ref() == Some(node));
        let mut free = (0..).map(|number| format!("node{number}")).filter(|node| !is_taken(node)).peekable();
        if free.peek().is_some_and(|node| request.excluded.contains(node)) {
            self.net.count("a job avoids an excluded node");
        }
        if request.after.is_some() {
            self.net.count("a successor starts");
        }
        let node = free.find(|node| !request.excluded.contains(node)).expect("there are always more nodes");
        self.provider.slurm.jobs[id].node = Some(node.clone());
        let BackendSpec { system, time_limit_seconds: limit, .. } = self.provider.slurm.spec;
        self.provider.slurm.jobs[id].state = Phase::Running { ends: self.net.now + limit * SECOND };
        if self.provider.has_trouble(&mut self.net, 8, "a job's agent never joins") {
            return Ok(());
        }
        let (job, number) = (&mut self.provider.slurm.jobs[id], self.agents.len());
        let length = (working_seconds(limit as f64) * SECOND as f64) as Micros;
        let keeper = Keeper::Job { ends: self.net.now + length, length };
        let cpus = self.site.cpus[self.net.rng.usize(1..self.site.cpus.len())];
        let mut agent = Agent::new(&mut self.net, number, job.request.host.clone(), cpus, keeper);
        agent.introduction.labels.extend([(system.job_label(), id.to_string()), (system.node_label().into(), node)]);
        self.agents.push(agent);
        job.agent = Some(number);
        self.net.after(length, Event::Provision(Step::JobRunsOut(id)));
        self.with_agent(number, Agent::boot);
        Ok(())
    }

    pub(super) fn run_out(&mut self, id: usize) -> Checked {
        let job = &self.provider.slurm.jobs[id];
        let Some(agent) = job.agent.filter(|agent| self.agents[*agent].is_alive()) else { return Ok(()) };
        self.net.count("a job reaches its time limit");
        self.dismiss_agent(agent)
    }

    pub(super) fn cancel_jobs(&mut self, ids: &[String]) -> Checked {
        for id in ids {
            let job = &mut self.provider.slurm.jobs[job_number(id)];
            if job.is_queued() {
                self.net.count("a job is cancelled");
                job.state = Phase::Ended("CANCELLED");
                job.agent.map_or(Ok(()), |agent| self.dismiss_agent(agent))?;
            }
        }
        Ok(())
    }

    /// As TERM does.
    pub(super) fn dismiss_agent(&mut self, number: usize) -> Checked {
        self.with_agent(number, |agent, around| {
            agent.leave(around.net);
            agent.proceed(around)
        })
    }
}

fn job_number(id: &str) -> usize {
    id.parse().expect("the server names only jobs that the queue has had")
}
