//! What can be proved by counting: lower bounds, and plain reasons why there is no plan.

use super::solve::Objective;
use crate::problem::{ONE, Problem, Rule};
use crate::{Workload, cell_of};
use rustc_hash::{FxHashMap, FxHashSet};
use scalebox_model::Amount;
use scalebox_placement::Policy;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Items compared in pairs, in search of a set in which no two can share a host.
const CLIQUE_ITEMS: usize = 1_000;
const CLIQUE_TRIES: usize = 8;
/// Distinct `require` settings whose demand is checked against the hosts that meet them.
const REQUIRE_SETS: usize = 200;

pub(super) fn least_cost(problem: &Problem, objective: Objective) -> i64 {
    let mut stayers = vec![0; problem.hosts()];
    for (item, home) in problem.home.iter().enumerate() {
        home.iter().filter(|home| problem.admits(item, **home)).for_each(|home| stayers[*home] += 1);
    }
    stayers.sort_unstable_by_key(|count| Reverse(*count));
    let least = least_hosts(problem).min(problem.hosts());
    let mut moves = problem.home.iter().flatten().count() - stayers[..least].iter().sum::<usize>();
    let mut cost = objective.of(least, moves);
    for (at, count) in stayers.iter().enumerate().skip(least) {
        moves -= count;
        cost = cost.min(objective.of(at + 1, moves));
    }
    cost
}

fn least_hosts(problem: &Problem) -> usize {
    let by_resource = (0..problem.width()).flat_map(|at| [by_volume(problem, at), by_count(problem, at)]);
    let by_group =
        groups(problem).into_values().map(|members| members.len().div_ceil(per_host(problem.rule(members[0]))));
    by_resource.chain(by_group).chain([clique(problem)]).max().unwrap_or(0)
}

/// A share above one half has a device to itself among such shares.
fn demand(problem: &Problem, items: impl Iterator<Item = usize> + Clone, resource: usize) -> i128 {
    let sizes = items.map(|item| i128::from(problem.size(item)[resource]));
    let devices = sizes.clone().filter(|size| 2 * size > ONE.into()).map(|size| size.max(ONE.into())).sum();
    sizes.sum::<i128>().max(if problem.gpu == Some(resource) { devices } else { 0 })
}

fn by_volume(problem: &Problem, resource: usize) -> usize {
    let mut capacities: Vec<i64> = (0..problem.hosts()).map(|host| problem.capacity(host)[resource]).collect();
    capacities.sort_unstable_by_key(|capacity| Reverse(*capacity));
    let mut left = demand(problem, 0..problem.items(), resource);
    capacities.iter().take_while(|capacity| (left > 0, left -= i128::from(**capacity)).0).count()
}

/// Of the items at least as large as any one, only so many fit the largest host.
fn by_count(problem: &Problem, resource: usize) -> usize {
    let mut sizes: Vec<i64> = (0..problem.items()).map(|item| problem.size(item)[resource]).collect();
    sizes.sort_unstable_by_key(|size| Reverse(*size));
    let hosts = |(count, size): (usize, &i64)| count.div_ceil((problem.largest[resource] / size).max(1) as usize);
    (1..).zip(&sizes).filter(|(_, size)| **size > 0).map(hosts).max().unwrap_or(0)
}

fn per_host(rule: &Rule) -> usize {
    if rule.spread.is_some() { 1 } else { rule.max_per_host.map_or(usize::MAX, |limit| limit.max(1) as usize) }
}

/// The members of each group that have the same limits.
fn groups(problem: &Problem) -> BTreeMap<(u64, Option<usize>, Option<u32>), Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<usize>>::new();
    for item in 0..problem.items() {
        if let Rule { group: Some(group), spread, max_per_host, .. } = problem.rule(item) {
            groups.entry((*group, *spread, *max_per_host)).or_default().push(item);
        }
    }
    groups
}

