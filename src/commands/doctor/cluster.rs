//! `doctor --cluster`: one job and one task, by the same way that an app's take.

use super::{Finding, Findings, Status};
use crate::commands::app_source::{FileOptions, Server};
use crate::commands::provision::{self, LOOK_AGAIN};
use crate::context::Context;
use anyhow::{Context as _, Result, bail, ensure};
use scalebox_appfile::CommandApp;
use scalebox_model::{AppId, NewTask, TaskId, TaskStatus, Text};
use scalebox_placement::HOST_LABEL;
use scalebox_protocol::{ClusterChange, JobView, TaskFilter, ask};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// The task says whether its host has the directory that its body names.
const TASK: [&str; 5] = ["/bin/sh", "-c", r#"if [ -d "$1" ]; then echo seen; fi"#, "sh", "{}"];
/// A batch system may first give a vague reason, and a job's log is read only once it has left the queue.
const LAST_WORDS: Duration = Duration::from_secs(4);

struct Trial<'a> {
    context: &'a mut Context,
    cluster: &'a str,
    began: Instant,
    timeout: Duration,
    is_interrupted: Arc<AtomicBool>,
    /// The name under which the job's agent joins, once a job has been asked for.
    host: Option<String>,
    app: Option<AppId>,
}

type Step<'a> = fn(&mut Trial<'a>) -> Result<Finding>;

pub fn try_out<'a>(
    cluster: &'a str,
    timeout: Duration,
    context: &'a mut Context,
    findings: &mut Findings,
) -> Result<()> {
    let is_interrupted = Arc::<AtomicBool>::default();
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, is_interrupted.clone())?;
    }
    let mut trial = Trial { context, cluster, began: Instant::now(), timeout, is_interrupted, host: None, app: None };
    let or_failed = |finding: Result<_>| finding.unwrap_or_else(|error| (Status::Failed, format!("{error:#}")));
    let steps: [(_, Step); 4] = [
        ("server", Trial::find_server),
        ("submit", Trial::submit),
        ("agent", Trial::await_agent),
        ("task", Trial::run_task),
    ];
    let printed = steps.into_iter().try_for_each(|(name, step)| match findings.has_failed {
        true => Ok(()),
        false => findings.add(name, or_failed(step(&mut trial))),
    });
    // The job is given back even if nobody reads the output any more.
    let released = trial.clear_up().transpose();
    printed.and_then(|()| released.map_or(Ok(()), |finding| findings.add("release", or_failed(finding))))
}

