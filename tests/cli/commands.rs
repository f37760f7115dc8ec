//! The `run`, `app` and `task` commands and the listings: spellings, printed shapes and exit codes.

use crate::support::*;
use serde_json::json;

/// An app whose tasks wait, so that they can be looked at.
fn held_app() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.app("{parameters: {initial_status: INITIAL}, modules: {first: {run: 'true'}, second: {run: 'true'}}}");
    assert_eq!(sandbox.scalebox("run").ok(), "{\"app_id\":1}\n");
    sandbox
}

#[test]
fn run_finds_its_app_in_every_spelling() {
    let sandbox = Sandbox::new();
    sandbox.app("{name: here, modules: {work: {run: 'true'}}}");
    sandbox.write("sub/app.yaml", "{name: sub, modules: {work: {run: 'true'}}}");
    sandbox.write("other.yml", "{name: '${NAME}', modules: {work: {run: 'true'}}}");
    sandbox.write("named.env", "NAME=from-env");
    for (arguments, name, bodies) in [
        ("run", "here", &[][..]),
        ("app run item", "here", &["item"]),
        ("app create sub", "sub", &[]),
        ("run sub -7", "sub", &["-7"]),
        ("run other.yml -e named.env", "from-env", &[]),
        ("run --env-file=named.env --app-file=other.yml sub", "from-env", &["sub"]),
        ("run -f sub/app.yaml --app-name renamed", "renamed", &[]),
    ] {
        let app = sandbox.scalebox(arguments).app_id();
        assert_eq!(sandbox.scalebox("app show --json").json()["name"], name, "{arguments}");
        assert_eq!(column(&sandbox.tasks(app), "body"), bodies, "{arguments}");
    }
    assert_contains(&sandbox.scalebox("run item").exits(0).stderr, "`item` is no directory");
}

#[test]
fn task_add_takes_every_spelling() {
    let sandbox = held_app();
    let second = &sandbox.scalebox("module show second --json").json()["id"];
    let cases = [
        ("task add --app-id 1 a", "first", "a", json!({})),
        ("task add b --app-id=1 --sink-module=second", "second", "b", json!({})),
        ("--app-id 1 task add -h k=v -H x=1,2=3 --header y= c", "first", "c", json!({"k": "v", "x": "1,2=3", "y": ""})),
        (r#"task add --app-id 1 --headers '{"n":1,"k":"a"}' -h k=b d"#, "first", "d", json!({"n": "1", "k": "b"})),
        ("task add --app-id 1 --sink-module '' --to-host '' -5", "first", "-5", json!({})),
        ("task add --app-id 1 -- -0", "first", "-0", json!({})),
        ("task add --app-id 1 -- --wait", "first", "--wait", json!({})),
        (r#"task add --app-id 1 '{"a": [1, 2]}'"#, "first", r#"{"a": [1, 2]}"#, json!({})),
        ("task add --app-id 1 second,e", "first", "second,e", json!({})),
        (&format!("task add --module-id {second} f"), "second", "f", json!({})),
    ];
    for (index, (arguments, module, body, headers)) in cases.into_iter().enumerate() {
        assert_eq!(sandbox.scalebox(arguments).ok(), format!("{{\"task_id\":{}}}\n", index + 1));
        let task = &sandbox.tasks(1)[index];
        assert_eq!(json!([task["module"], task["body"], task["headers"]]), json!([module, body, headers]));
    }
    sandbox.scalebox("task add g").env("APP_ID", "1").env("SINK_MODULE", "second").ok();
    assert_eq!(sandbox.tasks(1).last().unwrap()["module"], "second");
    assert_contains(&sandbox.scalebox("task add --app-id 1 --sink-module third h").run().stderr, "third");
}

#[test]
fn a_list_can_be_submitted_again() {
    let sandbox = held_app();
    let list = "first,a\nsecond,b,{\"k\":\"line\"}\nfirst,third,c\n";
    assert_eq!(sandbox.scalebox("task add --app-id 1 -H k=flag").stdin(list).ok(), "{\"num_tasks\":3}\n");
    sandbox.write("list.txt", format!("{list}first,d\n"));
    let again = sandbox.scalebox("task add --app-id 1 -H k=flag --task-file list.txt").exits(0);
    assert_eq!(again.stdout, "{\"num_tasks\":1}\n");
    assert_contains(&again.stderr, "skipped 3 tasks");
    let tasks = sandbox.tasks(1);
    assert_eq!(column(&tasks, "body"), ["a", "b", "third,c", "d"]);
    assert_eq!((&tasks[0]["headers"]["k"], &tasks[1]["headers"]["k"]), (&json!("flag"), &json!("line")));
}

#[test]
fn the_conflict_action_comes_from_a_flag_or_a_variable() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {run: 'echo $2 >> runs'}}");
    sandbox.scalebox("run --wait -H try=1 a").ok();
    sandbox.scalebox("task add --app-id 1 -H try=2 a").exits(1);
    sandbox.scalebox("task add --app-id 1 -H try=3 a").env("CONFLICT_ACTION", "IGNORE").ok();
    sandbox
        .scalebox("task add --app-id 1 -H try=4 --conflict-action overwrite a")
        .env("CONFLICT_ACTION", "IGNORE")
        .ok();
    sandbox.scalebox("app wait").ok();
    assert_eq!(sandbox.read("runs"), "{\"try\":\"1\"}\n{\"try\":\"4\"}\n");
}

