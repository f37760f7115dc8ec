//! `-j`: how many jobs run at once.

use crate::context::variable;
use anyhow::{Result, bail};
use scalebox_model::{CPUS_VARIABLE, limits};

/// Each job that runs has a runner's process beside it, so `-j 0` too needs a bound.
const MOST_WITH_NO_LIMIT: u32 = 256;

#[derive(Clone, Copy)]
pub enum JobLimit {
    Count(u32),
    /// `0`
    Unlimited,
    /// `50%`, of the CPUs.
    Percent(f64),
    /// `+2` or `-1`, beside the number of CPUs.
    Offset(i32),
}

impl JobLimit {
    pub const ONE_PER_CPU: Self = Self::Offset(0);

    pub fn parse(text: &str) -> Result<Self, String> {
        let parsed = match text.strip_suffix('%') {
            Some(percent) => percent.parse().ok().filter(|it: &f64| *it >= 0.0).map(Self::Percent),
            None if text.starts_with(['+', '-']) => text.parse().ok().map(Self::Offset),
            None => text.parse().ok().map(|count| if count == 0 { Self::Unlimited } else { Self::Count(count) }),
        };
        parsed.ok_or_else(|| "it must be a number, 0 for no limit, or a share of the CPUs such as 50%".into())
    }

    /// Inside a task, the CPUs are those that the task has.
    pub fn on_this_machine(self) -> Result<u32> {
        let cpus = match variable::<f64>(CPUS_VARIABLE)? {
            Some(claimed) => claimed,
            None => std::thread::available_parallelism()?.get() as f64,
        };
        let count = match self {
            Self::Count(count) => count,
            Self::Unlimited => MOST_WITH_NO_LIMIT,
            Self::Percent(percent) => (cpus * percent / 100.0) as u32,
            Self::Offset(offset) => (cpus + f64::from(offset)) as u32,
        };
        Ok(count.clamp(1, limits::SLOTS_PER_RULE))
    }

    /// None is as many as the cluster has room for.
    pub fn on_a_cluster(self) -> Result<Option<u32>> {
        match self {
            Self::Count(_) => self.on_this_machine().map(Some),
            Self::Unlimited | Self::Offset(0) | Self::Percent(100.0) => Ok(None),
            _ => bail!("with --cluster, -j must be a number of jobs; `--cpu 2` gives each job two of a host's CPUs"),
        }
    }
}
