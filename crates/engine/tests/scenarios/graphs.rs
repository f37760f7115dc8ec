//! Tasks that depend on others: `from`, `gather`, `after`, explicit graphs, and running again.

use crate::harness::*;

/// An app of plain modules. Each is its name, and perhaps a space and its declarations as JSON with single quotes.
fn spec(parameters: &str, modules: &[&str], settings: &[(&str, &str)]) -> Box<AppSpec> {
    let parts = |module: &&str| {
        module
            .split_once(' ')
            .map_or((module.to_string(), "{}".into()), |(name, json)| (name.into(), json.replace('\'', "\"")))
    };
    let yaml = |(name, _): (String, String)| {
        let own = settings.iter().find(|(module, _)| *module == name).map_or("", |(_, own)| own);
        format!("{name}: {{{own}}}")
    };
    let mut spec = Scenario::spec(parameters, &modules.iter().map(parts).map(yaml).collect::<Vec<_>>().join("\n  "));
    for (module, (_, json)) in spec.modules.iter_mut().zip(modules.iter().map(parts)) {
        module.declared = serde_json::from_str(&json).unwrap();
    }
    spec
}

/// As `tasks`, and `a1/s=a` is the body `a1` with the field `s`.
fn with_fields(list: &str) -> Vec<NewTask> {
    let task = |word: &str| {
        let mut parts = word.split('/');
        let task = tasks(parts.next().unwrap()).remove(0);
        let field = |part: &str| part.split_once('=').map(|(name, value)| (name.into(), value.into())).unwrap();
        NewTask { fields: parts.map(field).collect(), ..task }
    };
    list.split_whitespace().map(task).collect()
}

fn create(s: &mut Scenario, spec: Box<AppSpec>, tasks: Vec<NewTask>, input: Option<InputId>) -> AppId {
    let Reply::Created { app, .. } = s.change(Change::CreateApp { spec, tasks, input }) else { panic!("no app") };
    app
}

fn submit(s: &mut Scenario, modules: &[&str], settings: &[(&str, &str)], list: &str) -> AppId {
    create(s, spec("", modules, settings), with_fields(list), None)
}

fn members(s: &Scenario, body: &str) -> String {
    let members = s.assignment(body).upstream.unwrap().members.unwrap();
    members.iter().map(|member| member.body.to_string()).collect::<Vec<_>>().join(" ")
}

fn reasons(s: &mut Scenario, app: AppId) -> String {
    s.waits(app).iter().map(Wait::to_string).collect::<Vec<_>>().join("\n")
}

fn rerun(s: &mut Scenario, id: u64) {
    s.change(Change::RerunTasks(Rerun::Tasks(vec![TaskId(id)])));
}

fn is_whole(s: &mut Scenario, app: AppId) -> bool {
    let progress = s.progress(app);
    progress.settled
        && progress.problems.is_empty()
        && progress.modules.iter().all(|m| m.tasks.succeeded == m.tasks.total())
}

/// Lines such as `c<a,b=3`: the task `c` comes after `a` and `b`, and takes 3 s. `m:c` is for module `m`.
fn graph(lines: &str) -> Vec<NewTask> {
    let json = |line: &str| {
        let (line, seconds) = line.split_once('=').unwrap_or((line, "1"));
        let (name, after) =
            line.split_once('<').map_or((line, Vec::new()), |(name, after)| (name, after.split(',').collect()));
        let (module, name) = name.split_once(':').map_or((None, name), |(module, name)| (Some(module), name));
        serde_json::json!({"name": name, "module": module, "after": after, "seconds": seconds.parse::<f64>().unwrap()})
            .to_string()
    };
    let text = lines.split_whitespace().map(json).collect::<Vec<_>>().join("\n");
    Graph::read(text.as_bytes(), Ok).unwrap().into_tasks(|_| None)
}

const BY_SAMPLE: &[&str] =
    &["align", "merge {'gather':{'from':'align','by':['s']}}", "report {'gather':{'from':'merge'}}"];
const LANES: &str = "a1/s=a b1/s=b a2/s=a";
const SPLIT: &[&str] = &["split", "part", "join {'gather':{'from':'part','per':'split'}}"];

