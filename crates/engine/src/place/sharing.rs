//! Who goes first: higher priority, then the app with the smaller dominant share, then an app's later stages.

use crate::{Engine, MILLISECOND, Micros, SECOND, TaskState};
use scalebox_model::*;
use std::cmp::Reverse;

/// How long a module may be passed over for smaller requests of its own app before it goes first.
pub(super) const PATIENCE: Micros = 2 * SECOND;

const WORTH_A_HANDOVER: Micros = 80 * MILLISECOND;
const LONGEST_GATHERING: Micros = 100 * MILLISECOND;

/// In one pass, apps take turns by this much of the cluster, so that filling a large one takes few turns.
const SHARE_STEP: u64 = 1_000_000_000 / 256;

/// Lower goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    class: Class,
    share: u64,
    last_served: Micros,
    pub app: AppId,
    /// Later stages go first, so that scratch space drains and first results come early. Services go before them.
    stage: Reverse<usize>,
}

/// Best-effort or not, and the priority. A lower class may evict a higher one.
pub(super) type Class = (bool, Reverse<i64>);

impl Engine {
    pub(super) fn class(&self, module: ModuleId) -> Class {
        let needs = &self.modules[&module].live.spec.needs;
        (needs.best_effort, Reverse(needs.priority))
    }

    pub(crate) fn rank(&self, id: ModuleId) -> Rank {
        let module = &self.modules[&id];
        let app = &self.apps[&module.app].live;
        Rank {
            class: self.class(id),
            share: self.dominant_share(&app.in_use),
            last_served: app.last_served,
            app: module.app,
            stage: Reverse(if module.live.spec.service.is_some() { usize::MAX } else { module.live.stage }),
        }
    }

    /// The largest part of any resource of all hosts, in billionths.
    fn dominant_share(&self, amounts: &Resources) -> u64 {
        let share =
            |(name, amount): (&String, &Amount)| Some(amount.0 as f64 / self.books.total.get(name)?.0.max(1) as f64);
        (amounts.iter().filter_map(share).fold(0.0, f64::max) * 1e9) as u64
    }

    /// Whether the module that is being served must let another app take the next free resources.
    pub(crate) fn gives_way(&mut self, id: ModuleId) -> bool {
        if let Some(rival) = self.agenda.rival.filter(|_| !self.agenda.gave_way) {
            let own = self.rank(id);
            self.agenda.gave_way = (rival.class, rival.share / SHARE_STEP) < (own.class, own.share / SHARE_STEP);
        }
        self.agenda.gave_way
    }

    /// Whether a waiter should have what a slot of another module has, once that slot's task ends.
    pub(super) fn goes_before(&self, waiter: ModuleId, holder: ModuleId) -> bool {
        let (own, other) = (self.rank(waiter), self.rank(holder));
        if own.class != other.class || own.app != other.app {
            return (own.class, own.share) < (other.class, other.share);
        }
        own.stage < other.stage || self.is_starving(waiter) && self.asks_for_more(waiter, holder)
    }

    pub(super) fn is_starving(&self, module: ModuleId) -> bool {
        let waited_long = self.books.waiters.get(&module).is_some_and(|waiter| self.now >= waiter.since + PATIENCE);
        waited_long && self.modules[&module].live.demand.busy == 0
    }

    fn asks_for_more(&self, module: ModuleId, other: ModuleId) -> bool {
        let [own, theirs] = [module, other].map(|module| &self.modules[&module].live.demand.resources);
        own.iter().any(|(name, amount)| theirs.get(name).is_some_and(|their_amount| amount > their_amount))
    }

    /// Whether another stage's few short tasks should wait a moment for more. Handing a CPU over costs a commit, so a
    /// pipeline that did so for each task would spend its time on that.
    fn gathers_work(&self, waiter: ModuleId, holder: ModuleId) -> bool {
        let module = &self.modules[&waiter];
        let is_little = |mean: Micros| mean.saturating_mul(module.count(TaskState::Ready)) < WORTH_A_HANDOVER;
        let is_served = module.live.demand.busy > 0 || self.now < self.books.waiters[&waiter].since + LONGEST_GATHERING;
        let is_equal = module.app == self.modules[&holder].app && self.class(waiter) == self.class(holder);
        is_equal && is_served && module.live.mean_run.is_some_and(is_little)
    }

    /// Whether the slot should get no tasks ahead, because a module that goes before its own waits for what it has.
    pub(crate) fn should_run_dry(&self, slot: SlotId) -> bool {
        let (module, host) = (self.slots[&slot].module, self.slots[&slot].host);
        let mut others = self.books.waiters.iter().filter(|(id, _)| **id != module);
        let is_wanted = others.any(|(id, waiter)| {
            let shares_quota = || waiter.lacks_quota && self.project_of(*id) == self.project_of(module);
            let competes = || (waiter.contests(host) || shares_quota()) && self.goes_before(*id, module);
            waiter.holds_room_on(host) || competes() && !self.gathers_work(*id, module)
        });
        is_wanted && self.lends_cpu(slot)
    }
}
