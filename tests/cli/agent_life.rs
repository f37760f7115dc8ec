//! An agent's own start and end, and what it does while its server is away.

use crate::support::*;

#[test]
fn a_second_agent_in_one_home_is_refused() {
    let sandbox = Sandbox::new();
    let _server = sandbox.start_server("--listen 127.0.0.1:0");
    let _first = sandbox.start_agent("n1", "");
    let second = sandbox.agent("n2", "").env("SCALEBOX_HOME", sandbox.agent_home("n1"));
    assert_contains(&second.fails(1), "another agent is running");
}

#[test]
fn term_interrupts_tasks_runs_teardown_and_frees_the_work_at_once() {
    let sandbox = Sandbox::new();
    let _server = sandbox.start_server("--listen 127.0.0.1:0 --host-timeout 600");
    let mut first = sandbox.start_agent("n1", "");
    sandbox.script("code/run.sh", "echo > on-$HOST_NAME; [ $HOST_NAME = n2 ] || sleep 600");
    sandbox.script("code/teardown.sh", "echo > down-$HOST_NAME");
    sandbox.app("modules: {work: {slots: ['^n'], arguments: {code_path: ./code}}}");
    let app = sandbox.scalebox("run").stdin("a\n").app_id();
    sandbox.wait_for_file("on-n1");
    let _second = sandbox.start_agent("n2", "");
    first.signal(Signal::TERM);
    assert_eq!(first.wait().code, 0);
    assert!(sandbox.path("down-n1").exists());
    sandbox.wait_for_tasks(app, "succeeded", 1);
}

#[test]
fn results_and_calls_wait_for_a_server_that_was_killed() {
    let sandbox = Sandbox::new();
    let mut server = sandbox.start_server("");
    let script = r#"echo > started-$1; until [ -e go ]; do sleep 0.01; done; echo $1 >> runs
        if [ $1 = long ]; then seq 300000; else scalebox global set called yes; fi"#;
    let app = sandbox.scalebox("run --slots 2 -- bash -c").arg(script).arg("bash").stdin("long\ncall\n").app_id();
    ["started-long", "started-call"].into_iter().for_each(|file| drop(sandbox.wait_for_file(file)));
    server.kill();
    sandbox.write("go", "");
    wait_until("both to go on", || sandbox.read("runs").lines().count() == 2);
    let _server = sandbox.start_server("");
    sandbox.wait_for_tasks(app, "succeeded", 2);
    assert_eq!(sorted_lines(&sandbox.read("runs")), ["call", "long"]);
    assert_eq!(sandbox.scalebox(format!("app output --app-id {app}")).ok().lines().count(), 300_000);
    assert_eq!(sandbox.scalebox("global get called").ok(), "yes\n");
}

#[test]
fn the_head_agent_leaves_when_its_home_is_removed() {
    let sandbox = Sandbox::new();
    let mut server = sandbox.start_server("");
    let agent = sandbox.agent_pid("h0");
    sandbox.scalebox("run -- bash -c 'echo $$ > pid; sleep 600'").stdin("a\n").ok();
    let task = sandbox.wait_for_file("pid").parse().unwrap();
    server.kill();
    std::fs::remove_dir_all(sandbox.home()).unwrap();
    wait_until("the agent and its task to end", || !is_alive(agent) && !is_alive(task));
}