#[test]
fn a_group_is_gathered_as_soon_as_it_is_complete_and_in_the_order_of_its_list() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let app = submit(&mut s, BY_SAMPLE, &[], LANES);
    assert_eq!(s.counts(app), "3 running, 3 blocked");
    assert!(reasons(&mut s, app).contains("2 unfinished tasks of align or before it, with s=a"));
    s.finish("a2");
    s.restart();
    assert_eq!(s.running(), "a1@h0 b1@h0");
    s.finish("a1");
    assert_eq!((s.running().as_str(), members(&s, "a").as_str()), ("a@h0 b1@h0", "a1 a2"));
    assert_eq!(s.assignment("a").fields, [("s".into(), "a".into())].into());
    ["b1", "b", "a"].iter().for_each(|body| s.finish(body));
    assert_eq!(members(&s, "report"), "a b");
    s.finish("report");
    assert!(is_whole(&mut s, app));
}

#[test]
fn a_failure_blocks_only_the_groups_that_it_could_add_to_until_it_is_retried() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let app = submit(&mut s, BY_SAMPLE, &[], LANES);
    s.fail("a1");
    s.run_to_rest();
    assert_eq!(
        (s.status("b"), s.status("a"), s.status("report")),
        (TaskStatus::Succeeded, TaskStatus::Blocked, TaskStatus::Blocked)
    );
    let progress = s.progress(app);
    assert!(progress.settled && progress.problems.len() == 2, "{progress:?}");
    assert!(
        progress.problems.iter().all(|problem| problem.contains("task 1 (`a1`) of module align, which has failed"))
    );
    s.retry("a1");
    s.run_to_rest();
    assert!(is_whole(&mut s, app));
}

#[test]
fn gathers_are_cancelled_with_an_upstream_task_and_come_back_with_it() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let app = submit(&mut s, BY_SAMPLE, &[], LANES);
    s.cancel("a1");
    s.run_to_rest();
    assert_eq!(s.counts(app), "3 succeeded, 3 cancelled");
    assert!(s.progress(app).problems[0].contains("2 tasks undone"));
    s.retry("a1");
    s.run_to_rest();
    assert!(is_whole(&mut s, app));
}

#[test]
fn a_task_that_lacks_the_field_holds_up_every_group_and_one_with_another_value_none() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let modules = [&["list"], BY_SAMPLE].concat();
    let app = submit(&mut s, &modules, &[("list", "sink_modules: [align]")], "any onlyb/s=b align:a1/s=a");
    s.finish("a1");
    assert_eq!(s.running(), "any@h0 onlyb@h0");
    s.end("any", |report| report.emits = with_fields("a2/s=a"));
    s.finish("a2");
    assert_eq!((s.running().as_str(), members(&s, "a").as_str()), ("a@h0 onlyb@h0", "a2 a1"));
    s.end("onlyb", |report| report.emits = with_fields("x/s=a"));
    assert_eq!(s.task("onlyb").code, 112);
    assert!(!is_whole(&mut s, app));
}

#[test]
fn what_a_gather_could_not_count_is_refused() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let app = submit(&mut s, &[&["other"], BY_SAMPLE].concat(), &[], "x");
    let add = |list| Change::AddTasks { app, tasks: with_fields(list), direct: true };
    assert!(
        s.call("x", add("align:a/s=a")).unwrap_err().message.contains("give other the line `sink_modules: [align]`")
    );
    for (list, expected) in
        [("align:a", "gathers by `s`"), ("merge:a/s=a", "takes no others"), ("y/merge=1", "names a module")]
    {
        assert!(s.ask(Role::Admin, Request::Change(add(list))).unwrap_err().message.contains(expected), "{list}");
    }
    let update = Change::UpdateApp { app, spec: spec("", &["other", "align", "merge", "report"], &[]) };
    assert!(s.ask(Role::Admin, Request::Change(update)).unwrap_err().message.contains("cannot change"));
}

#[test]
fn a_gather_waits_for_an_open_stream_and_for_a_broken_one_to_be_made_good() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let app = create(&mut s, spec("", BY_SAMPLE, &[]), with_fields("a1/s=a"), Some(InputId(1)));
    s.finish("a1");
    s.hang_up();
    assert_eq!(s.running(), "");
    assert!(reasons(&mut s, app).contains("which broke"));
    s.change(Change::SetInput { app, input: InputId(2), state: InputState::Open });
    s.add_tasks(app, with_fields("a1/s=a a2/s=a"));
    s.finish("a2");
    assert_eq!(s.running(), "");
    s.change(Change::SetInput { app, input: InputId(2), state: InputState::Closed });
    assert_eq!(members(&s, "a"), "a1 a2");
}

