//! A member of a gang starts only once every member is ready.

use super::Slot;
use crate::runner::AgentLink;
use crate::runner::gang::{Barrier, free_port};
use crate::wire::FromRunner;
use scalebox_model::AttemptId;

impl Slot {
    /// Whether the next task is a member that has yet to be let go.
    pub(super) fn awaits_gang(&self) -> bool {
        let task = &self.waiting[0][0];
        task.gang.is_some() && !matches!(self.barrier, Barrier::Open(attempt, _) if attempt == task.attempt)
    }

    pub(super) fn announce_member(&mut self, agent: &mut AgentLink) {
        let task = &self.waiting[0][0];
        if std::mem::replace(&mut self.barrier, Barrier::Ready(task.attempt)) != self.barrier {
            // A container with no network has no port to give, and its gang may need none.
            let port = task.gang.as_ref().filter(|member| member.rank == 0).and_then(|_| free_port().ok());
            agent.send(&FromRunner::MemberReady(task.attempt, port));
        }
    }

    pub fn start_member(&mut self, attempt: AttemptId, port: u16) {
        if self.barrier == Barrier::Ready(attempt) {
            self.barrier = Barrier::Open(attempt, port);
        }
    }

    /// `MASTER_PORT` of the member that is being started.
    pub(super) fn gang_port(&self) -> u16 {
        if let Barrier::Open(_, port) = self.barrier { port } else { 0 }
    }
}
