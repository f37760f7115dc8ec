//! The results as a table with one column per policy.

use super::metrics::{Outcome, Shares, Tally};

type Figures = Vec<(String, String)>;

pub(super) fn table(outcomes: &[Outcome]) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING);
    table.add_rows(rows(outcomes));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    rejections(outcomes).fold(table.trim_fmt(), |text, line| text + "\n" + &line)
}

/// The heading, then a row for each figure.
pub(super) fn rows(outcomes: &[Outcome]) -> Vec<Vec<String>> {
    let columns: Vec<Figures> = outcomes.iter().map(figures).collect();
    // Policies differ in which groups were running at a failure.
    let mut seen = std::collections::HashSet::new();
    let names = columns.iter().flatten().map(|(name, _)| name).filter(|name| seen.insert(*name));
    let by_name: Vec<std::collections::HashMap<_, _>> =
        columns.iter().map(|column| column.iter().cloned().collect()).collect();
    let row = |name: &String| {
        let values = by_name.iter().map(|column| column.get(name).cloned().unwrap_or_else(|| "-".into()));
        [name.clone()].into_iter().chain(values).collect()
    };
    names.map(row).collect()
}

pub(super) fn rejections(outcomes: &[Outcome]) -> impl Iterator<Item = String> {
    outcomes.iter().flat_map(|outcome| {
        outcome
            .rejected
            .iter()
            .map(|rejected| format!("{} rejects {}: {}", outcome.policy, rejected.name, rejected.reason))
    })
}

fn figures(outcome: &Outcome) -> Figures {
    let mut figures = vec![("policy".into(), outcome.policy.to_string())];
    figures.extend(tally("", &outcome.all));
    if outcome.peak_allocation != outcome.all.allocation {
        figures.extend(shares("allocated at the peak", &outcome.peak_allocation));
    }
    figures.extend(shares("stranded", &outcome.stranded));
    figures.push(("decisions per second".into(), outcome.decisions_per_second.to_string()));
    if let Some(compact) = &outcome.compact {
        let hosts = compact.hosts.map_or("more than there are".into(), |hosts| hosts.to_string());
        figures.push(("fewest hosts (90th percentile)".into(), hosts));
    }
    for (priority, part) in outcome.priorities.iter().filter(|_| outcome.priorities.len() > 1) {
        figures.extend(tally(&format!("priority {priority}: "), part));
    }
    for failure in &outcome.failures {
        let prefix = format!("{} fails at {} s", failure.target, failure.at_s);
        figures.push((format!("{prefix}: requests displaced"), failure.requests_displaced.to_string()));
        for (group, survival) in &failure.groups {
            let count = format!("{} of {}", survival.survived, survival.replicas);
            figures.push((format!("{prefix}: replicas of {group} that survive"), count));
        }
    }
    figures
}

fn tally(prefix: &str, tally: &Tally) -> impl Iterator<Item = (String, String)> {
    let figures = [
        ("requests placed", format!("{} of {}", tally.placed, tally.requests)),
        ("rejections", tally.rejections.to_string()),
        ("hosts used", tally.hosts_used.to_string()),
        ("queue wait, mean", format!("{} s", tally.wait_mean_s)),
        ("queue wait, median", format!("{} s", tally.wait_median_s)),
        ("queue wait, 99th percentile", format!("{} s", tally.wait_p99_s)),
        ("queue wait, longest", format!("{} s", tally.wait_max_s)),
        ("backfilled", tally.backfilled.to_string()),
        ("preemptions", tally.preemptions.to_string()),
        ("moves", tally.moves.to_string()),
        ("work lost", format!("{} s", tally.work_lost_s)),
    ];
    let figures = figures.into_iter().map(|(name, value)| (name.to_string(), value));
    figures.chain(shares("allocated", &tally.allocation)).map(move |(name, value)| (format!("{prefix}{name}"), value))
}

fn shares(what: &str, shares: &Shares) -> impl Iterator<Item = (String, String)> {
    shares.iter().map(move |(resource, share)| (format!("{resource} {what}"), format!("{:.2}%", share * 100.0)))
}