#[test]
fn a_module_that_comes_after_another_and_never_gets_a_task_is_a_problem() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let app = submit(&mut s, &["work", "mail {'after':['work']}"], &[], "x");
    s.run_to_rest();
    let problems = s.progress(app).problems;
    assert!(problems[0].starts_with("module mail has not run, since nothing gave it a task"), "{problems:?}");
}

#[test]
fn a_gather_with_no_member_does_not_run_and_nor_does_what_comes_after_it() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let modules = ["list", "work", "sum {'gather':{'from':'work'}}", "mail {'after':['sum']}"];
    let app = submit(&mut s, &modules, &[("list", "sink_modules: [work]")], "x mail:m");
    s.run_to_rest();
    let progress = s.progress(app);
    assert_eq!((s.started().as_str(), progress.settled), ("x", true));
    assert!(progress.problems[0].contains("module sum has not run, since module work has no task"), "{progress:?}");
}

#[test]
fn after_waits_for_all_that_can_still_reach_the_module() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let app = submit(
        &mut s,
        &["fetch", "index", "align {'after':['index']}"],
        &[("fetch", "sink_modules: [index]")],
        "f align:a align:b",
    );
    s.finish_and_emit("f", "i");
    assert_eq!(s.running(), "i@h0");
    s.finish("i");
    assert_eq!(s.running(), "a@h0 b@h0");
    s.run_to_rest();
    assert!(is_whole(&mut s, app));
}

#[test]
fn from_a_list_gives_a_task_for_each_combination_that_agrees_and_for_each_row() {
    let mut s = Scenario::new(&["h0 cpu=16"]);
    let pair = "pair {'from':['left','right'],'rows':[{'fields':{'k':'1'}},{'fields':{'k':'2'}}]}";
    let list = "la/s=a lb/s=b right:ra1/s=a/t=1 right:ra2/s=a/t=2 right:rc/s=c/t=1";
    let app = submit(&mut s, &["left", "right", pair, "all {'gather':{'from':'pair'}}"], &[], list);
    ["ra2", "la", "rc", "lb", "ra1"].iter().for_each(|body| s.finish(body));
    assert_eq!((s.running().as_str(), members(&s, "la").as_str()), ("la@h0 la@h0 la@h0 la@h0", "la ra2"));
    (0..4).for_each(|_| s.finish("la"));
    let gathered = s.assignment("all").upstream.unwrap().members.unwrap();
    let values: Vec<_> = gathered.iter().map(|member| member.fields.values().cloned().collect::<String>()).collect();
    assert_eq!(values, ["1a1", "2a1", "1a2", "2a2"]);
    s.finish("all");
    assert!(is_whole(&mut s, app));
}

#[test]
fn per_joins_the_parts_of_each_ancestor_even_with_none_and_under_an_open_stream() {
    let mut s = Scenario::with_tiny_pieces(&["h0 cpu=8"]);
    create(&mut s, spec("", SPLIT, &[("split", "sink_modules: [part]")]), tasks("x y"), Some(InputId(1)));
    s.finish("y");
    assert_eq!(members(&s, "y"), "");
    s.add_from("x", "p0");
    s.finish("p0");
    s.finish_and_emit("x", "p1 p2 p3 p4 p5");
    ["p5", "p4", "p3", "p2"].iter().for_each(|body| s.finish(body));
    assert_eq!(s.running(), "p1@h0 y@h0");
    s.finish("p1");
    assert_eq!(members(&s, "x"), "p0 p1 p2 p3 p4 p5");
}

#[test]
fn a_rerun_stops_the_descendants_first_and_withdraws_those_that_do_not_come_again() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let app = submit(&mut s, SPLIT, &[("split", "sink_modules: [part]")], "x");
    s.finish_and_emit("x", "p1 p2 p3");
    ["p1", "p2"].iter().for_each(|body| s.finish(body));
    let kept_id = s.task("p2").id;
    rerun(&mut s, 1);
    assert_eq!((s.running().as_str(), s.stopping().as_str()), ("p3@h0", "p3@h0"));
    assert_eq!(s.waits(app), [Wait::Withdrawing { attempts: 1 }]);
    s.obey_stop("p3");
    assert!(s.assignment("x").is_forced);
    s.finish_and_emit("x", "p0 p2");
    ["p2", "p0"].iter().for_each(|body| s.finish(body));
    assert_eq!((members(&s, "x").as_str(), s.task("p2").id), ("p0 p2", kept_id));
    s.finish("x");
    assert_eq!(s.counts(app), "4 succeeded");
}

