//! Effects happen once, however often a task is tried.

use crate::support::*;

/// An app whose one task runs `script` until it succeeds, up to four times. The semaphore `count` starts at `first`.
fn retried(fleet: &Fleet, first: i64, script: &str) -> u64 {
    fleet.script("work/run.sh", script);
    let yaml = r#"
        parameters: {initial_status: PAUSED}
        modules:
          work: {arguments: {code_path: ./work}, parameters: {retry_rules: "['1:3']"}, sink_modules: [next]}
          next: {run: 'true'}
        "#;
    let app = fleet.run(yaml, "a");
    fleet.on(app, format!("semaphore create count {first}"));
    fleet.on(app, "app resume");
    app
}

#[test]
fn a_repeated_call_gets_its_recorded_answer() {
    let fleet = Fleet::new(&[]);
    fleet.shell("scalebox queue push in first 2; scalebox queue push in second 1").ok();
    let script = r#"
        scalebox semaphore create own 5 || exit 9
        echo $(scalebox semaphore decrement count) $(scalebox semaphore decrement count) \
             $(scalebox semaphore increment-n own 10) $(scalebox queue pull in) >> answers
        scalebox semaphore increment --each-attempt own
        scalebox queue push out value
        scalebox task add --direct direct || exit 9
        send-message sent || exit 9
        scalebox task add deferred-$TASK_ATTEMPT
        [ $TASK_ATTEMPT = 3 ]"#;
    let app = retried(&fleet, 10, script);
    fleet.finish(app, 0);
    assert_eq!(fleet.lines("answers"), ["9 8 15 first"; 3]);
    assert_eq!([fleet.on(app, "semaphore get count"), fleet.on(app, "semaphore get own")], ["8", "18"]);
    assert_eq!(fleet.table(app, "body attempts"), ["a 3", "direct 1", "sent 1", "deferred-3 1"]);
    assert_eq!([fleet.on(app, "queue pull in"), fleet.on(app, "queue pull out")], ["second", "value"]);
    fleet.scalebox("queue pull out").fails(2);
}

#[test]
fn a_permit_that_was_taken_and_given_back_is_really_taken_again() {
    let fleet = Fleet::new(&[]);
    let script = r#"
        scalebox semaphore decrement count
        scalebox semaphore get count >> held
        scalebox semaphore increment count
        [ $TASK_ATTEMPT = 2 ]"#;
    let app = retried(&fleet, 1, script);
    fleet.finish(app, 0);
    assert_eq!(fleet.lines("held"), ["0", "0"]);
    assert_eq!(fleet.on(app, "semaphore get count"), "1");
}

#[test]
fn what_the_successful_attempt_does_not_repeat_is_taken_back() {
    let fleet = Fleet::new(&[]);
    fleet.scalebox("queue push in item").ok();
    let script = r#"
        [ $TASK_ATTEMPT = 2 ] && exit
        scalebox semaphore increment-n count 5; scalebox queue pull in
        scalebox queue push out stays; scalebox task add --direct stays
        exit 1"#;
    let app = retried(&fleet, 3, script);
    fleet.finish(app, 0);
    assert_eq!(fleet.on(app, "semaphore get count"), "3");
    assert_eq!([fleet.on(app, "queue pull in"), fleet.on(app, "queue pull out")], ["item", "stays"]);
    assert_eq!(fleet.table(app, "body"), ["a", "stays"]);
}

#[test]
fn taking_a_counter_back_from_zero_is_reported() {
    let fleet = Fleet::new(&[]);
    let app = retried(&fleet, 1, "[ $TASK_ATTEMPT = 2 ] || { scalebox semaphore decrement count; exit 1; }");
    assert_contains(&fleet.finish(app, 1).stderr, "`count`");
    assert_contains(&fleet.on(app, "event list --json"), "join");
    assert_eq!(fleet.on(app, "semaphore get count"), "1");
}

#[test]
fn a_task_that_failed_for_good_keeps_its_records_for_a_retry_by_hand() {
    let mut fleet = Fleet::new(&[]);
    let script = "[ $(scalebox semaphore decrement count) = 0 ] && scalebox task add merge; [ -e mended ] || exit 2";
    let app = retried(&fleet, 1, script);
    fleet.finish(app, 1);
    fleet.restart_server();
    fleet.release("mended");
    fleet.on(app, "task retry 1");
    fleet.finish(app, 0);
    assert_eq!(fleet.on(app, "semaphore get count"), "0");
    assert_eq!(fleet.table(app, "body attempts"), ["a 2", "merge 1"]);
}

