//! Hosts whose agents end at a known time.

use crate::schedule::{Gate, Seat};
use crate::{Engine, Lane, Micros, SECOND, seconds};
use scalebox_model::*;

const LONGEST_DRAIN: Micros = 600 * SECOND;

#[derive(Clone, Copy)]
pub(crate) struct Lifetime {
    /// When the agent stops whatever still runs.
    pub end: Micros,
    pub length: Micros,
}

impl Lifetime {
    /// The last stretch, in which no work of unknown length starts.
    fn drain(self) -> Micros {
        (self.length / 10).min(LONGEST_DRAIN)
    }
}

impl Engine {
    pub(crate) fn set_lifetime(&mut self, host: HostId, time: Option<scalebox_protocol::TimeLeft>) {
        self.hosts.live(&host).lifetime =
            time.map(|time| Lifetime { end: self.now + seconds(time.seconds), length: seconds(time.of_seconds) });
    }

    pub(crate) fn seconds_left(&self, host: HostId) -> Option<u64> {
        self.hosts[&host].live.lifetime.map(|lifetime| lifetime.end.saturating_sub(self.now) / SECOND)
    }

    /// A vtask that has started goes on to the last moment, because it would have to start again elsewhere.
    pub(crate) fn time_gate(&self, seat: Seat, lane: &Lane) -> Gate {
        let host = &self.hosts[&seat.host];
        let Some(lifetime) = host.live.lifetime else { return Ok(()) };
        let (left, longest) = (lifetime.end.saturating_sub(self.now), self.longest_run(seat.module));
        let seconds = left / SECOND;
        if let Some(longest) = longest.filter(|longest| *longest > left) {
            let needed = longest as f64 / SECOND as f64;
            return Err(Wait::TimeLeft { host: host.name.clone(), seconds, needed });
        }
        let is_open_ended = longest.is_none() || self.role(seat.module) == Some(VtaskRole::Head);
        let drain = if is_open_ended && !lane.admitted { lifetime.drain() } else { 0 };
        if left <= drain { Err(Wait::HostEnding { host: host.name.clone(), seconds }) } else { Ok(()) }
    }

    fn longest_run(&self, module: ModuleId) -> Option<Micros> {
        self.modules[&module].live.spec.launch.task_max_seconds.map(seconds).filter(|longest| *longest > 0)
    }

    /// How many more tasks the slot may hold, if each takes as long as it is allowed to.
    pub(crate) fn tasks_in_time(&self, id: SlotId) -> usize {
        let slot = &self.slots[&id];
        let limits = self.hosts[&slot.host].live.lifetime.and_then(|life| Some((life, self.longest_run(slot.module)?)));
        match limits.filter(|_| !self.modules[&slot.module].live.spec.launch.batch_atomic) {
            Some((lifetime, longest)) => {
                ((lifetime.end.saturating_sub(self.now) / longest) as usize).saturating_sub(slot.live.queue.len())
            }
            None => usize::MAX,
        }
    }

    /// A batch system ends a job with TERM to all of its processes, and a task may get it before its runner does.
    /// That is no failure of the task. One that outlasts a host's whole life counts as lost too, so that it does not
    /// use up allocations for ever.
    pub(crate) fn is_lost_with_its_host(&self, host: HostId, outcome: Outcome, duration: Micros) -> bool {
        const TERM: i32 = 15;
        self.hosts[&host].live.lifetime.is_some_and(|lifetime| match outcome.cause {
            Cause::Signal | Cause::Exit => outcome.code == Outcome::signal(TERM).code,
            Cause::Interrupted => duration > lifetime.length / 2,
            _ => false,
        })
    }
}
