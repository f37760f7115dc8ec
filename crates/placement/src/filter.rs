//! The filters, in the order in which they are reported. They allocate nothing; `explain` adds names and numbers.

use crate::host::{HostState, Kind, Room};
use crate::request::{Need, Rules};
use crate::{Cell, Shape};

/// The filter that refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Refusal {
    Closed,
    /// The position in the request's `require`.
    Require(usize),
    NoSpreadLabel,
    TooSmall,
    Spread,
    MaxPerHost,
    /// The position in the request's `avoid`.
    Avoid(usize),
    Avoided,
    Short,
}

type Verdict = Result<(), Refusal>;

fn refuse_if(refused: bool, refusal: Refusal) -> Verdict {
    if refused { Err(refusal) } else { Ok(()) }
}

pub(crate) fn labels(need: &Need, kind: &Kind) -> Verdict {
    if let Some(unmet) = need.require.iter().position(|choice| !kind.meets(choice)) {
        return Err(Refusal::Require(unmet));
    }
    refuse_if(need.spread.is_some_and(|label| kind.labels[label].is_none()), Refusal::NoSpreadLabel)
}

pub(crate) fn covers(amounts: &[i64], need: &Need) -> bool {
    need.amounts.iter().all(|&(resource, amount)| amount <= amounts[resource])
}

/// The rules about who else is on the host.
pub(crate) fn neighbours(rules: &Rules, room: &Room) -> Verdict {
    let group = rules.group.as_ref().map(|group| group.id);
    let present = group.map_or(0, |group| room.members.get(group));
    refuse_if(rules.max_per_host.is_some_and(|limit| present >= limit), Refusal::MaxPerHost)?;
    if let Some(met) = rules.avoid.iter().position(|avoided| room.members.get(avoided.id) > 0) {
        return Err(Refusal::Avoid(met));
    }
    refuse_if(group.is_some_and(|group| room.shunned.get(group) > 0), Refusal::Avoided)
}

impl Cell {
    /// Whether the host would do when empty. No eviction or wait gets past these.
    pub(crate) fn ever(&self, need: &Need, host: &HostState) -> Verdict {
        labels(need, &self.kinds.all[host.kind])?;
        refuse_if(!covers(&self.capacity(host, need), need), Refusal::TooSmall)
    }

    /// How many of its group have this kind's value of the spread label.
    pub(crate) fn spread_rivals(&self, shape: &Shape, kind: usize) -> i32 {
        let taken = || {
            let label = shape.need.spread?;
            let group = self.groups.get(&shape.rules.group.as_ref()?.id)?;
            group.spread.get(&(label, self.kinds.all[kind].labels[label]?))
        };
        taken().copied().unwrap_or(0)
    }

    pub(crate) fn spread_allows(&self, shape: &Shape, kind: usize) -> Verdict {
        refuse_if(self.spread_rivals(shape, kind) > 0, Refusal::Spread)
    }

    pub(crate) fn filter(&self, shape: &Shape, host: &HostState) -> Result<Room, Refusal> {
        refuse_if(!host.open, Refusal::Closed)?;
        self.ever(&shape.need, host)?;
        self.spread_allows(shape, host.kind)?;
        let room = self.room(host, &shape.need);
        neighbours(&shape.rules, &room)?;
        refuse_if(!covers(&room.free, &shape.need), Refusal::Short)?;
        Ok(room)
    }
}
