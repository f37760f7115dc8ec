//! Retry rules, delays, losses, `rerun: never` and `max_failures`.

use crate::support::*;

#[test]
fn each_rule_has_its_own_budget_and_a_star_covers_the_rest() {
    let fleet = Fleet::new(&[]);
    let app = fleet.run(
        r#"
        modules:
          work:
            parameters: {retry_rules: "['*:2','91','92:3']"}
            run: '[ $1 = both ] && exit $((91 + (TASK_ATTEMPT > 1))); exit $1'
          plain: {run: exit 91}
        "#,
        "work,91 work,92 work,7 work,0 work,both plain,none",
    );
    fleet.finish(app, 1);
    let expected = ["91 91 2", "92 92 4", "7 7 3", "0 0 1", "both 92 5", "none 91 1"];
    assert_eq!(fleet.table(app, "body code attempts"), expected);

    assert_eq!(fleet.on(app, "task retry --failed --module work"), r#"{"num_tasks":4}"#);
    fleet.finish(app, 1);
    assert_eq!(fleet.table(app, "attempts")[..4], ["4", "8", "6", "1"]);
}

#[test]
fn a_retry_goes_to_another_host() {
    let fleet = Fleet::new(&["n1", "n2"]);
    let app = fleet.run(
        r#"
        modules:
          work:
            slots: ["n[12]:2"]
            parameters: {retry_rules: "['1']"}
            run: echo $HOST_NAME >> ran-$1; [ $TASK_ATTEMPT = 2 ]
        "#,
        "a b",
    );
    fleet.finish(app, 0);
    for file in ["ran-a", "ran-b"] {
        assert_eq!(sorted_lines(&fleet.read(file)), ["n1", "n2"]);
    }
}

#[test]
fn a_retry_delay_doubles() {
    let fleet = Fleet::new(&[]);
    let app = fleet.run(
        r#"
        modules:
          work:
            parameters: {retry_rules: "['1:2']", retry_delay_seconds: 0.2}
            run: cut -d' ' -f1 /proc/uptime >> starts; exit 1
        "#,
        "a",
    );
    fleet.finish(app, 1);
    let starts: Vec<f64> = fleet.lines("starts").iter().map(|line| line.parse().unwrap()).collect();
    assert!(starts[1] - starts[0] >= 0.18 && starts[2] - starts[1] >= 0.38, "{starts:?}");
}

#[test]
fn a_delayed_retry_is_explained_and_outlives_the_server() {
    let mut fleet = Fleet::new(&[]);
    let app =
        fleet.run("modules: {work: {run: exit 1, parameters: {retry_rules: [1], retry_delay_seconds: 900}}}", "a");
    assert!(!fleet.wait_for_reason(app, "retry_delay_seconds").contains("stalled"));
    fleet.restart_server();
    assert_contains(&fleet.on(app, "explain --task-id 1"), "retry_delay_seconds");
    fleet.on(app, "task cancel 1");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "status attempts"), ["cancelled 1"]);
}

#[test]
fn a_script_that_traps_the_signal_and_exits_0_has_not_succeeded() {
    let fleet = Fleet::new(&[]);
    let app = fleet.run(
        r#"
        modules:
          slow:
            parameters: {task_max_seconds: 1, retry_rules: "['124']"}
            run: &trapping |
              trap 'exit 0' TERM
              echo next,$1 > $WORK_DIR/sink-tasks.txt
              echo $TASK_TIMEOUT_SECONDS > $1
              sleep 600 & wait
          held: {slots: [h0], run: *trapping}
          next: {run: 'true'}
        "#,
        "slow,a held,b",
    );
    fleet.wait_for_file("b");
    fleet.on(app, "task cancel 2");
    fleet.finish(app, 1);
    assert_eq!(fleet.table(app, "status cause attempts"), ["failed timeout 2", "cancelled cancelled 1"]);
    assert_eq!((fleet.table(app, "code")[0].as_str(), fleet.read("a").trim()), ("124", "1"));
}

