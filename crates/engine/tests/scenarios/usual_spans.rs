//! Near its end, a host takes only work that usually fits in the time left, and its replicas move.

use crate::harness::*;

const PIPELINE: &str = "head: {parameters: {vtask_role: head}}\n  tail: {parameters: {vtask_role: tail}}";

#[test]
fn a_task_does_not_start_where_less_than_its_usual_time_is_left() {
    let mut s = Scenario::new(&["h0"]);
    s.give_lifetime("h0", 100);
    s.run_time = 27 * SECOND;
    let app = s.submit("work: {}", "a b c d");
    ["a", "b", "c"].into_iter().for_each(|task| s.finish(task));
    assert_eq!(s.waits(app), [Wait::HostEnding { host: "h0".into(), seconds: 19 }]);
}

#[test]
fn a_head_needs_the_usual_time_of_its_whole_vtask() {
    let mut s = Scenario::new(&["h0"]);
    s.give_lifetime("h0", 100);
    let app = s.submit(PIPELINE, "head:a head:b head:c");
    for item in ["a", "b"] {
        s.finish_and_emit(item, &format!("tail:{item}2"));
        s.advance(35 * SECOND);
        s.finish(&format!("{item}2"));
    }
    assert_eq!(s.waits(app), [Wait::HostEnding { host: "h0".into(), seconds: 29 }]);
}

#[test]
fn a_fresh_host_takes_work_that_usually_outlasts_it() {
    let mut s = Scenario::new(&["h0"]);
    s.run_time = 200 * SECOND;
    let app = s.submit("work: {}", "a");
    s.finish("a");
    s.give_lifetime("h0", 100);
    s.add(app, "b");
    assert_eq!(s.running(), "b@h0");
}

#[test]
fn a_replica_is_replaced_before_its_host_ends_and_serves_until_then() {
    let mut s = Scenario::new(&["h0"]);
    s.give_lifetime("h0", 100);
    s.submit("web: {run: serve, parameters: {replicas: 1}}", "");
    s.join("n1");
    s.delay_slots("n1");
    s.advance(89 * SECOND);
    assert_eq!(s.slots(), "web@h0");
    s.advance(2 * SECOND);
    assert_eq!(s.slots(), "web@h0 web@n1");
    s.bring_up("web@n1");
    assert_eq!(s.slots(), "web@n1");
}
