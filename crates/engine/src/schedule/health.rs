//! Quarantine: telling a bad place from bad tasks, by comparing places.
//!
//! A place where three different tasks fail in a row is suspected. It pauses, and its failures are doubted, until the
//! module succeeds elsewhere (quarantine, and a free run for those tasks) or no other place can give a result.

use super::Seat;
use super::gates::Gate;
use crate::state::entities::Phase;
use crate::state::timers::Timer;
use crate::{Engine, Micros, SECOND, Spot, Stored, Task, TaskState, back_off};
use scalebox_model::*;
use serde::{Deserialize, Serialize};

const FAILURES_IN_A_ROW: usize = 3;
const FIRST_PROBE_PAUSE: Micros = 2 * SECOND;
const LONGEST_PROBE_PAUSE: Micros = 600 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Place {
    Host(HostId),
    Slot(SlotId),
}

impl Place {
    fn holds(self, seat: Seat) -> bool {
        self == Self::Host(seat.host) || seat.slot.is_some_and(|slot| self == Self::Slot(slot))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Health {
    /// The tasks that have failed here since the last success here.
    streak: Vec<TaskId>,
    /// The module has succeeded elsewhere during the streak.
    outdone: bool,
    verdict: Verdict,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
enum Verdict {
    #[default]
    None,
    Suspected,
    Quarantined {
        probes: u32,
        next_probe: Micros,
    },
}

impl Engine {
    fn verdicts(&self, seat: Seat) -> impl Iterator<Item = &(Place, Health)> {
        let health = self.modules[&seat.module].health.iter();
        health.filter(move |(place, health)| health.verdict != Verdict::None && place.holds(seat))
    }

    pub(crate) fn is_set_aside(&self, seat: Seat) -> bool {
        self.verdicts(seat).next().is_some()
    }

    pub(crate) fn health_gate(&self, seat: Seat) -> Gate {
        let module = &self.modules[&seat.module].live;
        let is_busy = |place: Place| {
            module
                .slots
                .running
                .iter()
                .any(|slot| place.holds(self.seat(*slot)) && !self.slots[slot].live.queue.is_empty())
        };
        let pauses = |(place, health): &&(Place, Health)| match health.verdict {
            Verdict::Quarantined { next_probe, .. } => {
                let may_probe = self.now >= next_probe && !module.spec.faults.never_rerun && !is_busy(*place);
                !may_probe && self.works_elsewhere(seat.module, *place)
            }
            _ => true,
        };
        self.verdicts(seat).find(pauses).map_or(Ok(()), |entry| Err(self.describe(entry)))
    }

    /// Why the seat has been set aside, if it has.
    pub(crate) fn verdict(&self, seat: Seat) -> Option<Wait> {
        self.verdicts(seat).next().map(|entry| self.describe(entry))
    }

    fn describe(&self, (place, health): &(Place, Health)) -> Wait {
        let place = self.place_name(*place);
        match health.verdict {
            Verdict::Quarantined { next_probe, .. } => {
                Wait::Quarantined { place, seconds: next_probe.saturating_sub(self.now) as f64 / SECOND as f64 }
            }
            _ => Wait::Suspected { place, failures: health.streak.len() as u64 },
        }
    }

    fn place_name(&self, place: Place) -> String {
        match place {
            Place::Host(host) => format!("host {}", self.hosts[&host].name),
            Place::Slot(slot) => format!("slot {slot} on {}", self.hosts[&self.slots[&slot].host].name),
        }
    }

    /// The places of a slot that have another to be compared with.
    fn compared_places(&self, seat: Seat) -> Vec<Place> {
        let module = &self.modules[&seat.module].live;
        if module.spec.faults.no_quarantine {
            return Vec::new();
        }
        let host =
            (self.hosts.len() > 1 && self.seats(seat.module).any(|other| other.host != seat.host)).then_some(seat.host);
        let is_a_place = |slot: &SlotId| !self.slots[slot].elastic || !self.devices_of(*slot).is_empty();
        let slot = seat.slot.filter(|slot| is_a_place(slot) && module.slots.by_index.len() > 1);
        host.map(Place::Host).into_iter().chain(slot.map(Place::Slot)).collect()
    }

    fn seats_outside(&self, module: ModuleId, place: Place) -> impl Iterator<Item = Seat> {
        self.seats(module).filter(move |seat| !place.holds(*seat) && self.is_usable(*seat))
    }

    /// Whether some other place runs a task of the module, or is about to. A gate that holds it there is taken to open
    /// while other stages move, since they give back permits and disk space.
    fn works_elsewhere(&self, id: ModuleId, place: Place) -> bool {
        let mut stages = self.apps[&self.modules[&id].app].modules.iter();
        let gates_may_open = stages.any(|stage| *stage != id && self.is_moving(*stage));
        let has_task =
            |seat| if gates_may_open { !self.lanes_for(seat).is_empty() } else { self.has_admissible_task(seat) };
        self.seats_outside(id, place).any(|seat| {
            seat.slot.is_some_and(|slot| !self.slots[&slot].live.queue.is_empty())
                || self.module_gate(id).is_ok() && has_task(seat)
        })
    }

    fn is_moving(&self, id: ModuleId) -> bool {
        let counts = self.modules[&id].shown_counts();
        counts.queued + counts.running > 0
            || self.has_ready(id)
                && self.module_gate(id).is_ok()
                && self.seats(id).any(|seat| self.has_admissible_task(seat))
    }

    /// Also while another place is idle and earlier stages may still send it something.
    fn may_hear_from_elsewhere(&self, id: ModuleId, place: Place) -> bool {
        let module = &self.modules[&id];
        let app = &self.apps[&module.app];
        let own = module.count(TaskState::Queued) + module.count(TaskState::Running);
        let more_may_come = app.live.leased_tasks > own || !app.open_inputs.is_empty();
        self.works_elsewhere(id, place)
            || more_may_come && !self.has_ready(id) && self.seats_outside(id, place).next().is_some()
    }

    pub(crate) fn on_failure(&mut self, mut task: Task, slot: SlotId) -> Stored<()> {
        let (seat, id) = (self.seat(slot), task.id);
        let earlier = task.extra.failed_at.replace((seat.host, slot));
        if std::mem::take(&mut task.extra.on_free_run) {
            // It fails here too, so the fault is the task's.
            let accused = earlier.map(|(host, slot)| Seat { module: seat.module, host, slot: Some(slot) });
            self.charge(task)?;
            return self.clear_places(seat.module, |place, health| {
                health.streak.contains(&id) && accused.is_some_and(|accused| place.holds(accused))
            });
        }
        let may_rerun = !self.modules[&seat.module].live.spec.faults.never_rerun;
        if self.is_probe(seat, &task) {
            self.delay_probe(seat);
            if may_rerun {
                task.extra.on_free_run = !task.spot().is_bound();
                let spot = self.elsewhere(&task);
                return self.requeue(task, spot, None);
            }
        }
        let places = self.compared_places(seat);
        for place in &places {
            let health = self.health_mut(seat.module, *place);
            if !matches!(health.verdict, Verdict::Quarantined { .. }) && !health.streak.contains(&id) {
                health.streak.push(id);
            }
        }
        let excusable = may_rerun && !places.is_empty() && !task.spot().is_bound();
        if excusable && self.verdicts(seat).any(|(_, health)| health.verdict == Verdict::Suspected) {
            return self.doubt(task);
        }
        let mut is_doubted = false;
        for place in places {
            is_doubted |= self.suspect_if_due(seat.module, place, id)?;
        }
        if is_doubted && excusable {
            return self.doubt(task);
        }
        task.extra.provisional =
            excusable && self.modules[&seat.module].health.iter().any(|(_, health)| health.streak.contains(&id));
        self.charge(task)
    }

    /// Whether the task ran in a quarantined place at no cost. One that is bound there has to pay once nothing runs
    /// elsewhere, or it would never end.
    fn is_probe(&self, seat: Seat, task: &Task) -> bool {
        self.verdicts(seat).filter(|(_, health)| health.verdict != Verdict::Suspected).any(|(place, _)| {
            match task.spot().is_bound() {
                true => self.works_elsewhere(seat.module, *place),
                false => self.seats_outside(seat.module, *place).next().is_some(),
            }
        })
    }

    fn health_mut(&mut self, module: ModuleId, place: Place) -> &mut Health {
        let health = &mut self.modules.edit(&module).health;
        let index = health.iter().position(|(known, _)| *known == place).unwrap_or_else(|| {
            health.push((place, Health::default()));
            health.len() - 1
        });
        &mut health[index].1
    }

    /// Pauses the place if its streak is long enough, and takes back the failures before `latest`.
    fn suspect_if_due(&mut self, module: ModuleId, place: Place, latest: TaskId) -> Stored<bool> {
        let health = self.health_mut(module, place).clone();
        if health.verdict != Verdict::None || health.streak.len() < FAILURES_IN_A_ROW {
            return Ok(false);
        }
        self.health_mut(module, place).verdict = Verdict::Suspected;
        self.agenda.suspicious.insert(module);
        for id in health.streak.into_iter().filter(|id| *id != latest) {
            let task = self.task(id)?;
            let failed_here =
                task.extra.failed_at.is_some_and(|(host, slot)| place.holds(Seat { module, host, slot: Some(slot) }));
            if task.state == TaskState::Failed && task.extra.provisional && failed_here {
                self.doubt(task)?;
            }
        }
        for slot in self.modules[&module].live.slots.running.clone() {
            if place.holds(self.seat(slot)) {
                self.recall(slot, 0);
            }
        }
        self.wake_module(module);
        Ok(true)
    }

    fn doubt(&mut self, task: Task) -> Stored<()> {
        self.loosen_head(&task)?;
        self.move_task(task, TaskState::Doubted, |task| task.extra.provisional = false)
    }

    pub(crate) fn note_success(&mut self, module: ModuleId, slot: SlotId) -> Stored<()> {
        if self.modules[&module].health.is_empty() {
            return Ok(());
        }
        let seat = self.seat(slot);
        for (place, health) in self.modules[&module].health.clone() {
            match health.verdict {
                _ if place.holds(seat) => {}
                Verdict::Suspected => self.quarantine(module, place)?,
                _ if !health.outdone => self.health_mut(module, place).outdone = true,
                _ => {}
            }
        }
        self.clear_places(module, |place, _| place.holds(seat))
    }

    /// An idle slot of each place that has failed a task or two while the module succeeded elsewhere. These are served
    /// first: under a light load they would get no more work, and their failures would stand untested.
    pub(super) fn slots_on_trial(&self, id: ModuleId) -> Vec<SlotId> {
        let module = &self.modules[&id];
        if module.count(TaskState::Failed) == 0 || module.live.spec.faults.never_rerun || !self.has_ready(id) {
            return Vec::new();
        }
        let undecided = module.health.iter().filter(|(_, health)| health.verdict == Verdict::None && health.outdone);
        let last_failed = || module.live.slots.idle.iter().rev().take_while(|(last_failed, ..)| *last_failed);
        let idle_slot = |place: Place| last_failed().map(|(.., slot)| *slot).find(|slot| place.holds(self.seat(*slot)));
        undecided.filter_map(|(place, _)| idle_slot(*place)).collect()
    }

    /// Where a new task of an idle elastic module should go. Its one slot would take every task that comes alone, so
    /// a host that has just failed one would never be compared with another.
    pub(crate) fn spot_for_comparison(&self, id: ModuleId) -> Option<Spot> {
        let module = &self.modules[&id];
        let untested = module.health.iter().filter(|(_, health)| health.verdict == Verdict::None && !health.outdone);
        let (Place::Host(host), _) = untested.max_by_key(|(_, health)| health.streak.last())? else { return None };
        let is_idle =
            [TaskState::Ready, TaskState::Queued, TaskState::Running].map(|state| module.count(state)) == [0; 3];
        let may_gain = !module.live.spec.faults.never_rerun && self.role(id).is_none();
        (is_idle && may_gain && self.is_elastic(id) && self.has_other_host(id, *host))
            .then_some(Spot::AwayFromHost(*host))
    }

    pub(crate) fn watch_health(&mut self, module: ModuleId) {
        for (_, health) in &self.modules[&module].health {
            if health.verdict != Verdict::None {
                self.agenda.suspicious.insert(module);
            }
            if let Verdict::Quarantined { next_probe, .. } = health.verdict
                && next_probe > self.now
            {
                self.timers.set_no_later_than(Timer::ProbeDue(module), next_probe);
            }
        }
    }

    /// Decides for each suspected place that no result elsewhere will decide.
    pub(super) fn review_health(&mut self, module: ModuleId) -> Stored<()> {
        for (place, health) in self.modules[&module].health.clone() {
            match health.verdict {
                Verdict::Suspected | Verdict::Quarantined { .. } if self.waits_in_vain(module, place) => {
                    self.clear_places(module, |other, _| other == place)?;
                }
                Verdict::Suspected if self.may_hear_from_elsewhere(module, place) => {}
                Verdict::Suspected if health.outdone && self.seats_outside(module, place).next().is_some() => {
                    self.quarantine(module, place)?;
                }
                Verdict::Suspected => self.clear_places(module, |other, _| other == place)?,
                Verdict::Quarantined { .. } => self.serve_quarantined(module, place)?,
                Verdict::None => {}
            }
        }
        self.agenda.suspicious.remove(&module);
        self.watch_health(module);
        Ok(())
    }

    /// Whether another place seems about to run a task although the whole cluster stands still, as when the place that
    /// is set aside holds the resources for it.
    fn waits_in_vain(&self, module: ModuleId, place: Place) -> bool {
        let is_changing = |slot: &SlotId| matches!(self.slots[slot].phase, Phase::Starting | Phase::Stopping);
        self.flight.attempts.is_empty()
            && self.agenda.woken.is_empty()
            && self.works_elsewhere(module, place)
            && !self.directory.runners.values().any(is_changing)
    }

    /// Tasks that are bound to a quarantined place run once nothing else does, and no event there says so.
    fn serve_quarantined(&mut self, module: ModuleId, place: Place) -> Stored<()> {
        if !self.has_ready(module) || self.works_elsewhere(module, place) {
            return Ok(());
        }
        let seats: Vec<_> = self.seats(module).filter(|seat| place.holds(*seat)).collect();
        let slots = seats.iter().filter_map(|seat| seat.slot).collect();
        self.serve(
            module,
            &super::Woken {
                anywhere: false,
                hosts: seats.iter().filter(|seat| seat.slot.is_none()).map(|seat| seat.host).collect(),
                slots,
            },
        )
    }

    fn quarantine(&mut self, module: ModuleId, place: Place) -> Stored<()> {
        let next_probe = self.now + FIRST_PROBE_PAUSE;
        let health = self.health_mut(module, place);
        health.verdict = Verdict::Quarantined { probes: 0, next_probe };
        for id in health.streak.clone() {
            let mut task = self.task(id)?;
            if task.state == TaskState::Doubted {
                task.extra.on_free_run = true;
                let spot = self.elsewhere(&task);
                self.requeue(task, spot, None)?;
            }
        }
        self.watch_health(module);
        self.wake_module(module);
        let text =
            format!("{} is quarantined for module {}", self.place_name(place), self.modules[&module].live.spec.name);
        self.log(Some(self.modules[&module].app), "quarantine", "warn", text)
    }

    fn delay_probe(&mut self, seat: Seat) {
        let now = self.now;
        for (_, health) in self.modules.edit(&seat.module).health.iter_mut().filter(|(place, _)| place.holds(seat)) {
            if let Verdict::Quarantined { probes, next_probe } = &mut health.verdict
                && *next_probe <= now
            {
                *probes += 1;
                *next_probe = now + back_off(FIRST_PROBE_PAUSE, *probes, LONGEST_PROBE_PAUSE);
            }
        }
    }

    /// Forgets these places' streaks. Their failures become final, unless another place's streak holds them too.
    fn clear_places(&mut self, module: ModuleId, select: impl Fn(Place, &Health) -> bool) -> Stored<()> {
        if !self.modules[&module].health.iter().any(|(place, health)| select(*place, health)) {
            return Ok(());
        }
        let cleared: Vec<_> =
            self.modules.edit(&module).health.extract_if(.., |(place, health)| select(*place, health)).collect();
        for (place, health) in &cleared {
            if let (Place::Host(host), Verdict::Quarantined { .. }) = (place, health.verdict) {
                self.join_progress(module, *host)?;
            }
        }
        for id in cleared.into_iter().flat_map(|(_, health)| health.streak) {
            let holders = self.modules[&module].health.iter().filter(|(_, health)| health.streak.contains(&id));
            let verdicts: Vec<_> = holders.map(|(_, health)| health.verdict).collect();
            let mut task = self.task(id)?;
            if task.state == TaskState::Doubted && !verdicts.contains(&Verdict::Suspected) {
                self.charge(task)?;
            } else if task.extra.provisional && !verdicts.contains(&Verdict::None) {
                task.extra.provisional = false;
                self.apps.live(&task.app).version += 1;
                self.save_task(task)?;
            }
        }
        self.wake_module(module);
        Ok(())
    }

    /// For `slot recover`, and for places that go away. Says whether the place had been set aside.
    pub(crate) fn clear_place(&mut self, module: ModuleId, place: Place) -> Stored<bool> {
        let health = &self.modules[&module].health;
        let was_set_aside = health.iter().any(|(known, health)| *known == place && health.verdict != Verdict::None);
        self.clear_places(module, |other, _| other == place).map(|()| was_set_aside)
    }

    /// Why the module's doubted tasks wait.
    pub(crate) fn suspicion(&self, module: ModuleId) -> Option<Wait> {
        let mut health = self.modules[&module].health.iter();
        health.find(|(_, health)| health.verdict == Verdict::Suspected).map(|entry| self.describe(entry))
    }
}
