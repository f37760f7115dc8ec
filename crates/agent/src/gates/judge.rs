//! Whether a demand for space fits under its limits, and whose files must go if that would make it fit.

use super::limits::{Limit, Scope};
use super::vtasks::{Sizes, Vtask, Vtasks};
use scalebox_model::{SpaceHolders, Wait};
use scalebox_protocol::{VtaskDir, VtaskSpace};

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Open,
    Closed(Wait),
    /// A measurement or an eviction is under way. Ask again when it has ended.
    Pending,
    /// It fits once the files of these vtasks are gone.
    Evict(Vec<VtaskDir>),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Claimant {
    /// A task outside any vtask.
    #[default]
    Task,
    /// A head, which reserves for its vtask's whole life.
    Head(VtaskDir),
    Member(VtaskDir),
    /// A failed vtask that is retried.
    Resuming(VtaskDir),
}

#[derive(Clone, Copy, Default)]
pub struct Demand {
    pub claimant: Claimant,
    pub bytes: u64,
}

/// One limit as it stands.
pub struct Gauge<'a> {
    pub limit: &'a Limit,
    pub scope: Scope,
    pub reading: u64,
    /// What running tasks have reserved there.
    pub task_bytes: u64,
}

pub struct Judge<'a> {
    pub vtasks: &'a Vtasks,
    /// With none, no vtask is taken to have written anything.
    pub sizes: Option<&'a Sizes>,
    pub demand: Demand,
}

impl Judge<'_> {
    pub fn fits(&self, gauge: &Gauge) -> bool {
        self.shortfall(gauge) == 0
    }

    /// Nothing is evicted unless that makes the demand fit under every limit.
    pub fn verdict(&self, gauges: &[Gauge]) -> Verdict {
        let mut shortfalls: Vec<_> = gauges.iter().map(|gauge| (gauge, self.shortfall(gauge))).collect();
        shortfalls.retain(|(_, bytes)| *bytes > 0);
        let Some(&(first, _)) = shortfalls.first() else { return Verdict::Open };
        if self.vtasks.all.values().any(|vtask| vtask.is_evicted) {
            return Verdict::Pending;
        }
        let mut victims = Vec::new();
        for dir in self.evictable(first) {
            if shortfalls.iter().any(|(gauge, _)| self.written(dir, gauge) > 0) {
                victims.push(dir);
            }
            shortfalls.retain_mut(|(gauge, bytes)| {
                *bytes = bytes.saturating_sub(self.written(dir, gauge));
                *bytes > 0
            });
            if shortfalls.is_empty() {
                return Verdict::Evict(victims);
            }
        }
        let gauge = shortfalls[0].0;
        if let Claimant::Resuming(own) = self.demand.claimant
            && self.is_stuck(gauge)
        {
            // From its head it can go to another host.
            return Verdict::Evict(vec![own]);
        }
        Verdict::Closed(gauge.limit.wait(gauge.reading, self.reserved(gauge), self.needed(gauge), self.holders(gauge)))
    }

    fn shortfall(&self, gauge: &Gauge) -> u64 {
        match (self.demand.claimant, self.needed(gauge)) {
            (Claimant::Resuming(_), 0) => 0,
            (_, needed) => gauge.limit.shortfall(gauge.reading, self.reserved(gauge), needed),
        }
    }

    fn written(&self, dir: VtaskDir, gauge: &Gauge) -> u64 {
        self.sizes.map_or(0, |sizes| sizes.bytes_of(dir, &gauge.scope))
    }

    fn needed(&self, gauge: &Gauge) -> u64 {
        match self.demand.claimant {
            Claimant::Head(own) | Claimant::Resuming(own) => self.demand.bytes.saturating_sub(self.written(own, gauge)),
            Claimant::Task | Claimant::Member(_) => self.demand.bytes,
        }
    }

    fn reserved(&self, gauge: &Gauge) -> u64 {
        let unwritten = |(dir, bytes): (VtaskDir, u64)| bytes.saturating_sub(self.written(dir, gauge));
        self.reservations(gauge).map(unwritten).fold(gauge.task_bytes, u64::saturating_add)
    }

    fn reservations(&self, gauge: &Gauge) -> impl Iterator<Item = (VtaskDir, u64)> {
        let holders = self.vtasks.all.iter().filter(|(dir, vtask)| self.yields_to(**dir, vtask));
        holders.filter_map(|(&dir, vtask)| {
            let limits = vtask.reservation.as_ref().filter(|limits| limits.reserves_in(&gauge.scope))?;
            Some((dir, limits.task_bytes))
        })
    }

    /// Whether the vtask's reservation holds the claimant back. Members are spared, since it ends only when they have run.
    fn yields_to(&self, dir: VtaskDir, vtask: &Vtask) -> bool {
        let is_held = matches!(vtask.space, VtaskSpace::Reserved | VtaskSpace::Resuming);
        let has_reserved = |own| self.vtasks.all.get(&own).is_some_and(|own| own.reservation.is_some());
        match self.demand.claimant {
            Claimant::Task => is_held,
            Claimant::Head(own) => is_held && dir != own,
            Claimant::Member(own) => is_held && dir.app != own.app && !has_reserved(own),
            Claimant::Resuming(_) => vtask.space == VtaskSpace::Reserved,
        }
    }

    /// Whether no work is under way whose end would free space.
    fn is_stuck(&self, gauge: &Gauge) -> bool {
        gauge.task_bytes == 0 && self.reservations(gauge).next().is_none()
    }

    /// Kept vtasks, oldest first. If no running work will free space, those follow that wait to run again, newest first.
    fn evictable(&self, gauge: &Gauge) -> Vec<VtaskDir> {
        let kept = self.vtasks.all.iter().filter_map(|(&dir, vtask)| match vtask.space {
            VtaskSpace::Kept(since) => Some((since, dir)),
            _ => None,
        });
        let mut kept = Vec::from_iter(kept);
        kept.sort();
        let mut dirs = Vec::from_iter(kept.into_iter().map(|(_, dir)| dir));
        if let Claimant::Resuming(own) | Claimant::Head(own) = self.demand.claimant
            && self.is_stuck(gauge)
        {
            let waits = |vtask: &Vtask| {
                vtask.reservation.is_some() && matches!(vtask.space, VtaskSpace::Resuming | VtaskSpace::Unreserved)
            };
            let waiting = self.vtasks.all.iter().rev().filter(|(dir, vtask)| **dir != own && waits(vtask));
            dirs.extend(waiting.map(|(&dir, _)| dir));
        }
        dirs
    }

    fn holders(&self, gauge: &Gauge) -> SpaceHolders {
        let mut holders = SpaceHolders::default();
        for (&dir, vtask) in &self.vtasks.all {
            let is_kept = matches!(vtask.space, VtaskSpace::Kept(_));
            let has_reserved = vtask.reservation.as_ref().is_some_and(|limits| limits.reserves_in(&gauge.scope));
            let bytes = self.written(dir, gauge);
            if bytes > 0 || has_reserved && !is_kept {
                (if is_kept { &mut holders.failed } else { &mut holders.unfinished }).add(dir.app, dir.vtask, bytes);
            }
        }
        holders
    }
}
