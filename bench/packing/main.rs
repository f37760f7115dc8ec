//! Measures placement on public data. The method is in docs/performance.md.

mod references;
mod trace;
mod vectorpack;

use clap::Parser;
use std::path::PathBuf;

#[derive(Parser)]
enum Benchmark {
    /// GPU allocated on the Alibaba trace, by the paper's best fit and FGD and by the default policy
    Trace(trace::Options),
    /// Decisions per second, on copies of the trace's hosts
    Speed {
        directory: PathBuf,
        #[arg(long, value_delimiter = ',', default_value = "1000,10000,100000")]
        hosts: Vec<usize>,
    },
    /// The gap between `plan` and the known optimum on the Vectorpack instances
    Vectorpack {
        /// Holds SET-known.tsv, and SET/*.vbp from the unpacked archives
        directory: PathBuf,
        /// CPU seconds for each instance
        #[arg(long, default_value_t = 2.0)]
        seconds: f64,
        /// Take one instance in this many
        #[arg(long, default_value_t = 1)]
        every: usize,
        /// Take the instances whose name holds this
        #[arg(long, default_value = "")]
        only: String,
        /// Print each instance that misses its optimum
        #[arg(long)]
        misses: bool,
    },
}

fn main() -> anyhow::Result<()> {
    match Benchmark::parse() {
        Benchmark::Trace(options) => trace::compare(&options),
        Benchmark::Speed { directory, hosts } => trace::speed(&directory, &hosts),
        Benchmark::Vectorpack { directory, seconds, every, only, misses } => {
            vectorpack::compare(&directory, &vectorpack::Options { seconds, every, only, misses })
        }
    }
}

/// Unlike the wall clock, it is not disturbed by other load on the machine.
fn cpu_seconds() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