#[test]
fn in_a_task_only_direct_adds_act_at_once_and_print_their_answer() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {first: {arguments: {code_path: first}, sink_modules: [second]}, second: {run: 'true'}}");
    let script = r#"
        set -e
        scalebox task add "$1-deferred"
        echo "$1-piped" | scalebox task add --module-id "$MODULE_ID"
        scalebox task add --direct "$1-direct"
        DIRECT_WRITE_IN_AGENT=yes scalebox task add "$1-variable"
        [[ $1 == good ]]"#;
    sandbox.script("first/run.sh", script);
    sandbox.scalebox("run --wait").stdin("good\nbad\n").exits(1);
    let mut bodies = sandbox.scalebox("task list --module second --json").rows();
    bodies.sort_by_key(|task| task["body"].to_string());
    let expected = ["bad-direct", "bad-variable", "good-deferred", "good-direct", "good-piped", "good-variable"];
    assert_eq!(column(&bodies, "body"), expected);
    let answers = sandbox.scalebox("task logs 1").rows();
    assert_eq!(answers, [&bodies[3], &bodies[5]].map(|task| serde_json::json!({"task_id": task["id"]})));
}

#[test]
fn a_task_adds_to_another_app_at_its_start() {
    let sandbox = held_app();
    sandbox.app("modules: {a: {run: 'scalebox task add --app-id 1 $1', sink_modules: [b]}, b: {run: 'true'}}");
    sandbox.scalebox("run --wait item").ok();
    assert_eq!(column(&sandbox.tasks(1), "module"), ["first"]);
}

#[test]
fn task_list_has_its_fields_and_filters() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("run --wait -- sh -c 'echo out; echo err >&2; exit $0'").stdin("0\n3\n").exits(1);
    let failed = &sandbox.tasks(1)[1];
    let fields = ["id", "module", "body", "headers", "status", "code", "cause", "attempts", "host"];
    assert_eq!(json!(fields.map(|field| &failed[field])), json!([2, "main", "3", {}, "failed", 3, "exit", 1, "h0"]));
    for (filter, count) in [("--status FAILED", 1), ("--module main --host h0", 2), ("--status ready", 0)] {
        assert_eq!(sandbox.scalebox(format!("task list --json {filter}")).rows().len(), count, "{filter}");
    }
    assert_eq!(sandbox.scalebox("task list").ok().lines().count(), 3);
    assert_eq!(sandbox.scalebox("task show --task-id 2 --json").json()["records"][0]["stderr"], "err\n");
    assert_eq!(sandbox.scalebox("task logs 2").ok(), "out\nerr\n");
    assert_eq!(sandbox.scalebox("task logs 2 --stderr").ok(), "err\n");
}

