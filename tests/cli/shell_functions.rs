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

#[test]
fn the_helpers_for_paths_and_bodies() {
    let script = r#"mkdir -p d/e; printf 123 > d/a; printf 45 > d/e/b
        path::size d/a; path::size d; path::size none; path::size d/a/none
        for word in d d/a; do path::is_dir $word && echo directory || echo $?; done
        for body in '{"a":1}' '{a}' '[1]' ''; do scalebox::is_task_body "$body" && echo body || echo $?; done
        (SCALEBOX_IN_CONTAINER=yes; path::host_path "$(path::host_path a)"; path::host_path /local_data_root)
        [[ $(scalebox::get_local_ip) = "$LOCAL_IP" ]]; scalebox::get_slot_seq"#;
    let expected = "3 5 0 0 directory 1 1 body body body /cluster_data_root/a /local_data_root 0 ";
    assert_eq!(output_of(script, "b").replace('\n', " "), expected);
}

#[test]
fn appended_lines_stay_whole_among_concurrent_writers() {
    let script = r#"for letter in a b c d; do
            scalebox::append_to_file lines "-$(head -c 200000 /dev/zero | tr '\0' $letter)" &
        done; wait
        tr -s a-d < lines | sort; wc -c < lines"#;
    assert_eq!(output_of(script, "b"), "-a\n-b\n-c\n-d\n800008\n");
}

#[test]
fn the_helpers_for_locations() {
    let script = r#"U=ann@far:2222/d
        for part in mode data_root host ssh_host to_ssh_conn; do url::$part $U; done
        for other in /d d/e ann@far:2222:/d far:22/d rsync://far/d; do url::mode $other; done | xargs
        url::ssh_option "$2" source_url source_jump
        export TARGET_URL=far:/d; url::ssh_option "$2" target_url target_jump
        ssh() { echo "$#: $*"; }
        command=$(url::ssh_cmd "$2" source_url source_jump); $command date; eval "$command date"
        for bad in '' 'ann@far:port/d' 'ann@$(touch x)/d'; do url::mode "$bad" 2> said || grep -c url::mode said; done
        url::ssh_cmd '{"u":"a@b/c","j":"j;touch x"}' u j 2> said || grep -c jump said"#;
    let line = r#"b,{"source_url":"ann@far:2222/d","source_jump":"j1,bo@j2:22"}"#;
    let expected = "SSH\n/d\nfar\nann@far\nann@far:/d\nLOCAL LOCAL SSH SSH RSYNC\n-p 2222 -J j1,bo@j2:22\n-p 22\n";
    let ssh = "6: -p 2222 -J j1,bo@j2:22 ann@far date\n";
    assert_eq!(output_of(script, line), format!("{expected}{ssh}{ssh}1\n1\n1\n1\n"));
}
