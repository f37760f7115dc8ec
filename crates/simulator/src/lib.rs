//! Drives the real engine and store through seeded faults, and checks the guarantees from outside.
//!
//! A seed decides everything: the hosts, the apps, how long each message and script takes, and what goes wrong. Model
//! agents and clients speak the real protocol, and a model Slurm, SSH and link answer the engine's other effects.
//!
//! Whenever all goes quiet, an operator does what `explain` advises and
//! retries what has failed, so every app must end with exactly the result of a run with no faults.
//!
//! A feature joins with a module in `workloads`: its app, its scripts, the result that it expects and its own checks.

mod agent;
mod backups;
mod checks;
mod clients;
mod disks;
mod faults;
mod focus;
mod housekeeping;
mod link;
mod network;
mod operator;
mod provision;
mod script;
mod server;
mod site;
mod streams;
mod workloads;
mod world;

pub use checks::{Check, Violation};
pub use focus::Focus;

use disks::Disks;
use std::borrow::Cow;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

/// Many times what the largest seed needs. An engine that never returns from a step cannot be caught in simulated time.
const LONGEST_SEED: Duration = Duration::from_secs(300);

/// How often each kind of thing happened, which shows what the seeds have covered.
pub type Tally = BTreeMap<Cow<'static, str>, u64>;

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

enum News {
    Begun(u64),
    Ended(u64, Result<Tally, Failure>),
}

/// Gives the results as they come, and ends after a seed that hangs. With `trace`, every message and fault goes to
/// standard output.
pub fn run_each(
    seeds: Range<u64>,
    focus: Option<Focus>,
    trace: bool,
    threads: usize,
) -> impl Iterator<Item = Result<Tally, Failure>> {
    let (seeds, (sender, news)) = (Arc::new(Mutex::new(seeds)), mpsc::channel());
    for _ in 0..threads {
        let (seeds, sender) = (seeds.clone(), sender.clone());
        std::thread::spawn(move || {
            let disks = Disks::new().expect("a store can be made in memory");
            while let Some(seed) = seeds.lock().ok().and_then(|mut seeds| seeds.next()) {
                sender.send(News::Begun(seed)).ok()?;
                sender.send(News::Ended(seed, run(seed, focus, trace, &disks))).ok()?;
            }
            Some(())
        });
    }
    let (mut running, mut has_hung) = (BTreeMap::new(), false);
    std::iter::from_fn(move || {
        while !has_hung {
            match news.recv_timeout(Duration::from_secs(1)) {
                Ok(News::Begun(seed)) => drop(running.insert(seed, Instant::now())),
                Ok(News::Ended(seed, result)) => return running.remove(&seed).and(Some(result)),
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
                Err(mpsc::RecvTimeoutError::Timeout) => {}
            }
            if let Some((&seed, _)) = running.iter().find(|(_, began)| began.elapsed() > LONGEST_SEED) {
                has_hung = true;
                let violation = Check::WorkEnds.violated("a step of the engine does not return");
                return Some(Err(Failure { seed, violation }));
            }
        }
        None
    })
}

thread_local! {
    /// For a panic's message, where a panic ends the process.
    pub static CURRENT_SEED: Cell<u64> = const { Cell::new(0) };
}

fn run(seed: u64, focus: Option<Focus>, trace: bool, disks: &Disks) -> Result<Tally, Failure> {
    CURRENT_SEED.set(seed);
    let simulate = || world::World::new(seed, focus, trace, disks.clone())?.run();
    let result = catch_unwind(AssertUnwindSafe(simulate)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Check::NoPanic.violated(message.unwrap_or_default()))
    });
    result.map_err(|violation| Failure { seed, violation })
}
