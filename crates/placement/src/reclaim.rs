//! Reservations, which follow measured use and leave a gap for best-effort work.

use crate::claims::Stage;
use crate::{CPU, CPU_AT, Cell, ClaimId, MEMORY, MEMORY_AT, to_amount};
use scalebox_model::{HostId, Resources};

/// A reservation settles this far above use.
const MARGIN_PERCENT: i64 = 15;
/// It falls half of the way there in this time.
const HALF_LIFE_MS: f64 = 10_000.0;

impl Cell {
    /// Takes a measurement made `elapsed_ms` after the claim's last one, or after its start. The reservation decays
    /// toward use plus a margin, and rises at once. A resource missing from `used` stays as it is.
    /// Call [`Cell::relieve_memory`] once a host's measurements are in.
    pub fn record_usage(&mut self, id: ClaimId, used: &Resources, elapsed_ms: u64) {
        let Some(claim) = self.claims.get(&id).filter(|claim| claim.stage != Stage::Held) else { return };
        let (need, old) = (&claim.shape.need, claim.reservation);
        let mut new = old;
        for (at, name) in [(CPU_AT, CPU), (MEMORY_AT, MEMORY)] {
            let Some(used) = used.get(name).map(|amount| amount.0 as i64) else { continue };
            let with_margin = (used + used * MARGIN_PERCENT / 100).min(need.amount(at));
            // The gap is not lent twice, and memory in use is taken whether or not it was asked for.
            let floor = if need.best_effort { need.amount(at) } else { with_margin };
            let target = if at == MEMORY_AT { floor.max(used) } else { floor };
            let excess = (old[at] - target).max(0) as f64 * (-(elapsed_ms as f64) / HALF_LIFE_MS).exp2();
            new[at] = target + excess as i64;
        }
        if new != old {
            self.gains += u64::from(new[CPU_AT] < old[CPU_AT] || new[MEMORY_AT] < old[MEMORY_AT]);
            self.change(id, |claim| claim.reservation = new);
        }
    }

    /// A claim's reserved CPU and memory.
    pub fn reservation(&self, id: ClaimId) -> Option<Resources> {
        let [cpu, memory] = self.claims.get(&id)?.reservation.map(to_amount);
        Some([(CPU.into(), cpu), (MEMORY.into(), memory)].into())
    }

    /// If reservations have grown into the memory that best-effort claims have, marks the cheapest of those as
    /// leaving, and returns them to be stopped.
    pub fn relieve_memory(&mut self, id: HostId) -> Vec<ClaimId> {
        let enough = |cell: &Self| {
            let host = cell.hosts.get(&id);
            host.is_none_or(|host| host.booked.reserved[MEMORY_AT] <= cell.kinds.all[host.kind].capacity[MEMORY_AT])
        };
        if enough(self) {
            return Vec::new();
        }
        let (mut candidates, absent): (Vec<_>, Vec<_>) =
            self.claims_on(id).into_iter().partition(|claim| self.claims[claim].stage == Stage::Running);
        candidates.retain(|claim| {
            let claim = &self.claims[claim];
            claim.shape.need.best_effort && claim.reservation[MEMORY_AT] > 0
        });
        let victims = self.without(&absent, |cell| cell.cheapest_victims(candidates.clone(), &enough));
        let victims = victims.unwrap_or(candidates);
        victims.iter().for_each(|victim| self.set_leaving(*victim));
        victims
    }
}
