//! A model batch system for the cluster `hpc`. A job gets the first free node that it may have, once it has waited
//! `queue_wait` and the job that it comes after has ended. It ends with its agent.

use super::*;
use scalebox_engine::{
    BatchQueue, CommandId, EndedJob, JobRequest, JobState, ProviderCommand, ProviderResult, QueuedJob,
};

#[derive(Default)]
pub struct Batch {
    pub queue_wait: Micros,
    /// A submission beyond this many jobs in the queue is refused.
    pub most_jobs: Option<usize>,
    pub refuses_changes: bool,
    /// Every command fails. Jobs that run go on, and no other starts.
    pub is_down: bool,
    /// With these, the backend's type is `command`.
    pub commands: Option<BatchCommands>,
    /// By node: the module whose slots there give back each task, and why.
    pub closed_gates: BTreeMap<String, (String, Wait)>,
    /// The most jobs that have run at once.
    pub most_running: usize,
    nodes: Vec<String>,
    length: Micros,
    /// A job's id is its place here, counted from 1.
    jobs: Vec<Job>,
    results: Vec<Input>,
}

struct Job {
    request: JobRequest,
    submitted: Micros,
    /// The node, and when the job got it.
    run: Option<(String, Micros)>,
    has_ended: bool,
}

impl Job {
    fn is_running(&self) -> bool {
        self.run.is_some() && !self.has_ended
    }
}

impl Batch {
    fn job(&mut self, id: &str) -> &mut Job {
        &mut self.jobs[id.parse::<usize>().unwrap() - 1]
    }

    fn system(&self) -> BatchSystem {
        if self.commands.is_some() { BatchSystem::Command } else { BatchSystem::Slurm }
    }

    /// As `qdel` does, or the batch system for a job that it cannot start.
    pub fn end_job(&mut self, id: &str) {
        self.job(id).has_ended = true;
    }

    pub(super) fn has_nodes(&self) -> bool {
        !self.nodes.is_empty()
    }

    pub(super) fn obey(&mut self, id: CommandId, command: ProviderCommand, now: Micros) {
        let result = self.result_of(command, now);
        self.results.push(Input::ProviderResult(id, result));
    }

    fn result_of(&mut self, command: ProviderCommand, now: Micros) -> Result<ProviderResult, String> {
        Ok(match command {
            ProviderCommand::List(queue) if self.commands.is_some() => self.ask_after_each(queue),
            _ if self.is_down => return Err("no answer".into()),
            ProviderCommand::Cancel { jobs, .. } if self.commands.is_some() && self.job(&jobs[0]).has_ended => {
                return Err("no such job".into());
            }
            ProviderCommand::NodeSizes(_) => ProviderResult::NodeSizes(vec![[(CPU.into(), Amount::ONE)].into()]),
            ProviderCommand::Submit { job: request, .. } => {
                if self.nodes.iter().all(|node| request.excluded.contains(node)) {
                    return Err("no node is left".into());
                }
                if self.most_jobs == Some(self.jobs.iter().filter(|job| !job.has_ended).count()) {
                    return Err("too many jobs".into());
                }
                self.jobs.push(Job { request, submitted: now, run: None, has_ended: false });
                ProviderResult::Submitted(self.jobs.len().to_string(), Default::default())
            }
            ProviderCommand::Exclude { .. } if self.refuses_changes => return Err("not permitted".into()),
            ProviderCommand::Exclude { job, nodes, .. } => {
                self.job(&job).request.excluded = nodes;
                ProviderResult::Done
            }
            ProviderCommand::Cancel { jobs, .. } => {
                jobs.iter().for_each(|id| self.job(id).has_ended = true);
                ProviderResult::Done
            }
            ProviderCommand::List(queue) => self.listing(queue.jobs.into_keys().collect()),
            other => panic!("no scenario expects {other:?}"),
        })
    }

    fn listing(&self, known: Vec<String>) -> ProviderResult {
        let queued = self.jobs.iter().zip(1..).filter(|(job, _)| !job.has_ended).map(|(job, id): (_, usize)| {
            let state = if job.run.is_some() { JobState::Running } else { JobState::Pending };
            (id.to_string(), QueuedJob { state, description: format!("{state:?}").to_lowercase(), seconds_left: None })
        });
        let listed: BTreeMap<_, _> = queued.collect();
        let gone = known.into_iter().filter(|id| !listed.contains_key(id));
        let gone = gone.map(|id| (id, EndedJob { state: None, log_tail: String::new() })).collect();
        ProviderResult::Jobs { listed, gone }
    }

    /// `alive` fails alike for a job that has ended and in an outage.
    fn ask_after_each(&mut self, queue: BatchQueue) -> ProviderResult {
        let (mut listed, mut gone) = (BTreeMap::new(), BTreeMap::new());
        for (id, known) in queue.jobs {
            let state = match () {
                () if known.has_agent => JobState::Running,
                () if known.is_forgotten => {
                    gone.insert(id, EndedJob { state: None, log_tail: String::new() });
                    continue;
                }
                () if self.is_down || self.job(&id).has_ended => JobState::Unconfirmed,
                () if self.job(&id).run.is_some() => JobState::Running,
                () => JobState::Pending,
            };
            listed
                .insert(id, QueuedJob { state, description: format!("{state:?}").to_lowercase(), seconds_left: None });
        }
        ProviderResult::Jobs { listed, gone }
    }