#[test]
fn losses_spend_no_retry_until_the_fifth() {
    let mut fleet = Fleet::new(&[]);
    let app = fleet.run("modules: {work: {slots: [n1], run: 'echo $TASK_ATTEMPT >> starts; sleep 600'}}", "a");
    for loss in 1..=5 {
        fleet.join("n1", "");
        fleet.wait_for_lines("starts", loss);
        fleet.agent_of("n1").kill();
        fleet.wait_for_host("n1", "away");
    }
    fleet.join("n1", "");
    fleet.finish(app, 1);
    assert_eq!(fleet.table(app, "status code cause attempts"), ["failed 123 lost 5"]);
}

#[test]
fn a_task_that_must_not_repeat_fails_when_it_is_lost_and_spares_those_behind_it() {
    let mut fleet = Fleet::new(&["n1"]);
    let app = fleet.run(
        r#"
        modules:
          pay:
            slots: [n1]
            parameters: {rerun: never}
            run: echo $1 $TASK_ID >> paid; [ $1 != b ] || ./await go
        "#,
        "a b c d",
    );
    fleet.wait_for_lines("paid", 2);
    assert_eq!(fleet.table(app, "status")[2..], ["ready", "ready"]);
    fleet.agent_of("n1").kill();
    fleet.join("n1", "");
    fleet.finish(app, 1);
    assert_eq!(fleet.table(app, "code"), ["0", "123", "0", "0"]);
    fleet.release("go");
    fleet.on(app, "task retry 2");
    fleet.finish(app, 0);
    assert_eq!(fleet.lines("paid"), ["a 1", "b 2", "c 3", "d 4", "b 2"]);
}

#[test]
fn max_failures_pauses_the_module_and_keeps_its_backlog() {
    for (limit, failures) in [("3", 3), ("10%", 4)] {
        let fleet = Fleet::new(&[]);
        let yaml =
            format!("modules: {{work: {{slots: [h0], run: test -e mended, parameters: {{max_failures: {limit}}}}}}}");
        let app = fleet.run(&yaml, &numbers(40));
        assert_contains(&fleet.finish(app, 1).stderr, "max_failures");
        assert_contains(&fleet.on(app, "explain"), "max_failures");
        assert_eq!(fleet.list(app, "task list --status failed").len(), failures);
        assert_eq!(fleet.list(app, "task list --status ready").len(), 40 - failures);
        fleet.release("mended");
        fleet.on(app, "task retry --failed");
        fleet.finish(app, 0);
    }
}

#[test]
fn max_failures_stops_a_slot_that_has_tasks_prefetched() {
    let fleet = Fleet::new(&[]);
    let ended =
        fleet.scalebox("run --wait --slots 1 --max-failures 2 -- test 100 -gt").stdin(numbers(400).replace(' ', "\n"));
    let app = ended.exits(1).app_id();
    // Tasks that are on their way to the slot when the limit is reached may add a failure or two.
    let failed = fleet.list(app, "task list --status failed").len();
    assert!((2..10).contains(&failed), "{failed} tasks failed");
}

#[test]
fn a_task_that_must_not_repeat_fails_when_its_start_and_its_slot_are_both_lost() {
    let mut fleet = Fleet::new(&["n1"]);
    let run = "echo $1 >> paid; [ $1 = a ] || { echo $PPID > runner; ./await go; }";
    let app = fleet.run(&format!("modules: {{pay: {{slots: [n1], parameters: {{rerun: never}}, run: '{run}'}}}}"), "a");
    fleet.finish(app, 0);
    // The server hands the task out, and never reads of its start or of its slot's end.
    fleet.agent_of("n1").signal(Signal::STOP);
    fleet.on(app, "task add b");
    fleet.wait_for_tasks(app, "queued", 1);
    fleet.server.signal(Signal::STOP);
    fleet.agent_of("n1").signal(Signal::CONT);
    let runner = fleet.wait_for_file("runner").parse().unwrap();
    kill(runner);
    let slots = fleet.agent_home("n1").join("agent/slots");
    wait_until("the agent to clear the slot away", || slots.read_dir().unwrap().next().is_none());
    fleet.release("go");
    fleet.restart_server();
    fleet.finish(app, 1);
    assert_eq!(fleet.lines("paid"), ["a", "b"]);
}
