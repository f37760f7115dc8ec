//! The loop's side of the engine: inputs, timers, the scheduling pass and the commit.

mod backlog;
mod dirty;
mod pass;
mod wake;

use crate::api::{agents, calls, on_end, views, watch};
use crate::ops::apps::{archive, bulk_jobs, expiry, inputs, restore};
use crate::ops::fleet::{hosts, idle_apps, scaling, slot_faults};
use crate::ops::provision::review;
use crate::ops::remote::send;
use crate::ops::tasks::retry;
use crate::ops::vtasks::{evacuation, lifecycle};
use crate::ops::{backfill, gangs, pace};
use crate::state::{Config, Effect, Input, Micros, Now, Outbox, State, Store, StoreError, Stored, Timer};
use backlog::Backlog;
use pass::Scheduler;
use scalebox_model::*;
use scalebox_protocol::{FromServer, ToAgent};
use std::collections::BTreeSet;

pub struct Engine {
    state: State,
    scheduler: Scheduler,
    backlog: Backlog,
    /// The slots that waited for the last commit.
    resumed_slots: BTreeSet<SlotId>,
}

impl Engine {
    /// Reads only the active work, so it takes no longer after ten million tasks than after ten. It gives the store
    /// back if it fails.
    pub fn load(store: Box<dyn Store>, config: Config, now: Now) -> Result<Self, (Box<dyn Store>, StoreError)> {
        let mut engine = Self {
            state: State::load(store, config, now)?,
            scheduler: Scheduler::default(),
            backlog: Backlog::default(),
            resumed_slots: BTreeSet::new(),
        };
        engine.scheduler.absorb(&mut engine.state);
        Ok(engine)
    }

    pub fn apply(&mut self, now: Now, input: Input) -> Stored<()> {
        self.state.set_clock(now);
        gangs::end::intercept(&mut self.state, input)?.map_or(Ok(()), |input| self.admit(input))?;
        self.apply_released_reports()
    }

    fn admit(&mut self, input: Input) -> Stored<()> {
        self.backlog.admit(&self.state, input).map_or(Ok(()), |input| self.handle(input))
    }

    /// A gang's report comes in like any other, once its last member has ended.
    fn apply_released_reports(&mut self) -> Stored<()> {
        while let Some(input) = self.state.take_released_report() {
            self.admit(input)?;
        }
        Ok(())
    }

    fn handle(&mut self, input: Input) -> Stored<()> {
        let state = &mut self.state;
        match input {
            Input::Agent(peer, message) if state.is_read_only() => agents::turn_agent_away(state, peer, &message),
            Input::Call(peer, role, call) => calls::on_call(state, calls::Caller::client(peer, role), call)?,
            Input::Agent(peer, message) => agents::on_agent_message(state, peer, message)?,
            Input::Gone(peer) => {
                hosts::on_agent_gone(state, peer)?;
                inputs::on_client_gone(state, peer)?;
            }
            Input::AddToken { role, fingerprint } => state.add_token(role, fingerprint),
            Input::Delivered { .. } | Input::ProviderResult(..) if state.is_read_only() => {}
            Input::ProviderResult(command_id, result) => review::on_provider_result(state, command_id, result)?,
            Input::Delivered { app, server, last, answer } => send::on_delivered(state, app, server, last, answer)?,
            Input::EndCommandResult(app, result) => on_end::on_result(state, app, result)?,
            Input::Stop => {
                bulk_jobs::purge_before_stop(state)?;
                hosts::on_stop(state);
            }
        }
        lifecycle::settle_vtasks(state)?;
        self.scheduler.absorb(state);
        Ok(())
    }

    /// Acts on the deadlines that have passed, and does a bounded piece of any bulk job and of handing out work.
    pub fn schedule(&mut self, now: Now) -> Stored<()> {
        self.state.set_clock(now);
        if self.state.is_read_only() {
            while let Some(timer) = self.state.pop_due_timer() {
                if timer == Timer::StopOverdue {
                    self.on_timer(timer)?;
                }
            }
            return watch::answer_watchers(&mut self.state);
        }
        // An app that has just got work must lose its idle timers before they fire.
        if self.state.timers().next().is_some_and(|deadline| deadline <= self.state.now()) {
            self.scheduler.review_activity(&mut self.state);
        }
        while let Some(timer) = self.state.pop_due_timer() {
            self.on_timer(timer)?;
            lifecycle::settle_vtasks(&mut self.state)?;
        }
        bulk_jobs::do_bulk_jobs(&mut self.state)?;
        self.work_off_backlog()?;
        self.apply_released_reports()?;
        self.scheduler.run(&mut self.state)?;
        // Until the pass is over, an app may look stalled or idle though it is not.
        if self.scheduler.is_at_rest() {
            watch::answer_watchers(&mut self.state)?;
            self.archive_dormant_apps()?;
        }
        Ok(())
    }

    fn work_off_backlog(&mut self) -> Stored<()> {
        self.backlog.do_piece(&mut self.state)?;
        lifecycle::settle_vtasks(&mut self.state)?;
        let mut budget = self.state.rows_per_piece();
        while let Some(input) = self.backlog.pop(&self.state, &mut budget) {
            self.handle(input)?;
        }
        Ok(())
    }

