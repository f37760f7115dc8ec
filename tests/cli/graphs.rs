//! Explicit graphs, fields and `task rerun`, through the command line.

use crate::support::*;
use serde_json::json;

const STEPS: &str = r#"
    modules:
      step:
        run: |
          if [ -e "bad-$1" ]; then exit 3; fi
          echo "$1" >> done
    "#;

#[test]
fn a_module_with_outputs_that_gets_no_task_fails_the_run_unless_its_list_was_empty() {
    let sandbox = Sandbox::new();
    sandbox.app(r#"modules: {report: {outputs: [report.txt], run: 'echo > "$output"'}}"#);
    assert!(sandbox.scalebox("run --wait").fails(1).contains("give it `for_each: once`"));
    sandbox.app(r#"modules: {pack: {outputs: ["{}.gz"], run: 'echo > "$output"'}}"#);
    sandbox.scalebox("run --wait").ok();
}

#[test]
fn a_failure_in_a_graph_blocks_what_waits_for_it_and_is_named() {
    let sandbox = Sandbox::new();
    sandbox.app(STEPS);
    sandbox.write("bad-a", "");
    sandbox.write("g", "{\"name\":\"c\",\"after\":[\"a\",\"b\"]}\r\n{\"name\":\"a\"}\r\n\r\n{\"name\":\"b\"}\r\n");
    let summary = sandbox.scalebox("run --wait --graph g").fails(1);
    assert!(
        summary.contains("1 task blocked: they wait for task 2 (`a`) of module step, which has failed"),
        "{summary}"
    );
    assert!(sandbox.scalebox("explain --task-id 1").ok().contains("scalebox task retry 2"));
    assert_eq!(sandbox.scalebox("task list --status blocked --json").rows().len(), 1);
    assert_eq!(sandbox.scalebox("task show 1 --json").json()["parents"], json!([2, 3]));
    sandbox.shell("rm bad-a && scalebox task retry 2 && scalebox app wait").ok();
    assert_eq!(sandbox.read("done"), "b\na\nc\n");
}

#[test]
fn a_bad_graph_names_its_line_and_creates_nothing() {
    let sandbox = Sandbox::new();
    sandbox.app(STEPS);
    for (second, expected) in [
        (r#"{"name":"b","after":["z"]}"#, "g, line 2: `after` names `z`"),
        (r#"{"name":"b","after":["b"]}"#, "g, line 2: there is a cycle"),
        (r#"{"name":"b","module":"x"}"#, "g, line 2: the app has no module `x`"),
        (r#"{"name":"b","#, "g, line 2: EOF"),
    ] {
        sandbox.write("g", format!("{{\"name\":\"a\"}}\n{second}\n"));
        let error = sandbox.scalebox("run --graph g").fails(1);
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(sandbox.scalebox("app list --json").ok(), "");
}

#[test]
fn a_graph_of_several_batches_runs_in_order_with_equal_bodies_and_from_a_task() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {make: {run: 'scalebox task add --graph g'}, wide: {}, last: {run: 'echo $1 >> done'}}");
    let wide = (0..6_000).map(|name| json!({"name": name, "body": "same", "module": "wide"}));
    let last = json!({"name": "end", "module": "last", "after": Vec::from_iter(0..6_000)});
    sandbox.write("g", [last].into_iter().chain(wide).map(|line| format!("{line}\n")).collect::<String>());
    sandbox.scalebox("run --wait --graph g").ok();
    assert_eq!(sandbox.scalebox("task add --app-id 1 --graph g").json(), json!({"num_tasks": 0}));
    sandbox.shell("scalebox task add --app-id 1 go && scalebox app wait").ok();
    assert_eq!(sandbox.scalebox("app show --json").json()["tasks"]["succeeded"], 12_003);
    assert_eq!(sandbox.read("done"), "end\nend\n");
}

#[test]
fn fields_pass_through_a_router_and_tell_tasks_apart() {
    let sandbox = Sandbox::new();
    let yaml = r#"
        parameters: {main_router: route}
        modules:
          route: {run: 'scalebox task add --module leaf --field lane=1 x; scalebox task add --module leaf --field lane=2 x'}
          leaf: {run: 'true'}
        "#;
    sandbox.app(yaml);
    sandbox.scalebox("run --wait --field to_host=nowhere go").ok();
    let fields: Vec<_> = sandbox.tasks(1).iter().map(|task| task["fields"].clone()).collect();
    assert_eq!(fields[1..], ["1", "2"].map(|lane| json!({"lane": lane, "to_host": "nowhere"})));
    for (field, expected) in [
        ("1x=a", "starts with a digit"),
        ("leaf=a", "names a module"),
        ("PATH=a", "scripts get a variable"),
        ("TASK_ID=7", "scripts get a variable"),
        ("a=1 --field a=2", "repeats"),
    ] {
        assert!(sandbox.scalebox(format!("task add --app-id 1 --field {field} y")).fails(1).contains(expected));
    }
    assert!(sandbox.scalebox("app graph --format dot").ok().contains("m1 -> m0 [label=\"emits\"];"));
}

#[test]
fn a_dry_run_takes_no_graph() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {run: 'true'}}");
    for command in ["", "-- true"] {
        assert_contains(
            &sandbox.scalebox(format!("run --dry-run --graph - {command}")).fails(1),
            "cannot be used with",
        );
    }
}