#[test]
fn a_host_that_returns_after_its_timeout_doubles_nothing() {
    let mut fleet = Fleet::with_server_options("--host-timeout 3", &["n1"]);
    let app = fleet.run(
        r#"
        modules:
          work:
            slots: ["n[12]:2"]
            run: |
              echo $$ >> pids
              [ $HOST_NAME = n1 ] && ./await go
              echo next,$1-$HOST_NAME > $WORK_DIR/sink-tasks.txt
              [ $1 = quiet ] || scalebox semaphore increment count
              echo $1 >> ended
          next: {run: 'true', slots: [h0]}
        "#,
        "quiet calling",
    );
    fleet.on(app, "semaphore create count 0");
    let stale = fleet.wait_for_lines("pids", 2);
    fleet.agent_of("n1").signal(Signal::STOP);
    fleet.release("go");
    fleet.wait_for_lines("ended", 1);
    fleet.join("n2", "");
    fleet.finish(app, 0);

    fleet.agent_of("n1").signal(Signal::CONT);
    fleet.wait_for_host("n1", "up");
    wait_until("the stale attempts to end", || stale.iter().all(|pid| !is_alive(pid.parse().unwrap())));
    fleet.lose("n2");
    fleet.on(app, "task add later");
    fleet.finish(app, 0);
    let mut follow_ons = table(&fleet.list(app, "task list --module next"), "body");
    follow_ons.sort();
    assert_eq!(follow_ons, ["calling-n2", "later-n1", "quiet-n2"]);
    assert_eq!(fleet.on(app, "semaphore get count"), "2");
}

#[test]
fn a_retry_that_creates_its_semaphores_differently_gets_the_new_ones() {
    let sandbox = Sandbox::new();
    let script = r#"set -e
        scalebox semaphore create left $(cat count)
        scalebox semaphore create passing 2; scalebox semaphore decrement passing
        [ $(scalebox semaphore get passing) = 1 ]; scalebox semaphore delete passing
        test -e ok"#;
    sandbox.script("split", script);
    sandbox.write("count", "2");
    sandbox.run_app("modules: {split: {run: ./split}}", "x", 1);
    for (count, code) in [("3", 1), ("2", 1), ("5", 0)] {
        sandbox.write("count", count);
        sandbox.write(if code == 0 { "ok" } else { "other" }, "");
        sandbox.shell("scalebox task retry 1 && scalebox app wait").exits(code);
        assert_eq!(sandbox.scalebox("semaphore ls").ok(), format!("{{\"left\":{count}}}\n"));
    }
}

#[test]
fn a_failed_task_that_is_overwritten_counts_once() {
    let sandbox = Sandbox::new();
    let module = "{run: 'scalebox semaphore increment count; test -e ok', environments: [SEMAPHORE_AUTO_CREATE=yes]}";
    sandbox.run_app(&format!("modules: {{part: {module}}}"), "x", 1);
    sandbox.shell("touch ok; scalebox task add --app-id 1 --conflict-action OVERWRITE x && scalebox app wait").ok();
    assert_eq!(sandbox.scalebox("semaphore get count").ok(), "1\n");
}

#[test]
fn an_overwritten_task_emits_anew_in_a_batch_that_another_leads() {
    let sandbox = Sandbox::new();
    let run = "test -e ok && cut -d, -f2 $WORK_DIR/batch-tasks.txt | scalebox task add --sink-module next";
    let batch = format!("{{run: '{run}', slots: [h0], parameters: {{batch_atomic: yes, task_batch_size: 4}}}}");
    sandbox.run_app(&format!("modules: {{batch: {batch}, next: }}"), "x", 1);
    sandbox.shell("touch ok; scalebox task add --app-id 1 y; scalebox app wait").exits(1);
    let again = "scalebox task retry 1 && scalebox task add --app-id 1 --conflict-action OVERWRITE y";
    sandbox.shell(&format!("scalebox app pause 1 && {again} && scalebox app resume 1 && scalebox app wait")).ok();
    assert_eq!(table(&sandbox.tasks(1), "module body attempts"), ["batch x 2", "batch y 2", "next y 2", "next x 1"]);
}
