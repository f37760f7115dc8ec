//! Placing all of a gang's members, or none.

use super::{Replay, claim};
use scalebox_model::{HostId, Wait};
use scalebox_placement::{ClaimId, Placement, Vacancy};
use std::cmp::Reverse;

/// How many members each host takes.
pub(super) type Plan = Vec<(HostId, u64)>;

impl Replay<'_> {
    fn all_hosts(&self) -> impl Iterator<Item = HostId> + use<> {
        (0..self.hosts.len() as u64).map(HostId)
    }

    pub(super) fn size(&self, item: usize) -> u64 {
        self.members(item).len() as u64
    }

    /// Whether `item` may evict `other`.
    pub(super) fn outranks(&self, item: usize, other: usize) -> bool {
        let class = |item: usize| (self.items[item].request.best_effort, Reverse(self.items[item].request.priority));
        class(item) < class(other)
    }

    pub(super) fn could_ever_start(&self, item: usize) -> bool {
        self.cell.most_copies(self.shape(item), self.all_hosts()) >= self.size(item)
    }

    /// As many of the members as would have room once the items that `ends` selects had ended. Free room comes first.
    fn share_out(&self, item: usize, ends: Option<&dyn Fn(usize) -> bool>) -> Plan {
        let (shape, mut vacancies) = (self.shape(item), Vec::new());
        for host in self.all_hosts() {
            let free = if self.cell.fits(shape, host) { self.cell.copies_without(shape, host, []) } else { 0 };
            vacancies.push(Vacancy { host, members: free, cost: 0 });
            if let Some(ends) = ends {
                let gone = self.cell.claims_on(host).into_iter().filter(|claim| ends(claim.0 as usize));
                let members = self.cell.copies_without(shape, host, gone).saturating_sub(free);
                vacancies.push(Vacancy { host, members, cost: 1 });
            }
        }
        self.cell.share_out(shape, self.size(item), vacancies)
    }

    /// The same, and None unless that is all of them.
    pub(super) fn plan(&self, item: usize, ends: Option<&dyn Fn(usize) -> bool>) -> Option<Plan> {
        Some(self.share_out(item, ends)).filter(|plan| members_in(plan) == self.size(item))
    }

    /// Books the members where there is room for all.
    pub(super) fn place_gang(&mut self, item: usize) -> Option<Vec<Placement>> {
        let (plan, shape) = (self.plan(item, None)?, self.shape(item).clone());
        let place =
            |(member, host)| self.cell.place_among(claim(member), &shape, [host]).expect("it was planned there");
        Some(self.scenario.workload.gang_of(item).zip(hosts_of(&plan)).map(place).collect())
    }

    /// Evicts lower work, but only if all members then have room. Says whether they have.
    pub(super) fn make_room_for_gang(&mut self, item: usize) -> bool {
        let is_lower = |other| self.outranks(item, other);
        let plan = self.cell.outranks_any(self.shape(item)).then(|| self.plan(item, Some(&is_lower))).flatten();
        let Some(plan) = plan else { return false };
        let (shape, mut victims) = (self.shape(item).clone(), Vec::<ClaimId>::new());
        for (member, host) in self.members(item).zip(hosts_of(&plan)) {
            if self.cell.place_among(claim(member), &shape, [host]).is_none() {
                let eviction = self.cell.preempt_among(claim(member), &shape, [host]);
                victims.extend(eviction.into_iter().flat_map(|eviction| eviction.victims));
            }
        }
        self.members(item).for_each(|member| drop(self.cell.release(claim(member))));
        self.note_eviction(&plan.iter().map(|(host, _)| *host).collect::<Vec<_>>());
        self.evict(&victims);
        true
    }

    /// None for a single request, and for a gang of which not even one member could ever fit.
    pub(super) fn why_gang_waits(&self, item: usize) -> Option<String> {
        let (members, most) = (self.size(item), self.cell.most_copies(self.shape(item), self.all_hosts()));
        let wait = match most < members {
            true => Wait::GangTooLarge { members, most },
            false => Wait::GangNoFit { members, room: members_in(&self.share_out(item, None)) },
        };
        (members > 1 && most > 0).then(|| wait.to_string())
    }
}

fn members_in(plan: &Plan) -> u64 {
    plan.iter().map(|(_, members)| members).sum()
}

/// The host of each member, in order of rank.
pub(super) fn hosts_of(plan: &Plan) -> impl Iterator<Item = HostId> {
    plan.iter().flat_map(|(host, members)| std::iter::repeat_n(*host, *members as usize))
}
