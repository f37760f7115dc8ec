//! The slot runner: the parent of all of a slot's processes, on the host or in its container.

mod activation;
mod agent_link;
mod answer;
mod background;
mod callers;
mod checkpoints;
mod emits;
mod environment;
mod gang;
mod inventory;
mod isolation;
mod job_line;
mod members;
mod namespace;
mod output;
mod outputs;
mod phrases;
mod pipes;
mod process;
mod programs;
mod readiness;
mod record;
mod removals;
mod resident;
mod resource_limits;
mod script;
mod shell_line;
mod signals;
mod slot;
mod spawn;
mod start_dir;
mod task_log;
mod task_words;
mod timestamp;
mod ulimits;
mod work_dir;
mod writes;

use crate::wire::{CALL_SOCKET, FromRunner, RunnerConfig, ToRunner};
use agent_link::AgentLink;
use anyhow::Context;
use callers::Callers;
use checkpoints::Checkpoints;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use scalebox_protocol::{Call, WireError};
use shell_line::ShellLine;
use signals::Signals;
use slot::Slot;
use std::time::{Duration, Instant};

const AGENT: Token = Token(0);
const SIGNALS: Token = Token(1);
const TASK_OUTPUT: Token = Token(2);
const HOOK_OUTPUT: Token = Token(3);
const RESIDENT: Token = Token(4);
const SHELL_TRAPS: Token = Token(5);
const NEW_CALLERS: Token = Token(6);

struct Runner {
    signals: Signals,
    callers: Callers,
    slot: Slot,
}

/// Serves one slot at a time, for as long as the agent has any. No process of a slot outlives the slot.
pub fn run() -> anyhow::Result<()> {
    isolation::detach()?;
    let mut poll = Poll::new()?;
    let mut agent = AgentLink::connect(&poll)?;
    let mut config = agent.receive_config()?;
    let mut spare = None;
    loop {
        let (ended, is_reusable) = match Runner::new(&poll, config) {
            Ok(mut runner) => {
                runner.slot.programs.checkpoints.iter_mut().for_each(|all| all.inherited = spare.take());
                let end = (runner.serve(&mut poll, &mut agent), runner.slot.leaves_runner_as_new());
                spare = runner.slot.programs.checkpoints.take().map(Checkpoints::into_spare);
                end
            }
            Err(error) => (Ok(Some(format!("{error:#}"))), false),
        };
        process::kill_everything();
        let failure = ended?;
        if failure.is_some() || !is_reusable || process::reap(|_| {}) {
            drop(spare);
            agent.send(&FromRunner::Ended(failure));
            return Ok(agent.flush_fully()?);
        }
        agent.send(&FromRunner::Vacant);
        let Ok(next) = agent.flush_fully().and_then(|()| agent.receive_config()) else { return Ok(()) };
        config = next;
    }
}

impl Runner {
    fn new(poll: &Poll, mut config: RunnerConfig) -> anyhow::Result<Self> {
        isolation::inherit(&config);
        resource_limits::enter(&config.resource_limits)?;
        isolation::enter(&mut config)?;
        let signals = Signals::take()?;
        let callers = Callers::listen(&config.paths.slot_dir.join(CALL_SOCKET), poll.registry(), NEW_CALLERS)
            .context("cannot listen for the calls of tasks")?;
        let slot = Slot::new(config).context("cannot prepare the slot")?;
        for (descriptor, token) in [
            (signals.descriptor(), SIGNALS),
            (slot.pipes.stdout.descriptor(), TASK_OUTPUT),
            (slot.pipes.stderr.descriptor(), TASK_OUTPUT),
            (slot.pipes.hooks.descriptor(), HOOK_OUTPUT),
        ]
        .into_iter()
        .chain(slot.programs.shell_line.as_ref().and_then(ShellLine::descriptor).zip(Some(SHELL_TRAPS)))
        {
            poll.registry().register(&mut SourceFd(&descriptor), token, Interest::READABLE)?;
        }
        Ok(Self { signals, callers, slot })
    }