impl Trial<'_> {
    fn find_server(&mut self) -> Result<Finding> {
        let advice = "start one with `scalebox server start --listen 0.0.0.0:7070`";
        ensure!(self.context.client.finds_server()?, "no server runs: {advice}");
        let (name, cluster) = (self.cluster, provision::find(self.context, self.cluster)?);
        let backend = cluster.backend.with_context(|| format!("cluster {name} has no `backend` to get nodes from"))?;
        let listen = self.context.client.call(ask::Status)?.server.listen;
        let address =
            listen.with_context(|| format!("the server does not listen for agents: stop it, and {advice}"))?;
        Ok((
            Status::Ok,
            format!("it listens on {address}, and cluster {name} has a backend of type {}", backend.system),
        ))
    }

    fn submit(&mut self) -> Result<Finding> {
        let earlier = provision::find(self.context, self.cluster)?.jobs;
        self.context
            .change(ask::Cluster { cluster: self.cluster.into(), change: ClusterChange::Allocate { nodes: 1 } })?;
        let jobs = provision::find(self.context, self.cluster)?.jobs;
        let is_new = |job: &JobView| job.by_hand && earlier.iter().all(|other| other.host != job.host);
        self.host = jobs.into_iter().find(is_new).map(|job| job.host);
        let id = self.await_job(|job| job.id.clone())?;
        Ok((Status::Ok, format!("job {id} is in the queue")))
    }

    fn await_agent(&mut self) -> Result<Finding> {
        let (host, node) =
            self.await_job(|job| (job.state == "joined").then(|| (job.host.clone(), job.node.clone())))?;
        let hosts = self.context.client.call(ask::Hosts)?;
        let view = hosts.iter().find(|view| view.name == host && view.cluster == self.cluster);
        let resources = view.iter().flat_map(|view| &view.resources).map(|(name, amount)| format!(" {name}={amount}"));
        let (node, seconds) = (node.unwrap_or(host.clone()), self.began.elapsed().as_secs());
        Ok((
            Status::Ok,
            format!("{node} has joined as {host} after {seconds} s, with{}", resources.collect::<String>()),
        ))
    }

    fn run_task(&mut self) -> Result<Finding> {
        let (argv, cluster) = (TASK.map(Into::into).into(), Some(self.cluster.into()));
        let command = CommandApp { argv, cluster, name: Some("doctor".into()), ..CommandApp::default() };
        let mut spec =
            FileOptions::default().checked(Server::Start, |context, report| command.build(context, report))?;
        spec.modules[0].needs.require.insert(HOST_LABEL.into(), Vec::from_iter(self.host.clone()));
        let dir = std::env::current_dir()?;
        let tasks = vec![NewTask { body: Text(dir.clone().into_os_string().into_vec()), ..NewTask::default() }];
        let app = self.context.change(ask::CreateApp { spec: spec.into(), tasks, input: None })?.app;
        self.app = Some(app);
        let task = self.await_task(app)?;
        let attempt =
            self.context.client.call(ask::Task(task))?.1.pop().context("the task has failed before it started")?;
        let why = attempt.message.unwrap_or_else(|| scalebox_outside::output_tail(&attempt.stderr.0));
        ensure!(attempt.code == 0, "the task has failed with code {}: {why}", attempt.code);
        Ok(if attempt.stdout.0.is_empty() {
            (Status::Warning, format!("it has succeeded, but the node does not see {}", dir.display()))
        } else {
            (Status::Ok, format!("it has succeeded, and the node sees {}", dir.display()))
        })
    }

    fn await_task(&mut self, app: AppId) -> Result<TaskId> {
        loop {
            let filter = TaskFilter { app, ..TaskFilter::default() };
            let task = self.context.client.call(ask::Tasks { filter, after: TaskId(0), limit: 1 })?.pop();
            if let Some(task) = task.filter(|task| matches!(task.status, TaskStatus::Succeeded | TaskStatus::Failed)) {
                return Ok(task.id);
            }
            self.job()?;
            let explanation = self.context.client.call(ask::Explain { app: Some(app), module: None, task: None })?;
            let reasons = Vec::from_iter(explanation.waiting.iter().map(|waiting| waiting.message())).join("; ");
            ensure!(explanation.stalled.is_empty(), "the task cannot start: {reasons}");
            self.pause(
                || if reasons.is_empty() { "the task runs".into() } else { format!("the task waits: {reasons}") },
            )?;
        }
    }

    /// The job, unless the server has met a problem.
    fn job(&mut self) -> Result<JobView> {
        let (mut cluster, began) = (provision::find(self.context, self.cluster)?, Instant::now());
        while cluster.problem.is_some()
            && cluster.jobs.iter().any(|job| self.is_ours(job))
            && began.elapsed() < LAST_WORDS
        {
            std::thread::sleep(LOOK_AGAIN);
            cluster = provision::find(self.context, self.cluster)?;
        }
        if let Some(problem) = cluster.problem {
            bail!("{problem}");
        }
        cluster.jobs.into_iter().find(|job| self.is_ours(job)).context("the job has been released")
    }

    fn is_ours(&self, job: &JobView) -> bool {
        job.by_hand && self.host.as_ref() == Some(&job.host)
    }

    fn await_job<T>(&mut self, has_got_far_enough: impl Fn(&JobView) -> Option<T>) -> Result<T> {
        loop {
            let job = self.job()?;
            if let Some(answer) = has_got_far_enough(&job) {
                return Ok(answer);
            }
            self.pause(|| match &job.id {
                Some(id) => format!("job {id} is {}, and no agent has joined", job.state),
                None => "the job has not been submitted".into(),
            })?;
        }
    }

    fn pause(&self, state: impl FnOnce() -> String) -> Result<()> {
        ensure!(!self.is_interrupted.load(Ordering::Relaxed), "interrupted while {}", state());
        ensure!(self.began.elapsed() < self.timeout, "after {} s, {}", self.timeout.as_secs(), state());
        std::thread::sleep(LOOK_AGAIN);
        Ok(())
    }

    /// None if there was no job to give back.
    fn clear_up(&mut self) -> Result<Option<Finding>> {
        let Some(host) = self.host.clone() else { return Ok(None) };
        let deleted = self.app.map(|app| self.context.change(ask::DeleteApp { app }));
        let has_job = provision::find(self.context, self.cluster)?.jobs.iter().any(|job| self.is_ours(job));
        if has_job {
            provision::release(self.context, self.cluster, vec![host])?;
        }
        deleted.transpose()?;
        Ok(has_job.then(|| (Status::Ok, "the job has left the queue".into())))
    }
}
