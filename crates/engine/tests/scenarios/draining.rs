//! `skip_draining_host`.

use crate::harness::*;

fn app(setting: &str) -> String {
    format!(
        "
        fetch: {{slots: [n], parameters: {{skip_draining_host: {setting}}}}}
        work: {{slots: [n], parameters: {{task_dist_mode: HOST-BOUND}}}}"
    )
}

fn remaining(s: &mut Scenario) -> Vec<Option<u64>> {
    let Reply::Hosts(hosts) = s.query(Query::Hosts) else { panic!("no list") };
    hosts.into_iter().map(|host| host.tasks_remaining).collect()
}

#[test]
fn the_other_modules_use_up_what_is_on_a_drained_host() {
    let mut s = Scenario::new(&["h0", "n1", "n2"]);
    let app = s.submit(&app("yes"), "");
    s.change_host("n1", HostChange::Drain);
    s.add(app, "a b work:x@n1 work:y@n1");
    assert_eq!((s.running(), remaining(&mut s)), ("a@n2 x@n1".into(), vec![None, Some(2), None]));
    s.run_to_rest();
    assert_eq!((s.history("b"), s.history("y"), remaining(&mut s)[1]), ("ok@n2".into(), "ok@n1".into(), Some(0)));
}

#[test]
fn with_no_such_module_a_drained_host_takes_nothing_until_an_update_adds_one() {
    let mut s = Scenario::new(&["h0", "n1"]);
    let id = s.submit(&app("no"), "");
    s.change_host("n1", HostChange::Drain);
    s.add(id, "work:x@n1");
    assert_eq!(s.waits(id), [Wait::HostDrained { host: "n1".into() }]);
    s.update(id, &app("yes"));
    assert_eq!(s.running(), "x@n1");
}
