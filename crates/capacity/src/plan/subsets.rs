//! An exact search for a few items on equal hosts: fill one host after another, and remember what has failed.

use super::construct::Scale;
use crate::packing::Packing;
use crate::problem::Problem;
use rustc_hash::FxHashMap;

/// Some of the items, one bit each, in the order of `Subsets::items`.
type Set = u64;

const MOST_REMEMBERED: usize = 1 << 22;

pub(super) struct Subsets<'a> {
    packing: Packing<'a>,
    /// Largest first, with interchangeable ones side by side.
    items: Vec<usize>,
    /// For a set, the most hosts known to be too few.
    too_few: FxHashMap<Set, usize>,
    nodes_left: usize,
    time_is_up: &'a dyn Fn() -> bool,
}

pub(super) enum Verdict {
    Packed(Vec<Option<usize>>),
    Impossible,
    Unknown,
}

impl<'a> Subsets<'a> {
    /// `None` unless every host is like every other, whatever is on the rest.
    pub fn new(problem: &'a Problem, moves_cost: bool, time_is_up: &'a dyn Fn() -> bool) -> Option<Self> {
        let applies = problem.items() < Set::BITS as usize
            && problem.class.iter().all(|class| *class == 0)
            && problem.rules.iter().all(|rule| rule.spread.is_none())
            && !(moves_cost && problem.home.iter().any(Option::is_some));
        applies.then(|| {
            let (scale, mut items) = (Scale::new(problem), Vec::from_iter(0..problem.items()));
            items.sort_by_key(|item| {
                std::cmp::Reverse((scale.items[*item].to_bits(), problem.size(*item), problem.rule_of[*item]))
            });
            Self { packing: Packing::new(problem), items, too_few: FxHashMap::default(), nodes_left: 0, time_is_up }
        })
    }

    /// Whether this many hosts hold everything. What one call learns speeds up the next.
    pub fn pack_into(&mut self, hosts: usize, nodes: usize) -> Verdict {
        self.nodes_left = nodes;
        if self.pack((1 << self.items.len()) - 1, hosts) {
            let host_of = self.packing.host_of.clone();
            self.items.iter().for_each(|item| self.packing.remove(*item));
            Verdict::Packed(host_of)
        } else if self.nodes_left > 0 && !self.packing.doubted.get() {
            Verdict::Impossible
        } else {
            Verdict::Unknown
        }
    }

    fn members(&self, set: Set) -> impl Iterator<Item = usize> {
        let shrinking = std::iter::successors(Some(set), |set| Some(set & set.wrapping_sub(1)));
        shrinking.take_while(|set| *set != 0).map(|set| self.items[set.trailing_zeros() as usize])
    }

    /// Packs a set on the first `hosts` hosts, beginning with the last of them.
    fn pack(&mut self, set: Set, hosts: usize) -> bool {
        let problem = self.packing.problem;
        let overflows = |at: usize| {
            let total: i128 = self.members(set).map(|item| i128::from(problem.size(item)[at])).sum();
            total > i128::from(problem.largest[at]) * hosts as i128
        };
        if set == 0
            || hosts == 0
            || self.too_few.get(&set).is_some_and(|few| hosts <= *few)
            || (0..problem.width()).any(overflows)
        {
            return set == 0;
        }
        let packed = self.add_and_fill(set.trailing_zeros(), set, hosts - 1);
        if !packed && self.nodes_left > 0 && self.too_few.len() < MOST_REMEMBERED {
            self.too_few.insert(set, hosts);
        }
        packed
    }

    /// Adds one member of `set` to the host, and tries every way to go on with later members until no more fits.
    fn add_and_fill(&mut self, bit: u32, set: Set, host: usize) -> bool {
        self.nodes_left = self.nodes_left.saturating_sub(1);
        if self.nodes_left == 0 || (self.nodes_left.is_multiple_of(256) && (self.time_is_up)()) {
            self.nodes_left = 0;
            return false;
        }
        let (problem, item, rest) = (self.packing.problem, self.items[bit as usize], set & !(1 << bit));
        self.packing.add(item, host);
        let (mut full, mut tried) = (true, None);
        for next in (0..self.items.len() as u32).filter(|next| rest >> next & 1 == 1) {
            let other = self.items[next as usize];
            if self.packing.fits(other, host) {
                full = false;
                let kind = Some((problem.size(other), problem.rule_of[other]));
                if next > bit && std::mem::replace(&mut tried, kind) != kind && self.add_and_fill(next, rest, host) {
                    return true;
                }
            }
        }
        if full && self.pack(rest, host) {
            return true;
        }
        self.packing.remove(item);
        false
    }
}
