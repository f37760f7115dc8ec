//! Services: keeping a number of replicas up through crashes, lost hosts, drains and updates.

use super::room::Wants;
use crate::schedule::Seat;
use crate::state::entities::Phase;
use crate::state::timers::Timer;
use crate::{Engine, Lane, MILLISECOND, Micros, SECOND, Stored, back_off};
use scalebox_model::*;

const FIRST_PAUSE: Micros = 200 * MILLISECOND;
const LONGEST_PAUSE: Micros = 60 * SECOND;
/// After a life this long, the next pause is the first again.
const GOOD_LIFE: Micros = 60 * SECOND;
/// After this many short lives in a row, the host may be to blame.
const CRASHES_BEFORE_MOVING: u32 = 3;

/// A service's slots by what they count for.
#[derive(Default)]
pub(super) struct Replicas {
    pub up: Vec<SlotId>,
    pub starting: Vec<SlotId>,
    /// They have crashed, and wait out their pause.
    pub resting: Vec<SlotId>,
    /// Up, but outdated or on a drained host.
    old: Vec<SlotId>,
    /// The same, but never up: they serve no one.
    old_starting: Vec<SlotId>,
    stopping: usize,
}

impl Replicas {
    pub fn count(&self) -> usize {
        self.up.len() + self.starting.len() + self.resting.len()
    }
}

impl Engine {
    /// Whether a service should be running.
    pub(crate) fn has_service(&self) -> bool {
        self.books.measured.iter().any(|id| self.wanted_replicas(*id) > 0)
    }

    pub(super) fn wanted_replicas(&self, id: ModuleId) -> usize {
        let module = &self.modules[&id];
        let status = self.apps[&module.app].status;
        let service = module.live.spec.service.as_ref().filter(|_| !status.has_ended() && status != AppStatus::Initial);
        service.map_or(0, |service| service.replicas as usize)
    }

    pub(crate) fn replicas_lacking(&self, id: ModuleId) -> usize {
        self.wanted_replicas(id).saturating_sub(self.replicas(id).count())
    }

    pub(crate) fn outdate(&mut self, id: SlotId) {
        if let Some(claim) = &mut self.slots.edit(&id).claim {
            claim.outdated = true;
        }
        self.timers.cancel(Timer::SlotRested(id));
        self.slots.live(&id).false_starts = 0;
    }

    pub(super) fn replicas(&self, id: ModuleId) -> Replicas {
        let mut replicas = Replicas::default();
        for id in self.modules[&id].live.slots.by_index.values() {
            let slot = &self.slots[id];
            let is_old = || self.hosts[&slot.host].drained || slot.claim.as_ref().is_some_and(|claim| claim.outdated);
            match slot.phase {
                Phase::Down if self.is_spare(*id) && self.is_resting(*id) => replicas.resting.push(*id),
                Phase::Down => {}
                Phase::Stopping => replicas.stopping += 1,
                Phase::Starting if is_old() => replicas.old_starting.push(*id),
                Phase::Starting => replicas.starting.push(*id),
                Phase::On if is_old() => replicas.old.push(*id),
                Phase::On => replicas.up.push(*id),
            }
        }
        replicas
    }

    pub(super) fn keep_replicas(&mut self, id: ModuleId) -> Stored<Wants> {
        let (wanted, before) = (self.wanted_replicas(id), self.replicas(id));
        let surplus = before.up.iter().chain(&before.starting).skip(wanted);
        let replaced = before.old.iter().take((before.up.len() + before.old.len()).saturating_sub(wanted));
        for slot in surplus.chain(replaced).chain(&before.old_starting) {
            self.stop_slot(*slot);
        }
        self.start_replicas(id, wanted.saturating_sub(before.count()))?;

        let replicas = self.replicas(id);
        let missing = wanted.saturating_sub(replicas.count()) as u64;
        let mut wants = Wants { waits: missing > 0, slots: missing, ..Wants::default() };
        if missing == 0 || self.agenda.gave_way {
            return Ok(wants);
        }
        // Old replicas go one at a time, and only while all new ones are up.
        let is_steady = replicas.stopping == 0 && replicas.count() == replicas.up.len();
        if let Some(slot) = self.old_replica_in_the_way(id, &replicas.old)? {
            wants.slots = 0;
            if is_steady {
                self.stop_slot(slot);
            }
        }
        for host in self.hosts_of(id) {
            wants.on_hosts.extend(self.takes_replica(id, host)?.then_some((host, missing)));
        }
        Ok(wants)
    }

    /// A replica that keeps crashing tries the other hosts first, and takes its pause along.
    fn start_replicas(&mut self, id: ModuleId, count: usize) -> Stored<()> {
        let before = self.modules[&id].live.slots.running.clone();
        let lacks = |engine: &Self, id| engine.modules[&id].live.slots.running.len() < before.len() + count;
        let crashes = self.crashes_among(&self.slots_of(id));
        if crashes >= CRASHES_BEFORE_MOVING {
            self.start_while(id, lacks, |engine, id, host| {
                let is_untried = engine.crashes_among(engine.slots_on_host(id, host)) < CRASHES_BEFORE_MOVING;
                Ok(is_untried && engine.takes_replica(id, host)?)
            })?;
            let moved: Vec<_> = self.modules[&id].live.slots.running.difference(&before).copied().collect();
            for moved in moved {
                self.slots.live(&moved).false_starts = crashes;
            }
        }
        self.start_while(id, lacks, Self::takes_replica)
    }

    /// The longest run of short lives among those of the slots that are down.
    fn crashes_among(&self, slots: &[SlotId]) -> u32 {
        let spare = slots.iter().filter(|slot| self.is_spare(**slot));
        spare.map(|slot| self.slots[slot].live.false_starts).max().unwrap_or(0)
    }

    fn takes_replica(&self, module: ModuleId, host: HostId) -> Stored<bool> {
        Ok(self.gate_before_room(Seat { module, host, slot: None }, &Lane::default())?.is_ok())
    }

    /// An old replica whose end lets a new one start, or that must leave its host anyway. One whose replacement fits
    /// nowhere even then goes on serving.
    fn old_replica_in_the_way(&self, id: ModuleId, old: &[SlotId]) -> Stored<Option<SlotId>> {
        for slot in old {
            let host = self.slots[slot].host;
            if self.hosts[&host].drained || self.takes_replica(id, host)? && self.fits_without(id, host, &[*slot]) {
                return Ok(Some(*slot));
            }
        }
        Ok(None)
    }

    /// A replica has ended by itself. After a pause it is placed afresh.
    pub(crate) fn rest_replica(&mut self, id: SlotId, started: Micros, reason: &str) -> Stored<()> {
        let live = self.slots.live(&id);
        let crashes = if self.now >= started + GOOD_LIFE { 0 } else { live.false_starts };
        (live.false_starts, live.last_end) = (crashes + 1, reason.into());
        self.timers.set(Timer::SlotRested(id), self.now + back_off(FIRST_PAUSE, crashes, LONGEST_PAUSE));
        let Seat { module, host, .. } = self.seat(id);
        let (module, host) = (&self.modules[&module], &self.hosts[&host].name);
        let text = format!("a replica of module {} on {host} has ended: {reason}", module.live.spec.name);
        self.log(Some(module.app), "service", "warn", text)?;
        self.sync_slot(id)
    }
}
