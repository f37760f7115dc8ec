//! `_vtask_*` headers of an app's own.

use crate::harness::*;
use crate::vtasks::PIPELINE;

const CUBE: &str = "_vtask_cube_name";
const ROUTED: &str = "
    router: {slots: [h0:1]}
    queue: {base_image: 'builtin:wait-queue', slots: [h0:1]}
    head: {slots: [h0:1], parameters: {vtask_role: head, vtask_size: 1}}
    core: {slots: [h0:1], parameters: {vtask_role: core}}
    plain: {slots: [h0:1]}";

fn cube(s: &Scenario, body: &str) -> Option<String> {
    s.assignment(body).headers.remove(CUBE)
}

fn start(modules: &str, parameters: &str, list: &str) -> (Scenario, AppId) {
    let mut s = Scenario::new(&["h0", "n1"]);
    let app = s.submit_with(parameters, modules, "");
    s.add_tasks(app, tasks_with(list, CUBE, "c7"));
    (s, app)
}

#[test]
fn they_reach_every_member_and_the_tails_follow_on_task() {
    let (mut s, _) = start(PIPELINE, "", "a");
    for (body, next) in [("a", "core:x"), ("x", "tail:end"), ("end", "after:next"), ("next", "")] {
        assert_eq!(cube(&s, body).as_deref(), Some("c7"), "{body}");
        s.finish_and_emit(body, next);
    }
}

#[test]
fn they_survive_a_restart() {
    let (mut s, _) = start(PIPELINE, "", "a@n1");
    s.finish_and_emit("a", "core:x@n1");
    s.lose("n1");
    assert_eq!((s.running(), cube(&s, "a")), ("a@h0".into(), Some("c7".into())));
    s.finish_and_emit("a", "core:x");
    assert_eq!(cube(&s, "x").as_deref(), Some("c7"));
}

#[test]
fn a_head_that_is_overwritten_while_it_runs_gets_the_new_ones() {
    let (mut s, app) = start(PIPELINE, "", "a");
    let mut again = tasks_with("a", CUBE, "c8");
    again[0].headers.insert("conflict_action".into(), "OVERWRITE".into());
    s.add_tasks(app, again);
    s.finish("a");
    assert_eq!(cube(&s, "a").as_deref(), Some("c8"));
}

#[test]
fn a_router_passes_them_to_a_head_and_a_core_and_not_to_a_plain_module() {
    let (mut s, _) = start(ROUTED, "main_router: router", "start");
    s.finish_and_emit("start", "head:a");
    s.finish_and_emit("a", "hop");
    s.finish_and_emit("hop", "core:x plain:y");
    assert_eq!((cube(&s, "x"), cube(&s, "y")), (Some("c7".into()), None));
}

#[test]
fn they_pass_from_a_router_through_a_wait_queue() {
    let (mut s, _) = start(ROUTED, "main_router: router", "start");
    s.finish_and_emit("start", "queue:q");
    s.call("q", Change::BindVtask).unwrap();
    s.finish_and_emit("q", "head:a");
    assert_eq!(cube(&s, "a").as_deref(), Some("c7"));
}

#[test]
fn a_task_that_is_added_to_a_vtask_from_outside_gets_those_of_its_head() {
    let (mut s, app) = start(PIPELINE, "", "a");
    let vtask = s.vtask("a").id;
    s.add_tasks(app, tasks_with("core:x", "_vtask_id", &vtask.to_string()));
    assert_eq!(cube(&s, "x").as_deref(), Some("c7"));
}

#[test]
fn the_next_vtask_has_an_id_of_its_own_and_the_value_that_its_emitter_gives() {
    let (mut s, _) = start(PIPELINE, "", "a");
    let first = s.assignment("a").headers;
    s.finish_and_emit("a", "tail:end");
    s.end("end", |report| report.emits = tasks_with("head:b", CUBE, "c8"));
    assert_eq!(cube(&s, "b").as_deref(), Some("c8"));
    assert_ne!(s.assignment("b").headers["_vtask_id"], first["_vtask_id"]);
}