#[test]
fn a_long_list_is_whole_and_a_closed_pipe_ends_it_quietly() {
    let sandbox = held_app();
    sandbox.shell("seq 12000 | scalebox task add --app-id 1").ok();
    let ids: Vec<_> = sandbox.tasks(1).iter().map(|task| task["id"].as_u64().unwrap()).collect();
    assert_eq!(ids, (1..=12_000).collect::<Vec<_>>());
    assert_eq!(sandbox.shell("set -o pipefail; scalebox task list --json | head -1").exits(0).stderr, "");
}

#[test]
fn tasks_are_retried_and_cancelled_by_id_or_filter() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("run --wait -- test -e").stdin("a\nb\nc\n").exits(1);
    sandbox.shell("touch a b c").ok();
    assert_eq!(sandbox.scalebox("task retry 1").json(), json!({"num_tasks": 1}));
    assert_eq!(sandbox.scalebox("task retry --app-id 1 --failed").json(), json!({"num_tasks": 2}));
    sandbox.scalebox("app wait").ok();

    let sandbox = held_app();
    sandbox.scalebox("task add --app-id 1").stdin("first,a\nfirst,b\nsecond,c\n").ok();
    sandbox.scalebox("task cancel --task-id=1").ok();
    sandbox.scalebox("task cancel --app-id 1 --module second").ok();
    sandbox.scalebox("app resume 1").ok();
    assert_contains(&sandbox.scalebox("app wait").exits(0).stderr, "1 succeeded, 2 cancelled");
    assert_eq!(column(&sandbox.tasks(1), "status"), ["cancelled", "succeeded", "cancelled"]);
}

#[test]
fn headers_are_read_and_changed() {
    let sandbox = held_app();
    sandbox.scalebox("task add --app-id 1 -H level=3 a").ok();
    assert_eq!(sandbox.scalebox("task get-header 1 level").ok(), "3\n");
    sandbox.scalebox("task set-header --task-id 1 level -4").ok();
    assert_eq!(sandbox.scalebox("task get-header level").env("TASK_ID", "1").ok(), "-4\n");
    sandbox.scalebox("task remove-header 1 level").ok();
    sandbox.scalebox("task get-header 1 level").exits(2);
}

#[test]
fn an_apps_status_is_set_in_every_spelling() {
    let sandbox = held_app();
    for (arguments, status) in [
        ("app resume --app-id 1", "RUNNING"),
        ("app pause 1", "PAUSED"),
        ("app set-status --app-id=1 running", "RUNNING"),
        ("app set-status --status PAUSED --app-id 1", "PAUSED"),
        ("app set-finished --app-id 1 'all done'", "FINISHED"),
    ] {
        assert_eq!(sandbox.scalebox(arguments).ok(), "");
        assert_eq!(sandbox.scalebox("app show --json").json()["status"], status);
    }
    assert_eq!(sandbox.scalebox("app show 1 --json").json()["result"], "all done");
    sandbox.scalebox("app delete 1").ok();
    assert_eq!(sandbox.scalebox("app list --json").ok(), "");
}

#[test]
fn update_applies_the_changed_file() {
    let sandbox = Sandbox::new();
    sandbox.write("sub/app.yaml", "modules: {work: {run: 'echo old'}}");
    sandbox.scalebox("run --wait sub a").ok();
    sandbox.write("sub/app.yaml", "modules: {work: {run: 'echo new'}}");
    sandbox.scalebox("app update 1").ok();
    sandbox.scalebox("task add --app-id 1 b").ok();
    sandbox.scalebox("app wait").ok();
    assert_eq!(sandbox.scalebox("app output").ok(), "old\nnew\n");
}

