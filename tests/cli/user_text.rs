//! Users' text reaches scripts as it is, and is refused quickly past a limit.

use crate::support::*;
use scalebox_model::limits;
use serde_json::json;

const AWKWARD: &str = r#"-n a  b "c" $(touch hit) `touch hit`;*,{d} {} \n 数据"#;

#[test]
fn awkward_text_survives_from_a_line_yaml_and_an_env_file() {
    let sandbox = Sandbox::new();
    sandbox.script(
        "a (b)/code/run.sh",
        r#"
        source functions.sh
        printf '%s\n' "$1" "$(get_header "$2" _text)" "$FROM_YAML" "$ESCAPED" "$QUOTED" >>"$OUT"
        test "$MODULE_NAME" = b || scalebox task add -- "$1"
        "#,
    );
    let escaped = AWKWARD.replace('"', "\\\"").replace('$', "\\$").replace('`', "\\`");
    sandbox.write("a (b)/scalebox.env", format!("ESCAPED=\"{escaped} it's\"\nQUOTED='{AWKWARD}'\n"));
    let module = json!({
        "arguments": {"code_path": "${PWD}/code"},
        "environments": {"FROM_YAML": AWKWARD, "ESCAPED": "${ESCAPED}", "QUOTED": "${QUOTED}", "OUT": "${PWD}/out"},
        "sink_modules": ["b"],
    });
    sandbox.write("a (b)/app.yaml", json!({"modules": {"a": module, "b": module}}).to_string());
    let line = format!("{AWKWARD},{}\n", json!({"_text": AWKWARD}));
    sandbox.scalebox("run --wait").dir(sandbox.path("a (b)")).stdin(line).ok();
    let once = format!("{AWKWARD}\n{AWKWARD}\n{AWKWARD}\n{AWKWARD} it's\n{AWKWARD}\n");
    assert_eq!(sandbox.read("a (b)/out"), once.repeat(2));
    assert_eq!(sandbox.program("find").arg(sandbox.root()).arg("-name").arg("hit").ok(), "");
}

#[test]
fn a_command_gets_any_bytes_as_one_word() {
    let line = [AWKWARD.as_bytes(), b"\xff\n"].concat();
    assert_eq!(Sandbox::new().scalebox(r"run --wait -- printf '%s\n'").stdin(&line).exits(0).stdout_bytes, line);
}

#[test]
fn the_largest_body_and_headers_arrive_whole() {
    let sandbox = Sandbox::new();
    let line = format!("{},{}", "b".repeat(limits::BODY_BYTES), json!({"k": "h".repeat(limits::HEADERS_BYTES - 8)}));
    sandbox.run_app("modules: {a: {run: 'echo ${#1} ${#2} >out'}}", &line, 0);
    assert_eq!(sandbox.read("out"), format!("{} {}\n", limits::BODY_BYTES, limits::HEADERS_BYTES));
}

#[test]
fn input_past_a_limit_is_refused_with_the_limit() {
    let sandbox = Sandbox::new();
    sandbox.app("modules: {a: }");
    for (line, limit) in [
        ("b".repeat(limits::BODY_BYTES + 1), limits::BODY_BYTES),
        (format!("b,{}", json!({"k": "h".repeat(limits::HEADERS_BYTES)})), limits::HEADERS_BYTES),
        ("b".repeat(8 * limits::TASK_LINE_BYTES), limits::TASK_LINE_BYTES),
    ] {
        let message = sandbox.scalebox("run").stdin_file(format!("good\n{line}\n")).fails(1);
        assert!(
            message.contains("line 2") && message.contains(&limit.to_string()) && message.len() < 1000,
            "{message}"
        );
    }
    assert_contains(&sandbox.scalebox("run -f /dev/zero").fails(1), &limits::APP_FILE_BYTES.to_string());
    assert_eq!(sandbox.scalebox("app list --json").ok(), "");
    sandbox.scalebox("run").ok();
    let long_regex = sandbox.scalebox("semaphore get --regex").arg("a+".repeat(limits::REGEX_BYTES));
    assert_contains(&long_regex.fails(1), "limit");
    assert_contains(&sandbox.scalebox("semaphore get --regex '((a{99}){99}){999}'").fails(1), "limit");
}

#[test]
fn an_oversized_follow_on_line_fails_its_emitter() {
    let sandbox = Sandbox::new();
    let yaml =
        r#"modules: {a: {run: '{ echo good; seq -s" " 99999; } >"$WORK_DIR/sink-tasks.txt"', sink_modules: [b]}, b: }"#;
    let tasks = sandbox.run_app(yaml, "x", 1);
    assert_eq!((tasks.len(), &tasks[0]["code"]), (1, &json!(112)));
    assert_contains(&sandbox.scalebox("task show 1").ok(), &limits::TASK_LINE_BYTES.to_string());
}
