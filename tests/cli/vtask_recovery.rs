//! What becomes of vtasks when their hosts are lost or drained.

use crate::support::*;

/// One item per host at a time. Each is held in `work`, after calls that stay in its vtask and calls that leave it.
const APP: &str = r#"
    modules:
      stage:
        slots: ["n[12]"]
        parameters: {vtask_role: head, vtask_size: 1, task_dist_mode: HOST-BOUND, pod_id: disk}
        run: |
          set -e
          test -z "$(ls $VTASK_DIR)"
          cp input-$1 $VTASK_DIR/data
          echo $PWD/input-$1 > $WORK_DIR/removed-files.txt
          scalebox vtask create-semaphore parts 1
          printf 'work,%s\nnote,%s\n' $1 $1 > $WORK_DIR/sink-tasks.txt
      work:
        slots: ["n[12]"]
        parameters: {vtask_role: core, task_dist_mode: HOST-BOUND, pod_id: disk}
        run: |
          set -e
          test $(scalebox vtask add-semaphore-value parts -1) = 0
          test $(scalebox vtask get-semaphore parts) = 0
          SEMAPHORE_AUTO_CREATE=yes scalebox semaphore increment seen
          echo $1 $TASK_ID $HOST_NAME >> held
          ./await go
          echo gather,$(cat $VTASK_DIR/data) > $WORK_DIR/sink-tasks.txt
      gather: {slots: [h0], parameters: {vtask_role: tail}, run: 'echo $1 >> gathered'}
      note: {slots: [h0], run: 'echo $1 >> notes'}
    "#;

/// Gives the app, and the body and id of the task that is held on `n1`.
fn hold_two_items(fleet: &Fleet, yaml: &str) -> (u64, String) {
    for item in ["a", "b", "c"] {
        fleet.write(format!("input-{item}"), item.to_uppercase());
    }
    let app = fleet.run(yaml, "a b c");
    let held = fleet.wait_for_lines("held", 2);
    (app, held.iter().find_map(|line| line.strip_suffix(" n1")).unwrap().into())
}

#[test]
fn a_lost_hosts_vtask_restarts_elsewhere_and_does_nothing_twice() {
    let mut fleet = Fleet::with_server_options("--host-timeout 3", &["n1", "n2"]);
    let (app, on_n1) = hold_two_items(&fleet, APP);
    fleet.agent_of("n1").kill();
    fleet.wait_for_host("n1", "lost");
    fleet.release("go");
    fleet.finish(app, 0);

    assert_eq!(sorted_lines(&fleet.read("gathered")), ["A", "B", "C"]);
    assert_eq!(sorted_lines(&fleet.read("notes")), ["a", "b", "c"]);
    assert_eq!(fleet.on(app, "semaphore get seen"), "3");
    assert!(fleet.lines("held").contains(&format!("{on_n1} n2")), "the task keeps its id");
    assert_eq!(fleet.lines("held").len(), 4);
    let mut restarts = table(&fleet.list(app, "vtask list"), "status restarts");
    restarts.sort();
    assert_eq!(restarts, ["succeeded 0", "succeeded 0", "succeeded 1"]);
    assert_eq!(fleet.on(app, "semaphore get host_vtask_size:stage:n1"), "1");

    fleet.join("n1", "");
    fleet.finish(app, 0);
    assert_eq!(fleet.shell("find .. -name data -type f -o -name 'input-?'").ok(), "");
}

#[test]
fn an_agent_that_restarts_in_time_keeps_its_vtasks() {
    for signal in [Signal::KILL, Signal::TERM] {
        let mut fleet = Fleet::new(&["n1", "n2"]);
        let (app, _) = hold_two_items(&fleet, APP);
        fleet.agent_of("n1").signal(signal);
        fleet.agent_of("n1").wait();
        fleet.join("n1", "");
        fleet.release("go");
        fleet.finish(app, 0);
        assert_eq!(sorted_lines(&fleet.read("gathered")), ["A", "B", "C"]);
        assert_eq!(table(&fleet.list(app, "vtask list"), "restarts"), ["0"; 3]);
    }
}

