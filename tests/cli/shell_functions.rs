//! `functions.sh` and `send-message`.

use crate::support::*;

fn output_of(script: &str, line: &str) -> String {
    let sandbox = Sandbox::new();
    sandbox.script("code/run.sh", &format!("set -eu\nexec > seen\nsource functions.sh\n{script}"));
    sandbox.app("modules: {work: {arguments: {code_path: ./code}, environments: [LEVEL=3, CLUSTER_DATA_ROOT=/data]}}");
    sandbox.scalebox("run --wait").stdin(line).ok();
    assert!(!sandbox.path("x").exists());
    sandbox.read("seen")
}

#[test]
fn a_header_is_found_before_the_variable_of_its_name() {
    let script = r#"for name in note level absent '$(touch x)'; do get_header "$2" "$name"; done
        scalebox::task_header '{"level":"9"}' level"#;
    assert_eq!(output_of(script, r#"b,{"note":"a \"q\", $(touch x) 数据"}"#), "a \"q\", $(touch x) 数据\n3\n\n\n9\n");
}

#[test]
fn json_values_keep_their_spelling() {
    let script = r#"for name in n text inner inner.k none; do get_json_value "$1" $name; done
        scalebox::json_val "$1" n"#;
    let body = r#"{"n": 1.10, "text": "a\tb", "inner": {"k":[1]}, "none": null}"#;
    assert_eq!(output_of(script, body), "1.10\na\tb\n{\"k\":[1]}\n[1]\n\n1.10\n");
}

#[test]
fn parse_json_fills_an_array_and_executes_nothing() {
    let script = r#"parse_json "$1" fresh
        inner() { local -A own; scalebox::json_parse "$1" own; echo "${own[a]}"; }
        key='k]$(touch x)'
        echo "${#fresh[@]} ${fresh[$key]}"; inner "$1""#;
    assert_eq!(output_of(script, r#"{"a":"it's 1","k]$(touch x)":"`touch x`"}"#), "2 `touch x`\nit's 1\n");
}

#[test]
fn outside_a_container_only_a_relative_host_path_moves() {
    assert_eq!(output_of("get_host_path /a/b; path::host_path 'c d'", "b"), "/a/b\n/data/c d\n");
}

#[test]
fn send_message_adds_a_task_even_if_its_sender_fails() {
    let sandbox = Sandbox::new();
    sandbox.app(
        "modules:
           first: {run: 'send-message -x; send-message third y; exit 1', sink_modules: [second]}
           second: {run: 'true'}
           third: {run: 'true'}",
    );
    let tasks = sandbox.tasks(sandbox.scalebox("run --wait").stdin("a\n").exits(1).app_id());
    assert_eq!([column(&tasks, "module"), column(&tasks, "body")], [["first", "second", "third"], ["a", "-x", "y"]]);
}