#[test]
fn every_kind_of_thing_is_listed_and_shown() {
    let sandbox = Sandbox::new();
    for kind in ["app", "task", "module", "slot", "vtask", "token"] {
        assert_eq!(sandbox.scalebox(format!("{kind} list --json")).ok(), "");
    }
    sandbox.app("modules: {work: {run: 'scalebox event task-add disk WARN -1 slow {}', slots: [h0], parameters: {vtask_role: head}}}");
    sandbox.scalebox("run --wait item").ok();
    for (kind, key) in [
        ("app", "id"),
        ("module", "name"),
        ("slot", "id"),
        ("host", "name"),
        ("cluster", "name"),
        ("vtask", "id"),
        ("event", "id"),
    ] {
        let listed = sandbox.scalebox(format!("{kind} list --json")).rows().remove(0);
        assert_eq!(sandbox.scalebox(format!("{kind} show --json {}", listed[key])).json()[key], listed[key]);
        assert_contains(&sandbox.scalebox(format!("{kind} list")).ok(), &key.to_uppercase());
        sandbox.scalebox(format!("{kind} show 99")).exits(2);
    }
    let event = sandbox.scalebox("event list --task-id 1 --json").json();
    assert_eq!(
        json!([event["tag"], event["level"], event["code"], event["text"]]),
        json!(["disk", "WARN", -1, "slow"])
    );
    assert_eq!(column(&sandbox.scalebox("vtask list-subtasks 1 --json").rows(), "body"), ["item"]);
    assert_contains(&sandbox.scalebox("status").ok(), "1 succeeded");
}

#[test]
fn explain_gives_the_reason_in_words_and_as_json() {
    let sandbox = held_app();
    sandbox.scalebox("task add --app-id 1 a").ok();
    assert_contains(&sandbox.scalebox("explain --module first").ok(), "the app is INITIAL");
    assert_contains(sandbox.scalebox("explain --json").json()["waiting"][0]["message"].as_str().unwrap(), "INITIAL");
}

#[test]
fn clusters_hosts_and_tokens_are_managed() {
    let sandbox = Sandbox::new();
    let _server = sandbox.start_server("--listen 127.0.0.1:0");
    sandbox.write("lab.yaml", "clusters: {lab: {parameters: {data_root: /data}, hosts: {n1: {ip_addr: 127.0.0.1}}}}");
    sandbox.scalebox("cluster create lab.yaml").ok();
    assert_eq!(sandbox.scalebox("cluster show lab --json").json()["data_root"], "/data");
    let _agent = sandbox.start_agent("n1", "--cluster lab --label rack=2 --resource cpu=3");
    sandbox.scalebox("host set n1.lab used.io=5").ok();
    sandbox.scalebox("host drain n1").ok();
    let host = sandbox.scalebox("host show n1 --json").json();
    let shown =
        json!([host["drained"], host["labels"]["rack"], host["resources"]["cpu"], host["parameters"]["used.io"]]);
    assert_eq!(shown, json!([true, "2", 3, "5"]));
    assert_eq!(sandbox.scalebox("host recover n1").json(), json!({"num_slots": 0}));
    sandbox.scalebox("token create --role read-only").ok();
    let token = sandbox.scalebox("token list --json").rows().pop().unwrap();
    sandbox.scalebox(format!("token revoke {}", token["id"])).ok();
    assert_eq!(sandbox.scalebox("token list --json").rows().pop().unwrap()["revoked"], true);
}

#[test]
fn a_task_of_another_app_than_the_one_named_is_left_alone() {
    let sandbox = Sandbox::new();
    sandbox.shell("scalebox run -- true; echo x | scalebox run --wait -- false").exits(1);
    assert_contains(&sandbox.scalebox("task retry --app-id 1 1").fails(1), "task 1 is of app 2");
    assert_contains(&sandbox.scalebox("task retry --module-id 1 1").fails(1), "app 2, module main");
    assert_eq!(sandbox.scalebox("task retry --app-id 2 1").json()["num_tasks"], 1);
}

#[test]
fn a_retry_of_all_takes_cancelled_tasks_too() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {slots: [absent], run: 'true'}}");
    sandbox.shell("seq 3 | scalebox run && scalebox task cancel --app-id 1 --all").ok();
    assert_eq!(sandbox.scalebox("task retry --app-id 1 --module work").json()["num_tasks"], 0);
    assert_eq!(sandbox.scalebox("task retry --app-id 1 --all").json()["num_tasks"], 3);
}
