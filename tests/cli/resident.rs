//! `resident: yes`: one script per slot, which reads tasks and answers them.

use crate::support::*;
use serde_json::Value;

/// A resident script that runs `lines` for each task, with `$id`, `$body` and `ok` at hand.
fn start(sandbox: &Sandbox, settings: &str, lines: &str, bodies: &str) -> u64 {
    let script = format!(
        r#"source functions.sh
        echo $$ >> starts
        ok() {{ echo "{{\"id\":$id,\"code\":${{1:-0}}$2}}" >&3; }}
        while IFS= read -r line; do
            [[ $line =~ \"id\":([0-9]+),\"body\":\"([^\"]*)\" ]]; id=${{BASH_REMATCH[1]}} body=${{BASH_REMATCH[2]}}
            {lines}
        done
        echo done >> ends"#
    );
    sandbox.script("code/run.sh", &script);
    let module =
        format!("{{slots: [h0], sink_modules: [next], arguments: {{code_path: ./code, resident: yes, {settings}}}}}");
    sandbox.app(&format!("modules: {{work: {module}, next: {{run: 'true'}}}}"));
    sandbox.scalebox("run").stdin(bodies.replace(' ', "\n")).app_id()
}

fn finish(sandbox: &Sandbox, app: u64, code: i32, fields: &str) -> Vec<String> {
    sandbox.scalebox(format!("app wait --timeout 60 {app}")).exits(code);
    table(&sandbox.tasks(app), fields)
}

fn shown(sandbox: &Sandbox, task: &Value) -> String {
    sandbox.scalebox(format!("task show {}", task["id"])).ok()
}

#[test]
fn one_script_serves_every_task_with_its_own_log_and_follow_ons() {
    let sandbox = Sandbox::new();
    let lines = r#"echo "log of $body"; scalebox task add --task-id $id cli-$body; echo file-$body > $WORK_DIR/sink-tasks.txt
        ok 0 ",\"tasks\":[{\"module\":\"next\",\"body\":\"answer-$body\",\"headers\":{\"n\":1}}]""#;
    let app = start(&sandbox, "", lines, "a b");
    assert_eq!(finish(&sandbox, app, 0, "body")[2..], ["cli-a", "answer-a", "file-a", "cli-b", "answer-b", "file-b"]);
    assert_eq!(sandbox.scalebox(format!("task logs {}", sandbox.tasks(app)[1]["id"])).ok(), "log of b\n");
    sandbox.scalebox(format!("app set-finished --app-id {app}")).ok();
    sandbox.scalebox(format!("app wait {app}")).ok();
    assert_eq!((sandbox.read("starts").lines().count(), sandbox.read("ends")), (1, "done\n".into()));
}

#[test]
fn a_failed_answer_is_retried_and_its_calls_happen_once() {
    let sandbox = Sandbox::new();
    let lines = r#"SEMAPHORE_AUTO_CREATE=yes scalebox semaphore increment --task-id $id n
        if [[ $line == *'"attempt":2'* ]]; then ok; else ok 91; fi"#;
    let app = start(&sandbox, "retry_rules: ['91'], task_batch_size: 4", lines, "a b c d e f");
    assert_eq!(finish(&sandbox, app, 0, "attempts"), ["2"; 6]);
    assert_eq!(sandbox.scalebox(format!("semaphore get n --app-id {app}")).ok(), "6\n");
    assert_eq!(sandbox.read("starts").lines().count(), 1);
}

#[test]
fn a_crash_in_a_batch_is_charged_to_the_task_at_fault_alone() {
    let sandbox = Sandbox::new();
    let app = start(&sandbox, "task_batch_size: 8", "[ $body = bad ] && exit 9; ok", "a bad c d e");
    assert_eq!(finish(&sandbox, app, 1, "body code"), ["a 0", "bad 9", "c 0", "d 0", "e 0"]);
}

#[test]
fn garbage_disorder_and_silence_each_cost_one_task_and_say_which() {
    let sandbox = Sandbox::new();
    let lines = r#"case $body in
        garbage) echo what? >&3;; disorder) id=999999 ok;; silence) sleep 600 & echo $! > sleeper; wait;; *) ok;; esac"#;
    let app = start(&sandbox, "task_batch_size: 3, task_max_seconds: 3", lines, "a garbage b disorder c silence d");
    let causes = ["exit", "bad_answer", "exit", "bad_answer", "exit", "timeout", "exit"];
    assert_eq!(finish(&sandbox, app, 1, "cause"), causes);
    let tasks = sandbox.tasks(app);
    for (index, words) in [(1, "answered garbage"), (3, "out of order"), (5, "gave no answer")] {
        assert_contains(&shown(&sandbox, &tasks[index]), words);
    }
    assert!(!is_alive(sandbox.read("sleeper").trim().parse().unwrap()));
}