#[test]
fn a_vtask_with_a_started_member_that_must_not_repeat_fails_instead() {
    let mut fleet = Fleet::new(&["n1", "n2"]);
    let (app, _) = hold_two_items(&fleet, &APP.replace("vtask_role: core", "vtask_role: core, rerun: never"));
    fleet.retire("n1");
    fleet.release("go");
    fleet.finish(app, 1);
    assert_eq!((fleet.lines("held").len(), fleet.lines("gathered").len()), (3, 2));
    assert_eq!(table(&fleet.list(app, "task list --status failed"), "module code"), ["work 123"]);

    let failed = table(&fleet.list(app, "vtask list --status failed"), "id");
    fleet.on(app, format!("vtask retry {}", failed[0]));
    fleet.finish(app, 0);
    assert_eq!(sorted_lines(&fleet.read("gathered")), ["A", "B", "C"]);
}

#[test]
fn a_member_that_must_not_repeat_counts_as_started_once_it_is_handed_out() {
    let mut fleet = Fleet::new(&["n1", "n2"]);
    let yaml = r#"
        modules:
          head:
            slots: [n1]
            parameters: {vtask_role: head, vtask_size: 1, task_dist_mode: HOST-BOUND}
            run: ./await go; scalebox task add --sink-module pay --header to_host=n2 $1
          pay:
            slots: [n2]
            parameters: {vtask_role: core, task_dist_mode: HOST-BOUND, rerun: never}
            run: "true"
        "#;
    let app = fleet.run(yaml, "a");
    crate::services::wait_for_slots_on(&fleet, app, &["n1", "n2"]);
    fleet.agent_of("n2").signal(Signal::STOP);
    fleet.release("go");
    wait_until("the member to be handed out", || fleet.table(app, "status") == ["succeeded", "queued"]);
    fleet.retire("n1");
    fleet.agent_of("n2").signal(Signal::CONT);
    assert_eq!(fleet.table(app, "status"), ["succeeded", "failed"]);
}

#[test]
fn a_drained_host_finishes_its_vtasks_and_starts_no_new_one() {
    let fleet = Fleet::new(&["n1", "n2"]);
    let yaml = APP.replace("gather: {slots: [h0], parameters: {", "gather: {slots: ['n[12]'], parameters: {");
    let (app, on_n1) = hold_two_items(&fleet, &yaml);
    fleet.shell("scalebox host drain n1 && scalebox host drain n2").ok();
    fleet.release("go");
    assert_contains(&fleet.wait_for_reason(app, "stalled"), "drained");
    assert_eq!(sorted_lines(&fleet.read("gathered")), ["A", "B"]);
    fleet.scalebox("host undrain n2").ok();
    fleet.finish(app, 0);
    assert_eq!(table(&fleet.list(app, "task list --module work --host n1"), "body id"), [on_n1]);
}

#[test]
fn a_group_that_loses_a_member_hands_its_vtask_to_another_group() {
    let mut fleet = Fleet::new(&["g0-a", "g0-b", "g1-a", "g1-b"]);
    let app = fleet.run(
        r#"
        modules:
          head:
            slots: ["h0:2"]
            parameters: {vtask_role: head, vtask_size: 1, task_dist_mode: SLOT-BOUND}
            run: for host in a b; do scalebox task add --sink-module part --to-host g$SLOT_SEQ-$host $host; done
          part:
            slots: ["^g"]
            parameters: {vtask_role: core, task_dist_mode: HOST-BOUND}
            run: echo $HOST_NAME $$ >> held; ./await go
        "#,
        r#"item,{"to_slot_index":"0"}"#,
    );
    let held = fleet.wait_for_lines("held", 2);
    fleet.retire("g0-b");
    fleet.wait_for_lines("held", 4);
    let mut fenced = held.iter().map(|line| line[5..].parse().unwrap());
    assert!(fenced.all(|pid| wait_for("a fenced member to end", || (!is_alive(pid)).then_some(true))));
    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "host"), ["h0", "g1-a", "g1-b"]);
}

