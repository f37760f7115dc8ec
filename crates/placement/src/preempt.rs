//! Making room by eviction.

use crate::claims::Stage;
use crate::request::Rank;
use crate::{Cell, ClaimId, Shape};
use scalebox_model::HostId;
use std::cmp::Reverse;
use std::sync::Arc;

/// Sets of victims tried on one host in search of a cheaper one than the greedy choice.
const SETS_PER_HOST: usize = 512;
/// Once this many hosts have offered a set, the cheapest is taken if it evicts only the lowest rank that there is.
const HOSTS_COMPARED: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Eviction {
    pub host: HostId,
    /// To be stopped, and released when they have ended. None are needed if enough work is leaving already.
    pub victims: Vec<ClaimId>,
    /// Lower holds that were in the way. They have been released, and their owners wait as before.
    pub broken_holds: Vec<ClaimId>,
}

/// Compared field by field. Idle claims and holds lose no work, so they count only in the last two.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    highest: Option<Rank>,
    running: usize,
    priorities: i128,
    claims: usize,
    /// Millionths of the host.
    size: i64,
}

impl Cost {
    fn plus(self, other: Self) -> Self {
        Self {
            highest: self.highest.max(other.highest),
            running: self.running + other.running,
            priorities: self.priorities + other.priorities,
            claims: self.claims + other.claims,
            size: self.size + other.size,
        }
    }
}

type Victims = (Cost, Vec<ClaimId>);

impl Cell {
    /// For a request that does not fit: finds the cheapest lower-ranked or idle claims whose end makes room, marks
    /// them as leaving, and holds the room under `id` for [`Cell::place_held`]. Changes nothing if no set makes room.
    pub fn preempt(&mut self, id: ClaimId, shape: &Shape) -> Option<Eviction> {
        self.lowest_rank_below(shape)?;
        let hosts: Vec<HostId> = self.hosts.keys().copied().collect();
        // Starting somewhere else each time avoids walking again over the hosts that earlier calls have cleared.
        let (early, late) = hosts.split_at(self.bookings as usize * HOSTS_COMPARED % hosts.len());
        self.preempt_among(id, shape, late.iter().chain(early).copied())
    }

    /// As [`Cell::preempt`], among the given hosts only.
    pub fn preempt_among(
        &mut self,
        id: ClaimId,
        shape: &Shape,
        hosts: impl IntoIterator<Item = HostId>,
    ) -> Option<Eviction> {
        self.preempt_sparing(id, shape, hosts, &|_| false)
    }

    /// As [`Cell::preempt_among`], and no claim that is `spared` is a victim.
    pub fn preempt_sparing(
        &mut self,
        id: ClaimId,
        shape: &Shape,
        hosts: impl IntoIterator<Item = HostId>,
        spared: &dyn Fn(ClaimId) -> bool,
    ) -> Option<Eviction> {
        let lowest = self.lowest_rank_below(shape)?;
        let (mut best, mut offers): (Option<(Cost, HostId, Vec<ClaimId>)>, usize) = (None, 0);
        for host in hosts {
            let Some((cost, victims)) = self.victims_on(shape, host, spared) else { continue };
            best = best.into_iter().chain([(cost, host, victims)]).min();
            offers += 1;
            if offers >= HOSTS_COMPARED && best.as_ref().is_some_and(|(cost, ..)| cost.highest <= lowest) {
                break;
            }
        }
        let (_, host, mut chosen) = best?;
        chosen.sort_unstable();
        let (broken_holds, victims): (Vec<_>, Vec<_>) = chosen.into_iter().partition(|claim| self.is_held(*claim));
        broken_holds.iter().for_each(|hold| drop(self.release(*hold)));
        victims.iter().for_each(|victim| self.set_leaving(*victim));
        self.prepare_scorer();
        let placement = self.without(&self.leaving(host), |cell| cell.placement_on(&shape.need, host));
        self.book(id, shape, placement, Stage::Held);
        Some(Eviction { host, victims, broken_holds })
    }

    pub(crate) fn lowest_rank_below(&self, shape: &Shape) -> Option<Option<Rank>> {
        self.ranks.keys().next().copied().filter(|lowest| *lowest < Some(shape.rules.rank))
    }

    pub(crate) fn leaving(&self, host: HostId) -> Vec<ClaimId> {
        let mut claims = self.claims_on(host);
        claims.retain(|claim| self.claims[claim].stage == Stage::Leaving);
        claims
    }

