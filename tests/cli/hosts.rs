//! Agents that join, reconnect, leave and are replaced, and cluster files.

use crate::support::*;

#[test]
fn an_agent_joins_with_a_token_file_and_says_what_it_is() {
    let fleet = Fleet::new(&[]);
    let token = fleet.scalebox("server join-token").ok();
    assert_eq!(token.lines().count(), 1);
    fleet.write("token", format!("\u{feff}{}\r\n", token.trim()));
    let options = "--name n1 --cluster far --address 127.0.0.7 --label arch=arm --resource cpu=5 --join-file token";
    let _agent = fleet.scalebox(format!("agent {options}")).env("SCALEBOX_HOME", fleet.agent_home("n1")).spawn();
    fleet.agent_pid("n1");
    let host = fleet.scalebox("host show n1.far --json").rows();
    assert_eq!(table(&host, "cluster address labels"), [r#"far 127.0.0.7 {"arch":"arm"}"#]);

    let run = "echo $CLUSTER $HOST_NAME $LOCAL_IP > facts; echo $WORK_DIR $LOCAL_TMPDIR > scratch";
    fleet.finish(fleet.run(&format!("{{cluster: far, modules: {{work: {{run: '{run}'}}}}}}"), "a"), 0);
    assert_eq!(fleet.lines("facts"), ["far n1 127.0.0.7"]);
    for directory in fleet.read("scratch").split_whitespace() {
        assert!(directory.starts_with(fleet.agent_home("n1").to_str().unwrap()), "{directory}");
    }
}

#[test]
fn while_the_server_is_away_results_are_kept_and_calls_wait() {
    let mut fleet = Fleet::new(&["n1"]);
    let app = fleet.run(
        r#"
        modules:
          work:
            slots: ["n1:2"]
            run: |
              echo $1 >> starts; ./await go; echo $1 >> ends
              [ $1 = quiet ] || scalebox semaphore increment count > answer
        "#,
        "quiet calling",
    );
    fleet.on(app, "semaphore create count 0");
    fleet.wait_for_lines("starts", 2);
    fleet.server.kill();
    fleet.release("go");
    fleet.wait_for_lines("ends", 2);
    fleet.restart_server();
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "attempts"), ["1", "1"]);
    assert_eq!(fleet.lines("answer"), ["1"]);
}

#[test]
fn host_timeouts_begin_afresh_when_a_server_starts() {
    let mut fleet = Fleet::with_server_options("--host-timeout 3", &["n1"]);
    let app =
        fleet.run("modules: {work: {slots: [n1], run: 'echo > started; sleep 3.5; echo > late; ./await go'}}", "a");
    fleet.wait_for_file("started");
    fleet.server.kill();
    fleet.wait_for_file("late");
    fleet.restart_server();
    fleet.wait_for_host("n1", "up");
    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "attempts"), ["1"]);
}

#[test]
fn a_drained_host_finishes_its_task_and_gives_back_the_rest() {
    let mut fleet = Fleet::new(&["n1"]);
    let app = fleet
        .run("modules: {work: {slots: ['n[12]'], run: '[ $1 != 10 ] || { echo > held; ./await go; }'}}", &numbers(30));
    fleet.wait_for_file("held");
    fleet.scalebox("host drain n1").ok();
    fleet.join("n2", "");
    fleet.wait_for_tasks(app, "succeeded", 29);
    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "host attempts"), [vec!["n1 1"; 10], vec!["n2 1"; 20]].concat());
}

#[test]
fn a_new_machine_takes_over_a_lost_hosts_bound_tasks() {
    let mut fleet = Fleet::new(&["n1"]);
    let yaml =
        "modules: {work: {slots: [n1], run: 'echo > held; ./await go', parameters: {task_dist_mode: HOST-BOUND}}}";
    let app = fleet.run(yaml, r#"a,{"to_host":"n1"} b,{"to_host":"n1"}"#);
    fleet.wait_for_file("held");
    fleet.lose("n1");
    fleet.wait_for_reason(app, "host n1 is lost");
    fleet.release("go");
    let _new_machine = fleet.agent("n1", "").env("SCALEBOX_HOME", fleet.agent_home("new")).spawn();
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "host attempts"), ["n1 2", "n1 1"]);
}

#[test]
fn a_host_can_be_set_and_deleted() {
    let mut fleet = Fleet::new(&["n1", "n2"]);
    fleet.scalebox("host set n1 colour=red").ok();
    assert_eq!(fleet.scalebox("host show n1 --json").json()["parameters"]["colour"], "red");
    let app = fleet.run("modules: {work: {slots: ['n[12]'], run: 'echo >> held; ./await go'}}", "a b");
    fleet.wait_for_lines("held", 2);
    fleet.agent_of("n1").kill();
    fleet.wait_for_host("n1", "away");
    fleet.scalebox("host delete n1").ok();
    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(column(&fleet.scalebox("host list --json").rows(), "name"), ["h0", "n2"]);
    fleet.scalebox("host drain n1").fails(2);

    assert_contains(&fleet.scalebox("host delete n2").fails(1), "drain");
    fleet.shell("scalebox host drain n2 && scalebox host delete n2").ok();
    assert_contains(&fleet.agent_of("n2").wait().stderr, "deleted");
}

