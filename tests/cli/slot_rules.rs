//! Which hosts get a module's slots, and which slot gets a task.

use crate::support::*;
use serde_json::Value;

/// `module@host#seq` of each declared slot, sorted.
fn slots(sandbox: &Sandbox, app: u64) -> Vec<String> {
    let show = |slot: &Value| format!("{}@{}#{}", slot["module"], slot["host"], slot["seq"]).replace('"', "");
    let rows = sandbox.scalebox(format!("slot list --json --app-id {app}")).rows();
    let mut slots: Vec<_> = rows.iter().filter(|slot| slot["elastic"] == false).map(show).collect();
    slots.sort();
    slots
}

fn start_hosts(sandbox: &Sandbox, names: &[&str]) -> Vec<Process> {
    let mut processes = vec![sandbox.start_server("--listen 127.0.0.1:0")];
    for (number, name) in names.iter().enumerate() {
        processes.insert(0, sandbox.start_agent(name, &format!("--address 127.0.1.{}", number + 1)));
    }
    processes
}

#[test]
fn patterns_choose_hosts_now_and_later() {
    let sandbox = Sandbox::new();
    let _hosts = start_hosts(&sandbox, &["n0-1", "n01"]);
    sandbox.app(
        "
        parameters: {main_router: router, slot_group: {late: 2}}
        modules:
          router: {}
          plain: {slots: ['n0:2']}
          regex: {hosts: ['0[1x]']}
          head: {arguments: {slot_options: slot_on_head}}
          late: {slots: [nowhere]}
        ",
    );
    let ended = sandbox.scalebox("run").exits(0);
    assert_contains(&ended.stderr, "nowhere");
    let first = ["head@h0#0", "plain@n0-1#0", "plain@n0-1#1", "regex@n01#0", "router@h0#0"];
    assert_eq!(slots(&sandbox, ended.app_id()), first);
    let _late = sandbox.start_agent("m0x", "");
    let mut all = [&first[..], &["late@m0x#0", "late@m0x#1", "regex@m0x#0"]].concat();
    all.sort_unstable();
    assert_eq!(slots(&sandbox, ended.app_id()), all);
}

#[test]
fn host_bound_tasks_follow_their_target() {
    let sandbox = Sandbox::new();
    let _hosts = start_hosts(&sandbox, &["n1", "n2"]);
    let input = r#"name,{"to_host":"n1"}
full,{"to_host":"n2.local"}
address,{"to_ip":"127.0.1.2"}
both,{"to_host":"n1","to_ip":"127.0.1.2"}
any"#;
    let tasks = sandbox.run_app("modules: {a: {slots: ['n[12]'], parameters: {task_dist_mode: HOST-BOUND}}}", input, 0);
    assert_eq!(column(&tasks, "host")[..4], ["n1", "n2", "n2", "n1"]);
    assert_eq!(tasks[4]["status"], "succeeded");
}

#[test]
fn a_pod_keeps_its_host_directly_and_across_the_router() {
    let sandbox = Sandbox::new();
    let _hosts = start_hosts(&sandbox, &["n1", "n2"]);
    let yaml = r#"
        parameters: {main_router: router}
        modules:
          router:
            run: case $FROM_MODULE in b) scalebox task add --sink-module c "$1";; esac
          a: {<<: &pod {slots: ['n[12]'], parameters: {task_dist_mode: HOST-BOUND, pod_id: p}}, sink_modules: [b]}
          b: *pod
          c: *pod
        "#;
    let input: String = (0..8).map(|n| format!("a,n{0}-{n},{{\"to_host\":\"n{0}\"}}\n", n / 4 + 1)).collect();
    let mut tasks = sandbox.run_app(yaml, &input, 0);
    tasks.retain(|task| task["module"] != "router");
    assert_eq!(tasks.len(), 24);
    assert_eq!(column(&tasks, "host"), column(&tasks, "body").iter().map(|body| &body[..2]).collect::<Vec<_>>());
}

#[test]
fn slot_bound_tasks_follow_an_index_or_the_senders_router_index() {
    let sandbox = Sandbox::new();
    let yaml = r#"
        parameters: {main_router: router}
        modules:
          router: {run: 'echo "$1 $SLOT_SEQ" >>out', slots: ['h0:3'], parameters: {task_dist_mode: SLOT-BOUND}}
          a: {parameters: {router_index: 2}}
        "#;
    sandbox.run_app(yaml, "a,sent\nrouter,indexed,{\"to_slot_index\":\"1\"}\n", 0);
    let rows = sandbox.scalebox("slot list --json").rows();
    let slot = &rows.iter().find(|slot| slot["module"] == "router" && slot["seq"] == 2).unwrap()["id"];
    sandbox.scalebox(format!("task add --app-id 1 -H to_slot={slot} by-id")).ok();
    sandbox.scalebox("app wait --app-id 1").ok();
    assert_eq!(sorted_lines(&sandbox.read("out")), ["by-id 2", "indexed 1", "sent 2"]);
}

