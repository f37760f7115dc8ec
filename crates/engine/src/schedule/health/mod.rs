//! Quarantine: telling a bad place from bad tasks, by comparing places.
//!
//! A place where three different tasks fail in a row is suspected. It pauses, and its failures are doubted, until the
//! module succeeds elsewhere (quarantine, and a free run for those tasks) or no other place can give a result.

mod compare;
mod verdicts;

use super::Seat;
use super::gates::Gate;
use crate::{Engine, Micros, SECOND};
use scalebox_model::*;
use serde::{Deserialize, Serialize};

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

    /// Whether the seat is under a verdict, and so nothing to count on, even while a probe may run there.
    pub(super) fn is_set_aside(&self, seat: Seat) -> bool {
        self.verdicts(seat).next().is_some()
    }

    /// Whether the seat may take a task now. Dispatch and placement both go by this alone, so that no slot is started,
    /// kept or stopped for a task on another view than the one that hands it out.
    pub(crate) fn health_gate(&self, seat: Seat) -> Gate {
        let module = &self.modules[&seat.module].live;
        let is_busy = |place: Place| {
            module
                .slots
                .running
                .iter()
                .any(|slot| place.holds(self.seat(*slot)) && self.slots[slot].live.has_attempts())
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

    /// Why the module's doubted tasks wait.
    pub(crate) fn suspicion(&self, module: ModuleId) -> Option<Wait> {
        let mut health = self.modules[&module].health.iter();
        health.find(|(_, health)| health.verdict == Verdict::Suspected).map(|entry| self.describe(entry))
    }
}
