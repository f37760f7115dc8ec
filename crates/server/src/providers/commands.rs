//! Any batch system as a provider, through the backend's own `submit`, `alive` and `cancel`.
//!
//! A batch system may show a job's script and variables to every user. So each job has a private directory beside its
//! log, which holds its script, its token until it starts, and a mark once it has ended.

use super::batch::{BatchProvider, Listing, TIMEOUT, batch_command, job_script};
use anyhow::{Context, bail};
use scalebox_engine::{BatchQueue, JobReceipt, JobRequest, JobState, QueuedJob};
use scalebox_model::{Amount, BatchCommands, GPU, Resources, Subject};
use scalebox_outside as outside;
use scalebox_protocol::random_bytes;
use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Cursor, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

const PROLOGUE: &str = include_str!("commands_prologue.sh");
const LONGEST_ID: usize = 128;
/// How much of what `submit` has printed an error quotes.
const QUOTED_CHARACTERS: usize = 2_000;

impl BatchProvider for BatchCommands {
    fn node_sizes(&self, queue: &BatchQueue) -> anyhow::Result<Vec<Resources>> {
        Ok(vec![node_size(queue)])
    }

    fn submit(&self, queue: &BatchQueue, job: &JobRequest, token: &str) -> anyhow::Result<(String, JobReceipt)> {
        let name = format!("scalebox-{}-{:012x}", queue.cluster, u64::from_le_bytes(random_bytes()) >> 16);
        let dir = job_dir(queue, &name);
        let variables = [("name", &*name), ("job_dir", &dir.to_string_lossy()), ("system", queue.spec.system.word())];
        let script = job_script(queue, job, &variables, PROLOGUE, &node_size(queue))?;
        let written = write_job_files(&dir, &script, token).with_context(|| format!("cannot write {}", dir.display()));
        let id = written.and_then(|()| run_submit(self, queue, job, &name, script));
        if id.is_err() {
            // With no token, a job that has got into the queue all the same ends as it starts.
            let _ = fs::remove_dir_all(&dir);
        }
        Ok((id?, JobReceipt { name: Some(name), cluster: None }))
    }

    fn exclude(&self, _: &BatchQueue, _: &str, _: &BTreeSet<String>) -> anyhow::Result<()> {
        bail!("a backend of commands cannot exclude a node")
    }

    fn list(&self, queue: &BatchQueue) -> anyhow::Result<Listing> {
        let (mut listing, mut silence) = (Listing::default(), None);
        for (id, job) in &queue.jobs {
            let dir = job_dir(queue, name_of(queue, id));
            let queued = if job.has_agent {
                Some(queued(JobState::Running, "running".into()))
            } else if job.is_forgotten || dir.join("ended").exists() {
                None
            } else if silence.is_some() {
                silence.clone()
            } else {
                let asked = Instant::now();
                let answer = ask_alive(self, queue, id, !dir.join("token").exists());
                // A batch system that hangs would do so for each of the other jobs too.
                silence =
                    answer.clone().filter(|it| it.state == JobState::Unconfirmed && asked.elapsed() > TIMEOUT / 6);
                answer
            };
            match queued {
                Some(queued) => drop(listing.queued.insert(id.clone(), queued)),
                None => drop(fs::remove_dir_all(dir)),
            }
        }
        Ok(listing)
    }

    fn cancel(&self, queue: &BatchQueue, ids: &[String]) -> anyhow::Result<()> {
        for id in ids.iter().filter(|id| queue.jobs.contains_key(*id)) {
            match run(&about_job(&self.cancel, queue, id), String::new()) {
                Err(error) if !says_gone(self, &error) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}

/// A node may be shared, and then its GPUs may be other jobs'. So a job has none unless the backend says so.
fn node_size(queue: &BatchQueue) -> Resources {
    [(GPU.into(), Amount(0))].into_iter().chain(queue.spec.node.clone()).collect()
}

fn job_dir(queue: &BatchQueue, name: &str) -> PathBuf {
    Path::new(&queue.log_dir).join(name)
}

fn name_of<'a>(queue: &'a BatchQueue, id: &str) -> &'a str {
    queue.jobs[id].receipt.name.as_deref().expect("each job that `submit` queues has a name")
}

fn write_job_files(dir: &Path, script: &str, token: &str) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(dir)?;
    [("job.sh", script, 0o700), ("token", token, 0o600)].into_iter().try_for_each(|(name, text, mode)| {
        OpenOptions::new().write(true).create_new(true).mode(mode).open(dir.join(name))?.write_all(text.as_bytes())
    })
}

