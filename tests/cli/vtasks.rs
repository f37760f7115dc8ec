//! vtasks: permits, membership, scratch directories and commands.

use crate::support::*;
use std::path::Path;

/// One permit. The middle stage holds item `a` until `go`, and then fails unless `mended` exists.
const ONE_AT_A_TIME: &str = r#"
    modules:
      stage:
        slots: ["n[12]"]
        parameters: {vtask_role: head, vtask_size: 1}
        run: echo $1 > $VTASK_DIR/data; echo work,$1 > $WORK_DIR/sink-tasks.txt
      work:
        slots: ["n[12]"]
        parameters: {vtask_role: core, task_dist_mode: HOST-BOUND}
        run: |
          if [ $1 = a ]; then echo $HOST_NAME $VTASK_DIR >> held; ./await go; test -e mended || exit 1; fi
          grep $1 $VTASK_DIR/data && echo gather,$1 > $WORK_DIR/sink-tasks.txt
      gather: {slots: [h0], parameters: {vtask_role: tail}, run: 'echo $1 >> gathered'}
    "#;

/// Gives the app, and the host and directory of `a`.
fn hold_the_permit(fleet: &Fleet) -> (u64, String, String) {
    let app = fleet.run(ONE_AT_A_TIME, "a b");
    let held = fleet.wait_for_file("held");
    let (host, directory) = held.split_once(' ').unwrap();
    fleet.wait_for_reason(app, "vtask_size:stage is 0");
    (app, host.into(), directory.into())
}

#[test]
fn a_quick_producer_never_gets_more_items_onto_the_disk_than_its_limit() {
    let fleet = Fleet::new(&[]);
    let app = fleet.run(
        r#"
        modules:
          make:
            slots: ["h0:4"]
            parameters: {vtask_role: head, vtask_size: 3}
            run: mkdir -p disk; touch disk/$1; ls disk | wc -l >> seen; echo use,$1 > $WORK_DIR/sink-tasks.txt
          use: {slots: [h0], parameters: {vtask_role: tail}, run: 'sleep 0.02; echo $PWD/disk/$1 > $WORK_DIR/removed-files.txt'}
        "#,
        &numbers(30),
    );
    fleet.finish(app, 0);
    assert_eq!(fleet.lines("seen").iter().map(|count| count.parse::<u32>().unwrap()).max(), Some(3));
    assert_eq!(table(&fleet.list(app, "vtask list"), "status"), ["succeeded"; 30]);
    assert_eq!(fleet.on(app, "semaphore get vtask_size:make"), "3");
}

#[test]
fn the_next_item_starts_however_the_permits_holder_ends() {
    for ending in ["failure", "task cancel 3", "vtask fail 1", "host loss", "server kill"] {
        let mut fleet = Fleet::new(&["n1", "n2"]);
        let (app, host, _) = hold_the_permit(&fleet);
        match ending {
            "failure" => {}
            "host loss" => fleet.retire(&host),
            "server kill" => fleet.restart_server(),
            command => drop(fleet.on(app, command)),
        }
        fleet.release("go");
        fleet.finish(app, if ending == "task cancel 3" { 0 } else { 1 });
        assert_eq!(fleet.lines("gathered"), ["b"], "{ending}");
        assert_eq!(table(&fleet.list(app, "vtask list"), "body status"), ["a failed", "b succeeded"], "{ending}");
        assert_eq!(fleet.on(app, "semaphore get vtask_size:stage"), "1", "{ending}");
    }
}

#[test]
fn a_failed_vtask_keeps_its_directory_and_a_retry_takes_a_permit_again() {
    for retry in ["task retry 3", "vtask retry 1"] {
        let fleet = Fleet::new(&["n1"]);
        let (app, _, directory) = hold_the_permit(&fleet);
        assert!(Path::new(&directory).starts_with(fleet.agent_home("n1")));
        fleet.release("go");
        fleet.finish(app, 1);
        assert!(Path::new(&directory).join("data").exists());

        fleet.release("mended");
        fleet.on(app, "semaphore decrement vtask_size:stage");
        fleet.on(app, retry);
        assert_contains(&fleet.wait_for_reason(app, "stalled"), "vtask_size:stage is 0");
        fleet.on(app, "semaphore increment vtask_size:stage");
        fleet.finish(app, 0);
        assert_eq!(fleet.lines("gathered"), ["b", "a"]);
        assert!(!Path::new(&directory).exists());
        assert_eq!(fleet.on(app, "semaphore get vtask_size:stage"), "1");
    }
}

#[test]
fn deleting_the_app_removes_its_vtasks_directories() {
    let fleet = Fleet::new(&["n1"]);
    let (app, _, directory) = hold_the_permit(&fleet);
    fleet.on(app, "app delete");
    wait_until("the directory to go", || !Path::new(&directory).exists());
}

