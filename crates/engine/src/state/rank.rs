//! Who goes first: higher priority, then the app with the smaller dominant share, then an app's later stages.

use super::{Micros, SECOND, State};
use scalebox_model::*;
use std::cmp::Reverse;

/// How long a module may be passed over for smaller requests of its own app before it goes first.
const PATIENCE: Micros = 2 * SECOND;
/// In one pass, apps take turns by this much of the cluster, so that filling a large one takes few turns.
const SHARE_STEP: u64 = 1_000_000_000 / 256;

/// Lower goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    class: Class,
    /// The largest part of any resource of all hosts that its app uses, in billionths.
    share: u64,
    /// Among equals, one whose slot is within its time slice goes on.
    is_out_of_slice: bool,
    last_served: Micros,
    pub app: AppId,
    /// Later stages go first, so that scratch space drains and first results come early, or in a graph the module with
    /// the longest path ahead. Services go before them.
    stage: Reverse<usize>,
}

/// Best-effort or not, and the priority. A lower class may evict a higher one.
pub(crate) type Class = (bool, Reverse<i64>);

impl Rank {
    pub fn within_slice(self) -> Self {
        Self { is_out_of_slice: false, ..self }
    }

    /// The last rank that a module of the same app and standing can have.
    pub fn last_of_app(self) -> Self {
        Self { stage: Reverse(0), ..self }
    }

    /// Whether it should have the next free resources, though the other is being served.
    pub fn is_well_before(self, other: Self) -> bool {
        (self.class, self.share / SHARE_STEP) < (other.class, other.share / SHARE_STEP)
    }
}

impl State {
    pub fn class(&self, module: ModuleId) -> Class {
        let needs = &self.module(module).live.spec.needs;
        (needs.best_effort, Reverse(needs.priority))
    }

    pub fn rank(&self, id: ModuleId) -> Rank {
        let app = self.module(id).app;
        let (share, last_served) = self.standing(app);
        Rank { class: self.class(id), share, is_out_of_slice: true, last_served, app, stage: Reverse(self.stage(id)) }
    }

    pub(super) fn stage(&self, id: ModuleId) -> usize {
        let module = self.module(id);
        if self.is_service(id) { usize::MAX } else { module.path_ahead_ms.map_or(module.live.stage, |ms| ms as usize) }
    }

    /// Whether a waiter should have what a slot of another module has, once that slot's task ends.
    pub fn goes_before(&self, waiter: ModuleId, holder: ModuleId) -> bool {
        let (own, other) = (self.rank(waiter), self.rank(holder));
        if own.class != other.class || own.app != other.app {
            return (own.class, own.share) < (other.class, other.share);
        }
        own.stage < other.stage || self.is_starving(waiter) && self.asks_for_more(waiter, holder)
    }

    /// Whether it has waited long with nothing running or, if it is mixed, for one task.
    pub fn is_starving(&self, module: ModuleId) -> bool {
        let waited_long =
            self.allocations.waiters.get(module).is_some_and(|waiter| self.now >= waiter.since + PATIENCE);
        waited_long && (self.module(module).live.demand.busy == 0 || self.is_mixed(module))
    }

    pub fn asks_for_more(&self, module: ModuleId, other: ModuleId) -> bool {
        let [own, theirs] = [module, other].map(|module| &self.module(module).live.demand.resources);
        self.wanted_size(module).members > self.wanted_size(other).members
            || own.iter().any(|(name, amount)| theirs.get(name).is_some_and(|their_amount| amount > their_amount))
    }
}
