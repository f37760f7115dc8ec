//! `scalebox plan`: the fewest hosts and moves that hold a workload known in advance.

mod bound;
mod construct;
mod exact;
mod pool;
mod search;
mod solve;
mod subsets;

pub use solve::{Plan, solve};

use crate::{Answer, Workload, export};
use anyhow::{Context, Result};
use scalebox_model::Amount;
use serde_json::json;
use std::fmt::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// The part of the time limit that is left for writing the answer.
const WRITING_SHARE: f64 = 0.03;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The hosts: `name`, `label.X` and resource columns
    #[arg(long, value_name = "HOSTS.csv", required_unless_present = "live")]
    pub hosts: Option<PathBuf>,
    /// The requests: `name`, constraint and resource columns, and `host` for where each is now
    #[arg(long, value_name = "REQUESTS.csv", required_unless_present = "live")]
    pub requests: Option<PathBuf>,
    /// Advise on the running cluster's hosts and slots instead. Nothing is moved
    #[arg(long, conflicts_with_all = ["hosts", "requests"])]
    pub live: bool,
    /// Write `name,host,gpus` for every request
    #[arg(long, value_name = "OUT.csv")]
    pub out: Option<PathBuf>,
    /// What it costs, in hosts, to move one request off its present host
    #[arg(long, value_name = "P", default_value = "0", allow_negative_numbers = true)]
    pub move_penalty: Amount,
    /// Stop searching after this many seconds
    #[arg(long, value_name = "S", default_value = "10", value_parser = crate::read::parse_milliseconds, allow_negative_numbers = true)]
    pub time_limit: u64,
    /// Seeds the search
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

/// Plans the workload in the two files.
pub fn run(args: &Args, json: bool) -> Result<Answer> {
    let started = Instant::now();
    let (hosts, requests) = (args.hosts.as_deref(), args.requests.as_deref());
    export::check_not_input(&[args.out.as_deref()], &[hosts, requests])?;
    let (workload, notes) =
        Workload::read(hosts.context("--hosts is missing")?, requests.context("--requests is missing")?)?;
    Ok(Answer { notes, ..run_on(&workload, args, json, started)? })
}

/// As [`run`], on a workload from elsewhere, such as a live cluster. The time limit counts from `started`.
pub fn run_on(workload: &Workload, args: &Args, json: bool, started: Instant) -> Result<Answer> {
    let limit = Duration::from_millis(args.time_limit).mul_f64(1.0 - WRITING_SHARE);
    let plan = solve(workload, args.move_penalty, args.seed, &|| started.elapsed() >= limit);
    if let Some(path) = &args.out {
        export::write_destinations(path, workload, &plan.destinations)?;
    }
    let mut text = String::new();
    if json {
        writeln!(text, "{}", to_json(&plan, workload))?;
    } else if plan.failure.is_none() {
        write_text(&plan, workload, args.out.is_none(), &mut text)?;
    }
    Ok(Answer { text, notes: Vec::new(), failure: plan.failure.map(|failure| failure.to_string()) })
}

/// Each request that leaves its present host, with that host and the new one.
fn moved<'a>(plan: &'a Plan, workload: &'a Workload) -> impl Iterator<Item = [&'a str; 3]> {
    workload.items.iter().zip(&plan.destinations).filter_map(|(item, destination)| {
        let (from, to) = (item.host?, destination.as_ref()?.host);
        (from != to).then(|| [&item.name, &workload.hosts[from].name, &workload.hosts[to].name].map(String::as_str))
    })
}

fn to_json(plan: &Plan, workload: &Workload) -> serde_json::Value {
    let feasible = plan.failure.is_none();
    let moved = moved(plan, workload).map(|[name, from, to]| json!({"name": name, "from": from, "to": to}));
    json!({
        "feasible": feasible,
        "hosts_used": feasible.then_some(plan.hosts_used),
        "moves": feasible.then_some(plan.moves),
        "optimal": plan.is_optimal(),
        "lower_bound": plan.lower_bound,
        "cost": feasible.then_some(plan.cost),
        "proved_impossible": plan.failure.as_ref().is_some_and(|failure| failure.proved),
        "reason": plan.failure.as_ref().map(ToString::to_string),
        "moved": moved.collect::<Vec<_>>(),
    })
}

fn write_text(plan: &Plan, workload: &Workload, with_hosts: bool, out: &mut String) -> Result<()> {
    let verdict = if plan.is_optimal() { "proved optimal" } else { "the best found in time" };
    writeln!(out, "hosts used: {} of {}\nmoves: {}", plan.hosts_used, workload.hosts.len(), plan.moves)?;
    writeln!(out, "cost: {}, {verdict} (lower bound {})", plan.cost, plan.lower_bound)?;
    if !with_hosts {
        return Ok(());
    }
    let mut names = vec![Vec::new(); workload.hosts.len()];
    for (item, destination) in workload.items.iter().zip(plan.destinations.iter().flatten()) {
        names[destination.host].push(item.name.as_str());
    }
    for (host, names) in workload.hosts.iter().zip(names).filter(|(_, names)| !names.is_empty()) {
        writeln!(out, "{}: {}", host.name, names.join(", "))?;
    }
    moved(plan, workload).try_for_each(|[name, from, to]| Ok(writeln!(out, "move {name} from {from} to {to}")?))
}