#[test]
fn a_mistyped_field_of_an_answer_fails_its_task_and_one_of_the_scripts_own_does_not() {
    let sandbox = Sandbox::new();
    let app = start(&sandbox, "quarantine: no", r#"ok 0 ",\"$body\":[{\"body\":\"x\"}]""#, "task pid");
    assert_eq!(finish(&sandbox, app, 1, "cause"), ["bad_answer", "exit"]);
    assert_contains(&shown(&sandbox, &sandbox.tasks(app)[0]), "has `task`; did you mean `tasks`?");
}

#[test]
fn a_script_that_retires_costs_nothing_and_one_that_never_answers_ends() {
    let sandbox = Sandbox::new();
    let app = start(&sandbox, "", "[ $body = mute ] || ok; exit 0", "a b mute c");
    assert_eq!(finish(&sandbox, app, 1, "cause"), ["exit", "exit", "bad_answer", "exit"]);
}

#[test]
fn cancelling_one_task_of_a_batch_spares_the_others() {
    let sandbox = Sandbox::new();
    let app = start(&sandbox, "task_batch_size: 3", "[ $body = slow ] && echo > busy && sleep 600; ok", "slow b c");
    sandbox.wait_for_file("busy");
    sandbox.scalebox(format!("task cancel {}", sandbox.tasks(app)[0]["id"])).ok();
    assert_eq!(finish(&sandbox, app, 0, "status"), ["cancelled", "succeeded", "succeeded"]);
}

#[test]
fn check_runs_before_each_task_beside_the_script() {
    let sandbox = Sandbox::new();
    sandbox.script("code/check.sh", "echo $1 >> checked");
    let app = start(&sandbox, "task_batch_size: 3", "ok", "a b c");
    finish(&sandbox, app, 0, "status");
    assert_eq!((sandbox.read("checked"), sandbox.read("starts").lines().count()), ("a\nb\nc\n".into(), 1));
}

#[test]
fn the_last_answer_needs_no_newline_but_half_of_one_is_none() {
    let sandbox = Sandbox::new();
    let lines = r#"printf '{"id":%s,"code":0' $id >&3; [[ $body = half ]] && exit 9; printf '}' >&3; exit"#;
    let app = start(&sandbox, "", lines, "whole half");
    assert_eq!(finish(&sandbox, app, 1, "body code attempts"), ["whole 0 1", "half 9 1"]);
}

#[test]
fn a_checkpoint_is_there_for_the_next_attempt_and_goes_with_success() {
    let sandbox = Sandbox::new();
    let lines = r#"dir=$CHECKPOINTS_DIR/$id; echo "$dir" > named
        if [[ -e $dir/step ]]; then ok; else mkdir -p "$dir" && touch "$dir/step" && ok 91; fi"#;
    let app = start(&sandbox, "slot_req: {cpu: 0.1}, retry_rules: ['91:1']", lines, "a b");
    assert_eq!(finish(&sandbox, app, 0, "code attempts"), ["0 2", "0 2"]);
    assert!(!std::path::Path::new(&sandbox.wait_for_file("named")).exists());
}

#[test]
fn an_answer_may_have_a_result_and_loading_is_not_timed() {
    let sandbox = Sandbox::new();
    let lines = r#"[ $body = hangs ] || { echo '{"loading":true}' >&3; sleep 3; echo '{"loading":false}' >&3; }
        [ $body = loads ] || sleep 600
        ok 0 ',"result":{"n":[1, "2"]}'"#;
    let app = start(&sandbox, "task_max_seconds: 2", lines, "loads hangs");
    assert_eq!(finish(&sandbox, app, 1, "code"), ["0", "124"]);
    let printed = sandbox.scalebox("app output --json -k").exits(1).stdout;
    let results = printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["result"].to_string());
    assert_eq!(Vec::from_iter(results), [r#"{"n":[1,"2"]}"#, "null"]);
}