#[test]
fn a_member_that_comes_late_or_runs_again_reruns_its_gather_and_what_follows_and_no_more() {
    for mut s in [Scenario::new(&["h0"]), Scenario::with_tiny_pieces(&["h0"])] {
        let app = submit(&mut s, BY_SAMPLE, &[], LANES);
        s.run_to_rest();
        let first = s.started().len();
        s.add_tasks(app, with_fields("b2/s=b"));
        s.restart();
        s.run_to_rest();
        rerun(&mut s, 1);
        s.run_to_rest();
        assert_eq!(&s.started()[first..], " b2 b report a1 a report");
        assert!(is_whole(&mut s, app));
    }
}

#[test]
fn a_group_that_loses_its_last_member_is_withdrawn() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let app = submit(&mut s, &[&["list"], BY_SAMPLE].concat(), &[("list", "sink_modules: [align]")], "x");
    s.end("x", |report| report.emits = with_fields(LANES));
    s.run_to_rest();
    rerun(&mut s, 1);
    s.end("x", |report| report.emits = with_fields("b1/s=b"));
    ["b1", "b"].iter().for_each(|body| s.finish(body));
    assert_eq!(members(&s, "report"), "b");
    s.finish("report");
    assert_eq!(s.counts(app), "4 succeeded");
}

#[test]
fn a_rerun_never_task_fails_with_123_where_it_would_run_again() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let app = submit(&mut s, BY_SAMPLE, &[("merge", "parameters: {rerun: never}")], LANES);
    s.run_to_rest();
    rerun(&mut s, 1);
    s.run_to_rest();
    assert_eq!((s.task("a").code, s.history("a").as_str(), s.status("report")), (123, "ok@h0", TaskStatus::Blocked));
    s.retry("a");
    s.run_to_rest();
    assert!(is_whole(&mut s, app));
}

#[test]
fn releasing_a_held_task_is_no_leave_to_repeat_it() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let settings = [("mail", "parameters: {rerun: never, initial_task_status: -9}")];
    let app = submit(&mut s, &["work", "mail {'from':['work']}"], &settings, "a/k=1");
    let release = |s: &mut Scenario| {
        s.run_to_rest();
        s.set_status(app, AppStatus::Running);
        s.run_to_rest();
    };
    release(&mut s);
    rerun(&mut s, 1);
    release(&mut s);
    assert_eq!((s.started(), s.counts(app)), ("a a a".into(), "1 succeeded, 1 failed".into()));
}

#[test]
fn a_per_gather_keeps_its_vtask_open_and_a_restart_takes_back_all_that_followed() {
    let mut s = Scenario::new(&["h0 cpu=0", "n1 cpu=8"]);
    let settings = [
        ("split", "sink_modules: [part], parameters: {vtask_role: head, vtask_size: 1}"),
        ("part", "sink_modules: [copy], parameters: {vtask_role: core}"),
    ];
    let app = submit(&mut s, &[SPLIT, &["copy", "all {'gather':{'from':'copy'}}"]].concat(), &settings, "x");
    s.finish_and_emit("x", "p1 p2");
    s.finish_and_emit("p1", "c1");
    s.finish("c1");
    let vtask = s.vtask("p1").id;
    s.change(Change::RestartVtask(vtask));
    s.obey_stop("p2");
    assert_eq!(s.counts(app), "1 running, 1 blocked");
    s.finish_and_emit("x", "p1");
    s.finish_and_emit("p1", "c1");
    assert_eq!((s.running().as_str(), s.vtask("p1").status), ("c1@n1 x@n1", VtaskStatus::Running));
    assert_eq!(s.assignment("x").vtask_dir.unwrap().vtask, vtask);
    s.run_to_rest();
    assert!(is_whole(&mut s, app) && s.vtask("p1").status == VtaskStatus::Succeeded);
}

const IN_A_VTASK: &[(&str, &str)] = &[
    ("split", "sink_modules: [part], parameters: {vtask_role: head, vtask_size: 1}"),
    ("part", "parameters: {vtask_role: core}"),
];

