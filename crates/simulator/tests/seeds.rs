//! A quick batch of seeds. The binary runs any others.

use scalebox_simulator::{Focus, run_each};

fn check(seeds: u64, focus: Option<Focus>) {
    let failures: Vec<_> = run_each(0..seeds, focus, false).filter_map(Result::err).map(|it| it.to_string()).collect();
    assert!(
        failures.is_empty(),
        "{}\n`cargo run -p scalebox-simulator SEED [FOCUS]` gives a trace",
        failures.join("\n")
    );
}

#[test]
fn the_guarantees_hold_through_faults() {
    check(150, None);
}

#[test]
fn work_ends_where_quarantine_meets_placement() {
    check(80, Some(Focus::Quarantine));
}

#[test]
fn what_left_a_vtask_is_not_repeated_when_it_restarts() {
    check(80, Some(Focus::Recovery));
}

#[test]
fn a_seed_replays_exactly() {
    let tallies = || run_each(0..5, None, false).map(Result::unwrap).collect::<Vec<_>>();
    assert_eq!(tallies(), tallies());
}
