//! Clusters, hosts and slots, and the messages of their agents.

mod clusters;
mod declare;
mod hosts;
mod shortages;
mod slot_faults;
mod slots;

use crate::control::Caller;
use crate::{Effect, Engine, PeerId, Stored};
use scalebox_model::*;
use scalebox_protocol::{CodePart, FromAgent, FromServer, ToAgent};

impl Engine {
    pub(crate) fn on_agent_message(&mut self, peer: PeerId, message: FromAgent) -> Stored<()> {
        let host = match (self.directory.agents.get(&peer), message) {
            (None, FromAgent::Hello(hello)) => return self.on_hello(peer, *hello),
            (None, _) => return Ok(()),
            (Some(host), message) => (*host, message),
        };
        self.on_host_message(peer, host.0, host.1)
    }

    fn on_host_message(&mut self, peer: PeerId, host: HostId, message: FromAgent) -> Stored<()> {
        self.hosts.live(&host).last_heard = self.now;
        match message {
            FromAgent::Hello(_) => {}
            FromAgent::Heartbeat => self.outbox.effects.push(Effect::Send(peer, FromServer::Agent(ToAgent::Heartbeat))),
            FromAgent::SlotUp(runner) => self.with_slot(host, runner, Self::on_slot_up)?,
            FromAgent::SlotEnded(runner, end) => {
                self.with_slot(host, runner, |engine, slot| engine.on_slot_ended(slot, end))?
            }
            FromAgent::HookOutput { runner, hook, output } => self.with_slot(host, runner, |engine, slot| {
                if engine.slots[&slot].hook_output.get(&hook) != Some(&output) {
                    engine.slots.edit(&slot).hook_output.insert(hook, output);
                }
                Ok(())
            })?,
            FromAgent::Gate(runner, wait) => self.with_slot(host, runner, |engine, slot| engine.on_gate(slot, wait))?,
            FromAgent::Started(attempt) if self.holds(host, attempt) => self.on_started(attempt)?,
            FromAgent::Started(_) => {}
            FromAgent::OutputChunk { attempt, index, bytes } => {
                if let Some(task) = self.flight.task(attempt).filter(|_| self.holds(host, attempt)) {
                    self.store.put_output_chunk(task.app, attempt, index, &bytes.0)?;
                }
            }
            FromAgent::LiveOutput(id, output) => self.on_live_output(host, id, output),
            FromAgent::Syncing { attempts, duration_us } => self.on_syncing(host, attempts, duration_us)?,
            FromAgent::Finished(report) => self.on_finished(host, *report)?,
            FromAgent::Returned(attempts) => {
                for attempt in attempts {
                    if self.holds(host, attempt) {
                        self.on_returned(attempt)?;
                    }
                }
            }
            FromAgent::Call { runner, attempt, call, used_vtask_dir } => {
                if let Some(attempt) = attempt.filter(|attempt| used_vtask_dir && self.holds(host, *attempt)) {
                    self.note_vtask_files_at_call(attempt)?;
                }
                let slot = self.slot_of_runner(host, runner);
                self.on_call(Caller::on_host(peer, slot, attempt), call)?;
            }
            FromAgent::Cleaned(cleanup) => self.on_cleaned(host, cleanup),
            FromAgent::Usage { host: whole, slots } => self.on_usage(host, whole, slots)?,
            FromAgent::Peaks(slots) => self.on_peaks(host, slots),
            FromAgent::FetchCode(runner) => self.on_fetch_code(peer, host, runner),
            FromAgent::Goodbye => self.on_goodbye(peer, host)?,
        }
        Ok(())
    }

    /// An agent that is turned away keeps its results and dials again.
    pub(crate) fn turn_agent_away(&mut self, peer: PeerId, message: &FromAgent) {
        match message {
            FromAgent::Hello(hello) if self.stopping && hello.name == HEAD_HOST => {
                for message in [self.welcome(), ToAgent::Shutdown] {
                    self.emit(Effect::Send(peer, FromServer::Agent(message)));
                }
            }
            FromAgent::Hello(_) | FromAgent::Goodbye => self.emit(Effect::Close(peer)),
            _ => {}
        }
    }

    pub(crate) fn slot_of_runner(&self, host: HostId, runner: RunnerId) -> Option<SlotId> {
        self.directory.runners.get(&runner).copied().filter(|slot| self.slots[slot].host == host)
    }

    fn with_slot(
        &mut self,
        host: HostId,
        runner: RunnerId,
        act: impl FnOnce(&mut Self, SlotId) -> Stored<()>,
    ) -> Stored<()> {
        self.slot_of_runner(host, runner).map_or(Ok(()), |slot| act(self, slot))
    }

    fn on_fetch_code(&mut self, peer: PeerId, host: HostId, runner: RunnerId) {
        let module = self.slot_of_runner(host, runner).map(|slot| &self.modules[&self.slots[&slot].module]);
        match module.and_then(|module| module.live.spec.launch.code.as_ref()) {
            Some(code) => self.emit(Effect::ShipCode { peer, runner, directory: code.path.clone() }),
            None => self.tell(host, ToAgent::Code(runner, CodePart::Failed("the slot has ended".into()))),
        }
    }
}
