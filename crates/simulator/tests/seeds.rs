//! A quick batch of seeds. The binary runs any others.

use scalebox_simulator::run_each;

#[test]
fn the_guarantees_hold_through_faults() {
    let failures: Vec<_> = run_each(0..150, false).filter_map(Result::err).map(|failure| failure.to_string()).collect();
    assert!(failures.is_empty(), "{}\n`cargo run -p scalebox-simulator SEED` gives a trace", failures.join("\n"));
}

#[test]
fn a_seed_replays_exactly() {
    let tallies = || run_each(0..5, false).map(Result::unwrap).collect::<Vec<_>>();
    assert_eq!(tallies(), tallies());
}
