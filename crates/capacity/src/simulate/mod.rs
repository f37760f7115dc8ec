//! `scalebox simulate`: feeds requests through the live scheduler's placement code.

mod compact;
mod html;
mod ledger;
mod metrics;
mod replay;
mod scenario;
mod text;

pub use metrics::Outcome;
pub use scenario::Scenario;

use crate::{Answer, Workload, export};
use anyhow::{Context, Result};
use scalebox_placement::Policy;
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The hosts: `name`, `label.X` and resource columns
    #[arg(long, value_name = "HOSTS.csv")]
    pub hosts: PathBuf,
    /// The requests: `name`, constraint, time and resource columns
    #[arg(long, value_name = "REQUESTS.csv")]
    pub requests: PathBuf,
    /// Write `name,host,gpus` for every request, under the first policy
    #[arg(long, value_name = "OUT.csv")]
    pub out: Option<PathBuf>,
    /// default, best-fit or spread; repeat it or give a list to compare them
    #[arg(long, value_delimiter = ',', default_value = "default")]
    pub policy: Vec<Policy>,
    /// Breaks ties between equal hosts, and picks the hosts that --compact removes; 0 keeps the file's order
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Lose a host, or all hosts with a label (`zone=a`), at this time; may be repeated
    #[arg(long, value_name = "HOST_OR_LABEL@SECONDS")]
    pub fail: Vec<String>,
    /// Measured use, for reclamation: `name`, `cpu`, `mem_gb` and optionally `at_s`, the time since the request started
    #[arg(long, value_name = "FILE")]
    pub usage: Option<PathBuf>,
    /// For comparison: start requests strictly in their order, so that none overtakes one that does not fit
    #[arg(long)]
    pub first_come: bool,
    /// Also find the fewest hosts that still hold the workload
    #[arg(long)]
    pub compact: bool,
    /// Draw allocation over time and stranded resources in one HTML page
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
}

pub fn run(args: &Args, json: bool) -> Result<Answer> {
    let inputs = [Some(args.hosts.as_path()), Some(&args.requests), args.usage.as_deref()];
    export::check_not_input(&[args.out.as_deref(), args.report.as_deref()], &inputs)?;
    let (workload, mut notes) = Workload::read(&args.hosts, &args.requests)?;
    let mut scenario = Scenario::new(workload);
    args.fail.iter().try_for_each(|failure| scenario.add_failure(failure))?;
    if let Some(path) = &args.usage {
        notes.extend(scenario.read_usage(path)?);
    }
    (scenario.with_timeline, scenario.is_first_come) = (args.report.is_some(), args.first_come);

    let outcome = |policy: &Policy| {
        let mut outcome = scenario.simulate(*policy, args.seed);
        outcome.compact = args.compact.then(|| compact::fewest_hosts(&scenario, *policy, args.seed));
        outcome
    };
    let outcomes: Vec<Outcome> = args.policy.iter().map(outcome).collect();
    if let (Some(path), Some(first)) = (&args.out, outcomes.first()) {
        export::write_destinations(path, &scenario.workload, &first.destinations)?;
    }
    if let Some(path) = &args.report {
        let page = html::page(&scenario, &outcomes);
        std::fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let text = if json { serde_json::json!({ "policies": outcomes }).to_string() } else { text::table(&outcomes) };
    Ok(Answer { text: text + "\n", notes, failure: None })
}
