//! How an agent ends.

use super::Agent;
use super::outbox::Urgency;
use super::slots::Slot;
use crate::wire::ToRunner;
use scalebox_model::{Cause, working_seconds};
use scalebox_protocol::{FromAgent, SlotEnd, TimeLeft};
use std::time::{Duration, Instant};

/// How long `teardown.sh` may take, on top of its task's grace, when the whole agent stops.
const TEARDOWN_TIME: Duration = Duration::from_secs(30);
/// How long the server has to confirm the last results.
const LAST_CONFIRM_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_WAIT_FOR_SERVER: Duration = Duration::from_secs(600);

pub enum Shutdown {
    /// Slots that are left at this time are killed.
    EndingSlots(Option<Instant>),
    SaidGoodbye(Instant),
}

/// An agent's `--time-limit`.
#[derive(Clone, Copy)]
pub struct Lifetime {
    began: Instant,
    stops_tasks: Instant,
    /// Early enough that the agent can still send `Goodbye` within the limit.
    kills_tasks: Instant,
}

impl Lifetime {
    pub fn new(limit: Duration) -> Self {
        let (began, working) = (Instant::now(), Duration::from_secs_f64(working_seconds(limit.as_secs_f64())));
        Self { began, stops_tasks: began + working, kills_tasks: began + (working + limit * 3) / 4 }
    }

    pub fn time_left(self) -> TimeLeft {
        let until = |from| self.stops_tasks.saturating_duration_since(from).as_secs_f64();
        TimeLeft { seconds: until(Instant::now()), of_seconds: until(self.began) }
    }
}

/// An error that ends the agent's loop at once, with exit code 0.
#[derive(Debug, thiserror::Error)]
#[error("the agent is no longer needed")]
pub struct Unneeded;

impl Agent {
    pub(super) fn shutdown_deadline(&self) -> Option<Instant> {
        match self.shutdown {
            None => self.lifetime.map(|lifetime| lifetime.stops_tasks),
            Some(Shutdown::EndingSlots(time)) => time,
            Some(Shutdown::SaidGoodbye(time)) => Some(time),
        }
    }

    /// An agent that a program has started exits by itself once its home is removed, or once it has no work and the
    /// server has been away for long. Nobody else would end it.
    pub(super) fn check_still_needed(&self) -> Result<(), Unneeded> {
        let has_work = || self.slots.values().any(|slot| !slot.has_ended() && !slot.in_runner.is_empty());
        let is_forgotten = !self.is_connected() && self.dialer.away_since.elapsed() > LONGEST_WAIT_FOR_SERVER;
        let is_needed = || !self.machine.home_is_removed() && (!is_forgotten || has_work());
        if !self.leaves_when_forgotten || is_needed() { Ok(()) } else { Err(Unneeded) }
    }

    /// A second signal does not wait for tasks and hooks.
    pub(super) fn on_signal(&mut self) {
        match &mut self.shutdown {
            None => self.begin_shutdown(),
            Some(Shutdown::EndingSlots(time)) => *time = Some(Instant::now()),
            Some(Shutdown::SaidGoodbye(time)) => *time = Instant::now(),
        }
    }

    pub(super) fn begin_shutdown(&mut self) {
        if self.shutdown.is_some() {
            return;
        }
        let grace = self.slots.values().map(|slot| slot.recipe.grace()).max().unwrap_or_default();
        let kill_at = Instant::now() + grace + TEARDOWN_TIME;
        let kill_at = self.lifetime.map_or(kill_at, |lifetime| lifetime.kills_tasks.min(kill_at));
        self.shutdown = Some(Shutdown::EndingSlots(Some(kill_at)));
        self.dialer.never_restart_server();
        for runner in self.slots.keys().copied().collect::<Vec<_>>() {
            let attempts: Vec<_> = self.slots[&runner].in_runner.keys().copied().collect();
            self.stop_slot(runner);
            for attempt in attempts {
                self.tell_runner(runner, &ToRunner::Stop(attempt, Cause::Interrupted));
            }
        }
    }

    pub(super) fn advance_shutdown(&mut self, now: Instant) {
        if self.lifetime.is_some_and(|lifetime| lifetime.stops_tasks <= now) {
            self.begin_shutdown();
        }
        let Some(Shutdown::EndingSlots(kill_at)) = &mut self.shutdown else { return };
        if kill_at.take_if(|time| *time <= now).is_some() {
            for runner in self.slots.keys().copied().collect::<Vec<_>>() {
                self.end_slot(runner, SlotEnd::Stopped);
            }
            self.syncer.stop(Cause::Interrupted, |_| true);
            self.deliver_synced();
        }
        if self.slots.is_empty() && self.is_connected() {
            self.outbox.send(FromAgent::Goodbye, Urgency::Now);
            self.shutdown = Some(Shutdown::SaidGoodbye(now + LAST_CONFIRM_TIMEOUT));
        }
    }

    pub(super) fn may_exit(&self) -> bool {
        match self.shutdown {
            None => false,
            Some(Shutdown::EndingSlots(_)) => !self.is_connected() && self.slots.values().all(Slot::has_ended),
            Some(Shutdown::SaidGoodbye(deadline)) => {
                let is_heard = !self.has_unsent() && self.outbox.unconfirmed().next().is_none();
                is_heard || !self.is_connected() || deadline <= Instant::now()
            }
        }
    }
}