#[test]
fn a_group_slot_takes_the_tasks_of_its_prefix() {
    let sandbox = Sandbox::new();
    let yaml = r#"modules: {a: {run: 'echo "$HOST_NAME $SLOT_ROLE" >out', slots: ['h0:1:g0'], parameters: {task_dist_mode: HOST-BOUND}}}"#;
    sandbox.run_app(yaml, r#"x,{"to_host":"g0-17"}"#, 0);
    assert_eq!(sandbox.read("out"), "h0 group\n");
}

#[test]
fn broadcasts_make_one_task_per_host_or_slot() {
    let sandbox = Sandbox::new();
    let _hosts = start_hosts(&sandbox, &["n1", "n2"]);
    let yaml = r#"
        modules:
          hosts: {run: 'echo "$1 $HOST_NAME" >>out', slots: ['n[12]:2'], parameters: {task_dist_mode: HOST-BOUND}}
          slots: {run: 'echo "$1 $HOST_NAME $SLOT_SEQ" >>out', slots: ['n[12]:2'], parameters: {task_dist_mode: SLOT-BOUND}}
        "#;
    sandbox.run_app(yaml, "hosts,h,{\"host_broadcast\":\"yes\"}\nslots,s,{\"slot_broadcast\":\"yes\"}\n", 0);
    assert_eq!(sorted_lines(&sandbox.read("out")), ["h n1", "h n2", "s n1 0", "s n1 1", "s n2 0", "s n2 1"]);
}

#[test]
fn expressions_are_worked_out_for_each_slot() {
    let sandbox = Sandbox::new();
    sandbox.scalebox("global set version 007").ok();
    let yaml = r#"
        modules:
          a:
            run: echo "$V" >>out
            slots: ['h0:2']
            environments: ["V=((@seq*5+11)) ((n%2+128)) v(($v:version)) $((1+1))"]
        "#;
    sandbox.run_app(yaml, r#"x,{"slot_broadcast":"yes"}"#, 0);
    assert_eq!(sorted_lines(&sandbox.read("out")), ["11 128 v007 $((1+1))", "16 129 v007 $((1+1))"]);
}

#[test]
fn an_idle_slot_ends_after_its_timeout_and_comes_back_for_work() {
    let sandbox = Sandbox::new();
    sandbox.script("code/teardown.sh", "echo ended >>out");
    sandbox.run_app("modules: {a: {slots: [h0], arguments: {code_path: code, slot_timeout_minutes: 0.001}}}", "1", 0);
    sandbox.wait_for_file("out");
    sandbox.scalebox("task add --app-id 1 2").ok();
    sandbox.wait_for_tasks(1, "succeeded", 2);
}

#[test]
fn a_recoverable_slot_tries_its_setup_again() {
    let sandbox = Sandbox::new();
    sandbox.script("code/setup.sh", "test -e tried || { touch tried; exit 1; }");
    let tasks =
        sandbox.run_app("modules: {a: {slots: [h0], arguments: {code_path: code, slot_recoverable: yes}}}", "1", 0);
    assert_eq!(tasks[0]["attempts"], 1);
}

#[test]
fn among_hosts_that_share_an_address_to_ip_means_the_vtasks_own() {
    let sandbox = Sandbox::new();
    let _server = sandbox.start_server("--listen 127.0.0.1:0");
    let _agents = ["n1", "n2"].map(|name| sandbox.start_agent(name, "--address 127.0.1.1"));
    let yaml = r#"
        parameters: {main_router: router}
        modules:
          router: {run: 'test "$FROM_MODULE" = tail || scalebox task add --sink-module tail --to-ip "$FROM_IP" "$1"'}
          head: {slots: ['n[12]'], parameters: {task_dist_mode: HOST-BOUND, vtask_role: head}}
          tail: {slots: ['n[12]'], parameters: {task_dist_mode: HOST-BOUND, vtask_role: tail}}
        "#;
    let tasks = sandbox.run_app(yaml, "head,n1,{\"to_host\":\"n1\"}\nhead,n2,{\"to_host\":\"n2\"}\n", 0);
    assert_eq!(["n1", "n2"].map(|host| &task(&tasks, "tail", host)["host"]), ["n1", "n2"]);
}

#[test]
fn an_elastic_module_grows_to_the_hosts_cpus() {
    let sandbox = Sandbox::new();
    let _server = sandbox.start_server("--listen 127.0.0.1:0");
    let _agent = sandbox.start_agent("n1", "--cluster far --resource cpu=3");
    let yaml = r#"
        modules:
          a: {cluster: far, run: 'touch "slot$SLOT_SEQ"; until [ -e slot0 -a -e slot1 -a -e slot2 ]; do sleep 0.02; done'}
        "#;
    let tasks = sandbox.run_app(yaml, "1\n2\n3\n4\n5\n6\n", 0);
    assert_eq!(column(&tasks, "host"), ["n1"; 6]);
    assert!(!sandbox.path("slot3").exists());
}

#[test]
fn a_slot_starts_afresh_after_its_most_tasks() {
    let sandbox = Sandbox::new();
    sandbox.script("code/setup.sh", "printf '(' >>out");
    sandbox.script("code/run.sh", r#"printf "$1" >>out"#);
    sandbox.script("code/teardown.sh", "printf ')' >>out");
    sandbox.run_app("modules: {a: {slots: [h0], arguments: {code_path: code, slot_max_tasks: 2}}}", "1\n2\n3\n4\n5", 0);
    assert_eq!(sandbox.read("out"), "(12)(34)(5");
}
