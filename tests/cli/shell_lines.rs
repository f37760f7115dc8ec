//! `run:` shell lines stop at a failure and name it, and a body is never spliced into shell code.

use crate::support::*;
use serde_json::json;

/// Runs each line as a module of its own. Gives `CODE MESSAGE` for each.
fn ends_of(sandbox: &Sandbox, environments: &[String], lines: &[&str]) -> Vec<String> {
    let module = |line: &&str| json!({"run": line, "environments": environments, "parameters": {"quarantine": "no"}});
    let modules: serde_json::Map<_, _> = (0..).map(|n| format!("m{n}")).zip(lines.iter().map(module)).collect();
    let tasks: String = (0..lines.len()).map(|n| format!("m{n},body\n")).collect();
    sandbox.app(&json!({"modules": modules}).to_string());
    let app = sandbox.scalebox("run --wait").stdin(tasks).run().app_id();
    let end = |task: &serde_json::Value| {
        let record = sandbox.record(task["id"].as_u64().unwrap());
        format!("{} {}", record["code"], record["message"].as_str().unwrap_or_default()).trim().to_owned()
    };
    sandbox.tasks(app).iter().map(end).collect()
}

#[track_caller]
fn check(sandbox: &Sandbox, environments: &[String], cases: &[(&str, &str)]) {
    let (lines, expected): (Vec<_>, Vec<_>) = cases.iter().copied().unzip();
    for (end, expected) in ends_of(sandbox, environments, &lines).iter().zip(expected) {
        assert_eq!(end, expected);
    }
}

/// A `PATH` on which there is no bash.
fn without_bash(sandbox: &Sandbox) -> [String; 1] {
    [format!("PATH={}", sandbox.path("nothing").display())]
}

#[test]
fn a_failed_command_keeps_the_input_and_is_named_in_the_summary() {
    let sandbox = Sandbox::new();
    sandbox.write("only-copy", "data");
    sandbox.app(
        r#"modules:
             pack:
               run: |
                 echo "$PWD/$1" > "$WORK_DIR/removed-files.txt"
                 gzip < "$1" > absent/packed.gz
                 echo packed"#,
    );
    let summary = sandbox.scalebox("run --wait").stdin("only-copy\n").fails(1);
    let named = r#"line 2: `gzip < "$1" > absent/packed.gz` exited with code 1"#;
    assert_contains(&summary, named);
    assert_contains(&sandbox.scalebox("task show 1").ok(), named);
    sandbox.scalebox("server stop").ok();
    assert_eq!(sandbox.read("only-copy"), "data");
}

#[test]
fn the_failed_command_is_named_wherever_it_stands() {
    let sandbox = Sandbox::new();
    sandbox.write("library.sh", "helper() {\n  test -e absent\n}\n");
    let cases = [
        ("# alone\ntest -e \"$1\"\n", "1 line 2: `test -e \"$1\"` exited with code 1"),
        ("f() {\n  test -e absent\n  true\n}\nf", "1 line 2: `test -e absent` exited with code 1"),
        ("(\n  true\n  test -e absent\n  true\n)", "1 line 3: `test -e absent` exited with code 1"),
        ("seq 3 | while read -r n; do\n  test $n = 1\ndone", "1 line 2: `test $n = 1` exited with code 1"),
        ("IFS=,\necho a |\n  grep b |\n  sort\ntrue", "1 line 4: `grep b` (stage 2 of 3) exited with code 1"),
        ("x=$(false)\ntrue", "1 line 1: `x=$(false)` exited with code 1"),
        ("true\ntest -e absent && echo found", "1 line 2: `test -e absent` exited with code 1"),
        ("true\nexit 7", "7 line 2: `exit 7` exited with code 7"),
        ("true\necho $UNSET\ntrue", "1 line 2: `echo $UNSET` exited with code 1: UNSET: unbound variable"),
        (
            "true\n{ true; } < absent",
            "1 line 2: `{ true; } < absent` exited with code 1: absent: No such file or directory",
        ),
        (". ./library.sh\nhelper", "1 line 2 of ./library.sh: `test -e absent` exited with code 1"),
        ("trap 'echo tidy' EXIT\nfalse\ntrue", "1 line 2: `false` exited with code 1"),
        ("cat <<E\nit's\nE\nfalse | cat", "1 line 4: stage 1 of 2 of the pipeline in `false | cat` exited with code 1"),
    ];
    check(&sandbox, &[], &cases);
}

#[test]
fn a_broken_pipe_is_explained_and_the_advice_works() {
    let lines = [
        "seq 1000000 | head -1",
        "{ seq 1000000 || [ $? = 141 ]; } | head -1",
        "set +o pipefail; seq 1000000 | head -1",
    ];
    let ends = ends_of(&Sandbox::new(), &[], &lines);
    assert_contains(&ends[0], "141 line 1: `seq 1000000` (stage 1 of 2) was ended by SIGPIPE");
    assert_contains(&ends[0], "`{ COMMAND || [ $? = 141 ]; }`, or put `set +o pipefail`");
    assert_eq!(ends[1..], ["0", "0"]);
}

