//! What all batch systems share: the script of a job, its log, and telling which jobs have gone.

use super::script_with;
use anyhow::Context;
use scalebox_engine::{BatchQueue, EndedJob, JobReceipt, JobRequest, ProviderResult, QueuedJob};
use scalebox_model::{Resources, VISIBLE_DEVICES};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

const JOB_SCRIPT: &str = include_str!("batch_job.sh");
pub const TOKEN_VARIABLE: &str = "SCALEBOX_JOIN";
/// For each run of a command.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// One batch system's commands. Each call may block, and its error is shown to the user as it is.
///
/// The engine decides when to submit and to cancel, and keeps all the state, so a provider keeps none.
pub trait BatchProvider {
    /// Each size of node that a job may get. A resource that is left out is not known.
    fn node_sizes(&self, queue: &BatchQueue) -> anyhow::Result<Vec<Resources>>;

    /// Queues a [`job_script`] for one node as `job` describes it, and gives the job's id. The script must find `token`
    /// in `SCALEBOX_JOIN`, and no other user may be able to read it.
    fn submit(&self, queue: &BatchQueue, job: &JobRequest, token: &str) -> anyhow::Result<(String, JobReceipt)>;

    /// Keeps a pending job from `nodes`, in place of those that it was given before. What the backend's own settings
    /// exclude stays excluded. After an error the engine replaces the job.
    fn exclude(&self, queue: &BatchQueue, id: &str, nodes: &BTreeSet<String>) -> anyhow::Result<()>;

    /// The queue's jobs. One on record that is not `queued` has gone, and one that is queued but not on record is
    /// cancelled as a stray. So an outage must be an error or leave jobs unconfirmed, and never give an empty list.
    fn list(&self, queue: &BatchQueue) -> anyhow::Result<Listing>;

    /// A job that has ended already is no error.
    fn cancel(&self, queue: &BatchQueue, ids: &[String]) -> anyhow::Result<()>;
}

/// Jobs by their ids.
#[derive(Default)]
pub struct Listing {
    pub queued: BTreeMap<String, QueuedJob>,
    /// How each has ended, in the batch system's own word.
    pub ended: BTreeMap<String, String>,
}

/// A command of the batch system, which may pass its variables on to a job.
pub fn batch_command(program: &str) -> Command {
    let mut command = Command::new(program);
    // This machine's GPUs are not the node's, and a batch system stores a job's environment.
    for name in VISIBLE_DEVICES.into_iter().chain(["PGPASSWORD", TOKEN_VARIABLE]) {
        command.env_remove(name);
    }
    command
}

/// The script that runs an agent. The provider's `prologue` sets `job_id` and `node`, and puts into `"$@"` the agent's
/// options for what the job was granted. It may use the provider's `own_variables`. The agent also offers `resources`.
pub fn job_script(
    queue: &BatchQueue,
    job: &JobRequest,
    own_variables: &[(&str, &str)],
    prologue: &str,
    resources: &Resources,
) -> anyhow::Result<String> {
    // A binary that has been replaced is found under its old name.
    let binary = std::env::current_exe()?.to_string_lossy().trim_end_matches(" (deleted)").to_owned();
    let seconds = queue.spec.time_limit_seconds.to_string();
    let resources = Vec::from_iter(resources.iter().map(|(name, amount)| format!("--resource={name}={amount}")));
    let variables = [
        ("binary", binary.as_str()),
        ("host", &job.host),
        ("cluster", &queue.cluster),
        ("seconds", &seconds),
        ("resources", &resources.join(" ")),
        ("log_dir", &queue.log_dir),
        ("scratch_dir", queue.spec.scratch_dir.as_deref().unwrap_or_default()),
        ("servers_runtime_dir", &std::env::var("XDG_RUNTIME_DIR").unwrap_or_default()),
        ("job_label", &queue.spec.system.job_label()),
        ("node_label", queue.spec.system.node_label()),
    ];
    script_with(&[&variables, own_variables].concat(), &[prologue, JOB_SCRIPT])
}

pub fn submit(
    provider: &dyn BatchProvider,
    queue: &BatchQueue,
    job: &JobRequest,
    token: &str,
) -> anyhow::Result<ProviderResult> {
    std::fs::create_dir_all(&queue.log_dir).with_context(|| format!("cannot make {}", queue.log_dir))?;
    let (id, receipt) = provider.submit(queue, job, token)?;
    Ok(ProviderResult::Submitted(id, receipt))
}

/// Removes the log of each job that has gone, once its end has been read.
pub fn list(provider: &dyn BatchProvider, queue: &BatchQueue) -> anyhow::Result<ProviderResult> {
    let Listing { queued, mut ended } = provider.list(queue)?;
    let gone = queue.jobs.iter().filter(|(id, _)| !queued.contains_key(*id)).map(|(id, job)| {
        let log_tail = take_log(Path::new(&queue.log_dir), job.receipt.name.as_ref().unwrap_or(id)).unwrap_or_default();
        (id.clone(), EndedJob { state: ended.remove(id), log_tail })
    });
    Ok(ProviderResult::Jobs { gone: gone.collect(), listed: queued })
}

fn take_log(directory: &Path, id: &str) -> io::Result<String> {
    let path = directory.join(format!("{id}.log"));
    let tail = scalebox_outside::file_tail(&mut std::fs::File::open(&path)?)?;
    std::fs::remove_file(path).map(|()| tail)
}