    /// Gives the reason if the slot has failed. An error means that a signal or the loss of the agent ended the slot.
    fn serve(&mut self, poll: &mut Poll, agent: &mut AgentLink) -> anyhow::Result<Option<String>> {
        let mut events = Events::with_capacity(64);
        // Sources with more to read than one turn has taken. The agent's first messages may have come with the config.
        let mut ready = vec![AGENT];
        loop {
            // An ended task is seen last, after its calls and after any recall of the task that would follow it.
            let mut child_ended = false;
            for token in std::mem::take(&mut ready).into_iter().chain(events.iter().map(|event| event.token())) {
                if token == SIGNALS {
                    self.signals.read().map_or(Ok(()), |signal| Err(anyhow::anyhow!("ended by signal {signal}")))?;
                    child_ended = true;
                } else if self.read(agent, token)? && !ready.contains(&token) {
                    ready.push(token);
                }
            }
            if child_ended || self.slot.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
                self.slot.watch_processes(agent);
            }
            self.slot.proceed(agent)?;
            if let Some(failure) = self.slot.end() {
                return Ok(failure);
            }
            agent.link.flush(poll.registry())?;
            let until_deadline =
                self.slot.deadline().map(|deadline| deadline.saturating_duration_since(Instant::now()));
            crate::events::wait(
                poll,
                &mut events,
                if ready.is_empty() { until_deadline } else { Some(Duration::ZERO) },
            )?;
        }
    }

    /// Says whether the source has more.
    fn read(&mut self, agent: &mut AgentLink, token: Token) -> Result<bool, WireError> {
        match token {
            TASK_OUTPUT => return Ok(self.slot.read_output()),
            HOOK_OUTPUT => return Ok(self.slot.read_hook_output()),
            RESIDENT => return Ok(self.slot.read_answers(agent)),
            SHELL_TRAPS => self.slot.programs.shell_line.iter_mut().for_each(ShellLine::read_trap_pipe),
            AGENT => {
                while let Some(message) = agent.link.receive()? {
                    self.on_agent_message(agent, message);
                }
            }
            caller => {
                let calls = if caller == NEW_CALLERS { self.callers.accept() } else { self.callers.read(caller) };
                calls.into_iter().for_each(|(call, named)| self.take_call(agent, call, named));
            }
        }
        Ok(false)
    }

    fn on_agent_message(&mut self, agent: &mut AgentLink, message: ToRunner) {
        match message {
            ToRunner::Configure(_) => unreachable!("a runner is configured only while it has no slot"),
            ToRunner::Run(tasks) => self.slot.enqueue(agent, tasks),
            ToRunner::Recall(mut attempts) => {
                attempts.sort();
                self.slot.give_back(agent, |attempt| attempts.binary_search(&attempt).is_ok());
            }
            ToRunner::StartMember(attempt, port) => self.slot.start_member(attempt, port),
            ToRunner::Stop(attempt, cause) => self.slot.stop(agent, attempt, cause),
            ToRunner::ShowOutput(id, cursor) => agent.send(&FromRunner::LiveOutput(id, self.slot.output_since(cursor))),
            ToRunner::StopRunning(cause) => self.slot.stop_running(cause),
            ToRunner::End => self.slot.wind_down(agent),
            ToRunner::InContactUntil(time) => self.slot.declared.in_contact_until = time,
            ToRunner::Answer(id, answer) => {
                let answer = self.slot.take_members(agent, id, *answer);
                if let Some(answer) = answer.and_then(|answer| self.slot.take_verdict(agent, id, answer)) {
                    self.callers.answer(id, answer);
                }
            }
        }
    }

    fn take_call(&mut self, agent: &mut AgentLink, call: Call, named: Option<scalebox_model::TaskId>) {
        let id = call.id;
        if let Some(answer) = self.slot.take_call(agent, call, named) {
            self.callers.answer(id, answer);
        }
    }
}
