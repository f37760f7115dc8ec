//! What the loop does besides moving messages: surviving a store that cannot be written, keeping `h0`'s agent running,
//! renewing the lock files, and exiting when there is nothing to do.

use super::{Batch, DASHBOARD, NETWORK, Server, Stop, UNIX, clock};
use crate::instance::Instance;
use crate::lock_file::{LockFile, RENEWAL};
use crate::log;
use anyhow::bail;
use scalebox_engine::{Engine, Input, StoreError};
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

const IDLE_TIME: Duration = Duration::from_secs(600);
const PROBE_PAUSE: Duration = Duration::from_millis(500);

pub(super) fn step_down(instance: Instance, is_stopping: bool, why: impl std::fmt::Display) -> Option<Instance> {
    log(format!("this server no longer leads: {why}"));
    if !is_stopping {
        return Some(instance);
    }
    instance.shut_down();
    None
}

impl Server {
    /// Drops the batch and every connection, as a crash would, and goes on from what is stored. Peers dial again and
    /// resend. After an `error` they find a server that reads but does not write, until a probe gets through.
    ///
    /// A database that cannot even be read has ended this server's session, and with it the lead.
    pub(super) fn reload(mut self, error: Option<StoreError>) -> anyhow::Result<ControlFlow<Option<Instance>, Self>> {
        let mut config = self.engine.config().clone();
        let place = &self.instance.location;
        config.server.unwritable = error.map(|error| format!("the state in {place} cannot be written: {error}"));
        log(config.server.unwritable.as_deref().unwrap_or("the state can be written again"));
        self.next_probe = config.server.unwritable.as_ref().map(|_| Instant::now() + PROBE_PAUSE);
        let mut store = self.engine.into_store();
        store.rollback();
        self.engine = match Engine::load(store, config, clock(self.clock_origin)) {
            Ok(engine) => engine,
            Err((_, error)) if self.term.is_none() => bail!("cannot read the store again: {error}"),
            Err((_, error)) => return Ok(ControlFlow::Break(step_down(self.instance, self.stop.is_some(), error))),
        };
        self.batch = Batch::default();
        for peer in self.peers.matching(|_| true) {
            self.peers.close(peer);
        }
        if self.stop.is_some() {
            self.apply(Input::Stop)?;
        }
        Ok(ControlFlow::Continue(self))
    }

    pub(super) fn store_has_room_again(&mut self) -> bool {
        let is_due = self.next_probe.is_some_and(|due| due <= Instant::now());
        if is_due {
            self.next_probe = Some(Instant::now() + PROBE_PAUSE);
        }
        is_due && self.engine.probe_store()
    }

    /// Does the upkeep that is due, and gives the next deadline.
    pub(super) fn do_upkeep(&mut self) -> Option<Instant> {
        let now = Instant::now();
        if self.accept_again.take_if(|due| *due <= now).is_some() {
            self.accept(UNIX);
            self.accept(NETWORK);
            self.accept(DASHBOARD);
        }
        let deadlines = [
            self.keep_head_agent(now),
            self.renew_locks(now),
            self.exit_if_idle(now),
            self.peers.expire_unauthenticated(now),
        ];
        deadlines.into_iter().chain([self.next_probe, self.accept_again]).flatten().min()
    }

    fn keep_head_agent(&mut self, now: Instant) -> Option<Instant> {
        if self.engine.is_head_up() || self.stop.is_some() {
            self.instance.head_agent.note_up();
            return None;
        }
        if self.instance.head_agent.next_try() <= now && self.check_locks() {
            self.instance.head_agent.start(&self.home);
        }
        Some(self.instance.head_agent.next_try())
    }

    fn renew_locks(&mut self, now: Instant) -> Option<Instant> {
        self.instance.locks.iter().find(|lock| lock.is_on_network)?;
        if self.last_renewal + RENEWAL <= now && self.check_locks() {
            self.last_renewal = now;
            self.instance.locks.iter().for_each(LockFile::renew);
        }
        Some(self.last_renewal + RENEWAL)
    }

    fn check_locks(&mut self) -> bool {
        let are_held = self.instance.locks.iter().all(LockFile::is_held);
        if !are_held {
            log(format!("{} has been removed or taken over", self.home.0.display()));
            self.stop = Some(Stop::Done);
        }
        are_held
    }

    fn exit_if_idle(&mut self, now: Instant) -> Option<Instant> {
        if !self.instance.options.background || self.stop.is_some() {
            return None;
        }
        // The one peer that is always there is `h0`.
        if self.peers.count() > 1 || self.engine.has_work() {
            self.idle_since = None;
        } else if *self.idle_since.get_or_insert(now) + IDLE_TIME <= now {
            self.stop = Some(if self.apply(Input::Stop).is_ok() { Stop::Ending } else { Stop::Done });
        }
        Some(self.idle_since? + IDLE_TIME)
    }
}
