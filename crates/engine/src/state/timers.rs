//! Deadlines. Each timer is set at most once, and its handler checks that it still applies.

use super::{Micros, Now, State};
use scalebox_model::*;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    HostSilent(HostId),
    RetriesDue,
    /// Some outbox has tasks to send, or to send again.
    Deliver,
    /// A slot that died or failed may start again.
    SlotRested(SlotId),
    /// A later stage's slot may be shut for good, with vtasks waiting for it.
    SlotShut(SlotId),
    /// `check.sh` may be asked again.
    CheckAgain(SlotId),
    /// A rule that holds the module opens by the passing of time, or a verdict's deadline comes.
    RuleOpens(ModuleId),
    /// An attempt in borrowed room that has not started by now would delay the room's holder.
    LoanEnds(AttemptId),
    ModuleIdle(ModuleId),
    /// An app with an `on_end` may have come to rest.
    Rest(AppId),
    /// An app with `keep_days` may have old records.
    Expire(AppId),
    Autoscale(ModuleId),
    /// The module's running attempts are compared with its usual time.
    Pace(ModuleId),
    /// Input streams that no client has opened again since the server started are broken.
    InputsOrphaned,
    /// Only wakes the engine, for a watcher whose pause ends.
    Watchers,
    StopOverdue,
    /// Hosts may have to be started or let go.
    Provision,
    /// A stopping server waits no longer for its batch jobs to end.
    JobsOverdue,
}

#[derive(Default)]
pub(crate) struct Timers {
    by_deadline: BTreeSet<(Micros, Timer)>,
    deadlines: BTreeMap<Timer, Micros>,
}

impl Timers {
    pub fn set(&mut self, timer: Timer, deadline: Micros) {
        self.cancel(timer);
        self.deadlines.insert(timer, deadline);
        self.by_deadline.insert((deadline, timer));
    }

    pub fn set_no_later_than(&mut self, timer: Timer, deadline: Micros) {
        if self.deadlines.get(&timer).is_none_or(|set| deadline < *set) {
            self.set(timer, deadline);
        }
    }

    pub fn cancel(&mut self, timer: Timer) {
        if let Some(deadline) = self.deadlines.remove(&timer) {
            self.by_deadline.remove(&(deadline, timer));
        }
    }

    pub fn is_set(&self, timer: Timer) -> bool {
        self.deadlines.contains_key(&timer)
    }

    pub fn deadline(&self, timer: Timer) -> Option<Micros> {
        self.deadlines.get(&timer).copied()
    }

    pub fn next(&self) -> Option<Micros> {
        self.by_deadline.first().map(|(deadline, _)| *deadline)
    }

    pub fn pop_due(&mut self, now: Micros) -> Option<Timer> {
        let (_, timer) = *self.by_deadline.first().filter(|(deadline, _)| *deadline <= now)?;
        self.cancel(timer);
        Some(timer)
    }
}

impl State {
    pub fn now(&self) -> Micros {
        self.now
    }

    pub fn wall(&self) -> WallTime {
        self.wall
    }

    pub fn timers(&self) -> &Timers {
        &self.timers
    }

    pub fn set_timer(&mut self, timer: Timer, deadline: Micros) {
        self.timers.set(timer, deadline);
    }

    pub fn set_timer_no_later_than(&mut self, timer: Timer, deadline: Micros) {
        self.timers.set_no_later_than(timer, deadline);
    }

    pub fn cancel_timer(&mut self, timer: Timer) {
        self.timers.cancel(timer);
    }

    pub fn pop_due_timer(&mut self) -> Option<Timer> {
        self.timers.pop_due(self.now)
    }

    pub fn to_monotonic(&self, time: Micros) -> Micros {
        time.wrapping_sub(self.clock_offset)
    }

    pub fn set_clock(&mut self, now: Now) {
        self.now = now.monotonic.wrapping_add(self.clock_offset);
        self.wall = now.wall;
    }
}
