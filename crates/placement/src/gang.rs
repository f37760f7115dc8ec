//! Room for many claims of one shape at once, now or later.

use crate::{Cell, ClaimId, GPU_AT, ONE, Shape};
use scalebox_model::HostId;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// Room for some of a gang's members on one host. A host may have several, each on top of the cheaper ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vacancy {
    pub host: HostId,
    pub members: u64,
    /// Room is taken only if all of a lower cost is not enough.
    pub cost: u64,
}

impl Cell {
    /// How many claims of this shape would fit the host once these claims on it have ended.
    pub fn copies_without(&self, shape: &Shape, host: HostId, gone: impl IntoIterator<Item = ClaimId>) -> u64 {
        let Some(room) = self.room_without(shape, host, gone) else { return 0 };
        let Shape { need, rules } = shape;
        let by_amounts = need.amounts.iter().map(|&(at, amount)| match at {
            GPU_AT if amount < ONE => {
                room.whole_devices * (ONE / amount) + room.shares.iter().map(|it| i64::from(*it) / amount).sum::<i64>()
            }
            _ => room.free[at] / amount,
        });
        let present = rules.group.as_ref().map_or(0, |group| room.members.get(group.id));
        let is_alone = need.spread.is_some() || rules.group.as_ref().is_some_and(|own| rules.avoid.contains(own));
        let by_rules = rules.max_per_host.map(|most| most - present).into_iter().chain(is_alone.then_some(1));
        by_amounts.map(|copies| copies as u64).chain(by_rules.map(u64::from)).min().unwrap_or(u64::MAX)
    }

    /// When so many claims of this shape would fit the host, if `gone` have ended and each of `ending` ends at its
    /// time. That is 0 if they fit with no wait, and None if more must end.
    pub fn earliest_fit(
        &self,
        shape: &Shape,
        host: HostId,
        copies: u64,
        gone: &[ClaimId],
        mut ending: Vec<(u64, ClaimId)>,
    ) -> Option<u64> {
        ending.sort_unstable();
        let is_short = |ended: &usize| {
            let gone = gone.iter().copied().chain(ending[..*ended].iter().map(|(_, claim)| *claim));
            self.copies_without(shape, host, gone) < copies
        };
        match Vec::from_iter(0..=ending.len()).partition_point(is_short) {
            0 => Some(0),
            needed => ending.get(needed - 1).map(|(time, _)| *time),
        }
    }

    /// Shares `members` out over as few of the vacancies as it can, and gives each host's count. The sum falls short
    /// if they are too few. Among equal vacancies the earlier is taken.
    pub fn share_out(&self, shape: &Shape, members: u64, mut vacancies: Vec<Vacancy>) -> Vec<(HostId, u64)> {
        let kind = |host: HostId| &self.kinds.all[self.hosts[&host].kind];
        let worth = |it: &Vacancy| {
            let preferences = shape.need.prefer.iter().filter(|choice| kind(it.host).meets(choice)).count();
            (it.cost, Reverse(preferences))
        };
        vacancies.retain(|vacancy| vacancy.members > 0);
        vacancies.sort_by_cached_key(|vacancy| (worth(vacancy), Reverse(vacancy.members)));
        let (mut left, mut shares, mut values) = (members, Vec::<(HostId, u64)>::new(), BTreeSet::new());
        let mut positions = BTreeMap::new();
        let value = |host: HostId| kind(host).labels[shape.need.spread?];
        for (at, mut vacancy) in vacancies.iter().enumerate() {
            if left == 0 {
                break;
            }
            let is_taken = |vacancy: &Vacancy| value(vacancy.host).is_some_and(|value| values.contains(&value));
            if is_taken(vacancy) {
                continue;
            }
            if vacancy.members > left {
                // The last members go where they leave the least over.
                let enough = vacancies[at..].iter().take_while(|it| it.members >= left && worth(it) == worth(vacancy));
                vacancy = enough.min_by_key(|it| it.members).unwrap_or(vacancy);
            }
            values.extend(value(vacancy.host));
            let position = *positions.entry(vacancy.host).or_insert_with(|| {
                shares.push((vacancy.host, 0));
                shares.len() - 1
            });
            shares[position].1 += vacancy.members.min(left);
            left -= vacancy.members.min(left);
        }
        shares
    }
}