#[test]
fn a_failed_vtask_whose_head_is_rerun_leaves_no_problem_and_no_directory() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let app = submit(&mut s, SPLIT, IN_A_VTASK, "x");
    s.finish_and_emit("x", "p1");
    s.fail("p1");
    rerun(&mut s, 1);
    assert_eq!(s.cleaned("h0").len(), 1);
    s.finish_and_emit("x", "p1");
    s.run_to_rest();
    assert!(is_whole(&mut s, app));
}

#[test]
fn a_member_that_must_run_again_after_its_vtask_has_succeeded_starts_it_from_the_head() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let modules = ["split", "part", "check {'from':['part']}", "join {'gather':{'from':'check','per':'split'}}"];
    let app = submit(&mut s, &modules, IN_A_VTASK, "x");
    s.finish_and_emit("x", "p1");
    s.finish("p1");
    let check = s.assignment("p1").task;
    s.run_to_rest();
    rerun(&mut s, check.0);
    assert_eq!((s.running().as_str(), s.assignment("x").task), ("x@h0", TaskId(1)));
    s.finish_and_emit("x", "p1");
    s.run_to_rest();
    assert!(is_whole(&mut s, app));
}

#[test]
fn after_a_restore_a_follower_that_must_not_repeat_fails_when_it_is_made_again() {
    let play = || {
        let mut s = Scenario::new(&["h0 cpu=8"]);
        let app = submit(&mut s, &["work", "mail {'from':['work']}"], &[("mail", "parameters: {rerun: never}")], "");
        (s, app)
    };
    let ((mut s, app), (backup, _)) = (play(), play());
    s.add_tasks(app, with_fields("a/k=1"));
    s.run_to_rest();
    s.restore(backup);
    s.add_tasks(app, with_fields("a/k=1"));
    s.run_to_rest();
    assert_eq!((s.started(), s.counts(app)), ("a a a".into(), "1 succeeded, 1 failed".into()));
    s.retry_all(app, TaskStatus::Failed);
    assert_eq!(members(&s, "a"), "a");
}

/// `p2` keeps the vtask open. The `mail` that follows `p1` has `rerun: never`, and waits for its host `n1` to join.
fn with_unsent_mail() -> Scenario {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let settings = [IN_A_VTASK, &[("mail", "slots: [n1:1], parameters: {rerun: never}")]].concat();
    submit(&mut s, &["split", "part", "mail {'from':['part']}"], &settings, "x");
    run_up_to_mail(&mut s);
    s
}

fn run_up_to_mail(s: &mut Scenario) {
    s.stopping().split_whitespace().for_each(|run| s.obey_stop(run));
    s.finish_and_emit("x", "p1 p2");
    s.finish("p1@h0");
}

fn send_mail_and_restore(s: &mut Scenario, backup: Scenario) {
    s.join("n1 cpu=0");
    s.finish("p1@n1");
    s.restore(backup);
    run_up_to_mail(s);
}

#[test]
fn a_follower_under_rerun_never_that_waited_in_the_backup_fails_when_its_vtask_restarts() {
    let mut s = with_unsent_mail();
    send_mail_and_restore(&mut s, with_unsent_mail());
    assert_eq!((s.running(), s.counts(AppId(1))), ("p2@h0".into(), "2 succeeded, 1 failed, 1 running".into()));
}

#[test]
fn a_follower_that_one_restore_has_failed_does_not_run_after_a_second() {
    let restored = || {
        let mut s = with_unsent_mail();
        send_mail_and_restore(&mut s, with_unsent_mail());
        s
    };
    let mut s = restored();
    s.restore(restored());
    run_up_to_mail(&mut s);
    assert_eq!((s.running(), s.counts(AppId(1))), ("p2@h0".into(), "2 succeeded, 1 failed, 1 running".into()));
}

#[test]
fn a_follower_under_rerun_never_that_was_taken_back_in_the_backup_fails_when_it_is_made_again() {
    let restarted = || {
        let mut s = with_unsent_mail();
        let vtask = s.vtask("x").id;
        s.change(Change::RestartVtask(vtask));
        s.obey_stop("p2");
        s
    };
    let mut s = restarted();
    run_up_to_mail(&mut s);
    send_mail_and_restore(&mut s, restarted());
    assert_eq!((s.running(), s.counts(AppId(1))), ("p2@h0".into(), "2 succeeded, 1 failed, 1 running".into()));
}

