//! An assignment of items to hosts, and the test of whether one more fits.

use crate::problem::{ONE, Problem, within};
use rustc_hash::FxHashMap;
use std::cell::Cell;

/// Steps after which the search for a way to put shares on devices gives up.
const DEVICE_SEARCH_STEPS: usize = 2_000;

pub(crate) struct Packing<'a> {
    pub problem: &'a Problem,
    pub host_of: Vec<Option<usize>>,
    pub on: Vec<Vec<usize>>,
    free: Vec<i64>,
    /// The item of a group on a value of its spread label.
    spread: FxHashMap<(u64, usize), usize>,
    pub hosts_used: usize,
    /// Items that are on another host than their present one.
    pub moves: usize,
    /// Some `fits` said no without proof, so a search that found nothing has proved nothing.
    pub doubted: Cell<bool>,
}

impl<'a> Packing<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        Self {
            problem,
            host_of: vec![None; problem.items()],
            on: vec![Vec::new(); problem.hosts()],
            free: (0..problem.hosts()).flat_map(|host| problem.capacity(host)).copied().collect(),
            spread: FxHashMap::default(),
            hosts_used: 0,
            moves: 0,
            doubted: Cell::new(false),
        }
    }

    pub fn free(&self, host: usize) -> &[i64] {
        &self.free[host * self.problem.width()..][..self.problem.width()]
    }

    pub fn add(&mut self, item: usize, host: usize) {
        self.hosts_used += usize::from(self.on[host].is_empty());
        self.moves += usize::from(self.is_move(item, host));
        self.on[host].push(item);
        self.host_of[item] = Some(host);
        self.adjust(item, host, -1);
        if let Some(key) = self.spread_key(item, host) {
            self.spread.insert(key, item);
        }
    }

    pub fn remove(&mut self, item: usize) {
        let Some(host) = self.host_of[item].take() else { return };
        let at = self.on[host].iter().rposition(|other| *other == item).expect("an item is on its host");
        self.on[host].swap_remove(at);
        self.hosts_used -= usize::from(self.on[host].is_empty());
        self.moves -= usize::from(self.is_move(item, host));
        self.adjust(item, host, 1);
        if let Some(key) = self.spread_key(item, host) {
            self.spread.remove(&key);
        }
    }

    /// Goes back to an earlier `host_of`.
    pub fn restore(&mut self, host_of: &[Option<usize>]) {
        let changed: Vec<usize> = (0..host_of.len()).filter(|item| self.host_of[*item] != host_of[*item]).collect();
        changed.iter().for_each(|item| self.remove(*item));
        for item in changed {
            host_of[item].into_iter().for_each(|host| self.add(item, host));
        }
    }

    pub fn is_move(&self, item: usize, host: usize) -> bool {
        self.problem.home[item].is_some_and(|home| home != host)
    }

    fn adjust(&mut self, item: usize, host: usize, sign: i64) {
        let free = &mut self.free[host * self.problem.width()..];
        free.iter_mut().zip(self.problem.size(item)).for_each(|(free, size)| *free += sign * size);
    }

    fn spread_key(&self, item: usize, host: usize) -> Option<(u64, usize)> {
        let rule = self.problem.rule(item);
        Some((rule.group?, self.problem.labels[host][rule.spread?]?))
    }

    /// The member of the item's group that has this host's value of the spread label.
    pub fn spread_rival(&self, item: usize, host: usize) -> Option<usize> {
        self.spread.get(&self.spread_key(item, host)?).copied()
    }

    pub fn fits(&self, item: usize, host: usize) -> bool {
        within(self.problem.size(item), self.free(host)) && self.allows(item, host, &[])
    }

    /// Everything but the amounts, if the items in `gone` left.
    pub fn allows(&self, item: usize, host: usize, gone: &[usize]) -> bool {
        self.rules_allow(item, host, gone) && self.devices_allow(item, host, gone)
    }

    pub fn rules_allow(&self, item: usize, host: usize, gone: &[usize]) -> bool {
        if self.problem.rule_of[item] == 0 {
            return true;
        }
        let rule = self.problem.rule(item);
        let others =
            || self.on[host].iter().filter(|other| !gone.contains(other)).map(|other| self.problem.rule(*other));
        let peers = || others().filter(|other| other.group.is_some() && other.group == rule.group).count();
        let shuns = |avoid: &[u64], group: Option<u64>| group.is_some_and(|group| avoid.contains(&group));
        self.problem.labels_allow(rule, host)
            && self.spread_rival(item, host).is_none_or(|rival| gone.contains(&rival))
            && rule.max_per_host.is_none_or(|limit| peers() < limit as usize)
            && !others().any(|other| shuns(&rule.avoid, other.group) || shuns(&other.avoid, rule.group))
    }

    fn devices_allow(&self, item: usize, host: usize, gone: &[usize]) -> bool {
        if self.problem.gpu_of(self.problem.size(item)) == 0 {
            return true;
        }
        let items = self.on[host].iter().copied().filter(|other| !gone.contains(other)).chain([item]);
        let mut steps = DEVICE_SEARCH_STEPS;
        let found = self.share_out(host, items, &mut steps).is_some();
        self.doubted.set(self.doubted.get() || (!found && steps == 0));
        found
    }

    /// The devices of every item on a host that asks for some.
    pub fn devices(&self, host: usize) -> Vec<(usize, Vec<u32>)> {
        let gpu = |item: &usize| self.problem.gpu_of(self.problem.size(*item));
        let shares = self.share_out(host, self.on[host].iter().copied(), &mut { usize::MAX }).expect("they fitted");
        let mut next = shares.iter().map(|share| share.device + 1).max().unwrap_or(0);
        let whole = self.on[host].iter().filter(|item| gpu(item) >= ONE).map(|item| {
            let first = next;
            next += (gpu(item) / ONE) as u32;
            (*item, (first..next).collect())
        });
        whole.chain(shares.iter().map(|share| (share.item, vec![share.device]))).collect()
    }

    /// Puts the shares among `items` on the devices that the others leave.
    fn share_out(&self, host: usize, items: impl Iterator<Item = usize>, steps: &mut usize) -> Option<Vec<Share>> {
        let mut devices = self.problem.gpu_of(self.problem.capacity(host)) / ONE;
        let mut shares = Vec::new();
        for item in items {
            match self.problem.gpu_of(self.problem.size(item)) {
                amount @ 1..ONE => shares.push(Share { item, amount, device: 0 }),
                amount => devices -= amount / ONE,
            }
        }
        shares.sort_unstable_by_key(|share| (-share.amount, share.item));
        let mut free = vec![ONE; usize::try_from(devices).ok()?.min(shares.len())];
        first_fit(&mut shares, &mut free, steps).then_some(shares)
    }
}

struct Share {
    item: usize,
    amount: i64,
    device: u32,
}

/// First fit, largest first, with backtracking. Only the backtracking spends steps.
fn first_fit(shares: &mut [Share], free: &mut [i64], steps: &mut usize) -> bool {
    let smallest = shares.last().map_or(0, |share| share.amount);
    let usable: i64 = free.iter().filter(|free| **free >= smallest).sum();
    if shares.iter().map(|share| share.amount).sum::<i64>() > usable {
        return false;
    }
    let Some((share, rest)) = shares.split_first_mut() else { return true };
    for device in 0..free.len() {
        if free[device] < share.amount || free[..device].contains(&free[device]) {
            continue;
        }
        free[device] -= share.amount;
        share.device = device as u32;
        if first_fit(rest, free, steps) {
            return true;
        }
        free[device] += share.amount;
        *steps = steps.saturating_sub(1);
        if *steps == 0 {
            break;
        }
    }
    false
}
