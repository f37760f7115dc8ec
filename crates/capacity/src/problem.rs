//! A workload as dense tables of integers. It shares no code with the cell, so it also serves to check that.

use crate::Workload;
use rustc_hash::FxHashMap;
use scalebox_model::{Amount, Resources};
use scalebox_placement::{GPU, HOST_LABEL, Request};
use std::collections::BTreeSet;
use std::hash::Hash;

pub(crate) const ONE: i64 = Amount::ONE.0 as i64;

/// All of a request but its amounts, with labels and their values by number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Rule {
    pub require: Vec<(usize, Vec<usize>)>,
    /// Only if some rule refers to it.
    pub group: Option<u64>,
    pub max_per_host: Option<u32>,
    pub spread: Option<usize>,
    pub avoid: Vec<u64>,
}

pub(crate) struct Problem {
    /// Those that some item asks for.
    pub resources: Vec<String>,
    pub gpu: Option<usize>,
    capacities: Vec<i64>,
    sizes: Vec<i64>,
    /// By resource, the most that one host has.
    pub largest: Vec<i64>,
    /// By host, the value of each label that a rule names.
    pub labels: Vec<Vec<Option<usize>>>,
    /// Equal for hosts that nothing tells apart.
    pub class: Vec<usize>,
    /// The first is the empty one.
    pub rules: Vec<Rule>,
    pub rule_of: Vec<usize>,
    /// Where each item is now.
    pub home: Vec<Option<usize>>,
}

/// Numbers keys from 0 as they are first seen.
pub(crate) fn number<K: Eq + Hash>(numbers: &mut FxHashMap<K, usize>, key: K) -> usize {
    let next = numbers.len();
    *numbers.entry(key).or_insert(next)
}

fn in_order<K>(numbers: FxHashMap<K, usize>) -> Vec<K> {
    let mut numbered: Vec<_> = numbers.into_iter().collect();
    numbered.sort_unstable_by_key(|(_, number)| *number);
    numbered.into_iter().map(|(key, _)| key).collect()
}

/// `round_gpu` makes whole devices of an amount that is not a share.
fn dense(resources: &[String], amounts: &Resources, round_gpu: fn(i64) -> i64) -> impl Iterator<Item = i64> {
    resources.iter().map(move |name| {
        let amount = amounts.get(name).map_or(0, |amount| amount.0 as i64);
        if name == GPU { round_gpu(amount) } else { amount }
    })
}

impl Problem {
    pub fn new(Workload { hosts, items }: &Workload) -> Self {
        let asked = items.iter().flat_map(|item| &item.request.resources).filter(|(_, amount)| amount.0 > 0);
        let resources: Vec<String> =
            asked.map(|(name, _)| name).collect::<BTreeSet<_>>().into_iter().cloned().collect();
        let (down, up) = (|gpu| gpu / ONE * ONE, |gpu| if gpu < ONE { gpu } else { (gpu + ONE - 1) / ONE * ONE });
        let capacities: Vec<i64> = hosts.iter().flat_map(|host| dense(&resources, &host.resources, down)).collect();
        let sizes = items.iter().flat_map(|item| dense(&resources, &item.request.resources, up)).collect();

        let avoided: BTreeSet<u64> = items.iter().flat_map(|item| &item.request.avoid).map(|group| group.id).collect();
        let (mut names, mut rules) = (Names::default(), FxHashMap::from_iter([(Rule::default(), 0)]));
        let rule_of = items.iter().map(|item| number(&mut rules, names.rule(&item.request, &avoided))).collect();
        let Names { labels, mut values } = names;
        let labels = in_order(labels);
        let labels: Vec<Vec<_>> = hosts
            .iter()
            .map(|host| labels.iter().map(|label| host.label(label).map(|value| number(&mut values, value))).collect())
            .collect();

        let width = resources.len();
        let mut classes = FxHashMap::default();
        let class = (0..hosts.len()).map(|at| number(&mut classes, (&capacities[at * width..][..width], &labels[at])));
        Self {
            class: class.collect(),
            gpu: resources.iter().position(|name| name == GPU),
            largest: (0..width)
                .map(|at| capacities.iter().skip(at).step_by(width).copied().max().unwrap_or(0))
                .collect(),
            rules: in_order(rules),
            home: items.iter().map(|item| item.host).collect(),
            resources,
            capacities,
            sizes,
            labels,
            rule_of,
        }
    }

    pub fn hosts(&self) -> usize {
        self.class.len()
    }

    pub fn items(&self) -> usize {
        self.rule_of.len()
    }

    pub fn width(&self) -> usize {
        self.resources.len()
    }

    pub fn capacity(&self, host: usize) -> &[i64] {
        &self.capacities[host * self.width()..][..self.width()]
    }

    pub fn size(&self, item: usize) -> &[i64] {
        &self.sizes[item * self.width()..][..self.width()]
    }

    pub fn rule(&self, item: usize) -> &Rule {
        &self.rules[self.rule_of[item]]
    }

    pub fn gpu_of(&self, amounts: &[i64]) -> i64 {
        self.gpu.map_or(0, |gpu| amounts[gpu])
    }

    pub fn labels_allow(&self, rule: &Rule, host: usize) -> bool {
        let labels = &self.labels[host];
        rule.require.iter().all(|(label, values)| labels[*label].is_some_and(|value| values.contains(&value)))
            && rule.spread.is_none_or(|label| labels[label].is_some())
    }

    /// Whether the host would do when empty.
    pub fn admits(&self, item: usize, host: usize) -> bool {
        within(self.size(item), self.capacity(host)) && self.labels_allow(self.rule(item), host)
    }

    /// One host of each class.
    pub fn class_examples(&self) -> Vec<usize> {
        let mut examples = Vec::new();
        for (host, class) in self.class.iter().enumerate() {
            if *class == examples.len() {
                examples.push(host);
            }
        }
        examples
    }
}

pub(crate) fn within(size: &[i64], room: &[i64]) -> bool {
    size.iter().zip(room).all(|(size, room)| size <= room)
}

#[derive(Default)]
struct Names<'a> {
    labels: FxHashMap<&'a str, usize>,
    values: FxHashMap<&'a str, usize>,
}

impl<'a> Names<'a> {
    fn rule(&mut self, request: &'a Request, avoided: &BTreeSet<u64>) -> Rule {
        let require = request.require.iter().map(|(label, values)| {
            (number(&mut self.labels, label), values.iter().map(|value| number(&mut self.values, value)).collect())
        });
        let require = require.collect();
        let spread = request.spread.as_deref();
        let max_per_host = request.max_per_host.into_iter().chain((spread == Some(HOST_LABEL)).then_some(1)).min();
        let counted = |id: &u64| spread.is_some() || max_per_host.is_some() || avoided.contains(id);
        Rule {
            require,
            group: request.group.as_ref().map(|group| group.id).filter(counted),
            max_per_host,
            spread: spread.filter(|label| *label != HOST_LABEL).map(|label| number(&mut self.labels, label)),
            avoid: request.avoid.iter().map(|group| group.id).collect(),
        }
    }
}
