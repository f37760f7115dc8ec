//! `scalebox-simulator FIRST..END` runs a range of seeds. `scalebox-simulator SEED` replays one, with a trace.
//! A second argument, `quarantine` or `recovery`, gives the seeds a focus.

use scalebox_simulator::{Focus, Tally, run_each};
use std::ops::Range;
use std::process::ExitCode;

fn parse_seeds(argument: &str) -> Option<(Range<u64>, bool)> {
    match argument.split_once("..") {
        Some((first, end)) => Some((first.parse().ok()?..end.parse().ok()?, false)),
        None => argument.parse().ok().and_then(|seed: u64| Some((seed..seed.checked_add(1)?, true))),
    }
}

fn parse_focus(arguments: &[String]) -> Option<Option<Focus>> {
    match arguments {
        [_] => Some(None),
        [_, name] if name == "quarantine" => Some(Some(Focus::Quarantine)),
        [_, name] if name == "recovery" => Some(Some(Focus::Recovery)),
        _ => None,
    }
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let seeds = arguments.first().and_then(|text| parse_seeds(text));
    let Some(((seeds, trace), focus)) = seeds.zip(parse_focus(&arguments)) else {
        eprintln!(
            "usage: scalebox-simulator FIRST..END|SEED [quarantine|recovery] (END is left out; SEED gives a trace)"
        );
        return ExitCode::from(2);
    };
    let (mut total, mut passed, mut failed) = (Tally::new(), 0, 0);
    for result in run_each(seeds, focus, trace) {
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