    fn victims_on(&mut self, shape: &Shape, id: HostId, spared: &dyn Fn(ClaimId) -> bool) -> Option<Victims> {
        let host = self.hosts.get(&id).filter(|host| host.open)?;
        self.ever(&shape.need, host).ok()?;
        let may_evict = |id: &ClaimId| {
            let claim = &self.claims[id];
            // An idle claim of the very same shape would only be swapped for its twin.
            let twin = Arc::ptr_eq(&claim.shape.need, &shape.need) && claim.shape.rules == shape.rules;
            claim.stage != Stage::Leaving && claim.rank() < Some(shape.rules.rank) && !twin && !spared(*id)
        };
        let candidates = host.claims.iter().copied().filter(may_evict).collect();
        self.without(&self.leaving(id), |cell| {
            cell.cheapest(candidates, &|cell| cell.filter(shape, &cell.hosts[&id]).is_ok())
        })
    }

    /// The cheapest set of `candidates` without which `enough` holds. Each of its members is needed.
    pub(crate) fn cheapest_victims(
        &mut self,
        candidates: Vec<ClaimId>,
        enough: &dyn Fn(&Self) -> bool,
    ) -> Option<Vec<ClaimId>> {
        self.cheapest(candidates, enough).map(|(_, victims)| victims)
    }

    fn cheapest(&mut self, candidates: Vec<ClaimId>, enough: &dyn Fn(&Self) -> bool) -> Option<Victims> {
        let mut costs: Vec<(Cost, ClaimId)> = candidates.iter().map(|id| (self.cost(*id), *id)).collect();
        // Of equals, the youngest has least work to lose.
        costs.sort_by_key(|(cost, id)| (*cost, Reverse(self.claims[id].order)));
        let needed = self.spare_dearest(&costs, enough)?;
        let mut best = total(&needed);
        costs.retain(|(cost, _)| cost.highest <= best.0.highest);
        if needed.len() > 1 {
            self.search(&costs, &mut Vec::new(), enough, &mut best, &mut { SETS_PER_HOST });
        }
        Some(best)
    }

    /// Takes all away, then puts back each that can stay, dearest first.
    fn spare_dearest(
        &mut self,
        costs: &[(Cost, ClaimId)],
        enough: &dyn Fn(&Self) -> bool,
    ) -> Option<Vec<(Cost, ClaimId)>> {
        let taken = (0..=costs.len()).find(|&count| {
            if count > 0 {
                self.count(costs[count - 1].1, -1);
            }
            enough(self)
        });
        let mut needed = Vec::new();
        for &(cost, id) in costs[..taken.unwrap_or(costs.len())].iter().rev() {
            self.count(id, 1);
            if taken.is_some() && !enough(self) {
                self.count(id, -1);
                needed.push((cost, id));
            }
        }
        needed.iter().for_each(|(_, id)| self.count(*id, 1));
        taken.map(|_| needed)
    }

    fn search(
        &mut self,
        rest: &[(Cost, ClaimId)],
        chosen: &mut Vec<(Cost, ClaimId)>,
        enough: &dyn Fn(&Self) -> bool,
        best: &mut Victims,
        tries: &mut usize,
    ) {
        // Dearest and largest first, which finds the small sets soonest.
        for (at, &(cost, id)) in rest.iter().enumerate().rev() {
            if *tries == 0 || chosen.iter().fold(cost, |sum, (cost, _)| sum.plus(*cost)) >= best.0 {
                continue;
            }
            *tries -= 1;
            chosen.push((cost, id));
            if self.without(&[id], |cell| {
                let done = enough(cell);
                if !done {
                    cell.search(&rest[..at], chosen, enough, best, tries);
                }
                done
            }) {
                *best = self.trimmed(chosen, enough);
            }
            chosen.pop();
        }
    }

    /// Drops needless members from a sufficient set, of which all but the last are taken away at present.
    fn trimmed(&mut self, chosen: &[(Cost, ClaimId)], enough: &dyn Fn(&Self) -> bool) -> Victims {
        let away = &chosen[..chosen.len() - 1];
        away.iter().for_each(|(_, id)| self.count(*id, 1));
        let cheapest_first: Vec<_> = chosen.iter().rev().copied().collect();
        let needed = self.spare_dearest(&cheapest_first, enough).expect("a sufficient set");
        away.iter().for_each(|(_, id)| self.count(*id, -1));
        total(&needed)
    }

    fn cost(&self, id: ClaimId) -> Cost {
        let claim = &self.claims[&id];
        let capacity = &self.kinds.all[self.hosts[&claim.placement.host].kind].capacity;
        let share =
            |&(at, amount): &(usize, i64)| (amount.min(capacity[at]) as f64 / capacity[at].max(1) as f64 * 1e6) as i64;
        let highest = claim.rank().filter(|_| claim.stage == Stage::Running);
        Cost {
            highest,
            running: highest.iter().count(),
            priorities: highest.map_or(0, |rank| i128::from(rank.priority) - i128::from(i64::MIN)),
            claims: 1,
            size: claim.shape.need.amounts.iter().map(share).sum(),
        }
    }
}

fn total(set: &[(Cost, ClaimId)]) -> Victims {
    (set.iter().fold(Cost::default(), |sum, (cost, _)| sum.plus(*cost)), set.iter().map(|(_, id)| *id).collect())
}