#[test]
fn correct_lines_succeed() {
    let lines = [
        r#"echo "$1 $2 $FROM_MODULE $FROM_IP $SINK_MODULE $SLOT_ROLE $TASK_MAX_SECONDS""#,
        r#"source functions.sh; x=$(get_header "$2" none); y=$(get_json_value "$2" none); get_host_path ""
           parse_json '{"a":"1"}' map; parse_json '{ }' empty; test "${map[a]}$x$y" = 1"#,
        "if false; then true; fi; false || true; echo $(false); cat <(false); set +e; false; set -e",
        "#!/bin/bash\n# only a comment",
        "test -z \"$(env | grep _PRELUDE)\"; test \"$(ls /proc/self/fd | wc -l)\" = 4",
        "for n in $(seq 400); do (set +x; false \"$(printf %0500d 1)\") & done; wait",
        "set -x; mkdir -p made; true & test \"$_\" = made",
    ];
    assert_eq!(ends_of(&Sandbox::new(), &[], &lines), ["0"; 7]);
}

#[test]
fn a_lone_command_takes_the_shells_place() {
    let sandbox = Sandbox::new();
    sandbox.script("parent", "tr '\\0' ' ' < /proc/$PPID/cmdline");
    check(&sandbox, &[], &[("./parent \"$1; quoted\"\n", "0")]);
    assert!(!sandbox.record(1)["stdout"].as_str().unwrap().contains("./parent"));
}

#[test]
fn without_bash_a_line_stops_and_is_named_too() {
    let sandbox = Sandbox::new();
    let cases = [
        ("false; true", "1 line 1: `false; true` exited with code 1"),
        (
            "f()\n{\n  true\n  test -e absent\n}\nif true\nthen\n  f\nfi",
            "1 line 4: `test -e absent` exited with code 1",
        ),
        ("text='a\nb'\ntrue &&\n  test \"$text\" = \"a\nb\"\nfor n\ndo\n  :\ndone", "0"),
    ];
    check(&sandbox, &without_bash(&sandbox), &cases);
    assert_contains(&ends_of(&sandbox, &without_bash(&sandbox), &["true\n: $UNSET\ntrue"])[0], "line 2: `: $UNSET`");
}

#[test]
fn a_line_may_opt_out_in_any_shell_and_a_run_script_keeps_its_options() {
    let sandbox = Sandbox::new();
    let cases = [
        ("set +eu +o pipefail; false; echo $UNSET; false | true", "0"),
        ("# as before\nset +eu +o pipefail\nfalse\nexit 3", "3"),
    ];
    check(&sandbox, &[], &cases);
    check(&sandbox, &without_bash(&sandbox), &cases);
    sandbox.script("code/run.sh", "false; echo $UNSET; false | true");
    sandbox.run_app("modules: {work: {arguments: {code_path: ./code}}}", "x\n", 0);
}

#[test]
fn resident_scripts_and_services_follow_the_same_rule() {
    let sandbox = Sandbox::new();
    sandbox.run_app("modules: {work: {run: 'read -r task; false; cat', arguments: {resident: yes}}}", "x\n", 1);
    assert_contains(sandbox.record(1)["message"].as_str().unwrap(), "line 1: `false` exited with code 1");
    sandbox.app("modules: {serve: {run: 'false; sleep 600', parameters: {replicas: 1}}}");
    let app = sandbox.scalebox("run").app_id();
    let events = || sandbox.scalebox(format!("event list --app-id {app}")).ok();
    wait_until("the service's failure", || events().contains("line 1: `false` exited with code 1"));
}

#[test]
fn a_line_that_a_shell_would_read_is_not_spliced() {
    let sandbox = Sandbox::new();
    for command in ["sh -c 'echo {}'", "env A=1 nice timeout 60 /bin/bash -ec 'echo {}'", "sh -c 'echo \"{}\"'"] {
        let ended = sandbox.scalebox(format!("run --wait -- {command}")).stdin("plain.txt\n$(touch ran)\n").exits(1);
        assert_eq!(ended.stdout, "plain.txt\n");
        assert_contains(&ended.stderr, r#"sh -c 'cmd "$1"' sh {}"#);
    }
    let tasks = sandbox.run_app("modules: {work: {run: [sh, -c, 'echo {}']}}", "a\na; touch ran\n", 1);
    assert_eq!(column(&tasks, "status"), ["succeeded", "failed"]);
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn the_safe_forms_take_any_line() {
    let sandbox = Sandbox::new();
    let output = |command: &str, line: &str| sandbox.scalebox(format!("run --wait -- {command}")).stdin(line).ok();
    assert_eq!(output(r#"sh -c 'echo "$1"' sh {}"#, "$(a)  b\n"), "$(a)  b\n");
    assert_eq!(output(r#"sh -c 'echo "{}"'"#, "a  (b)\n"), "a  (b)\n");
    assert_eq!(output("sh -c {}", "echo $((1 + 2)) | cat\n"), "3\n");
    assert_eq!(output("sh -c", "echo a; echo b\n"), "a\nb\n");
}