    fn node_for(&self, job: &Job, now: Micros) -> Option<String> {
        let has_ended = |id: &String| self.jobs[id.parse::<usize>().unwrap() - 1].has_ended;
        let is_due = job.submitted + self.queue_wait <= now && job.request.after.as_ref().is_none_or(has_ended);
        let is_taken =
            |node: &String| self.jobs.iter().any(|it| it.is_running() && it.run.as_ref().unwrap().0 == *node);
        let free = self.nodes.iter().find(|node| !is_taken(node) && !job.request.excluded.contains(*node));
        free.filter(|_| is_due && !self.is_down && job.run.is_none() && !job.has_ended).cloned()
    }
}

impl Scenario {
    /// The cluster `hpc` has these nodes of one CPU, and its jobs' agents work for `seconds`.
    pub fn with_batch(nodes: &str, max_nodes: u32, seconds: u64) -> Self {
        let mut scenario = Self::new(&["h0"]);
        scenario.batch.nodes = nodes.split(' ').map(Into::into).collect();
        scenario.batch.length = seconds * SECOND;
        scenario.declare_backend(max_nodes);
        scenario
    }

    pub fn declare_backend(&mut self, max_nodes: u32) {
        let time_limit_seconds = self.batch.length / SECOND;
        let (system, commands) = (self.batch.system(), self.batch.commands.clone());
        let backend = Some(BackendSpec { system, commands, max_nodes, time_limit_seconds, ..BackendSpec::default() });
        let cluster = ClusterSpec { name: "hpc".into(), backend, ..ClusterSpec::default() };
        self.change(Change::CreateClusters { clusters: vec![cluster], only_if_idle: false });
    }

    /// Starts the agent of a job that the engine has never heard of.
    pub fn start_stray(&mut self, host: &str) {
        let request = JobRequest { host: host.into(), ..JobRequest::default() };
        self.batch.jobs.push(Job { request, submitted: self.now, run: None, has_ended: false });
    }

    /// The jobs in the queue, as in `1:n1@a 2:n1`. One with no node is pending.
    pub fn queue(&self) -> String {
        let jobs = self.batch.jobs.iter().zip(1..).filter(|(job, _)| !job.has_ended).map(|(job, id): (_, usize)| {
            let node = job.run.as_ref().map(|(node, _)| format!("@{node}")).unwrap_or_default();
            format!("{id}:{}{node}", job.request.host)
        });
        jobs.collect::<Vec<_>>().join(" ")
    }

    /// The node of every job that has started, and the second in which it did.
    pub fn nodes_given(&self) -> Vec<(&str, u64)> {
        let runs = self.batch.jobs.iter().filter_map(|job| job.run.as_ref());
        runs.map(|(node, started)| (node.as_str(), started / SECOND)).collect()
    }

    /// Moves the clock in small steps. Each run succeeds once it has run for `run_time`.
    pub fn work_for(&mut self, seconds: u64) {
        for _ in 0..seconds * 5 {
            self.advance(SECOND / 5);
            let is_due = |(.., run): &(_, _, &host::Run)| run.started + self.run_time <= self.now;
            for body in self.runs().filter(is_due).map(|(.., run)| run.body()).collect::<Vec<_>>() {
                self.finish(&body);
            }
        }
    }

    /// Ends and starts the jobs that are due, and gives the results of the commands so far.
    pub(super) fn run_batch(&mut self) -> Vec<Input> {
        for number in 0..self.batch.jobs.len() {
            self.end_job_if_due(number);
        }
        for number in 0..self.batch.jobs.len() {
            if let Some(node) = self.batch.node_for(&self.batch.jobs[number], self.now) {
                self.start_job(number, node);
            }
        }
        std::mem::take(&mut self.batch.results)
    }

    fn end_job_if_due(&mut self, number: usize) {
        let job_label = self.batch.system().job_label();
        let (job, label) = (&mut self.batch.jobs[number], (number + 1).to_string());
        let Some((_, started)) = job.run else { return };
        let Some(host) = self.hosts.get_mut(&job.request.host) else { return };
        if host.identity.labels[&job_label] != label {
            return;
        }
        let left = (started + self.batch.length).saturating_sub(self.now);
        host.identity.time_left.iter_mut().for_each(|time| time.seconds = left as f64 / SECOND as f64);
        if left == 0 || host.is_told_to_end || job.has_ended {
            let peer = self.hosts.remove(&job.request.host).unwrap().peer;
            self.batch.results.extend(peer.map(|peer| Input::Agent(peer, FromAgent::Goodbye)));
            job.has_ended = true;
        }
    }

    fn start_job(&mut self, number: usize, node: String) {
        let (name, seconds) = (self.batch.jobs[number].request.host.clone(), (self.batch.length / SECOND) as f64);
        let labels = [
            (self.batch.system().job_label(), (number + 1).to_string()),
            (self.batch.system().node_label().into(), node.clone()),
        ];
        let identity = Hello {
            name: name.clone(),
            cluster: "hpc".into(),
            machine: self.next_id(),
            boot: self.next_id(),
            resources: [(CPU.into(), Amount::ONE)].into(),
            labels: labels.into(),
            time_left: Some(TimeLeft { seconds, of_seconds: seconds }),
            ..Hello::default()
        };
        let closed_gates = self.batch.closed_gates.get(&node).cloned().into_iter().collect();
        let mut host = Host { identity, closed_gates, ..Host::default() };
        host.connect(PeerId(self.next_id()));
        assert!(self.hosts.insert(name, host).is_none(), "two jobs run under one name");
        self.batch.jobs[number].run = Some((node, self.now));
        let running = self.batch.jobs.iter().filter(|job| job.is_running()).count();
        self.batch.most_running = self.batch.most_running.max(running);
    }
}
