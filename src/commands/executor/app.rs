//! An executor's app, and the results of earlier executors of the same name.

use super::frames::{Answers, RETURNED};
use crate::client::Client;
use crate::commands::app_source::{FileOptions, Server};
use crate::commands::{app, host, inheritance};
use crate::context::Context;
use crate::job_limit::JobLimit;
use anyhow::{Result, ensure};
use scalebox_appfile::CommandApp;
use scalebox_model::*;
use scalebox_protocol::{Created, Home, InputState, ResultCursor, ask, random_bytes};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::path::PathBuf;

const UNNAMED: &str = "python";
/// With no `retries`, a call still runs again if its worker was killed by TERM or KILL, or could not start.
const DEFAULT_RETRIES: [(Outcome, u32); 3] =
    [(Outcome::signal(libc::SIGKILL), 2), (Outcome::signal(libc::SIGTERM), 2), (Outcome::of(Cause::CouldNotStart), 2)];

/// Tells the app of a named executor from other apps of that name. A path in a call means another file in another
/// directory, so a name counts only within one.
fn label_of_named() -> Result<String> {
    Ok(format!("results of a named Python executor in {:?}", std::env::current_dir()?))
}

/// The arguments of `Executor`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The command of a worker, which gets the directory of blobs as one more argument.
    worker: Vec<String>,
    name: Option<String>,
    cluster: Option<String>,
    max_workers: Option<u32>,
    #[serde(default)]
    resources: Resources,
    retries: Option<u32>,
    timeout: Option<f64>,
}

impl Settings {
    /// Retries and time limits count for each call, and the server applies them to tasks.
    pub fn lets_calls_share_tasks(&self) -> bool {
        self.retries.is_none() && self.timeout.is_none()
    }

    fn spec(&self, blobs: BlobDirId, blob_dir: &std::path::Path) -> Result<AppSpec> {
        let most = limits::SLOTS_PER_RULE;
        ensure!(self.max_workers.is_none_or(|count| count <= most), "max_workers is past the limit of {most}");
        let rule = |(outcome, retries): (Outcome, u32)| RetryRule { code: Some(outcome.code), retries };
        let rules = self.retries.map(|retries| vec![RetryRule { code: None, retries }]);
        let command = CommandApp {
            argv: vec![UNNAMED.into()],
            name: self.name.clone(),
            cluster: self.cluster.clone(),
            slots: self.max_workers,
            retry_rules: RetryRules(rules.unwrap_or_else(|| DEFAULT_RETRIES.map(rule).into())),
            ..CommandApp::default()
        };
        let mut spec =
            FileOptions::default().checked(Server::Start, |context, report| command.build(context, report))?;
        (spec.blobs, spec.label) = (Some(blobs), self.name.as_ref().map(|_| label_of_named()).transpose()?);
        let module = &mut spec.modules[0];
        module.launch = Launch {
            run: Some(Run::Argv([&self.worker[..], &[blob_dir.to_string_lossy().into()]].concat())),
            resident: Some(1),
            task_max_seconds: self.timeout,
            ..Launch::default()
        };
        // An exception is a call's answer, and the driver must hear of it at once.
        module.faults.no_quarantine = true;
        module.needs.resources.clone_from(&self.resources);
        // Workers that claim nothing would all start on one host.
        if self.cluster.is_some() && self.max_workers.is_some() {
            module.needs.resources.entry(CPU.into()).or_insert(Amount::ONE);
        }
        Ok(spec)
    }

    /// As the hosts are now.
    fn most_workers(&self, cluster: &str, client: &mut Client) -> Result<u64> {
        if let Some(count) = self.max_workers {
            return Ok(count.into());
        }
        let cpu = self.resources.get(CPU).unwrap_or(&Amount::ONE).as_f64();
        if client.in_task() {
            return Ok(((f64::from(JobLimit::ONE_PER_CPU.on_this_machine()?) / cpu) as u64).max(1));
        }
        let mut hosts = client.call(ask::Hosts)?;
        hosts.retain(|host| host.status == HostStatus::Up && host.cluster == cluster);
        let workers = hosts.iter().filter_map(|host| host.resources.get(CPU)).map(|has| (has.as_f64() / cpu) as u64);
        Ok(workers.sum::<u64>().max(1))
    }
}

#[derive(Serialize)]
pub struct App {
    pub id: AppId,
    blob_dir: PathBuf,
    workers: u64,
    warnings: Vec<String>,
    #[serde(skip)]
    input: InputId,
    #[serde(skip)]
    is_named: bool,
}

