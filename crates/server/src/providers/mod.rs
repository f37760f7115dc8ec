//! Running `ssh` and Slurm's commands for the engine, each on a thread of its own.

mod slurm;
mod ssh;

use mio::Waker;
use scalebox_engine::{Errand, Finding, Input, Ticket};
use scalebox_outside::Threads;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

pub(crate) struct Errands {
    threads: Threads,
    waker: Arc<Waker>,
    answers: (Sender<Input>, Receiver<Input>),
    /// What the agents that this server starts join with. It is kept nowhere else.
    pub token: Option<scalebox_protocol::JoinToken>,
}

impl Errands {
    pub fn new(threads: Threads, waker: Arc<Waker>) -> Self {
        Self { threads, waker, answers: channel(), token: None }
    }

    pub fn start(&self, ticket: Ticket, errand: Errand) {
        let (waker, answers) = (self.waker.clone(), self.answers.0.clone());
        let token = self.token.as_ref().map(ToString::to_string).unwrap_or_default();
        self.threads.start(move || {
            let result = run(errand, &token).map_err(|error| format!("{error:#}"));
            let _server_has_gone = (answers.send(Input::ErrandDone(ticket, result)), waker.wake());
        });
    }

    pub fn next_answer(&self) -> Option<Input> {
        self.answers.1.try_recv().ok()
    }
}

fn run(errand: Errand, token: &str) -> anyhow::Result<Finding> {
    match errand {
        Errand::StartAgent(login) => ssh::start_agent(&login, token).map(Finding::LastWords),
        Errand::RemoveAgent(login) => ssh::remove_agent(&login).map(|()| Finding::Done),
        Errand::Survey(queue) => slurm::survey(&queue).map(Finding::Nodes),
        Errand::Submit { queue, host, needs } => slurm::submit(&queue, &host, &needs, token).map(Finding::Submitted),
        Errand::List { queue, known } => slurm::list(&queue, known),
        Errand::Cancel { jobs } => slurm::cancel(&jobs).map(|()| Finding::Done),
    }
}

/// A shell script under lines that set its variables. The values are quoted, so they stay text.
fn script_with(variables: &[(&str, &str)], script: &str) -> anyhow::Result<String> {
    let mut text = String::from("#!/bin/sh\n");
    for (name, value) in variables {
        text += &format!("{name}={}\n", shlex::try_quote(value)?);
    }
    Ok(text + script.trim_start_matches("#!/bin/sh\n"))
}