#[test]
fn each_host_has_its_own_permits_which_people_may_take_away() {
    let fleet = Fleet::new(&["n1", "n2", "n3"]);
    let app = fleet.run(
        r#"
        parameters: {initial_status: PAUSED}
        modules:
          stage:
            slots: ["n[123]:3"]
            parameters: {vtask_role: head, vtask_size: 2, task_dist_mode: HOST-BOUND}
            run: source functions.sh; get_header "$2" _vtask_size_sema >> permits; ./await go
        "#,
        &numbers(9),
    );
    fleet.on(app, "semaphore increment-n host_vtask_size:stage:n3 -2");
    fleet.on(app, "app resume");
    fleet.wait_for_lines("permits", 4);
    let [n1, n2] = ["host_vtask_size:stage:n1", "host_vtask_size:stage:n2"];
    assert_eq!(sorted_lines(&fleet.read("permits")), [n1, n1, n2, n2]);
    fleet.release("go");
    fleet.finish(app, 0);
    assert!(!fleet.table(app, "host").contains(&"n3".into()));
    assert_eq!(
        fleet.on(app, "semaphore get 'host_vtask_size:.*'"),
        format!(r#"{{"{n1}":2,"{n2}":2,"host_vtask_size:stage:n3":0}}"#)
    );
}

#[test]
fn a_vtask_follows_router_hops_and_ends_with_its_last_member() {
    let fleet = Fleet::new(&[]);
    let app = fleet.run(
        r#"
        parameters: {main_router: router}
        modules:
          router:
            run: |
              source functions.sh
              case $(get_header "$2" from_module) in
                '') scalebox task add --sink-module head $1 ;;
                head)
                  scalebox vtask create-semaphore parts 2
                  scalebox vtask set-variable colour red-$1
                  for part in 1 2; do scalebox vtask add-subtask --module core $part; done
                  scalebox vtask add-subtask --module core --direct slow ;;
                core) [ $1 = slow ] || [ $(scalebox vtask add-semaphore-value parts -1) != 0 ] ||
                  scalebox task add --sink-module tail $(scalebox vtask get-variable colour) ;;
                tail) echo $1 $(get_header "$2" _vtask_id) $(scalebox vtask get --json | grep -o succeeded) >> after ;;
              esac
          head: {parameters: {vtask_role: head, vtask_size: 2, task_dist_mode: SLOT-BOUND}, slots: [h0], run: scalebox task add $1}
          core: {parameters: {vtask_role: core}, slots: ["h0:3"], run: '[ $1 != slow ] || ./await go; scalebox task add $1'}
          tail: {parameters: {vtask_role: tail}, run: scalebox task add $1}
        "#,
        "a b",
    );
    wait_until("both tails", || fleet.list(app, "task list --module tail --status succeeded").len() == 2);
    assert_eq!(table(&fleet.list(app, "vtask list"), "id status"), ["1 running", "2 running"]);
    assert_eq!(fleet.on(app, "semaphore get slot_vtask_size:head:0"), "0");
    assert_eq!(fleet.on(app, "vtask get-semaphore --vtask-id 2 parts"), "0");
    fleet.on(app, "vtask delete-semaphore --vtask-id 2 parts");
    fleet.scalebox("vtask get-semaphore --vtask-id 2 parts").fails(2);
    fleet.scalebox("vtask get 99").fails(2);

    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(sorted_lines(&fleet.read("after")), ["red-a 1 succeeded", "red-b 2 succeeded"]);
    let members = table(&fleet.list(app, "vtask list-subtasks 1"), "module");
    let count = |module: &str| members.iter().filter(|member| *member == module).count();
    assert_eq!(["head", "core", "tail", "router"].map(count), [1, 3, 1, 4]);
}