/// Why an executor ends.
#[derive(Clone, Copy)]
pub enum End {
    Finished,
    Aborted,
    DriverGone,
}

impl App {
    /// The context's client then holds the app's input open.
    pub fn create(settings: &Settings, context: &mut Context) -> Result<Self> {
        let blobs = BlobDirId(u64::from_le_bytes(random_bytes()));
        let blob_dir = Home(context.client.call(ask::Status)?.server.home.into()).blob_dir(blobs);
        let spec = settings.spec(blobs, &blob_dir)?;
        host::await_head(context)?;
        inheritance::warn_of_server_limits(&spec.submitter, context)?;
        let (client, input) = (&mut context.client, crate::input::new_stream_id());
        let workers = settings.most_workers(&spec.cluster, client)?;
        let Created { app, warnings, .. } =
            client.call(ask::CreateApp { spec: spec.into(), tasks: Vec::new(), input: Some(input) })?;
        client.hold_input(app, input)?;
        client.call(ask::MakeBlobDir(app))?;
        Ok(Self { id: app, blob_dir, workers, warnings, input, is_named: settings.name.is_some() })
    }

    /// An app is kept only if a later executor can use it.
    pub fn end(&self, end: End, client: &mut Client) -> Result<()> {
        let app = self.id;
        let status = match end {
            _ if !self.is_named => return client.call(ask::DeleteApp { app }),
            // Its tasks go on, so that the next run finds more of them done.
            End::DriverGone => return Ok(()),
            End::Finished => AppStatus::Finished,
            End::Aborted => AppStatus::Cancelled,
        };
        client.call(ask::SetInput { app, input: self.input, state: InputState::Closed })?;
        client.call(ask::SetAppStatus { app, status, result: None, reviver: None })?;
        let is_empty = client.call(ask::Apps(Some(app)))?.iter().all(|view| view.tasks.total() == 0);
        if is_empty { client.call(ask::DeleteApp { app }) } else { Ok(()) }
    }
}

/// What calls have returned under earlier executors of the same name.
#[derive(Default)]
pub struct Earlier {
    answers: HashMap<Vec<u8>, (AppId, Vec<u8>)>,
    /// How many calls with each digest this executor has had.
    counts: HashMap<Vec<u8>, u32>,
}

impl Earlier {
    /// Cancels what the earlier executors have left undone, so that no call runs under two of them.
    pub fn take_over(settings: &Settings, client: &mut Client) -> Result<Self> {
        let mut earlier = Self::default();
        // A task sees no app of its earlier attempts.
        let Some(name) = settings.name.as_ref().filter(|_| !client.in_task()) else { return Ok(earlier) };
        let label = Some(label_of_named()?);
        for view in app::all_apps(client)? {
            if view.name != *name || view.label != label {
                continue;
            }
            let app = view.id;
            if !view.status.has_ended() {
                client.call(ask::SetAppStatus { app, status: AppStatus::Cancelled, result: None, reviver: None })?;
            }
            if earlier.read(app, client)? == 0 {
                client.call(ask::DeleteApp { app })?;
            }
        }
        Ok(earlier)
    }

    /// Gives how many of the app's calls have returned.
    fn read(&mut self, app: AppId, client: &mut Client) -> Result<usize> {
        let (mut cursor, mut count) = (ResultCursor::default(), 0);
        while cursor.ended.is_none() {
            let page = client.call(ask::Results { app, cursor })?;
            cursor = page.next;
            for answers in page.results.iter().filter_map(|ended| Answers::read(ended.result.as_ref()?)) {
                for (key, answer) in answers.each().filter(|(_, answer)| answer.first() == Some(&RETURNED)) {
                    self.answers.insert(key.into(), (app, answer.into()));
                    count += 1;
                }
            }
        }
        Ok(count)
    }

    /// Equal calls get different keys, since each has a result of its own, as a random draw does.
    pub fn next_key(&mut self, digest: &[u8]) -> Vec<u8> {
        if digest.is_empty() {
            return Vec::new();
        }
        let count = self.counts.entry(digest.into()).or_default();
        *count += 1;
        [digest, &count.to_le_bytes()].concat()
    }

    pub fn take(&mut self, key: &[u8]) -> Option<(AppId, Vec<u8>)> {
        self.answers.remove(key)
    }
}
