//! Equal lines of one list, or from one attempt, are separate tasks. Sending the list again adds nothing.

use crate::support::*;

const WORDS: &str = r#"
    modules:
      split: {run: "printf '%s\\n' $1 | scalebox task add --sink-module shout"}
      shout: {run: 'echo "$1" | tr a-z A-Z'}
    "#;

#[test]
fn no_repeated_word_or_sentence_is_dropped() {
    let sandbox = Sandbox::new();
    sandbox.app(WORDS);
    sandbox.scalebox("run --wait").stdin("to be or not to be\n").ok();
    assert_eq!(sandbox.scalebox("app output -k").ok(), "TO\nBE\nOR\nNOT\nTO\nBE\n");
    // What the second sentence emits does not clash with what the first has.
    sandbox.scalebox("run --wait").stdin("so so\nso so\n").ok();
    assert_eq!(sandbox.scalebox("app output").ok(), "SO\n".repeat(4));
    let again = sandbox.scalebox("task add --app-id 2").stdin("so so\nso so\nso so\n").exits(0);
    assert_eq!(again.stdout, "{\"num_tasks\":1}\n");
    assert_contains(&again.stderr, "skipped 2 tasks");
    sandbox.scalebox("app wait").ok();
    assert_eq!(sandbox.scalebox("app output").ok(), "SO\n".repeat(6));
}

#[test]
fn lines_are_counted_across_the_batches_of_a_long_list() {
    let sandbox = Sandbox::new();
    sandbox.app("{parameters: {initial_status: PAUSED}, modules: {m: {run: 'true'}}}");
    let list = |lines: usize| (0..lines).map(|line| format!("{}\n", line % 7_000 % 6_990)).collect::<String>();
    sandbox.scalebox("run").stdin(list(16_000)).ok();
    let ready = || sandbox.scalebox("status --json").json()["tasks"]["ready"].clone();
    assert_eq!(ready(), 16_000);
    assert_eq!(sandbox.scalebox("task add --app-id 1").stdin(list(16_000)).json()["num_tasks"], 0);
    assert_eq!(sandbox.scalebox("task add --app-id 1").stdin(list(23_000)).json()["num_tasks"], 7_000);
    assert_eq!(ready(), 23_000);
}

#[test]
fn a_stream_keeps_its_counts_through_a_crash_of_the_server() {
    let mut fleet = Fleet::new(&[]);
    let app = fleet.run("modules: {m: {run: 'true'}}", "");
    let mut adding = fleet.scalebox(format!("task add --app-id {app}")).spawn();
    for count in 1..=3 {
        adding.send("same\n");
        fleet.wait_for_tasks(app, "succeeded", count);
        fleet.restart_server();
    }
}

#[test]
fn a_retry_repeats_none_of_an_attempts_equal_adds_and_loses_none() {
    let fleet = Fleet::new(&[]);
    let yaml = r#"
        modules:
          emit:
            run: |
              for _ in $(seq $TASK_ATTEMPT); do scalebox task add --direct x; done
              scalebox task add x
              echo x >> "$WORK_DIR/sink-tasks.txt"
              [ $TASK_ATTEMPT = 3 ]
            sink_modules: [take]
            parameters: {retry_rules: ['1:2']}
          take: {run: 'true'}
        "#;
    let app = fleet.run(yaml, "a");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "body"), ["a", "x", "x", "x", "x", "x"]);
}

#[test]
fn ignore_drops_repeats() {
    let sandbox = Sandbox::new();
    let printed = sandbox.scalebox("run --wait -k --conflict-action IGNORE -- echo").stdin("a\nb\na\n").ok();
    assert_eq!(printed, "a\nb\n");
    assert_eq!(sandbox.scalebox("run --wait -k -- echo").stdin("a\nb\na\n").ok(), "a\nb\na\n");
    assert_eq!(
        sandbox.scalebox("task add --app-id 2 --conflict-action IGNORE").stdin("a\nc\nc\n").json()["num_tasks"],
        1
    );
    // Also among what equal lines emit.
    let yaml =
        "modules: {a: {run: scalebox task add --conflict-action IGNORE all, sink_modules: [b]}, b: {run: 'true'}}";
    assert_eq!(routes(&sandbox.run_app(yaml, "x\nx\n", 0)), ["a:x", "a:x", "b:all"]);
}

#[test]
fn equal_lines_pass_through_atomic_batches() {
    let sandbox = Sandbox::new();
    let yaml = "
        modules:
          pass: {sink_modules: [take], slots: [h0], parameters: {batch_atomic: yes, task_batch_size: 2}}
          take: {run: 'echo $1'}
        ";
    sandbox.run_app(yaml, "a\nb\nb\na\na\nb\n", 0);
    assert_eq!(sorted_lines(&sandbox.scalebox("app output --module take").ok()), ["a", "a", "a", "b", "b", "b"]);
}
