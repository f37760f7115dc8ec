//! The dirty set: what has been woken and not yet looked at.

use crate::ops::dispatch::WakeScope;
use crate::state::{LineKey, Position, Rank, State};
use scalebox_model::*;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::rc::Rc;

/// Free room on its way down one line of waiters. It wakes one at a time, until one shows that none is left.
pub(super) struct Offer {
    pub line: Rc<LineKey>,
    /// None for quota, which is good on any host.
    pub host: Option<HostId>,
    /// The last waiter that had no use for it.
    pub after: Option<Position>,
    /// A module that knows of the room already.
    pub skip: Option<ModuleId>,
}

#[derive(Default)]
pub(super) struct DirtyModule {
    pub scope: WakeScope,
    /// What it was woken for, each with the module's position in that line.
    pub offers: Vec<(Offer, Position)>,
    /// Its key in the order. None until it has been ranked.
    rank: Option<Rank>,
}

#[derive(Default)]
pub(super) struct DirtySet {
    modules: BTreeMap<ModuleId, DirtyModule>,
    order: BTreeSet<(Rank, ModuleId)>,
    unranked: Vec<ModuleId>,
    /// Those that have no waiter woken for them.
    offers: BTreeMap<(Option<HostId>, Rc<LineKey>), Offer>,
    /// Apps that may have become idle or busy.
    pub apps: BTreeSet<AppId>,
    /// Modules whose prefetched tasks must come back, since their order now counts.
    pub newly_ordered: BTreeSet<ModuleId>,
    pub has_host_change: bool,
}

impl DirtySet {
    pub fn is_empty(&self) -> bool {
        self.modules.is_empty()
            && self.offers.is_empty()
            && self.apps.is_empty()
            && self.newly_ordered.is_empty()
            && !self.has_host_change
    }

    pub fn module(&mut self, id: ModuleId) -> &mut DirtyModule {
        let module = self.modules.entry(id).or_insert_with(|| {
            self.unranked.push(id);
            DirtyModule::default()
        });
        if let Some(rank) = module.rank.take() {
            self.order.remove(&(rank, id));
            self.unranked.push(id);
        }
        module
    }

    pub fn wake_anywhere(&mut self, id: ModuleId) {
        self.module(id).scope.anywhere = true;
    }

    pub fn wake_on_host(&mut self, id: ModuleId, host: HostId) {
        self.module(id).scope.hosts.insert(host);
    }

    pub fn wake_slot(&mut self, id: ModuleId, slot: SlotId) {
        self.module(id).scope.slots.insert(slot);
    }

    /// Two offers of one host to one line become one, which misses no waiter that either would reach.
    pub fn offer(&mut self, mut offer: Offer) {
        let key = (offer.host, offer.line.clone());
        if let Some(other) = self.offers.remove(&key) {
            offer.after = offer.after.min(other.after);
            offer.skip.take_if(|skip| other.skip != Some(*skip));
        }
        self.offers.insert(key, offer);
    }

    /// Wakes the next waiter for each offer. One that has reached the end of its line is over.
    fn pass_offers_on(&mut self, state: &State) {
        while let Some((_, offer)) = self.offers.pop_first() {
            let may_use =
                |&(.., id): &Position| Some(id) != offer.skip && offer.host.is_none_or(|host| state.may_host(id, host));
            let is_open = offer.host.is_none_or(|host| state.hosts().contains_key(&host));
            let Some(line) = state.waiters().lines().get(&offer.line).filter(|_| is_open) else { continue };
            let Some(position @ (.., id)) = line.positions(offer.after).find(may_use) else { continue };
            match offer.host {
                Some(host) => self.wake_on_host(id, host),
                None => self.wake_anywhere(id),
            }
            self.module(id).offers.push((offer, position));
        }
    }

    /// Takes out the module that goes first. Ranks change as apps are served, so each is checked when it comes up.
    pub fn pop(&mut self, state: &State) -> Option<(ModuleId, Rank, DirtyModule)> {
        loop {
            self.pass_offers_on(state);
            while let Some(id) = self.unranked.pop() {
                self.rank(state, id);
            }
            if !self.offers.is_empty() {
                continue;
            }
            let (_, id) = self.order.pop_first()?;
            let Some(rank) = self.rank(state, id) else { continue };
            if self.order.first() == Some(&(rank, id)) {
                self.order.pop_first();
                return self.modules.remove(&id).map(|module| (id, rank, module));
            }
        }
    }

    /// Puts the module in the order. One that is gone leaves its offers to those behind it.
    fn rank(&mut self, state: &State, id: ModuleId) -> Option<Rank> {
        if !state.modules().contains_key(&id) {
            let offers = self.modules.remove(&id)?.offers;
            offers.into_iter().for_each(|(offer, _)| self.offer(offer));
            return None;
        }
        let module = self.modules.get_mut(&id)?;
        let is_in_slice = |slot| state.slots().get(slot).is_some_and(|slot| state.now() < slot.live.slice_ends);
        let rank = state.rank(id);
        let rank = if module.scope.slots.first().is_some_and(is_in_slice) { rank.within_slice() } else { rank };
        self.order.insert((*module.rank.insert(rank), id));
        Some(rank)
    }

    /// The rank of the first woken module of any other app.
    pub fn first_rank_but(&self, app: AppId) -> Option<Rank> {
        let mut rank = self.order.first()?.0;
        while rank.app == app {
            let behind = (Bound::Excluded((rank.last_of_app(), ModuleId(u64::MAX))), Bound::Unbounded);
            rank = self.order.range(behind).next()?.0;
        }
        Some(rank)
    }
}
