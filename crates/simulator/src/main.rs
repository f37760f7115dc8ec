//! `scalebox-simulator FIRST..END` runs a range of seeds. `scalebox-simulator SEED` replays one, with a trace.

use scalebox_simulator::{Tally, run_each};
use std::ops::Range;
use std::process::ExitCode;

fn parse(argument: &str) -> Option<(Range<u64>, bool)> {
    match argument.split_once("..") {
        Some((first, end)) => Some((first.parse().ok()?..end.parse().ok()?, false)),
        None => argument.parse().ok().and_then(|seed: u64| Some((seed..seed.checked_add(1)?, true))),
    }
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let Some((seeds, trace)) = arguments.first().filter(|_| arguments.len() == 1).and_then(|text| parse(text)) else {
        eprintln!("usage: scalebox-simulator FIRST..END (END is left out), or scalebox-simulator SEED for a trace");
        return ExitCode::from(2);
    };
    let (mut total, mut passed, mut failed) = (Tally::new(), 0, 0);
    for result in run_each(seeds, trace) {
        match result {
            Ok(tally) => {
                passed += 1;
                tally.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count);
            }
            Err(failure) => {
                failed += 1;
                println!("{failure}");
            }
        }
    }
    total.iter().for_each(|(what, count)| println!("{count:>12}  {what}"));
    println!("{passed} seeds passed, {failed} failed");
    ExitCode::from(u8::from(failed > 0))
}
