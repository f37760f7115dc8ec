//! Drives the real engine and store through seeded faults, and checks the guarantees from outside.
//!
//! A seed decides everything: the hosts, the apps, how long each message and script takes, and what goes wrong. Model
//! agents and clients speak the real protocol. Whenever all goes quiet, an operator does what `explain` advises and
//! retries what has failed, so every app must end with exactly the result of a run with no faults.
//!
//! A feature joins with a module in `workloads`: its app, its scripts, the result that it expects and its own checks.

mod agent;
mod checks;
mod clients;
mod faults;
mod network;
mod operator;
mod script;
mod server;
mod workloads;
mod world;

pub use checks::{Check, Violation};

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::time::Duration;

/// Thousands of times what a seed needs. An engine that never returns from a step cannot be caught in simulated time.
const LONGEST_SEED: Duration = Duration::from_secs(60);

/// How often each kind of thing happened, which shows what the seeds have covered.
pub type Tally = BTreeMap<String, u64>;

/// Makes every seed one in which two things meet that otherwise seldom do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Focus {
    /// Stages that compete for resources, and a bad host or slot.
    Quarantine,
    /// Vtasks that tasks leave, and hosts that die.
    Recovery,
}

#[derive(Debug)]
pub struct Failure {
    pub seed: u64,
    pub violation: Violation,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "seed {} fails the check {:?}: {}", self.seed, self.violation.check, self.violation.detail)
    }
}

/// Ends after a seed that hangs. With `trace`, every message and fault goes to standard output.
pub fn run_each(seeds: Range<u64>, focus: Option<Focus>, trace: bool) -> impl Iterator<Item = Result<Tally, Failure>> {
    seeds.scan(false, move |hangs, seed| {
        (!*hangs).then(|| {
            let (sender, results) = mpsc::channel();
            // Where a panic aborts the process, its message names the thread, and so the seed.
            let thread = std::thread::Builder::new().name(format!("seed {seed}"));
            thread.spawn(move || sender.send(run(seed, focus, trace))).expect("a thread can be started");
            results.recv_timeout(LONGEST_SEED).unwrap_or_else(|_| {
                *hangs = true;
                Err(Failure { seed, violation: Check::WorkEnds.violated("a step of the engine does not return") })
            })
        })
    })
}

fn run(seed: u64, focus: Option<Focus>, trace: bool) -> Result<Tally, Failure> {
    let simulate = || world::World::new(seed, focus, trace)?.run();
    let result = catch_unwind(AssertUnwindSafe(simulate)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Check::NoPanic.violated(message.unwrap_or_default()))
    });
    result.map_err(|violation| Failure { seed, violation })
}