#[test]
fn two_gathers_that_both_feed_a_router_do_not_wait_for_each_other() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let modules = ["route", "left", "right", "sum-l {'gather':{'from':'left'}}", "sum-r {'gather':{'from':'right'}}"];
    let app = create(&mut s, spec("main_router: route", &modules, &[]), with_fields("go/k=1"), None);
    s.finish_and_emit("go", "left:l right:r");
    assert_eq!(s.assignment("l").fields["k"], "1");
    s.finish("l");
    assert_eq!(s.running(), "r@h0");
    s.finish_and_emit("r", "back");
    s.finish_and_emit("back", "left:l2");
    s.run_to_rest();
    assert!(s.started().ends_with("l2 sum-l sum-r") && is_whole(&mut s, app), "{}", s.started());
}

#[test]
fn two_gathers_that_both_feed_a_router_come_back_when_a_cancelled_member_is_retried() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let modules = ["route", "left", "right", "sum-l {'gather':{'from':'left'}}", "sum-r {'gather':{'from':'right'}}"];
    let app = create(&mut s, spec("main_router: route", &modules, &[]), with_fields("go"), None);
    s.finish_and_emit("go", "left:l right:r");
    s.cancel("l");
    s.run_to_rest();
    s.retry("l");
    s.run_to_rest();
    assert!(s.started().ends_with("sum-l sum-r") && is_whole(&mut s, app), "{}", s.started());
}

#[test]
fn a_task_waits_for_those_that_it_names_and_runs_again_after_them() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    let app = s.submit("work: {}", "a b");
    s.finish("a");
    s.add_tasks(app, vec![NewTask { after: After::tasks(vec![TaskId(2), TaskId(1)]), ..tasks("c").remove(0) }]);
    s.fail("b");
    assert!(reasons(&mut s, app).contains("task 2 (`b`) of module work, which has failed"));
    s.retry("b");
    s.run_to_rest();
    rerun(&mut s, 1);
    s.run_to_rest();
    assert_eq!(s.started(), "a b b c a c");
}

#[test]
fn the_task_with_the_longest_path_ahead_starts_first_within_a_module_and_across_them() {
    for lines in ["short=5 c<b=4 a b<a=2 mid=6", "short=5 n:c<b=4 n:a b<a=2.5 n:mid=6"] {
        let mut s = Scenario::new(&["h0"]);
        let app = create(&mut s, Scenario::spec("", "m: {}\n  n: {}"), graph(lines), None);
        s.run_to_rest();
        assert!(s.started() == "a b mid short c" && is_whole(&mut s, app), "{}", s.started());
    }
}

#[test]
fn no_task_of_a_graph_starts_until_its_last_line_has_come() {
    let mut s = Scenario::with_tiny_pieces(&["h0 cpu=8"]);
    let lines = graph("a b c<a,b d<c e<c f<c g<d,e,f");
    let app = create(&mut s, Scenario::spec("", "m: {}"), lines[..3].to_vec(), Some(InputId(1)));
    s.hang_up();
    assert!(s.running().is_empty() && reasons(&mut s, app).contains("the rest of their graph"));
    assert_eq!(s.add_tasks(app, lines), 4);
    s.cancel("b");
    s.run_to_rest();
    assert_eq!(s.counts(app), "1 succeeded, 6 cancelled");
    s.retry("b");
    s.run_to_rest();
    s.is_stepping = true;
    rerun(&mut s, 3);
    s.restart();
    s.stop_stepping();
    s.run_to_rest();
    assert_eq!(
        (s.counts(app).as_str(), s.history("g").as_str(), s.history("a").as_str()),
        ("7 succeeded", "ok@h0 ok@h0", "ok@h0")
    );
}

#[test]
fn an_app_with_only_blocked_tasks_is_archived_and_comes_back() {
    let mut s = Scenario::new(&["h0 cpu=8"]);
    s.config.apps_kept_in_memory = 0;
    s.restart();
    let app = submit(&mut s, BY_SAMPLE, &[("merge", "slots: [h0]")], LANES);
    s.fail("a1");
    s.run_to_rest();
    s.advance(400 * SECOND);
    s.submit("other: {}", "");
    s.retry("a1");
    s.run_to_rest();
    assert!(is_whole(&mut s, app));
}
