//! How results move a place from suspected to quarantined or cleared, and what becomes of its tasks.

use super::{Health, Place, Verdict};
use crate::schedule::{Seat, Woken};
use crate::state::timers::Timer;
use crate::{Engine, Micros, SECOND, Stored, Task, TaskState, back_off};
use scalebox_model::*;

const FAILURES_IN_A_ROW: usize = 3;
const FIRST_PROBE_PAUSE: Micros = 2 * SECOND;
const LONGEST_PROBE_PAUSE: Micros = 600 * SECOND;

impl Engine {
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
    pub(crate) fn review_health(&mut self, module: ModuleId) -> Stored<()> {
        for (place, health) in self.modules[&module].health.clone() {
            match health.verdict {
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

    /// Tasks that are bound to a quarantined place run once nothing else does, and no event there says so. This
    /// is outside the order of rank, so it waits until every module that was woken has had its turn.
    fn serve_quarantined(&mut self, module: ModuleId, place: Place) -> Stored<()> {
        if !self.agenda.woken.is_empty() || !self.has_ready(module) || self.works_elsewhere(module, place) {
            return Ok(());
        }
        let seats: Vec<_> = self.seats(module).filter(|seat| place.holds(*seat)).collect();
        let slots = seats.iter().filter_map(|seat| seat.slot).collect();
        self.serve(
            module,
            &Woken {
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
}
