//! `scalebox-simulator FIRST..END` runs a range of seeds. `scalebox-simulator SEED` replays one, with a trace.
//! A second argument gives the seeds a focus. A range runs on every CPU that the process may use.

use scalebox_simulator::{CURRENT_SEED, Focus, Tally, run_each};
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
        [_, name] => Focus::ALL.into_iter().find(|focus| focus.name() == *name).map(Some),
        _ => None,
    }
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let seeds = arguments.first().and_then(|text| parse_seeds(text));
    let Some(((seeds, trace), focus)) = seeds.zip(parse_focus(&arguments)) else {
        eprintln!("usage: scalebox-simulator FIRST..END|SEED [FOCUS] (END is left out; SEED gives a trace)");
        eprintln!("FOCUS is one of {}", Focus::ALL.map(Focus::name).join(", "));
        return ExitCode::from(2);
    };
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        eprintln!("seed {} panics", CURRENT_SEED.get());
        print_panic(panic);
    }));
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let (mut total, mut passed, mut failed) = (Tally::new(), 0, 0);
    for result in run_each(seeds, focus, trace, threads) {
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
