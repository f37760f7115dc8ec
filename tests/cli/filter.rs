//! `run --wait -- CMD`, the filter.

use crate::support::*;

fn numbers(count: u32) -> String {
    (1..=count).map(|number| format!("{number}\n")).collect()
}

#[test]
fn standard_output_holds_the_outputs_and_nothing_else() {
    let ended = Sandbox::new().scalebox("run --wait -- echo got").stdin("a\nb\nb\n").exits(0);
    assert_eq!(sorted_lines(&ended.stdout), ["got a", "got b", "got b"]);
    assert_contains(&ended.stderr, "{\"app_id\":1}\n");
    assert_contains(&ended.stderr, "3 succeeded");
}

#[test]
fn a_line_is_the_body_literally() {
    let sandbox = Sandbox::new();
    let lines = "main,x\na,{\"k\":\"v\"}\n$(touch ran) `touch ran`\n-n\n  'two  words' \n{}\n中文\n";
    assert_eq!(sandbox.scalebox("run --wait -k -- printf '%s\\n'").stdin(lines).ok(), lines);
    assert_eq!(sandbox.scalebox("run --wait -- echo <{}> {}.gz").stdin("a b").ok(), "<a b> a b.gz\n");
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn a_list_saved_on_windows_gives_the_same_bodies() {
    let output = Sandbox::new().scalebox("run --wait -k -- printf [%s]").stdin_file("\u{feff}a\r\n\r\nb\r\n").ok();
    assert_eq!(output, "[a][b]");
}

#[test]
fn nul_separated_bodies_keep_every_other_byte() {
    let ended = Sandbox::new().scalebox("run --wait -k -0 -- printf [%s]").stdin(b"a\nb\0\xff \r\0").exits(0);
    assert_eq!(ended.stdout_bytes, b"[a\nb][\xff \r]");
}

#[test]
fn outputs_come_as_tasks_end_or_in_input_order() {
    let sandbox = Sandbox::new();
    sandbox.script("work", r#"until [[ $1 == quick || -e go ]]; do sleep 0.02; done; echo "$1""#);
    let mut run = sandbox.scalebox("run --wait --slots 2 -- ./work").spawn();
    run.send("slow\nquick\n");
    wait_until("the quick task's output", || run.stdout() == "quick\n");
    run.close_stdin();
    sandbox.write("go", "");
    assert_eq!(run.wait().stdout, "quick\nslow\n");
    assert_eq!(sandbox.scalebox("app output").ok(), "quick\nslow\n");
    assert_eq!(sandbox.scalebox("app output -k").ok(), "slow\nquick\n");
}

#[test]
fn every_line_of_a_long_input_is_printed_once_in_order() {
    let lines = numbers(6_000);
    assert_eq!(Sandbox::new().scalebox("run --wait -k --slots 4 -- echo").stdin(&lines).ok(), lines);
}

#[test]
fn long_outputs_are_whole_and_unmixed() {
    let sandbox = Sandbox::new();
    sandbox.script("work", r#"head -c 3000000 /dev/zero | tr '\0' "$1""#);
    let output = sandbox.scalebox("run --wait -k --slots 3 -- ./work").stdin("a\nb\nc\n").ok();
    assert!(output == ["a", "b", "c"].map(|letter| letter.repeat(3_000_000)).concat());
    assert!(sandbox.scalebox("task logs 2").ok() == "b".repeat(3_000_000));
}

#[test]
fn a_failure_is_summed_up_and_the_other_tasks_still_run() {
    let sandbox = Sandbox::new();
    sandbox.script("work", r#"[[ $1 != bad ]] || { echo "no such sample" >&2; exit 3; }; echo "$1""#);
    let ended = sandbox.scalebox("run --wait -k -- ./work").stdin("a\nbad\nc\n").exits(1);
    assert_eq!(ended.stdout, "a\nc\n");
    assert_contains(&ended.stderr, "task 2 of main failed with code 3 (exit) on h0: bad\n  | no such sample");
    assert_contains(&ended.stderr, "2 succeeded, 1 failed");
}

#[test]
fn only_the_last_attempts_output_is_printed() {
    let sandbox = Sandbox::new();
    sandbox.script("work", r#"echo "$1 attempt $TASK_ATTEMPT"; ((TASK_ATTEMPT == 3)) || exit 91"#);
    assert_eq!(sandbox.scalebox("run --wait --retry 91:2 -- ./work").stdin("a\n").ok(), "a attempt 3\n");
}

#[test]
fn empty_input_ends_at_once() {
    let ended = Sandbox::new().scalebox("run --wait -- echo").exits(0);
    assert_eq!(ended.stdout, "");
    assert_contains(&ended.stderr, "no tasks");
}

#[test]
fn the_command_sees_the_submitters_variables_and_directory() {
    let sandbox = Sandbox::new();
    let output = sandbox.scalebox("run --wait -- sh -c 'echo $LEVEL; pwd'").env("LEVEL", "3").stdin("a\n").ok();
    assert_eq!(output, format!("3\n{}\n", sandbox.dir().display()));
}

#[test]
fn too_many_failures_end_the_wait_and_keep_the_backlog() {
    let sandbox = Sandbox::new();
    let ended = sandbox.scalebox("run --wait --slots 1 --max-failures 2 -- false").stdin(numbers(50)).exits(1);
    assert_contains(&ended.stderr, "max_failures");
    assert_eq!(sandbox.scalebox("task list --status ready --json").rows().len(), 48);
}

#[test]
fn ctrl_c_stops_the_tasks_and_the_printed_commands_finish_the_work() {
    let sandbox = Sandbox::new();
    sandbox.script("work", r#"[[ $1 != b || -e go ]] || { echo $$ > pid; sleep 600; }; echo "$1""#);
    sandbox.write("list", "a\nb\nc\n");
    let mut run = sandbox.scalebox("run --wait --slots 1 --task-file list -- ./work").spawn();
    let task = sandbox.wait_for_file("pid").parse().unwrap();
    run.signal(Signal::INT);
    let ended = run.wait();
    assert_eq!(ended.code, 130);
    assert!(!is_alive(task));
    sandbox.write("go", "");
    let commands = ended.stderr.lines().filter(|line| line.starts_with("  scalebox "));
    assert_eq!(sandbox.shell(&commands.collect::<Vec<_>>().join(" && ")).ok(), "a\nb\nc\n");
}

#[test]
fn a_closed_pipe_ends_quietly_and_stops_endless_work() {
    let sandbox = Sandbox::new();
    let line = "while echo y; do sleep 0.01; done | scalebox run --wait -- echo | head -1; exit ${PIPESTATUS[1]}";
    let ended = sandbox.shell(line).exits(141);
    assert_eq!(ended.stdout, "y\n");
    assert!(!ended.stderr.contains("error"), "{}", ended.stderr);
    assert_eq!(sandbox.scalebox("app show --json").json()["status"], "PAUSED");
}

#[test]
fn no_task_waits_behind_a_long_one_while_a_slot_is_idle() {
    let sandbox = Sandbox::new();
    // The short tasks before it make the slots take many at a time.
    sandbox.script("work", r#"until [[ $1 != 200 || -e go ]]; do sleep 0.05; done"#);
    let app = sandbox.scalebox("run --slots 2 -- ./work").stdin(numbers(400)).app_id();
    sandbox.wait_for_tasks(app, "succeeded", 399);
    assert_eq!(column(&sandbox.scalebox("task list --status running --json").rows(), "body"), ["200"]);
}

#[test]
fn output_can_be_narrowed_to_one_module() {
    let sandbox = Sandbox::new();
    let first = "{run: 'echo first $1; scalebox task add --sink-module last $1', slots: [h0]}";
    sandbox.run_app(&format!("modules: {{first: {first}, last: {{run: 'echo last $1', slots: [h0]}}}}"), "a\nb\n", 0);
    assert_eq!(sandbox.scalebox("app output --module last").ok(), "last a\nlast b\n");
    assert_eq!(sandbox.scalebox("app output -k --module-id 1").ok(), "first a\nfirst b\n");
    assert_contains(&sandbox.scalebox("app output --module lst").fails(2), "lst");
}

#[test]
fn braces_that_are_no_placeholder_stay_text() {
    let sandbox = Sandbox::new();
    let ended = sandbox.scalebox("run --wait -k -- echo a{3} {x} {}").stdin("a\r\n \n\nb\n").exits(0);
    assert_eq!(ended.stdout, "a{3} {x} a\na{3} {x} b\n");
    let plain = sandbox.scalebox("run --wait -- sh -c 'echo ${#}' sh").stdin("a").exits(0);
    assert!(!plain.stderr.contains("warning"), "{plain:?}");
}
