//! Getting hosts for the engine: its provider commands run here, each on a thread of its own.

mod batch;
mod commands;
mod sbatch_options;
mod slurm;
mod ssh;

use batch::BatchProvider;
use mio::Waker;
use scalebox_engine::{BatchQueue, CommandId, Input, ProviderCommand, ProviderResult};
use scalebox_outside::Threads;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

pub(crate) struct Providers {
    threads: Threads,
    waker: Arc<Waker>,
    results: (Sender<Input>, Receiver<Input>),
    /// What the agents that this server starts join with. It is kept nowhere else.
    pub token: Option<scalebox_protocol::JoinToken>,
}

impl Providers {
    pub fn new(threads: Threads, waker: Arc<Waker>) -> Self {
        Self { threads, waker, results: channel(), token: None }
    }

    pub fn start(&self, command_id: CommandId, command: ProviderCommand) {
        let token = self.token.as_ref().map(ToString::to_string).unwrap_or_default();
        self.on_own_thread(move || {
            Input::ProviderResult(command_id, run(command, &token).map_err(|error| format!("{error:#}")))
        });
    }

    /// For any outside command whose result the engine must hear.
    pub fn on_own_thread(&self, work: impl FnOnce() -> Input + Send + 'static) {
        let (waker, results) = (self.waker.clone(), self.results.0.clone());
        self.threads.start(move || {
            let _server_has_gone = (results.send(work()), waker.wake());
        });
    }

    pub fn next_result(&self) -> Option<Input> {
        self.results.1.try_recv().ok()
    }
}

fn provider_of(queue: &BatchQueue) -> &dyn BatchProvider {
    match &queue.spec.commands {
        Some(commands) => commands,
        None => &slurm::Slurm,
    }
}

fn run(command: ProviderCommand, token: &str) -> anyhow::Result<ProviderResult> {
    match command {
        ProviderCommand::StartAgent(login) => ssh::start_agent(&login, token).map(ProviderResult::LogTail),
        ProviderCommand::RemoveAgent(login) => ssh::remove_agent(&login).map(|()| ProviderResult::Done),
        ProviderCommand::NodeSizes(queue) => provider_of(&queue).node_sizes(&queue).map(ProviderResult::NodeSizes),
        ProviderCommand::Submit { queue, job } => batch::submit(provider_of(&queue), &queue, &job, token),
        ProviderCommand::Exclude { queue, job, nodes } => {
            provider_of(&queue).exclude(&queue, &job, &nodes).map(|()| ProviderResult::Done)
        }
        ProviderCommand::List(queue) => batch::list(provider_of(&queue), &queue),
        ProviderCommand::Cancel { queue, jobs } => {
            provider_of(&queue).cancel(&queue, &jobs).map(|()| ProviderResult::Done)
        }
    }
}

/// One shell script: lines that set the variables, and then each part. The values are quoted, so they stay text.
fn script_with(variables: &[(&str, &str)], parts: &[&str]) -> anyhow::Result<String> {
    let mut text = String::from("#!/bin/sh\n");
    for (name, value) in variables {
        text += &format!("{name}={}\n", shlex::try_quote(value)?);
    }
    text.extend(parts.iter().map(|part| part.trim_start_matches("#!/bin/sh\n")));
    Ok(text)
}
