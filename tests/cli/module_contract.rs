//! What a module's scripts get: arguments, variables, hooks and helpers.

use crate::support::*;
use serde_json::{Value, json};
use std::collections::BTreeMap;

const WITH_CODE: &str = "modules: {a: {slots: [h0], arguments: {code_path: ./code}}}";

#[test]
fn headers_are_compact_json_of_strings() {
    let sandbox = Sandbox::new();
    sandbox.script("code/run.sh", r#"printf '%s|' "$#" "$@" >out"#);
    sandbox.run_app(WITH_CODE, r#"a b,{"n": 1, "path": "\/数据"}"#, 0);
    assert_eq!(sandbox.read("out"), r#"2|a b|{"n":"1","path":"/数据"}|"#);
}

#[test]
fn run_is_a_shell_line_or_an_argv_list() {
    let sandbox = Sandbox::new();
    let yaml = r#"
        modules:
          line: {run: 'echo "${1}$2" >out'}
          list: {run: [touch, "made {}", {}]}
        "#;
    sandbox.run_app(yaml, "line,$HOME,{\"k\":\"v\"}\nlist,$HOME *\n", 0);
    assert_eq!(sandbox.read("out"), "$HOME{\"k\":\"v\"}\n");
    assert!(sandbox.path("made $HOME *").exists() && sandbox.path("$HOME *").exists());
}

#[test]
fn the_environment_has_three_layers() {
    let sandbox = Sandbox::new();
    sandbox.app(
        "
        modules:
          first: {sink_modules: [a]}
          a:
            run: env >out
            arguments: {task_max_seconds: 600}
            environments: [LANG=, LOCAL_TMPDIR=/own, EMPTY=]
            sink_modules: [last]
          last:
        ",
    );
    let app = sandbox.scalebox("run --wait x").env("SECRET", "1").env("LD_LIBRARY_PATH", "/libs").app_id();
    let (out, id) = (sandbox.read("out"), task(&sandbox.tasks(app), "a", "x")["id"].to_string());
    let variables: BTreeMap<_, _> = out.lines().filter_map(|line| line.split_once('=')).collect();
    let home = sandbox.user_home();
    let expected = format!(
        "APP_ID={app} MODULE_NAME=a PLAT_MODULE_NAME=a PLAT_MODULE_ID={} SLOT_SEQ=0 TASK_ID={id} TASK_ATTEMPT=1 \
         CLUSTER=local HOST_NAME=h0 SINK_MODULE=last FROM_MODULE=first FROM_IP={} TASK_MAX_SECONDS=600 \
         TASK_TIMEOUT_SECONDS=600 LOCAL_TMPDIR=/own LD_LIBRARY_PATH=/libs HOME={}",
        variables["MODULE_ID"],
        variables["LOCAL_IP"],
        home.display()
    );
    for (name, value) in expected.split(' ').filter_map(|pair| pair.split_once('=')) {
        assert_eq!(variables.get(name), Some(&value), "{name}");
    }
    for name in ["SLOT_ID", "LOCAL_SHMDIR", "CLUSTER_DATA_ROOT", "WORK_DIR"] {
        assert!(variables.contains_key(name), "{name}");
    }
    assert_eq!((variables["SECRET"], variables["SLOT_ROLE"]), ("1", ""));
    for name in ["LANG", "EMPTY"] {
        assert!(!variables.contains_key(name), "{name}");
    }
}

#[test]
fn hooks_run_once_with_the_command_line_and_teardown_follows_the_finish() {
    let sandbox = Sandbox::new();
    sandbox.script("code/setup.sh", r#"echo "said in setup"; scalebox variable set from "$MODULE_NAME""#);
    sandbox.script("code/run.sh", "scalebox variable get from >>out");
    sandbox.script("code/teardown.sh", "scalebox variable get from >ended");
    sandbox.run_app(WITH_CODE, "1\n2\n", 0);
    assert_eq!((sandbox.read("out").as_str(), sandbox.read("ended").as_str()), ("a\na\n", ""));
    assert_contains(&sandbox.scalebox("slot show 1").ok(), "said in setup");
    sandbox.scalebox("app set-finished --app-id 1").ok();
    assert_eq!(sandbox.wait_for_file("ended"), "a");
}

#[test]
fn an_action_variable_names_another_script_unless_it_is_empty() {
    let sandbox = Sandbox::new();
    sandbox.script("code/run.sh", "echo usual >>out");
    sandbox.script("code/setup.sh", "echo usual setup >>out");
    sandbox.script("other.sh", r#"echo "other $1" >>out"#);
    let yaml = "modules: {a: {arguments: {code_path: code}, environments: [ACTION_RUN=./other.sh, ACTION_SETUP=]}}";
    sandbox.run_app(yaml, "x", 0);
    assert_eq!(sandbox.read("out"), "usual setup\nother x\n");
}

#[test]
fn a_module_with_no_run_script_forwards_its_body() {
    let sandbox = Sandbox::new();
    sandbox.script("code/check.sh", "echo checked >>out");
    let tasks =
        sandbox.run_app("modules: {a: {arguments: {code_path: code}, sink_modules: [b]}, b: }", "b,a,x\na,b,x", 0);
    assert_eq!(routes(&tasks), ["a:b,x", "b:a,x", "b:b,x"]);
    assert_eq!(sandbox.read("out"), "checked\n");
}

#[test]
fn functions_read_headers_and_json() {
    let sandbox = Sandbox::new();
    sandbox.script(
        "code/run.sh",
        r#"
        set -eu
        source functions.sh
        declare -A parsed
        parse_json "$2" parsed
        printf '%s|' "$(get_header "$2" text)" "$(scalebox::task_header "$2" level)" "$(get_header "$2" absent)" \
            "$(get_json_value "$1" n)" "$(scalebox::json_val "$1" s)" "${parsed[text]}" "$(get_host_path /a/b)" >out
        "#,
    );
    let yaml = "modules: {a: {arguments: {code_path: code}, environments: [LEVEL=3, TEXT=weaker]}}";
    sandbox.run_app(yaml, r#"{"n": 1.10, "s": "x,y"},{"text":"a \"b\", $(c) 数"}"#, 0);
    assert_eq!(sandbox.read("out"), r#"a "b", $(c) 数|3||1.10|x,y|a "b", $(c) 数|/a/b|"#);
}

#[test]
fn an_atomic_batch_is_one_run() {
    let sandbox = Sandbox::new();
    let yaml = r#"
        modules:
          a:
            run: '{ echo run; cat "$WORK_DIR/batch-tasks.txt"; } >>out'
            slots: [h0]
            parameters: {task_batch_size: 2, batch_atomic: yes}
        "#;
    let tasks = sandbox.run_app(yaml, "x,{\"k\":\"v\"}\ny\nz\n", 0);
    assert_eq!(sandbox.read("out"), "run\n1,x,{\"k\":\"v\"}\n2,y,{}\nrun\n3,z,{}\n");
    assert_eq!(column(&tasks, "status"), ["succeeded"; 3]);
}

/// Runs `script` on one task, and gives the record of its attempt.
fn record(sandbox: &Sandbox, script: &str, code: i32) -> Value {
    sandbox.script("code/run.sh", &format!("cd \"$WORK_DIR\"\n{script}"));
    let id = &sandbox.run_app(WITH_CODE, "x", code)[0]["id"];
    sandbox.scalebox(format!("task show --json {id}")).env("TZ", "UTC").json()["records"][0].take()
}

#[test]
fn statistics_files_go_into_the_record() {
    let script = r#"
        printf '%s\n' 2023-10-24T18:00:00.123456+0800,read 2023-10-24T10:00:01,5Z,comma nonsense >timestamps.txt
        mkdir -p dir/sub; printf 123 >dir/a; printf 45 >dir/sub/b
        printf '%s\n' "$PWD/dir" /elsewhere,100 >input-files.txt
        echo "$PWD/dir/a" >output-files.txt
        echo aux >auxout.txt; echo custom >custom-out.txt; echo 'rows: 7' >extra-attrs.yaml"#;
    let record = record(&Sandbox::new(), script, 0);
    let times = json!([["2023-10-24T10:00:00.123456+0000", "read"], ["2023-10-24T10:00:01.500000+0000", "comma"]]);
    assert_eq!(
        (&record["timestamps"], &record["input_bytes"], &record["output_bytes"]),
        (&times, &json!(105), &json!(3))
    );
    for (field, part) in
        [("custom_text", "aux"), ("custom_text", "custom"), ("extra_attrs", "rows"), ("notes", "timestamps.txt")]
    {
        assert_contains(&record[field].to_string(), part);
    }
}

#[test]
fn a_vtask_keeps_what_a_restart_would_need_until_it_succeeds() {
    let sandbox = Sandbox::new();
    let input = sandbox.write("input", "");
    let yaml = r#"
        modules:
          head:
            run: touch "$VTASK_DIR/own"; printf '%s\n' "$PWD/input" "$VTASK_DIR/own" >"$WORK_DIR/removed-files.txt"; scalebox task add x
            parameters: {vtask_role: head}
            sink_modules: [tail]
          tail:
            run: while [ -e "$VTASK_DIR/own" ]; do sleep 0.02; done; test -e input
            parameters: {vtask_role: tail}
        "#;
    sandbox.run_app(yaml, "x", 0);
    wait_until("the removal", || !input.exists());
}

#[test]
fn task_exec_sets_the_code_unless_the_exit_is_not_zero() {
    let sandbox = Sandbox::new();
    let written = record(&sandbox, r#"echo '{"statusCode":7,"inputBytes":9,"userText":"note"}' >task-exec.json"#, 1);
    assert_eq!((&written["code"], &written["input_bytes"]), (&json!(7), &json!(9)));
    assert_contains(&written["custom_text"].to_string(), "note");
    assert_eq!(record(&sandbox, "echo 'statusCode: 7' >task-exec.yaml; exit 3", 1)["code"], 3);
}

#[test]
fn follow_on_tasks_and_removals_count_only_on_success_and_other_files_stay() {
    let sandbox = Sandbox::new();
    sandbox.script(
        "code/run.sh",
        r#"
        echo "$1" >>"$WORK_DIR/own"; cp "$WORK_DIR/own" seen
        echo "b,$1" >>"$WORK_DIR/sink-tasks.txt"
        echo "$PWD/$1" >>"$WORK_DIR/removed-files.txt"
        test "$1" = good
        "#,
    );
    let [bad, good] = ["bad", "good"].map(|name| sandbox.write(name, ""));
    let tasks =
        sandbox.run_app("modules: {a: {slots: [h0], arguments: {code_path: code}}, b: }", "bad\ngood\nworse", 1);
    assert_eq!(routes(&tasks), ["a:bad", "a:good", "a:worse", "b:good"]);
    assert_eq!(sandbox.read("seen"), "good\nworse\n");
    wait_until("the removal", || !good.exists());
    assert!(bad.exists());
}

#[test]
fn a_script_that_has_gone_since_the_app_was_made_forwards_nothing() {
    let sandbox = Sandbox::new();
    sandbox.app("{parameters: {initial_status: PAUSED}, modules: {work: {arguments: {code_path: ./code}}}}");
    let start_after = |change: &str| {
        sandbox.script("code/run.sh", "true");
        let app = sandbox.scalebox("run").stdin("a\n").app_id();
        sandbox.shell(&format!("{change} && scalebox app resume --app-id {app}")).ok();
        app
    };
    assert_contains(&sandbox.slot_error(start_after("mv code/run.sh code/other.sh")), "has no run.sh");
    let app = start_after("ln -sf ../absent.sh code/run.sh");
    assert_contains(&sandbox.scalebox(format!("app wait --app-id {app}")).fails(1), "it is a link to ../absent.sh");
}

#[test]
fn a_status_code_counts_even_in_a_broken_file() {
    let sandbox = Sandbox::new();
    sandbox.write("1.json", r#"{"userText": "a "quoted" word", "statusCode": 3}"#);
    sandbox.write("2.yaml", "statusCode: 0\nstatusCode: '4'");
    sandbox.write("3.json", r#"{"statusCode": 0, "inputBytes": }"#);
    sandbox.write("4.json", r#"{"statusCode": -1}"#);
    sandbox.app("modules: {work: {run: 'cp $1 $WORK_DIR/task-exec.${1#*.}'}}");
    let app = sandbox.scalebox("run --wait").stdin("1.json\n2.yaml\n3.json\n4.json\n").exits(1).app_id();
    assert_eq!(table(&sandbox.tasks(app), "status code"), ["failed 3", "failed 4", "succeeded 0", "failed -1"]);
}

#[test]
fn an_empty_name_removes_no_shared_directory() {
    let sandbox = Sandbox::new();
    let script = r#"for dir in $CLUSTER_DATA_ROOT $LOCAL_TMPDIR $HOME $(dirname $0); do
            touch $dir/kept && echo $dir/$unset
        done > $WORK_DIR/removed-files.txt
        touch last && echo last >> $WORK_DIR/removed-files.txt"#;
    sandbox.script("code/run.sh", script);
    sandbox.app("modules: {work: {arguments: {code_path: ./code}}}");
    sandbox.scalebox("run --wait a").ok();
    wait_until("the last file to go", || !sandbox.path("last").exists());
    sandbox.shell("ls $SCALEBOX_HOME/{data,scratch/tmp}/kept ~/kept code/kept").ok();
    assert_contains(&sandbox.scalebox("task show 1").ok(), "is not removed: other tasks need");
}

#[test]
fn follow_on_tasks_count_once_whatever_a_script_does_to_its_directory() {
    let sandbox = Sandbox::new();
    let script = r#"case $1 in
            moves) mv $WORK_DIR result ;;
            renames) mv $WORK_DIR $WORK_DIR.old ;;
            removes) rm -r $WORK_DIR ;;
        esac
        mkdir -p $WORK_DIR && echo after,$1 >> $WORK_DIR/sink-tasks.txt
        [[ $1 != locks ]] || chmod a-w $WORK_DIR"#;
    sandbox.script("code/run.sh", script);
    sandbox.app("modules: {work: {slots: [h0], arguments: {code_path: ./code}}, after: {run: 'echo $1 >> seen'}}");
    sandbox.scalebox("run --wait").stdin("moves\nrenames\nremoves\nlocks\nplain\n").ok();
    assert_eq!(sorted_lines(&sandbox.read("seen")), ["locks", "moves", "plain", "removes", "renames"]);
}

#[test]
fn a_record_lists_files_up_to_its_limits_and_counts_the_bytes_of_all() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {work: {run: 'seq -f %0${1#*x}g,1 ${1%x*} > $WORK_DIR/input-files.txt'}}");
    sandbox.scalebox("run --wait").stdin("10001x9\n300x15998\n2x17000\n").ok();
    let record = |task| sandbox.scalebox(format!("task show --json {task}")).json()["records"][0].take();
    let counts = |task| (record(task)["input_files"].as_array().unwrap().len(), record(task)["input_bytes"].as_u64());
    assert_eq!([1, 2].map(counts), [(10_000, Some(10_001)), (262, Some(300))]);
    assert_contains(&record(3)["notes"].to_string(), "past the limit of 16384 bytes");
}
