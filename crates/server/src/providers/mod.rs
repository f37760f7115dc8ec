//! Getting hosts for the engine: its provider commands run here, each on a thread of its own.

mod batch;
mod slurm;
mod ssh;

use batch::BatchProvider;
use mio::Waker;
use scalebox_engine::{Errand, Finding, Input, Ticket};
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

    pub fn start(&self, ticket: Ticket, command: Errand) {
        let (waker, results) = (self.waker.clone(), self.results.0.clone());
        let token = self.token.as_ref().map(ToString::to_string).unwrap_or_default();
        self.threads.start(move || {
            let result = run(command, &token).map_err(|error| format!("{error:#}"));
            let _server_has_gone = (results.send(Input::ErrandDone(ticket, result)), waker.wake());
        });
    }

    pub fn next_result(&self) -> Option<Input> {
        self.results.1.try_recv().ok()
    }
}

fn run(command: Errand, token: &str) -> anyhow::Result<Finding> {
    let provider = &slurm::Slurm;
    match command {
        Errand::StartAgent(login) => ssh::start_agent(&login, token).map(Finding::LastWords),
        Errand::RemoveAgent(login) => ssh::remove_agent(&login).map(|()| Finding::Done),
        Errand::Survey(queue) => provider.node_sizes(&queue).map(Finding::Nodes),
        Errand::Submit { queue, host, needs } => {
            batch::submit(provider, &queue, &host, &needs, token).map(Finding::Submitted)
        }
        Errand::List { queue, known } => batch::list(provider, &queue, known),
        Errand::Cancel { jobs } => provider.cancel(&jobs).map(|()| Finding::Done),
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