fn clique(problem: &Problem) -> usize {
    let count = problem.items().min(CLIQUE_ITEMS);
    let clash = |a: usize, b: usize| {
        let (rule, other) = (problem.rule(a), problem.rule(b));
        let mut sizes = problem.size(a).iter().zip(problem.size(b)).zip(&problem.largest);
        sizes.any(|((a, b), largest)| a + b > *largest)
            || (rule.group.is_some() && rule == other && per_host(rule) == 1)
    };
    let clashes: Vec<Vec<bool>> = (0..count).map(|a| (0..count).map(|b| a != b && clash(a, b)).collect()).collect();
    let mut order: Vec<usize> = (0..count).collect();
    order.sort_by_cached_key(|item| Reverse(clashes[*item].iter().filter(|clash| **clash).count()));
    let grow = |skipped: usize| {
        let mut clique: Vec<usize> = Vec::new();
        for item in order[skipped..].iter().chain(&order[..skipped]) {
            if clique.iter().all(|member| clashes[*item][*member]) {
                clique.push(*item);
            }
        }
        clique.len()
    };
    (0..count.min(CLIQUE_TRIES)).map(grow).max().unwrap_or(0)
}

/// The requirement that cannot be met, where that shows without a search.
pub(super) fn plain_impossibility(problem: &Problem, workload: &Workload) -> Option<String> {
    fits_nowhere(problem, workload)
        .or_else(|| group_too_large(problem, workload))
        .or_else(|| too_much(problem, workload))
}

fn fits_nowhere(problem: &Problem, workload: &Workload) -> Option<String> {
    let (examples, mut seen) = (problem.class_examples(), FxHashSet::default());
    let mut distinct = (0..problem.items()).filter(|item| seen.insert((problem.size(*item), problem.rule_of[*item])));
    let item = &workload.items[distinct.find(|item| !examples.iter().any(|host| problem.admits(*item, *host)))?];
    let mut cell = cell_of(&workload.hosts, Policy::BestFit);
    let shape = cell.shape(&item.request);
    Some(format!("for {}, {}", item.name, cell.explain(&shape)?))
}

fn group_too_large(problem: &Problem, workload: &Workload) -> Option<String> {
    groups(problem).into_values().find_map(|members| {
        let (rule, request) = (problem.rule(members[0]), &workload.items[members[0]].request);
        let (count, group) = (members.len(), &request.group.as_ref()?.name);
        let hosts = (0..problem.hosts()).filter(|host| members.iter().any(|item| problem.admits(*item, *host)));
        let mut values = FxHashSet::default();
        let places = hosts.filter(|host| rule.spread.is_none_or(|label| values.insert(problem.labels[*host][label])));
        let places = places.take(count).count();
        (places.saturating_mul(per_host(rule)) < count).then(|| match &request.spread {
            Some(label) if per_host(rule) == 1 => format!(
                "spread: the {count} requests of group {group} each need their own {label}, \
                 and the hosts that could take them have {places}"
            ),
            _ => format!(
                "max_per_host: group {group} has {count} requests, at most {} to a host, and {places} hosts could take them",
                per_host(rule)
            ),
        })
    })
}

fn too_much(problem: &Problem, workload: &Workload) -> Option<String> {
    let mut by_require = FxHashMap::<_, Vec<usize>>::default();
    for item in (0..problem.items()).filter(|item| !problem.rule(*item).require.is_empty()) {
        by_require.entry(&problem.rule(item).require).or_default().push(item);
    }
    let everything = (Vec::new(), (0..problem.items()).collect());
    let restricted = by_require.into_iter().take(REQUIRE_SETS).map(|(require, items)| (require.clone(), items));
    [everything].into_iter().chain(restricted).find_map(|(require, items): (_, Vec<usize>)| {
        let rule = Rule { require, ..Rule::default() };
        let hosts: Vec<usize> = (0..problem.hosts()).filter(|host| problem.labels_allow(&rule, *host)).collect();
        (0..problem.width()).find_map(|resource| {
            let needed = demand(problem, items.iter().copied(), resource);
            let there: i128 = hosts.iter().map(|host| i128::from(problem.capacity(*host)[resource])).sum();
            (needed > there).then(|| {
                let require = workload.items[items[0]].request.require.iter().take(rule.require.len());
                let require: Vec<_> =
                    require.map(|(label, values)| format!(" that require {label} {}", values.join(" or "))).collect();
                let [needed, there] = [needed, there].map(|amount| Amount(amount as u64));
                let (which, name) = (require.join(" and"), &problem.resources[resource]);
                format!("the requests{which} need {needed} {name} in total, and their hosts have {there}")
            })
        })
    })
}
