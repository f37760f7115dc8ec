//! A quick batch of seeds. The binary runs any others.

use scalebox_simulator::run;

const SEEDS: std::ops::Range<u64> = 0..150;

#[test]
fn the_guarantees_hold_through_faults() {
    let failures: Vec<_> = SEEDS.filter_map(|seed| run(seed, false).err()).map(|failure| failure.to_string()).collect();
    assert!(failures.is_empty(), "{}\n`cargo run -p scalebox-simulator SEED` gives a trace", failures.join("\n"));
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..5 {
        assert_eq!(run(seed, false).unwrap(), run(seed, false).unwrap());
    }
}