    fn on_timer(&mut self, timer: Timer) -> Stored<()> {
        let state = &mut self.state;
        match timer {
            Timer::HostSilent(host) => hosts::on_host_silent(state, host)?,
            Timer::RetriesDue => retry::release_due_retries(state)?,
            Timer::Deliver => send::send_deliveries(state)?,
            Timer::SlotRested(slot) => slot_faults::on_slot_rested(state, slot)?,
            Timer::SlotShut(slot) => evacuation::on_slot_shut(state, slot)?,
            Timer::CheckAgain(slot) => state.allow_check(slot),
            Timer::RuleOpens(module) => state.note_rule_opened(module),
            Timer::LoanEnds(attempt) => backfill::on_loan_ended(state, attempt),
            Timer::ModuleIdle(module) => idle_apps::on_module_idle(state, module)?,
            Timer::Rest(app) => on_end::review(state, app)?,
            Timer::Expire(app) => expiry::sweep(state, app)?,
            Timer::Autoscale(module) => scaling::autoscale(state, module)?,
            Timer::Pace(module) => pace::review_pace(state, module)?,
            Timer::InputsOrphaned => inputs::break_orphaned_inputs(state)?,
            Timer::Watchers => {}
            Timer::StopOverdue => review::exit_after_jobs(state),
            Timer::Provision => {
                // Work that the present hosts can take is no reason to ask for another.
                self.scheduler.run(state)?;
                review::review_provision(state)?;
            }
            Timer::JobsOverdue => state.emit(Effect::Exit),
        }
        Ok(())
    }

    fn archive_dormant_apps(&mut self) -> Stored<()> {
        let state = &mut self.state;
        while let Some(app) = state.next_archive_candidate() {
            if archive::is_dormant(state, app)? {
                archive::archive(state, views::app_view(state, app)?)?;
            } else {
                state.keep_in_memory(app);
            }
        }
        self.scheduler.absorb(state);
        Ok(())
    }

    /// Whether someone is kept waiting until this batch commits. If not, it may linger and grow.
    pub fn is_awaited(&self) -> bool {
        self.state.outbox().awaited
    }

    /// Whether a slot that the last commit has set going is still at work, and so may soon want a commit too.
    pub fn expects_slots(&self) -> bool {
        let is_at_work = |id: &SlotId| self.state.slots().get(id).is_some_and(|slot| !slot.live.queue.is_empty());
        self.resumed_slots.difference(&self.state.outbox().waiting_slots).any(is_at_work)
    }

    /// Whether it keeps inputs in memory that wait for a long list of tasks.
    pub fn holds_inputs(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether the rows that are staged belong to a list that has been accepted, and so will all become tasks.
    pub fn has_accepted_list(&self) -> bool {
        self.state.accepted_list().is_some()
    }

    pub fn has_uncommitted(&self) -> bool {
        let (state, outbox) = (&self.state, self.state.outbox());
        !outbox.effects.is_empty()
            || !outbox.confirmed.is_empty()
            || !state.is_read_only() && (state.store().has_writes() || state.has_unsaved())
    }

    pub fn commit(&mut self) -> Stored<Vec<Effect>> {
        if !self.state.is_read_only() {
            self.state.save()?;
            self.state.store_mut().commit()?;
        }
        let Outbox { mut effects, confirmed, waiting_slots, .. } = self.state.take_outbox();
        self.resumed_slots = waiting_slots;
        let confirm = |(peer, attempts)| Effect::Send(peer, FromServer::Agent(ToAgent::Confirm(attempts)));
        effects.extend(confirmed.into_iter().map(confirm));
        Ok(effects)
    }

    /// When [`Engine::schedule`] is next due, on the caller's monotonic clock.
    pub fn next_deadline(&self) -> Option<Micros> {
        let state = &self.state;
        let has_more = !state.is_read_only()
            && (state.has_bulk_jobs() || !self.backlog.is_empty() || !self.scheduler.is_at_rest());
        let deadline = if has_more { Some(state.now()) } else { state.timers().next() };
        deadline.map(|deadline| state.to_monotonic(deadline))
    }

    /// Makes the next pass look at every module. If the wake table is complete, that pass starts nothing.
    pub fn wake_all(&mut self) {
        self.scheduler.wake_all(&self.state);
    }

    /// With a small number, a few tasks are enough to make work go in pieces.
    pub fn set_rows_per_turn(&mut self, rows: usize) {
        self.state.set_rows_per_turn(rows);
    }

    /// Whether the store takes writes again. It tries a sizeable one, so that the next batch is likely to fit.
    pub fn probe_store(&mut self) -> bool {
        let (store, filler) = (self.state.store_mut(), "0".repeat(256 << 10));
        let mut write = |value| store.put_document("probe", "", value).and_then(|()| store.commit());
        let is_writable = write(Some(&filler)).and_then(|()| write(None)).is_ok();
        store.rollback();
        is_writable
    }

    /// For a state that has been restored from a backup, and takes the place of `replaced`.
    pub fn succeed(&mut self, replaced: &Self) -> Stored<()> {
        restore::succeed(&mut self.state, &replaced.state)
    }

    pub fn into_store(self) -> Box<dyn Store> {
        self.state.into_store()
    }

    pub fn config(&self) -> &Config {
        self.state.config()
    }

    /// The token with this fingerprint, or why it admits no one.
    pub fn token(&self, fingerprint: &str) -> Result<(TokenId, Role), String> {
        self.state.token(fingerprint)
    }

    pub fn is_head_up(&self) -> bool {
        self.state.is_head_up()
    }

    /// Whether a background server has a reason to stay.
    pub fn has_work(&self) -> bool {
        views::has_work(&self.state)
    }
}