#[test]
fn bind_takes_a_permit_ahead_of_the_head_and_unbind_gives_it_back() {
    let fleet = Fleet::new(&["n1", "n2"]);
    let app = fleet.run(
        r#"
        modules:
          door:
            slots: [h0]
            run: |
              host=$(scalebox vtask bind) || exit 9
              echo $1 $host $(scalebox semaphore get host_vtask_size:head:$host) >> bound
              if [ $1 = undo ]; then scalebox vtask unbind; else scalebox task add --sink-module head --to-host $host $1; fi
          head:
            slots: ["n[12]"]
            parameters: {vtask_role: head, vtask_size: 1, task_dist_mode: HOST-BOUND}
            run: ./await go
        "#,
        "undo a b none",
    );
    fleet.wait_for_tasks(app, "failed", 1);
    assert_eq!(fleet.lines("bound"), ["undo n1 0", "a n1 0", "b n2 0"]);
    fleet.release("go");
    fleet.finish(app, 1);
    assert_eq!(table(&fleet.list(app, "task list --module head"), "body host code"), ["a n1 0", "b n2 0"]);
    assert_eq!(fleet.on(app, "semagroup min host_vtask_size"), r#""host_vtask_size:head:n1":1"#);
}

#[test]
fn a_wait_queue_admits_items_as_permits_return() {
    let fleet = Fleet::new(&["n1", "n2"]);
    let app = fleet.run(
        r#"
        modules:
          queue: {base_image: "builtin:wait-queue", slots: [h0], sink_modules: [head]}
          head:
            slots: ["n[12]:3"]
            parameters: {vtask_role: head, vtask_size: 1, task_dist_mode: HOST-BOUND}
            run: echo + >> $HOST_NAME; sleep 0.02; echo - >> $HOST_NAME
        "#,
        &numbers(10),
    );
    fleet.finish(app, 0);
    assert_eq!(table(&fleet.list(app, "vtask list"), "status"), ["succeeded"; 10]);
    assert_eq!(["n1", "n2"].map(|host| most_at_once(&fleet.lines(host))), [1, 1]);
}

#[test]
fn a_wait_queue_says_that_its_head_has_no_room_and_goes_on_once_it_has() {
    let mut fleet = Fleet::new(&[]);
    fleet.join("n1", "--resource cpu=1");
    let service =
        "modules: {web: {run: 'echo up > web; ./await never', parameters: {replicas: 1, require: {host: n1}}}}";
    let service = fleet.run(service, "");
    fleet.wait_for_file("web");
    let yaml = r#"
        modules:
          queue: {base_image: "builtin:wait-queue", slots: [h0], sink_modules: [head]}
          head: {run: "true", parameters: {vtask_role: head, vtask_size: 1, require: {host: n1}}}
        "#;
    let app = fleet.run(yaml, "a b");
    fleet.wait_for_reason(app, "n1: needs 1 cpu, has 0 free of 1");
    fleet.on(service, "app cancel");
    fleet.finish(app, 0);
}

#[test]
fn what_a_tail_adds_while_its_app_is_cancelled_runs_once_after_a_retry() {
    let fleet = Fleet::new(&[]);
    let yaml = r#"
        modules:
          head: {parameters: {vtask_role: head, vtask_size: 1}, run: scalebox task add --sink-module tail $1}
          tail:
            parameters: {vtask_role: tail}
            run: trap 'scalebox task add --direct --sink-module after $1' EXIT; echo up > tail; ./await go
          after: {run: echo $1 >> after}
        "#;
    let app = fleet.run(yaml, "a");
    fleet.wait_for_file("tail");
    fleet.on(app, "app cancel");
    wait_until("the tail to end", || fleet.table(app, "status")[1] == "cancelled");
    // Were it cancelled too, a retry would run it ahead of its vtask's end.
    assert_eq!(fleet.table(app, "module"), ["head", "tail"]);
    fleet.release("go");
    fleet.on(app, "app resume");
    fleet.on(app, "task retry 2");
    fleet.finish(app, 0);
    assert_eq!(fleet.lines("after"), ["a"]);
}

#[test]
fn an_atomic_batch_mixes_no_vtasks_and_passes_on_only_shared_headers() {
    let sandbox = Sandbox::new();
    let yaml = r#"
        modules:
          head: {slots: [h0], run: 'echo $1 > $VTASK_DIR/own; scalebox task add $1', sink_modules: [batch], parameters: {vtask_role: head}}
          batch:
            slots: [h0]
            run: cut -d, -f2 $WORK_DIR/batch-tasks.txt | scalebox task add --sink-module tail
            parameters: {vtask_role: core, batch_atomic: yes, task_batch_size: 4, initial_task_status: INITIAL}
          tail: {slots: [h0], run: 'echo $1 $(cat $VTASK_DIR/own)', parameters: {vtask_role: tail}}
        "#;
    sandbox.app(yaml);
    sandbox.scalebox("run").stdin("a\nb\nc\n").ok();
    sandbox.wait_for_tasks(1, "initial", 3);
    sandbox.shell("scalebox app resume 1 && scalebox app wait 1").ok();
    assert_eq!(sorted_lines(&sandbox.scalebox("app output").ok()), ["a a", "b b", "c c"]);

    let yaml = "modules: {a: {slots: [h0], sink_modules: [b], parameters: {batch_atomic: yes, task_batch_size: 4}, \
                run: scalebox task add all}, b: }";
    let tasks = sandbox.run_app(yaml, "x,{\"_own\":\"1\",\"_all\":\"7\"}\ny,{\"_own\":\"2\",\"_all\":\"7\"}", 0);
    let headers = &task(&tasks, "b", "all")["headers"];
    assert!(headers["_all"] == "7" && headers["_own"].is_null(), "{headers}");
}
