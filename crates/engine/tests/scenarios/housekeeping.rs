//! Sizes, `app prune` and `keep_days`.

use crate::harness::*;

/// 8.64 seconds.
const KEEP: &str = "keep_days: 0.0001";
const PAST_KEEP: u64 = 12 * SECOND;

fn prune(s: &mut Scenario, older_than_seconds: f64, failed: bool, dry_run: bool) -> Vec<AppId> {
    let (rule, mut apps, mut next) = (PruneRule { older_than_seconds, failed, dry_run }, Vec::new(), Some(AppId(0)));
    while let Some(after) = next {
        let Reply::Pruned(piece) = s.change(Change::PruneApps { rule, after }) else { panic!("nothing pruned") };
        apps.extend(piece.apps.iter().map(|app| app.id));
        next = piece.next;
    }
    apps
}

#[test]
fn a_prune_takes_only_old_apps_that_have_ended_as_asked() {
    for kept_in_memory in [0, 128] {
        let mut s = Scenario::with_tiny_pieces(&["h0 cpu=4"]);
        s.config.apps_kept_in_memory = kept_in_memory;
        s.restart();
        let [good, bad, late, busy] = ["a", "b", "c", "d"].map(|body| s.submit("work: {}", body));
        let stalled = s.submit("work: {arguments: {slot_req: {gpu: 1}}}", "e");
        s.finish("a");
        s.fail("b");
        s.advance(400 * SECOND);
        s.finish("c");
        assert_eq!(prune(&mut s, 60.0, true, true), [good, bad]);
        assert_eq!(prune(&mut s, 60.0, false, false), [good]);
        assert_eq!((s.listed(good), s.stored(good)), (None, String::new()));
        assert_eq!(prune(&mut s, 0.0, true, false), [bad, late]);
        assert!(s.listed(busy).is_some() && s.listed(stalled).is_some());
    }
}

#[test]
fn keep_days_deletes_old_successes_and_leaves_counts_and_failures() {
    let mut s = Scenario::with_tiny_pieces(&["h0 cpu=4"]);
    let app = s.submit_with(KEEP, "work: {}", "a b c d");
    s.fail("b");
    s.finish("a");
    s.advance(6 * SECOND);
    s.finish("c");
    let size = s.listed(app).unwrap().size_bytes;
    s.restart();
    s.advance(6 * SECOND);
    assert_eq!(s.stored(app), "b c d");
    s.advance(PAST_KEEP);
    assert_eq!((s.stored(app), s.counts(app)), ("b d".into(), "2 succeeded, 1 failed, 1 running".into()));
    let view = s.listed(app).unwrap();
    assert!(view.expired_tasks == 2 && view.size_bytes < size, "{view:?}");
    let rerun = s.ask(Role::Admin, Request::Change(Change::RerunTasks(Rerun::Module(app, "work".into()))));
    assert!(rerun.unwrap_err().message.contains("`keep_days` has deleted 2 tasks"));
    assert_eq!(s.add(app, "a"), 1);
}

#[test]
fn the_summary_counts_attempts_that_come_after_all_earlier_ones_are_gone() {
    let mut s = Scenario::new(&["h0"]);
    let app = s.submit_with(KEEP, "work: {}", "a b");
    s.run_to_rest();
    s.advance(PAST_KEEP);
    assert_eq!((s.stored(app), s.listed(app).unwrap().size_bytes), (String::new(), 0));
    s.add(app, "c");
    s.finish("c");
    let Ok(Reply::Summary(summary)) = s.ask(Role::Admin, Request::Read(Read::Summary(app))) else { panic!("none") };
    assert_eq!(summary.modules.values().map(|module| module.hosts["h0"].attempts).sum::<u64>(), 3);
}

#[test]
fn a_vtask_goes_whole_and_only_once_it_has_succeeded() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    let modules = "head: {arguments: {vtask_role: head}}\n  tail: {arguments: {vtask_role: tail}}";
    let app = s.submit_with(KEEP, modules, "a");
    s.finish_and_emit("a", "tail:b");
    let vtask = s.vtask("b").id;
    s.advance(PAST_KEEP);
    assert_eq!(s.stored(app), "a b");
    s.finish("b");
    s.advance(PAST_KEEP);
    assert_eq!(s.stored(app), "");
    assert!(s.ask(Role::Admin, Request::Read(Read::Vtask(vtask))).is_err());
}

#[test]
fn a_task_stays_while_another_depends_on_it() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    let app = s.submit_with(KEEP, "work: {}", "a");
    s.finish("a");
    let after = Some(Box::new(After::Tasks(vec![s.task("a").id])));
    s.add_tasks(app, vec![NewTask { after, ..tasks("b").remove(0) }]);
    s.advance(PAST_KEEP);
    assert_eq!(s.stored(app), "a b");
    s.finish("b");
    s.advance(PAST_KEEP);
    assert_eq!(s.stored(app), "");
}

#[test]
fn a_task_stays_while_its_emitter_may_be_retried() {
    let mut s = Scenario::new(&["h0 cpu=2"]);
    let app = s.submit_with(KEEP, "first: {}\n  second: {}", "a");
    s.add_from("a", "second:b");
    s.finish("b");
    s.fail("a");
    s.advance(PAST_KEEP);
    s.retry("a");
    s.add_from("a", "second:b");
    assert_eq!((s.stored(app), s.started()), ("a b".into(), "a b a".into()));
}
