//! The output of running tasks. It stays with their runners, and passes through here only when someone asks for it.

use crate::{Engine, Handled, PeerId};
use scalebox_model::*;
use scalebox_protocol::{LiveOutput, OutputCursor, Reply, RequestId, ToAgent};
use std::collections::BTreeMap;

/// Questions that a host has yet to answer. A client has at most one, and asks again if it stays unanswered.
#[derive(Default)]
pub(crate) struct Followers {
    asking: BTreeMap<PeerId, (RequestId, HostId)>,
}

impl Followers {
    pub fn forget(&mut self, peer: PeerId) {
        self.asking.remove(&peer);
    }
}

impl Engine {
    /// None when the answer comes from the task's host.
    pub(crate) fn ask_for_output(
        &mut self,
        peer: PeerId,
        id: RequestId,
        task: TaskId,
        cursor: OutputCursor,
    ) -> Handled<Option<Reply>> {
        let task = self.find_task(task)?;
        let holder = task.attempt.zip(task.extra.lease).and_then(|(attempt, lease)| {
            let slot = self.slots.get(&lease.slot)?;
            self.hosts[&slot.host].live.peer.and(Some((attempt, slot.host, slot.runner?)))
        });
        let Some((attempt, host, runner)) = holder else { return Ok(Some(Reply::LiveOutput(None))) };
        self.followers.asking.insert(peer, (id, host));
        self.tell(host, ToAgent::ShowOutput(runner, id, cursor.in_attempt(attempt)));
        Ok(None)
    }

    pub(crate) fn on_live_output(&mut self, host: HostId, id: RequestId, output: Option<LiveOutput>) {
        let asker = self.followers.asking.extract_if(.., |_, question| *question == (id, host)).next();
        if let Some((peer, _)) = asker {
            self.answer(peer, id, Ok(Reply::LiveOutput(output)));
        }
    }
}
