//! The filters' refusals, with names and numbers.

use crate::filter::{self, Refusal};
use crate::host::HostState;
use crate::request::Need;
use crate::{Cell, Shape, to_amount};
use scalebox_model::{HostId, NoFit, RejectedHosts, Rejection, Shortfall};

/// Up to this many hosts get a line each, unless their reasons are equal to the digit.
const HOSTS_TOLD_APART: usize = 12;
const NAMES_PER_REASON: usize = 4;

impl Cell {
    /// Why no host takes it, or `None` if one does.
    pub fn explain(&self, shape: &Shape) -> Option<NoFit> {
        self.explain_among(shape, self.hosts.keys().copied())
    }

    /// As [`Cell::explain`], as if there were only these hosts.
    pub fn explain_among(&self, shape: &Shape, hosts: impl IntoIterator<Item = HostId>) -> Option<NoFit> {
        let need = &shape.need;
        let mut refused = Vec::new();
        for host in hosts.into_iter().filter_map(|id| self.hosts.get(&id)) {
            refused.push((self.filter(shape, host).err()?, host));
        }
        let ever = |host: &HostState| self.ever(need, host);
        refused.sort_by_cached_key(|(refusal, host)| {
            let wrong_labels = !matches!(ever(host), Ok(()) | Err(Refusal::TooSmall));
            (wrong_labels, ever(host).is_err(), *refusal != Refusal::Short, self.distance(need, host), host.id)
        });
        Some(NoFit {
            never: refused.iter().all(|(_, host)| ever(host).is_err()),
            fragmentation: self.is_fragmented(shape, &refused),
            rejections: self.group_rejections(shape, &refused),
            holders: Vec::new(),
        })
    }

    fn is_fragmented(&self, shape: &Shape, refused: &[(Refusal, &HostState)]) -> bool {
        let lacking = refused.iter().filter(|(refusal, _)| matches!(refusal, Refusal::Short | Refusal::TooSmall));
        let mut rooms: Vec<_> = lacking.map(|(_, host)| self.room(host, &shape.need)).collect();
        rooms.retain(|room| filter::neighbours(&shape.rules, room).and(self.spread_allows(shape, room.kind)).is_ok());
        let total = |resource| rooms.iter().map(|room| i128::from(room.total_free(resource))).sum::<i128>();
        !rooms.is_empty() && shape.need.amounts.iter().all(|&(resource, amount)| total(resource) >= amount.into())
    }

    fn group_rejections(&self, shape: &Shape, refused: &[(Refusal, &HostState)]) -> Vec<RejectedHosts> {
        let mut groups: Vec<(Refusal, RejectedHosts)> = Vec::new();
        for &(refusal, host) in refused {
            let reason = self.describe(refusal, shape, host);
            let alike = |(other, group): &&mut (Refusal, RejectedHosts)| match refused.len() {
                0..=HOSTS_TOLD_APART => group.reason == reason,
                _ => *other == refusal && lacking(&group.reason).eq(lacking(&reason)),
            };
            match groups.iter_mut().find(alike) {
                Some((_, group)) => {
                    group.count += 1;
                    // Hosts with other numbers are counted, but not named as if the numbers were theirs.
                    if group.reason == reason
                        && (group.hosts.len() < NAMES_PER_REASON || refused.len() <= HOSTS_TOLD_APART)
                    {
                        group.hosts.push(host.spec.name.clone());
                    }
                }
                None => groups.push((refusal, RejectedHosts { hosts: vec![host.spec.name.clone()], count: 1, reason })),
            }
        }
        groups.into_iter().map(|(_, group)| group).collect()
    }

    /// How far a host is from having room: the missing part of each amount, in millionths, added up.
    pub(crate) fn distance(&self, need: &Need, host: &HostState) -> i64 {
        let capacity = self.capacity(host, need);
        let has = if filter::covers(&capacity, need) { self.room(host, need).free } else { capacity.into_owned() };
        let missing = |&(at, amount): &(usize, i64)| ((amount - has[at]).max(0) as f64 / amount as f64 * 1e6) as i64;
        need.amounts.iter().map(missing).sum()
    }

    fn describe(&self, refusal: Refusal, Shape { need, rules }: &Shape, host: &HostState) -> Rejection {
        let group = || rules.group.as_ref().map(|group| group.name.clone()).unwrap_or_default();
        let value = |label: &str| host.spec.label(label).map(String::from);
        let spread_label = || self.labels.all[need.spread.expect("a spread label")].clone();
        let capacity = &self.capacity(host, need);
        let free = self.room(host, need).free;
        let shortfalls = |has: &[i64]| {
            let short = need.amounts.iter().filter(|&&(at, amount)| amount > has[at]);
            let describe = |&(at, amount): &(usize, i64)| Shortfall {
                resource: self.resources.all[at].clone(),
                needed: to_amount(amount),
                free: to_amount(free[at]),
                capacity: to_amount(capacity[at]),
            };
            short.map(describe).collect()
        };
        match refusal {
            Refusal::Closed => Rejection::Closed,
            Refusal::Require(at) => {
                let (label, values) = &need.require[at];
                let label = self.labels.all[*label].clone();
                let wanted = values.iter().map(|value| self.values.all[*value as usize].clone()).collect();
                Rejection::Require { found: value(&label), label, wanted }
            }
            Refusal::NoSpreadLabel => Rejection::NoSpreadLabel { label: spread_label() },
            Refusal::TooSmall => Rejection::TooSmall(shortfalls(capacity)),
            Refusal::Spread => {
                let label = spread_label();
                Rejection::Spread { group: group(), value: value(&label).unwrap_or_default(), label }
            }
            Refusal::MaxPerHost => Rejection::MaxPerHost {
                group: group(),
                present: rules.group.as_ref().map_or(0, |group| host.booked.members.get(group.id)),
                limit: rules.max_per_host.unwrap_or_default(),
            },
            Refusal::Avoid(at) => Rejection::Avoid { group: rules.avoid[at].name.clone() },
            Refusal::Avoided => Rejection::Avoided { group: group() },
            Refusal::Short => Rejection::Short(shortfalls(&free)),
        }
    }
}

fn lacking(rejection: &Rejection) -> impl Iterator<Item = &str> {
    let shortfalls = match rejection {
        Rejection::Short(shortfalls) | Rejection::TooSmall(shortfalls) => shortfalls.as_slice(),
        _ => &[],
    };
    shortfalls.iter().map(|shortfall| shortfall.resource.as_str())
}
