//! Tasks that take a vtask's permit ahead of its head, with `vtask bind`.

use crate::harness::*;

const PERMITS: &str = "vtask_size:head";

/// A queue with these slots and settings, before a head with one permit that runs on `n1`.
fn app(slots: &str, settings: &str) -> String {
    format!(
        "
        queue: {{base_image: 'builtin:wait-queue', slots: [{slots}], sink_modules: [head], parameters: {{{settings}}}}}
        head: {{parameters: {{vtask_role: head, vtask_size: 1, require: {{host: [n1, n2]}}}}}}"
    )
}

fn bind_and_emit(s: &mut Scenario, body: &str, head: &str) {
    s.call(body, Change::BindVtask).unwrap();
    s.finish_and_emit(body, head);
}

#[test]
fn the_next_task_of_a_queue_starts_when_the_vtask_before_it_ends() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(&app("h0:1", ""), "a b");
    bind_and_emit(&mut s, "a", "a2");
    assert_eq!(s.running(), "a2@n1");
    assert_eq!(s.waits(app), [Wait::NoHeadPermit { head: "head".into() }]);
    s.finish("a2");
    assert_eq!(s.running(), "b@h0");
}

#[test]
fn the_end_of_a_queues_one_task_frees_its_other_slots() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.submit(&app("h0:1, n1:1", ""), "a@h0 b@n1");
    assert_eq!(s.running(), "a@h0");
    s.finish("a");
    assert_eq!(s.running(), "b@n1");
}

#[test]
fn a_queue_blames_its_heads_drained_host_and_goes_on_when_that_opens() {
    let mut s = Scenario::new(&["h0", "n1"]);
    s.change_host("n1", HostChange::Drain);
    let app = s.submit(&app("h0:1", ""), "a");
    assert_eq!(s.waits(app), [Wait::HostDrained { host: "n1".into() }]);
    s.change_host("n1", HostChange::Undrain);
    assert_eq!(s.running(), "a@h0");
}

#[test]
fn a_queue_goes_on_when_a_service_leaves_its_head_room() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let service = s.submit("web: {run: serve, parameters: {replicas: 1, require: {host: n1}}}", "");
    let app = s.submit(&app("h0:1", ""), "a");
    let waits = s.waits(app);
    assert!(matches!(&waits[..], [Wait::NoFit(no_fit)] if no_fit.holders[0].module == "web"), "{waits:?}");
    s.set_status(service, AppStatus::Finished);
    assert_eq!(s.running(), "a@h0");
}

#[test]
fn a_retry_of_a_queues_task_does_not_wait_for_the_permit_that_it_holds() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(&app("h0:1", "retry_rules: ['1:1']"), "a");
    s.call("a", Change::BindVtask).unwrap();
    s.fail("a");
    bind_and_emit(&mut s, "a", "a2");
    assert_eq!((s.running(), s.semaphore(app, PERMITS)), ("a2@n1".into(), 0));
}

#[test]
fn a_queues_task_does_not_fail_when_its_permit_has_gone_since_it_started() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(&app("h0:1", ""), "a");
    s.add(app, "head:other");
    bind_and_emit(&mut s, "a", "a2");
    assert_eq!(s.running(), "other@n1");
    s.finish("other");
    assert_eq!(s.running(), "a2@n1");
}

#[test]
fn a_task_that_has_bound_a_vtask_is_still_a_repeat_of_its_line() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(&app("h0:1", ""), "a");
    bind_and_emit(&mut s, "a", "a2");
    assert_eq!(s.add(app, "a"), 0);
}

#[test]
fn a_binder_that_emits_no_head_returns_the_permit_and_has_its_input_deleted() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit(&app("h0:1", ""), "a");
    s.call("a", Change::BindVtask).unwrap();
    s.end("a", |report| report.removals = vec![Removal { path: "/data/input".into(), in_scratch: false }]);
    assert_eq!(s.semaphore(app, PERMITS), 1);
    assert_eq!(s.cleaned("h0"), [Cleanup::Paths(vec!["/data/input".into()])]);
}

#[test]
fn a_binder_under_rerun_never_does_not_keep_its_vtask_from_restarting() {
    let mut s = Scenario::new(&["h0", "n1", "n2"]);
    s.submit(&app("h0:1", "rerun: never"), "a");
    s.call("a", Change::BindVtask).unwrap();
    s.fail("a");
    s.retry("a");
    bind_and_emit(&mut s, "a", "a2");
    s.lose("n1");
    assert_eq!(s.running(), "a2@n2");
}

#[test]
fn a_head_that_a_queue_has_bound_to_a_host_leaves_it_when_its_disk_stays_full() {
    let mut s = Scenario::new(&["h0", "n1", "n2"]);
    let modules = "
        queue: {base_image: 'builtin:wait-queue', slots: [h0:1], sink_modules: [head]}
        head: {slots: ['n.*:1'], parameters: {task_dist_mode: HOST-BOUND, vtask_role: head, vtask_size: 1}}";
    let app = s.submit(modules, "a");
    s.fill_disk("head@n1");
    bind_and_emit(&mut s, "a", "a2");
    s.advance(9 * SECOND);
    assert_eq!((s.running(), s.semaphore(app, "host_vtask_size:head:n1")), ("".into(), 0));
    s.advance(SECOND);
    assert_eq!((s.running(), s.semaphore(app, "host_vtask_size:head:n1")), ("a2@n2".into(), 1));
}