/// The reader of the cluster's file has refused any placeholder that has no value here.
fn fill(word: &str, values: &[(&str, &str)]) -> String {
    let value_of = |subject: &Subject| values.iter().find(|(name, _)| *subject == Subject::Name(name.to_string()));
    let filled = BatchCommands::template(word).expand(|subject| Some(value_of(subject)?.1)).ok();
    filled.map_or_else(|| word.into(), |bytes| String::from_utf8_lossy(&bytes).into())
}

fn about_job(words: &[String], queue: &BatchQueue, id: &str) -> Vec<String> {
    words.iter().map(|word| fill(word, &[("id", id), ("name", name_of(queue, id))])).collect()
}

fn run(words: &[String], input: String) -> anyhow::Result<String> {
    let (program, arguments) = words.split_first().context("the backend lacks a command")?;
    outside::run(batch_command(program).args(arguments), Cursor::new(input), TIMEOUT)
}

/// The script is also the command's standard input.
fn run_submit(
    commands: &BatchCommands,
    queue: &BatchQueue,
    job: &JobRequest,
    name: &str,
    script: String,
) -> anyhow::Result<String> {
    let (seconds, path) = (queue.spec.time_limit_seconds, job_dir(queue, name).join("job.sh"));
    let values = [
        ("name", name),
        ("script", &path.to_string_lossy()),
        ("seconds", &seconds.to_string()),
        ("minutes", &seconds.div_ceil(60).to_string()),
        ("walltime", &format!("{:02}:{:02}:{:02}", seconds / 3_600, seconds / 60 % 60, seconds % 60)),
    ];
    let predecessor = job.after.as_ref().filter(|id| queue.jobs.contains_key(*id));
    let words = commands.submit.iter().flat_map(|word| match word.as_str() {
        BatchCommands::AFTER => predecessor.map(|id| about_job(&commands.after, queue, id)).unwrap_or_default(),
        word => vec![fill(word, &values)],
    });
    let output = run(&Vec::from_iter(words), script)?;
    find_id(&output, commands.id_pattern.as_deref()).with_context(|| match outside::one_line(&output) {
        printed if printed.is_empty() => format!("{} gave no job id: it printed nothing", commands.submit[0]),
        printed => format!("{} gave no job id: {printed:.QUOTED_CHARACTERS$}", commands.submit[0]),
    })
}

/// An id goes into other commands, so it must be plain text to a shell, and no option.
fn find_id(output: &str, pattern: Option<&str>) -> Option<String> {
    let id = match pattern {
        Some(pattern) => regex::Regex::new(pattern).ok()?.captures(output)?.get(1)?.as_str(),
        None => output.trim_end().lines().last()?.trim(),
    };
    let is_plain = id.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c));
    (is_plain && id.len() <= LONGEST_ID && id.starts_with(|c: char| c.is_ascii_alphanumeric())).then(|| id.into())
}

fn queued(state: JobState, description: String) -> QueuedJob {
    QueuedJob { state, description, seconds_left: None }
}

fn says_gone(commands: &BatchCommands, error: &anyhow::Error) -> bool {
    let failure = error.downcast_ref::<outside::Failure>();
    commands.gone_text.as_ref().zip(failure).is_some_and(|(text, failure)| failure.says(text))
}

/// None if the job has surely gone.
fn ask_alive(commands: &BatchCommands, queue: &BatchQueue, id: &str, has_started: bool) -> Option<QueuedJob> {
    let answer = (!commands.alive.is_empty()).then(|| run(&about_job(&commands.alive, queue, id), String::new()));
    Some(match answer {
        Some(Err(error)) if says_gone(commands, &error) => return None,
        Some(Err(error)) => queued(JobState::Unconfirmed, format!("unconfirmed ({error:#})")),
        _ if has_started => queued(JobState::Running, "running".into()),
        Some(Ok(output)) => {
            match commands.stuck_text.iter().find_map(|text| output.lines().find(|it| it.contains(text))) {
                Some(line) => queued(JobState::Stuck, format!("queued ({})", outside::output_tail(line.as_bytes()))),
                None => queued(JobState::Pending, "queued".into()),
            }
        }
        None => queued(JobState::Pending, "submitted".into()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_one_plain_word() {
        assert_eq!(find_id("Welcome to the site\r\n4711.head\r\n\r\n", None).unwrap(), "4711.head");
        assert_eq!(find_id("Job <12> is submitted to queue <q>.\n", Some("Job <([0-9]+)>")).unwrap(), "12");
        for output in ["", "Your job 7 has been submitted", "--all", "7;rm", "$(id)", "*", &"7".repeat(200)] {
            assert_eq!(find_id(output, None), None, "{output}");
        }
    }
}