#[test]
fn a_cluster_file_declares_hosts_a_head_and_a_data_root() {
    let mut fleet = Fleet::new(&[]);
    let data = fleet.path("data");
    let file = format!(
        "clusters:
          far:
            parameters: {{data_root: {data:?}, uname: someone, port: 22}}
            hosts:
              boss: {{ip_addr: 127.0.0.5, role: head}}
              n1: {{ip_addr: 127.0.0.6, label: first, parameters: {{total.cpu: 3}}}}
          near:
            hosts: {{n2: {{ip_addr: 127.0.0.7}}}}"
    );
    fleet.write("cluster.yaml", file);
    fleet.shell("scalebox cluster create cluster.yaml && scalebox app create cluster.yaml").ok();
    assert_eq!(table(&fleet.scalebox("cluster list --json").rows(), "name head"), ["far boss", "local h0", "near h0"]);
    let app = fleet.run(
        r#"
        cluster: far
        modules:
          first:
            arguments: {slot_on_head: yes}
            run: echo $HOST_NAME $CLUSTER_DATA_ROOT >> ran; scalebox task add --sink-module second --to-ip 127.0.0.6 $1
          second:
            slots: [n1]
            parameters: {task_dist_mode: HOST-BOUND}
            run: echo $HOST_NAME $LOCAL_IP >> ran; scalebox task add --sink-module third $1
          third: {cluster: near, arguments: {slot_on_head: yes}, run: echo $HOST_NAME >> ran}
        "#,
        "a",
    );
    fleet.wait_for_reason(app, "host boss is declared");
    fleet.join("boss", "--cluster far");
    fleet.join("n1", "--cluster far");
    fleet.finish(app, 0);
    assert_eq!(fleet.lines("ran"), [&format!("boss {}", data.display()), "n1 127.0.0.6", "h0"]);
}

#[test]
fn explain_names_a_silent_host_that_holds_running_tasks() {
    let mut fleet = Fleet::with_server_options("--host-timeout 600", &["n1"]);
    let app = fleet.run("modules: {work: {slots: [n1], run: 'touch on; ./await go'}}", "one");
    wait_until("the task", || fleet.path("on").exists());
    fleet.agent_of("n1").kill();
    fleet.wait_for_reason(app, "1 task: host n1 is away");
}

#[test]
fn a_command_runs_on_the_host_that_is_named() {
    let fleet = Fleet::new(&["n1"]);
    let run = fleet.shell("seq 6 | scalebox run --wait --to-host n1 -- sh -c 'echo $HOST_NAME'");
    assert_eq!(run.ok(), "n1\n".repeat(6));
    fleet.app("modules: {work: {run: 'echo $HOST_NAME'}}");
    fleet.shell("seq 3 | scalebox run --to-host n1 && seq 4 6 | scalebox task add --app-id 2 --to-host n1").ok();
    assert_eq!(fleet.scalebox("app output --follow 2").ok(), "n1\n".repeat(6));
}

#[test]
fn a_server_that_was_held_up_loses_no_host() {
    let mut fleet = Fleet::with_server_options("--host-timeout 3", &["n1"]);
    let app = fleet.run("modules: {work: {slots: [n1], run: 'echo > started; ./await go'}}", "a");
    fleet.wait_for_file("started");
    fleet.server.signal(Signal::STOP);
    let agent = fleet.agent_of("n1");
    wait_until("the agent to give up", || agent.stderr().contains("lost the server"));
    fleet.server.signal(Signal::CONT);
    fleet.wait_for_host("n1", "up");
    fleet.release("go");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "attempts"), ["1"]);
}

#[test]
fn run_changes_no_value_of_a_cluster_under_another_app() {
    let fleet = Fleet::new(&[]);
    let file = |root: &str, cpu: u32| {
        let (root, host) = (fleet.path(root), format!("{{parameters: {{total.cpu: {cpu}}}}}"));
        format!("clusters: {{local: {{parameters: {{data_root: {root:?}}}, hosts: {{h0: {host}}}}}}}\n")
    };
    let app = |root, cpu| file(root, cpu) + "modules: {work: {slots: [h0], run: ./await go}}";
    let first = fleet.run(&app("a", 4), "1");
    assert!(!fleet.scalebox("run").exits(0).stderr.contains("changed"));

    let other_cluster = app("a", 8).replace("local", "lab");
    for (yaml, value) in [
        (app("b", 4), "data_root of cluster local"),
        (app("a", 8), "total.cpu of host h0 from `4` to `8`"),
        (other_cluster, "total.cpu of host h0"),
    ] {
        fleet.app(&yaml);
        let refusal = fleet.scalebox("run").fails(1);
        [value, &format!("app {first}"), "cluster create"].iter().for_each(|part| assert_contains(&refusal, part));
    }
    assert_eq!(table(&fleet.scalebox("cluster list --json").rows(), "data_root"), [fleet.path("a").to_str().unwrap()]);
    assert_eq!(fleet.scalebox("app list --json").rows().len(), 2);

    fleet.app(&file("a", 6));
    assert_contains(&fleet.scalebox("run").exits(0).stderr, "changed total.cpu of host h0 from `4` to `6`");
    fleet.release("go");
    fleet.finish(first, 0);
    fleet.app(&app("b", 6));
    assert_contains(&fleet.scalebox("run").exits(0).stderr, "changed data_root of cluster local");
}
