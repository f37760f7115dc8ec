//! Moves by hand, agents that stop and return, and allocations that end on time.

use crate::harness::*;
use crate::sick_hosts::{pipeline, run, stage, two_hosts};

/// `a.work` runs on `n1`.
fn begin(work: &str) -> (Scenario, AppId) {
    let mut s = two_hosts();
    let app = s.submit(&pipeline(2, work), "a");
    stage(&mut s, "a");
    assert_eq!(s.running(), "a.work@n1");
    (s, app)
}

fn restart(s: &mut Scenario, member: &str) -> Answer {
    let vtask = s.vtask(member).id;
    s.ask(Role::Admin, Request::Change(Change::RestartVtask(vtask)))
}

#[test]
fn a_moved_vtask_starts_again_only_once_its_old_attempts_have_ended() {
    let mut s = two_hosts();
    let app = s.submit(&pipeline(2, ""), "a");
    s.finish_and_emit("a", "work:a.work work:next");
    s.change_host("n1", HostChange::DrainAndMove);
    s.restart();
    assert_eq!((s.running(), s.stopping()), ("a.work@n1".into(), "a.work@n1".into()));
    let waits = s.waits(app);
    assert!(matches!(waits[..], [Wait::VtasksMoving, Wait::Moving { attempts: 1, .. }]), "{waits:?}");
    s.finish("a.work");
    assert_eq!((s.running(), s.cleaned("n1").len()), ("a@n2".into(), 1));
    run(&mut s, |_, _| false);
    assert_eq!((s.counts(app), s.history("a.work")), ("2 succeeded".into(), "interrupted@n1 ok@n2".into()));
}

#[test]
fn a_drain_moves_a_vtask_whose_head_has_started_unheard() {
    let (mut s, app) = begin("");
    s.finish("a.work");
    s.go_silent("n1");
    s.add(app, "b@n1");
    s.change_host("n1", HostChange::DrainAndMove);
    s.reconnect("n1");
    s.obey_stop("b");
    assert_eq!(s.running(), "b@n2");
}

#[test]
fn moves_do_not_count_as_lost_hosts() {
    let (mut s, _) = begin("");
    for _ in 0..3 {
        for host in ["n1", "n2"] {
            s.change_host(host, HostChange::DrainAndMove);
            s.obey_stop("a.work");
            s.change_host(host, HostChange::Undrain);
            stage(&mut s, "a");
        }
    }
    s.lose("n1");
    assert_eq!((s.running(), s.vtask("a").restarts), ("a@n2".into(), 7));
}

#[test]
fn a_move_ends_when_the_old_host_is_lost_or_the_vtask_is_failed() {
    let (mut s, _) = begin("");
    s.change_host("n1", HostChange::DrainAndMove);
    s.go_silent("n1");
    s.advance(HOST_TIMEOUT + SECOND);
    assert_eq!((s.task("a").host, s.vtask("a").restarts), (Some("n2".into()), 1));

    let (mut s, _) = begin("");
    s.change_host("n1", HostChange::DrainAndMove);
    let vtask = s.vtask("a").id;
    s.change(Change::FailVtask(vtask));
    s.obey_stop("a.work");
    assert_eq!((s.running(), s.vtask("a").status), ("".into(), VtaskStatus::Failed));
}

#[test]
fn rerun_never_keeps_a_vtask_from_being_moved_by_hand() {
    let (mut s, _) = begin("rerun: never");
    assert!(restart(&mut s, "a").unwrap_err().message.contains("`rerun: never` member has started"));
    s.change_host("n1", HostChange::DrainAndMove);
    assert_eq!(s.events("vtask"), ["vtask 1 stays on n1: a `rerun: never` member has started"]);
    s.finish("a.work");
    assert_eq!(s.vtask("a").status, VtaskStatus::Succeeded);
}

#[test]
fn a_restart_by_hand_takes_a_failed_vtask_to_another_host_or_else_to_the_same() {
    let (mut s, _) = begin("");
    s.fail("a.work");
    restart(&mut s, "a").unwrap();
    assert_eq!(s.running(), "a@n2");
    stage(&mut s, "a");
    s.lose("n1");
    restart(&mut s, "a").unwrap();
    s.obey_stop("a.work");
    assert_eq!(s.running(), "a@n2");
    run(&mut s, |_, _| false);
    assert!(restart(&mut s, "a").unwrap_err().message.contains("succeeded already"));
}

#[test]
fn an_agent_that_stops_keeps_its_vtasks_for_the_host_timeout() {
    let (mut s, _) = begin("");
    s.stop_agent("n1");
    s.advance(HOST_TIMEOUT - SECOND);
    assert_eq!((s.running(), s.host_status("n1")), ("".into(), HostStatus::Away));
    s.reconnect("n1");
    assert_eq!((s.running(), s.vtask("a").restarts), ("a.work@n1".into(), 0));
    s.stop_agent("n1");
    s.advance(HOST_TIMEOUT);
    assert_eq!(s.running(), "a@n2");
}

#[test]
fn a_host_with_no_vtask_or_a_drained_one_or_a_batch_jobs_is_lost_as_its_agent_stops() {
    let (mut s, _) = begin("");
    s.stop_agent("n2");
    assert_eq!(s.host_status("n2"), HostStatus::Lost);
    s.join("n3 cpu=2 slurm_node=rack7");
    s.change_host("n1", HostChange::Drain);
    s.stop_agent("n1");
    stage(&mut s, "a");
    assert_eq!(s.running(), "a.work@n3");
    s.stop_agent("n3");
    assert_eq!(s.host_status("n3"), HostStatus::Lost);
}

/// Gives `a` one allocation after another on `n1`, none of which it finishes in.
fn outlast(s: &mut Scenario, allocations: usize, stages: bool) {
    for _ in 0..allocations {
        s.join("n1 cpu=2");
        s.give_lifetime("n1", 20);
        if stages {
            stage(s, "a");
        }
        s.advance(20 * SECOND);
        s.end(if stages { "a.work" } else { "a" }, |report| report.outcome = Outcome::of(Cause::Interrupted));
        s.stop_agent("n1");
        assert_eq!(s.host_status("n1"), HostStatus::Lost);
    }
}

#[test]
fn planned_ends_do_not_count_as_losses_but_a_vtask_that_fits_no_allocation_ends() {
    for stages in [true, false] {
        let mut s = Scenario::new(&["h0"]);
        s.submit(&pipeline(1, ""), "a");
        outlast(&mut s, 19, stages);
        assert_eq!(s.vtask("a").status, VtaskStatus::Waiting);
        outlast(&mut s, 1, stages);
        let vtask = s.vtask("a");
        assert_eq!(vtask.status, VtaskStatus::Failed);
        assert!(vtask.reason.unwrap().ends_with("none of 20 allocations was long enough for it"));
    }
}

#[test]
fn an_end_is_planned_though_the_server_was_away_and_a_death_before_it_is_not() {
    for (is_on_time, status) in [(true, VtaskStatus::Waiting), (false, VtaskStatus::Failed)] {
        let mut s = Scenario::new(&["h0"]);
        s.submit(&pipeline(1, ""), "a");
        for _ in 0..5 {
            s.join("n1 cpu=2");
            s.give_lifetime("n1", 100);
            stage(&mut s, "a");
            s.advance(if is_on_time { 99 * SECOND } else { SECOND });
            s.disconnect("n1");
            s.restart();
            s.advance(HOST_TIMEOUT);
        }
        assert_eq!(s.vtask("a").status, status);
    }
}
