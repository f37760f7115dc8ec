//! What a batch says once it has committed, and the events that it records.

use super::{Effect, PeerId, State, Stored};
use scalebox_model::*;
use scalebox_protocol::{Answer, FromServer, NewEvent, RequestId};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(crate) struct Outbox {
    pub effects: Vec<Effect>,
    pub confirmed: BTreeMap<PeerId, Vec<AttemptId>>,
    pub awaited: bool,
    /// The slots that stand still until the commit: for their next task, or for the answer to a call.
    pub waiting_slots: BTreeSet<SlotId>,
}

impl State {
    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub fn take_outbox(&mut self) -> Outbox {
        std::mem::take(&mut self.outbox)
    }

    pub fn answer(&mut self, peer: PeerId, id: RequestId, answer: Answer) {
        self.emit(Effect::Send(peer, FromServer::Answer(id, answer)));
    }

    /// Records one of the engine's own events.
    pub fn log(&mut self, app: Option<AppId>, tag: &str, level: &str, text: String) -> Stored<()> {
        self.store.insert_event(
            self.wall,
            &NewEvent { app, tag: tag.into(), level: level.into(), text, ..NewEvent::default() },
        )
    }

    pub fn emit(&mut self, effect: Effect) {
        self.outbox.awaited = true;
        self.outbox.effects.push(effect);
    }

    /// A host that is not connected misses the message. What it still needs is sent again after its next `Hello`.
    pub fn tell(&mut self, host: HostId, message: scalebox_protocol::ToAgent) {
        if let Some(peer) = self.fleet.hosts[&host].live.peer {
            self.emit(Effect::Send(peer, FromServer::Agent(message)));
        }
    }

    /// For a message that keeps nobody waiting, so that its batch may linger and grow.
    pub fn emit_unawaited(&mut self, effect: Effect) {
        self.outbox.effects.push(effect);
    }

    pub fn note_slot_waits(&mut self, slot: SlotId) {
        self.outbox.waiting_slots.insert(slot);
    }

    pub fn confirm(&mut self, host: HostId, attempts: &[AttemptId]) {
        if let Some(peer) = self.fleet.hosts[&host].live.peer {
            self.outbox.confirmed.entry(peer).or_default().extend(attempts);
        }
    }

    pub fn effect_count(&self) -> usize {
        self.outbox.effects.len()
    }

    /// Takes back the effects after the first `count`, for a request that was refused after all.
    pub fn retract_effects(&mut self, count: usize) {
        self.outbox.effects.truncate(count);
    }

    pub fn insert_event(&mut self, event: &scalebox_protocol::NewEvent) -> Stored<()> {
        self.store.insert_event(self.wall, event)
    }
}
