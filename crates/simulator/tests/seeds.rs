//! A quick batch of seeds, each with a part of the simulation that it must have covered. The binary runs any others.

use scalebox_simulator::{Focus, run_each};

fn check(seeds: u64, focus: Option<Focus>, covered: &str) {
    check_all(seeds, focus, &[covered]);
}

fn check_all(seeds: u64, focus: Option<Focus>, covered: &[&str]) {
    let (mut failures, mut missing) = (Vec::new(), covered.to_vec());
    for result in run_each(0..seeds, focus, false, 1) {
        match result {
            Ok(tally) => missing.retain(|part| !tally.contains_key(*part)),
            Err(failure) => failures.push(failure.to_string()),
        }
    }
    let focus = focus.map(Focus::name).unwrap_or_default();
    let advice = format!("`cargo run -p scalebox-simulator SEED {focus}` gives a trace");
    assert!(failures.is_empty(), "{}\n{advice}", failures.join("\n"));
    assert!(missing.is_empty(), "no seed has had {missing:?}");
}

#[test]
fn the_guarantees_hold_through_faults() {
    check(100, None, "the server crashes");
}

#[test]
fn work_ends_where_quarantine_meets_placement() {
    check(50, Some(Focus::Quarantine), "event: quarantine warn");
}

#[test]
fn gangs_run_whole_and_backfill_delays_no_holder() {
    check_all(20, Some(Focus::Gangs), &["a further member of a gang runs", "a task starts where room is held"]);
}

#[test]
fn nested_apps_wait_for_no_room_and_end_with_their_attempts() {
    check(8, Some(Focus::Nesting), "a nested app is CANCELLED");
}

#[test]
fn what_left_a_vtask_is_not_repeated_when_it_restarts() {
    check(40, Some(Focus::Recovery), "event: vtask warn");
}

#[test]
fn every_good_item_ends_though_one_host_fails_a_stage() {
    check(12, Some(Focus::Sick), "event: quarantine warn");
}

#[test]
fn every_item_ends_beside_a_slow_host() {
    check(8, Some(Focus::Slow), "event: slow_host warn");
}

#[test]
fn every_good_item_ends_though_a_disk_fills() {
    check(8, Some(Focus::FullDisk), "a full disk shuts a gate");
}

#[test]
fn overwritten_tasks_do_not_count_again() {
    check(25, Some(Focus::Overwrite), "user: Overwrite");
}

#[test]
fn resident_scripts_have_several_tasks_in_flight() {
    check(15, Some(Focus::Residents), "a resident script takes a further task");
}

#[test]
fn a_broken_input_stream_never_passes_for_a_whole_list() {
    check(20, Some(Focus::Streams), "an input stream breaks");
}

#[test]
fn tasks_cross_a_faulty_link_once() {
    check(20, Some(Focus::Links), "a delivery comes late, or twice");
}

#[test]
fn a_restore_loses_no_work_and_repeats_none_that_must_not_repeat() {
    check(20, Some(Focus::Restore), "the state is restored");
}

#[test]
fn no_task_waits_for_long_beside_an_idle_host() {
    check(10, Some(Focus::Waiting), "a host is idle while another works");
}

#[test]
fn jobs_stay_within_max_nodes_and_are_given_back() {
    check(20, Some(Focus::Slurm), "a job is cancelled");
}

#[test]
fn successors_take_over_within_max_nodes() {
    check(40, Some(Focus::Allocations), "a successor starts");
}

#[test]
fn jobs_of_a_queue_that_cannot_be_listed_are_replaced_and_given_back() {
    check(20, Some(Focus::Commands), "a job is forgotten");
}

#[test]
fn agents_are_kept_up_over_ssh_and_removed() {
    check(10, Some(Focus::Ssh), "a log-in is refused");
}

#[test]
fn equal_apps_get_comparable_shares() {
    check(8, Some(Focus::Fairness), "a window of fair shares is judged");
}

#[test]
fn a_seed_replays_exactly_whatever_ran_before_it() {
    let tallies = |first| run_each(first..8, None, false, 1).map(Result::unwrap).collect::<Vec<_>>();
    assert_eq!(tallies(0)[3..], tallies(3));
}

#[test]
fn each_gather_runs_on_its_whole_group_and_nothing_stays_stale() {
    check(30, Some(Focus::Graphs), "user: Rerun");
}

#[test]
fn an_output_has_one_attempt_at_a_time() {
    check(30, Some(Focus::Files), "a success is offered for reuse");
}