#[test]
fn a_head_that_is_retried_after_a_member_runs_where_the_permit_is() {
    let fleet = Fleet::new(&["n1", "n2"]);
    let yaml = r#"
        modules:
          head:
            slots: ["n[12]"]
            parameters: {vtask_role: head, vtask_size: 1, task_dist_mode: HOST-BOUND}
            run: echo $HOST_NAME >> heads; scalebox task add --direct --sink-module core $1; test -e mended
          core:
            slots: ["n[12]"]
            parameters: {vtask_role: core, task_dist_mode: HOST-BOUND}
            run: test -e mended && echo up > core && ./await go
        "#;
    let app = fleet.run(yaml, "a");
    fleet.finish(app, 1);
    fleet.release("mended");
    fleet.on(app, "task retry 2");
    fleet.wait_for_file("core");
    fleet.on(app, "task retry 1");
    let heads = fleet.wait_for_lines("heads", 2);
    assert_eq!(heads[0], heads[1]);
}

#[test]
fn a_join_on_a_semaphore_that_the_head_created_starts_again_with_the_vtask() {
    let mut fleet = Fleet::new(&["n1"]);
    let yaml = r#"
        modules:
          head:
            slots: ["n[12]"]
            run: scalebox semaphore create left 2 && printf 'a\nb\n' | scalebox task add --sink-module part
            parameters: {vtask_role: head, task_dist_mode: HOST-BOUND}
          part:
            slots: ["n[12]:2"]
            run: |
              case $HOST_NAME.$1 in n1.b) ./await never ;; n2.a) ./await b-is-done ;; esac
              echo $1 > $VTASK_DIR/$1
              [ $(scalebox semaphore decrement left) != 0 ] || scalebox task add --sink-module tail all
            parameters: {vtask_role: core, task_dist_mode: HOST-BOUND}
          tail:
            slots: ["n[12]"]
            run: cat $VTASK_DIR/*
            parameters: {vtask_role: tail, task_dist_mode: HOST-BOUND}
        "#;
    let app = fleet.run(yaml, "x");
    fleet.wait_for_tasks(app, "succeeded", 2);
    fleet.retire("n1");
    fleet.join("n2", "");
    let is_done = |task: &String| task == "b n2 succeeded";
    wait_until("b", || fleet.table(app, "body host status").iter().any(is_done));
    fleet.release("b-is-done");
    fleet.finish(app, 0);
    assert_eq!(fleet.on(app, "app output --module tail"), "a\nb");
}

#[test]
fn a_restore_starts_a_vtask_again_whose_directory_has_gone_since() {
    let fleet = Fleet::new(&[]);
    let yaml = r#"
        modules:
          head: {slots: [h0], run: 'echo $1 > $VTASK_DIR/raw; scalebox task add $1', sink_modules: [tail], parameters: {vtask_role: head}}
          tail: {slots: [h0], run: 'echo > held; ./await go; echo $(cat $VTASK_DIR/*) >> seen', parameters: {vtask_role: tail}}
        "#;
    let app = fleet.run(yaml, "x");
    fleet.wait_for_file("held");
    fleet.scalebox("server backup copy").ok();
    fleet.release("go");
    fleet.finish(app, 0);
    fleet.scalebox("server restore copy").ok();
    fleet.finish(app, 0);
    assert_eq!(fleet.lines("seen"), ["x", "x"]);
}

#[test]
fn a_restore_does_not_repeat_a_member_that_was_handed_out_at_the_backup() {
    let mut fleet = Fleet::with_server_options("--host-timeout 600", &["n1"]);
    let yaml = r#"
        modules:
          head: {slots: [h0], run: './await go-$1; scalebox task add $1', sink_modules: [pay], parameters: {vtask_role: head}}
          pay: {slots: [n1], run: 'echo $1 >> paid', parameters: {vtask_role: tail, rerun: never}}
        "#;
    fleet.release("go-warm");
    let app = fleet.run(yaml, "warm");
    fleet.finish(app, 0);
    fleet.agent_of("n1").signal(Signal::STOP);
    fleet.release("go-x");
    fleet.on(app, "task add x");
    wait_until("the hand-out", || fleet.table(app, "module body status").contains(&"pay x queued".into()));
    fleet.scalebox("server backup copy").ok();
    fleet.agent_of("n1").signal(Signal::CONT);
    fleet.finish(app, 0);
    fleet.scalebox("server restore copy").ok();
    fleet.finish(app, 1);
    assert_eq!(fleet.lines("paid"), ["warm", "x"]);
}
