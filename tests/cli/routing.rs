//! Where tasks go, which headers go with them, and when two tasks are the same.

use crate::support::*;
use serde_json::{Value, json};

const EMIT: &str = r#"'echo "$1" >"$WORK_DIR/sink-tasks.txt"'"#;

fn header_names(task: &Value) -> String {
    task["headers"].as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ")
}

#[test]
fn task_lines_mean_the_same_from_a_pipe_a_file_and_a_task() {
    let sandbox = Sandbox::new();
    let lines = "\u{feff}a,plain\r\n\r\nc,named,{\"k\":\"v\"}\r\na,none,a,b\r\na,{\"j\":[1,2]},{\"k\":\"w\"}\r\n";
    sandbox.write("list", lines);
    let yaml = r#"modules: {a: {}, c: {}, emit: {run: 'cp list "$WORK_DIR/sink-tasks.txt"', sink_modules: [a]}}"#;
    let piped = sandbox.run_app(yaml, lines, 0);
    let emitted = sandbox.run_app(yaml, "emit,x", 0).split_off(1);
    let from_file = sandbox.tasks(sandbox.scalebox("run --wait --task-file list").app_id());
    for tasks in [piped, emitted, from_file] {
        assert_eq!(routes(&tasks), ["a:none,a,b", "a:plain", r#"a:{"j":[1,2]}"#, "c:named"]);
        assert_eq!([&tasks[1]["headers"]["k"], &tasks[3]["headers"]["k"]], ["v", "w"]);
    }
}

#[test]
fn a_command_and_nul_separated_input_take_lines_literally() {
    let sandbox = Sandbox::new();
    let line = "main,x,{\"k\":\"v\"}\n";
    assert_eq!(sandbox.scalebox("run --wait -- echo").stdin(line.repeat(2)).ok(), line.repeat(2));
    sandbox.app("modules: {main: }");
    let app = sandbox.scalebox("run --wait -0").stdin(format!("{line}\0")).app_id();
    assert_eq!(column(&sandbox.tasks(app), "body"), [line]);
}

#[test]
fn default_sinks_lead_through_the_router() {
    let sandbox = Sandbox::new();
    let yaml = r#"
        parameters: {main_router: router}
        modules:
          first: {sink_modules: [second, router]}
          router: {run: 'test -n "$FROM_MODULE" || scalebox task add "$1"'}
          second: {sink_vmodules: [first]}
        "#;
    let tasks = sandbox.run_app(yaml, "x", 0);
    assert_eq!(column(&tasks, "module"), ["router", "first", "second", "router"]);
    sandbox.scalebox("task add --app-id 1 y").ok();
    assert_eq!(task(&sandbox.tasks(1), "router", "y")["headers"], json!({}));
}

#[test]
fn an_emit_with_nowhere_to_go_is_an_error_but_a_forward_just_ends() {
    let sandbox = Sandbox::new();
    let yaml = format!(
        "modules: {{forward: , emit: {{run: {EMIT}}}, unknown: {{run: 'scalebox task add --sink-module no x'}}}}"
    );
    let tasks = sandbox.run_app(&yaml, "forward,x\nemit,x\nunknown,x", 1);
    assert_eq!(column(&tasks, "status"), ["succeeded", "failed", "failed"]);
    assert_eq!(tasks[1]["code"], 112);
}

#[test]
fn modules_pass_on_underscore_headers_and_the_router_does_not() {
    let sandbox = Sandbox::new();
    let yaml = format!(
        r#"
        parameters: {{main_router: router}}
        modules:
          a: {{run: {EMIT}}}
          b: {{run: 'true', parameters: {{task_id_in_headers: yes}}}}
          router: {{run: 'scalebox task add --sink-module b -h own=1 "$1"'}}
        "#
    );
    let tasks = sandbox.run_app(&yaml, r#"a,x,{"_kept":"1","dropped":"1"}"#, 0);
    let (router, b) = (task(&tasks, "router", "x"), task(&tasks, "b", "x"));
    assert_eq!(header_names(router), "_kept from_host from_ip from_module");
    assert_eq!(header_names(b), "from_host from_ip from_module last_from_ip last_from_module own task_id");
    assert_eq!(["from_module", "last_from_module", "from_host"].map(|name| &b["headers"][name]), ["router", "a", "h0"]);
    assert_eq!(b["headers"]["task_id"], b["id"].to_string());
}

#[test]
fn the_router_passes_vtask_headers_only_to_modules_with_a_role() {
    let sandbox = Sandbox::new();
    let yaml = r#"
        parameters: {main_router: router}
        modules:
          head: {parameters: {vtask_role: head, vtask_size: 1}}
          core: {run: 'true', parameters: {vtask_role: core}}
          other: {run: 'true'}
          router: {run: 'printf "%s\n" core,x other,x >"$WORK_DIR/sink-tasks.txt"'}
        "#;
    let tasks = sandbox.run_app(yaml, r#"head,x,{"_own":"1"}"#, 0);
    assert!(header_names(task(&tasks, "core", "x")).starts_with("_vtask_id _vtask_size_sema from_host"));
    assert!(header_names(task(&tasks, "other", "x")).starts_with("from_host"));
}

#[test]
fn an_add_inside_a_task_is_deferred_unless_it_is_direct() {
    let sandbox = Sandbox::new();
    sandbox.script(
        "code/run.sh",
        "
        scalebox task add deferred
        scalebox task add --direct flag
        DIRECT_WRITE_IN_AGENT=yes scalebox task add variable
        send-message sent
        send-message c named
        exit 1
        ",
    );
    let tasks = sandbox.run_app("modules: {a: {arguments: {code_path: code}, sink_modules: [b]}, b: , c: }", "x", 1);
    assert_eq!(routes(&tasks), ["a:x", "b:flag", "b:sent", "b:variable", "c:named"]);
}

/// Two tasks of `a`, one after the other, each run `emit`. `b` logs its runs and passes them on to `c`, which logs too.
fn two_emitters(sandbox: &Sandbox, emit: &str, environments: &str, code: i32) -> Vec<Value> {
    sandbox.script("code/run.sh", &format!("while [ $1 = 2 ] && [ ! -s c.log ]; do sleep 0.02; done\n{emit}"));
    let yaml = format!(
        r#"
        modules:
          a: {{slots: [h0], arguments: {{code_path: code}}, environments: [{environments}], sink_modules: [b]}}
          b: {{run: 'echo >>b.log; scalebox task add --sink-module c "$1"'}}
          c: {{run: 'echo >>c.log'}}
        "#
    );
    sandbox.run_app(&yaml, "1\n2\n", code)
}

#[test]
fn a_second_emitter_of_one_task_fails_and_is_told_of_the_first() {
    let sandbox = Sandbox::new();
    let tasks = two_emitters(&sandbox, "scalebox task add same; scalebox task add same", "", 1);
    assert_eq!(routes(&tasks), ["a:1", "a:2", "b:same", "b:same", "c:same", "c:same"]);
    assert_eq!([&tasks[0]["code"], &tasks[1]["code"]], [0, 112]);
    assert_contains(&sandbox.scalebox("task show 2").ok(), "task 1");
}

#[test]
fn conflict_action_comes_from_a_flag_a_header_or_a_variable() {
    let to_file = |line: &str| format!(r#"echo '{line}' >"$WORK_DIR/sink-tasks.txt""#);
    for (action, runs) in [("IGNORE", 1), ("OVERWRITE", 2)] {
        for (emit, environments) in [
            (format!("scalebox task add --conflict-action {action} same"), String::new()),
            (to_file(&format!(r#"same,{{"conflict_action":"{action}"}}"#)), String::new()),
            (to_file("same"), format!("CONFLICT_ACTION={action}")),
        ] {
            let sandbox = Sandbox::new();
            assert_eq!(two_emitters(&sandbox, &emit, &environments, 0).len(), 4);
            assert_eq!([sandbox.read("b.log").len(), sandbox.read("c.log").len()], [runs; 2], "{emit}");
        }
    }
}

#[test]
fn the_source_module_and_the_target_are_part_of_the_identity() {
    let yaml = "modules: {a: {sink_modules: [c]}, b: {sink_modules: [c]}, c: {slots: ['h0:2'], parameters: {task_dist_mode: SLOT-BOUND}}}";
    let tasks = Sandbox::new().run_app(yaml, "a,x\nb,x\nc,x,{\"to_slot_index\":0}\nc,x,{\"to_slot_index\":1}", 0);
    assert_eq!(routes(&tasks), ["a:x", "b:x", "c:x", "c:x", "c:x", "c:x"]);
}

#[test]
fn a_list_may_be_submitted_again_but_not_with_other_headers() {
    let sandbox = Sandbox::new();
    sandbox.run_app("modules: {a: }", "x\ny\n", 0);
    let again = sandbox.scalebox("task add --app-id 1").stdin("x\ny\nz\n").exits(0);
    assert_eq!(again.stdout, "{\"num_tasks\":1}\n");
    assert_contains(&again.stderr, "2");
    let clash = sandbox.scalebox("task add --app-id 1 -H k=v x").run();
    assert!(clash.code != 0 && clash.stderr.contains("task 1"), "{clash:?}");
    assert_eq!(sandbox.tasks(1).len(), 3);
}

#[test]
fn tasks_start_by_tag_then_by_group_then_by_creation() {
    let sandbox = Sandbox::new();
    let yaml = r#"modules: {a: {run: 'printf "$1 " >>out', slots: [h0], parameters: {key_group_regex: '(.)-(.)', key_group_index: '2,1'}}}"#;
    sandbox.run_app(yaml, "a-2\nb-1y\nb-1x\na-1\nz-9,{\"sort_tag\":\"9\"}\ny-9,{\"sort_tag\":\"10\"}\n", 0);
    assert_eq!(sandbox.read("out"), "y-9 z-9 a-1 b-1y b-1x a-2 ");
}

#[test]
fn a_forward_follows_its_modules_conflict_action() {
    let yaml = "modules:
                  each:
                    slots: ['h0:2']
                    parameters: {task_dist_mode: SLOT-BOUND}
                    environments: [CONFLICT_ACTION=IGNORE]
                    sink_modules: [once]
                  once: {run: 'true'}";
    let tasks = Sandbox::new().run_app(yaml, r#"a,{"slot_broadcast":"yes"}"#, 0);
    assert_eq!(column(&tasks, "module"), ["each", "each", "once"]);
}
