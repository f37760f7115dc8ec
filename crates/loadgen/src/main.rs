//! Joins make-believe hosts to the server that `SCALEBOX_JOIN` names, and serves it until it is ended.

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use scalebox_loadgen::{Hosts, Swarm};
use scalebox_model::{Amount, CPU, LOCAL_CLUSTER, MEMORY};

/// Joins make-believe hosts to the server of the token in $SCALEBOX_JOIN. Their tasks succeed at once.
///
/// It prints `joined` once all are up.
#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value_t = 1_000)]
    hosts: usize,
    /// The start of their names
    #[arg(long, default_value = "n")]
    prefix: String,
    #[arg(long, default_value = LOCAL_CLUSTER)]
    cluster: String,
    /// Of each host
    #[arg(long, default_value = "16")]
    cpu: Amount,
    /// Of each host
    #[arg(long, default_value = "64")]
    mem_gb: Amount,
    /// Print `slots N` each time that this many more slots have started
    #[arg(long, value_name = "N")]
    report_slots: Option<std::num::NonZeroU64>,
}

fn main() -> Result<()> {
    let Arguments { hosts: count, prefix, cluster, cpu, mem_gb, report_slots } = Arguments::parse();
    let token =
        std::env::var("SCALEBOX_JOIN").context("SCALEBOX_JOIN")?.parse().map_err(|cause: String| anyhow!(cause))?;
    let open_files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files })?;
    let resources = [(CPU.into(), cpu), (MEMORY.into(), mem_gb)].into();
    let mut swarm = Swarm::join(token, Hosts { count, prefix, cluster, resources })?;
    println!("joined");
    let mut reported = 0;
    loop {
        swarm.turn()?;
        while let Some(step) = report_slots.filter(|step| swarm.tally.slots >= reported + step.get()) {
            reported += step.get();
            println!("slots {reported}");
        }
    }
}
