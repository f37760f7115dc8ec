//! A member of a gang starts only once every member is ready, and member 0 succeeds only once all the others have.

use super::Slot;
use super::task::TaskRun;
use crate::runner::AgentLink;
use crate::runner::gang::{Barrier, free_port};
use crate::runner::process::Process;
use crate::wire::FromRunner;
use scalebox_model::{AttemptId, Cause, Outcome};
use scalebox_protocol::{Answer, Call, RequestId, ask};

/// Member 0's run, which has exited 0. What becomes of its outputs and its checkpoint depends on the other members.
pub(super) struct ExitedLeader {
    task: TaskRun,
    process: Process,
    call: RequestId,
}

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

    pub(super) fn await_others(&mut self, agent: &mut AgentLink, task: TaskRun, process: Process) {
        let call = Call::new(ask::AwaitOthers);
        let attempt = task.attempts[0];
        self.exited_leader = Some(ExitedLeader { task, process, call: call.id });
        agent.send(&FromRunner::Call(Some(attempt), call));
    }

    /// Gives the answer back unless it tells how the other members have ended.
    pub fn take_verdict(&mut self, agent: &mut AgentLink, id: RequestId, answer: Answer) -> Option<Answer> {
        let Some(leader) = self.exited_leader.take_if(|leader| leader.call == id) else { return Some(answer) };
        let outcome = if answer.is_ok() { Outcome::SUCCESS } else { Outcome::of(Cause::Interrupted) };
        self.task_ended(agent, leader.task, &leader.process, outcome);
        None
    }

    pub(super) fn stop_exited_leader(&mut self, agent: &mut AgentLink, attempt: AttemptId, cause: Cause) {
        if let Some(leader) = self.exited_leader.take_if(|leader| leader.task.attempts.contains(&attempt)) {
            self.task_ended(agent, leader.task, &leader.process, Outcome::of(cause));
        }
    }

    /// `MASTER_PORT` of the member that is being started.
    pub(super) fn gang_port(&self) -> u16 {
        if let Barrier::Open(_, port) = self.barrier { port } else { 0 }
    }
}
