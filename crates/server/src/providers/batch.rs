//! What all batch systems share: the script of a job, its log, and telling which jobs have gone.

use super::script_with;
use anyhow::Context;
use scalebox_engine::{BatchQueue, EndedJob, JobRequest, ProviderResult, QueuedJob};
use scalebox_model::Resources;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

const JOB_SCRIPT: &str = include_str!("batch_job.sh");

/// One batch system's commands. Each call may block, and its error is shown to the user as it is.
///
/// The engine decides when to submit and to cancel, and keeps all the state, so a provider keeps none.
pub trait BatchProvider {
    /// Each size of node that a job may get. A resource that is left out is not known.
    fn node_sizes(&self, queue: &BatchQueue) -> anyhow::Result<Vec<Resources>>;

    /// Shell lines that start every job. They set `job_id` and `node`, and put into `"$@"` the agent's options for what
    /// the job was granted.
    fn job_prologue(&self) -> &'static str;

    /// Queues `script` for one node as `job` describes it, and gives the job's id. The script must find `token` in
    /// `SCALEBOX_JOIN`, and no other user may be able to read it.
    fn submit(&self, queue: &BatchQueue, script: String, job: &JobRequest, token: &str) -> anyhow::Result<String>;

    /// Keeps a pending job from `nodes`, in place of those that it was given before. What the backend's own settings
    /// exclude stays excluded. After an error the engine replaces the job.
    fn exclude(&self, queue: &BatchQueue, id: &str, nodes: &BTreeSet<String>) -> anyhow::Result<()>;

    /// The queue's jobs. One of `known` that is in neither list has gone, and one that is queued but not in `known` is
    /// cancelled as a stray. So an outage must be an error, and never an empty list.
    fn list(&self, queue: &BatchQueue, known: &[String]) -> anyhow::Result<Listing>;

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

/// Submits a job that runs an agent, and gives its id.
pub fn submit(
    provider: &dyn BatchProvider,
    queue: &BatchQueue,
    job: &JobRequest,
    token: &str,
) -> anyhow::Result<String> {
    std::fs::create_dir_all(&queue.log_dir).with_context(|| format!("cannot make {}", queue.log_dir))?;
    // A binary that has been replaced is found under its old name.
    let binary = std::env::current_exe()?.to_string_lossy().trim_end_matches(" (deleted)").to_owned();
    let seconds = queue.spec.time_limit_seconds.to_string();
    let variables = [
        ("binary", binary.as_str()),
        ("host", &job.host),
        ("cluster", &queue.cluster),
        ("seconds", &seconds),
        ("log_dir", &queue.log_dir),
        ("scratch_dir", queue.spec.scratch_dir.as_deref().unwrap_or_default()),
        ("job_label", &queue.spec.system.job_label()),
        ("node_label", &queue.spec.system.node_label()),
    ];
    provider.submit(queue, script_with(&variables, &[provider.job_prologue(), JOB_SCRIPT])?, job, token)
}

/// Removes the log of each job that has gone, once its end has been read.
pub fn list(provider: &dyn BatchProvider, queue: &BatchQueue, known: Vec<String>) -> anyhow::Result<ProviderResult> {
    let Listing { queued, mut ended } = provider.list(queue, &known)?;
    let gone = known.into_iter().filter(|id| !queued.contains_key(id)).map(|id| {
        let log_tail = take_log(Path::new(&queue.log_dir), &id).unwrap_or_default();
        let state = ended.remove(&id);
        (id, EndedJob { state, log_tail })
    });
    Ok(ProviderResult::Jobs { gone: gone.collect(), listed: queued })
}

fn take_log(directory: &Path, id: &str) -> io::Result<String> {
    let path = directory.join(format!("{id}.log"));
    let tail = scalebox_outside::file_tail(&mut std::fs::File::open(&path)?)?;
    std::fs::remove_file(path).map(|()| tail)
}
