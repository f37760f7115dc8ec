//! The `command` backend, with a batch system that runs each job here at once.

use crate::support::*;

pub const BACKEND: &str = "type: command, submit: [./submit, '{name}', '{walltime}', '{script}'], \
    alive: [sh, -c, 'kill -0 {id}'], cancel: [./cancel, '{id}']";

/// A server that listens, and a cluster `hpc` with this backend.
pub fn site(sandbox: &Sandbox, backend: &str) -> Process {
    let dir = sandbox.dir().display().to_string();
    let submit = format!(
        r#"cd {dir}; (echo "$*"; env; cat "$3"; stat -c %a "${{3%/*}}" "${{3%/*}}/token") >> submitted
        TMPDIR={dir}/tmp setsid sh "$3" > /dev/null 2>&1 &
        printf 'Welcome to the site\n%s\n' $!"#
    );
    sandbox.script("submit", &submit);
    sandbox.script("cancel", "kill -- -$1");
    let server = sandbox.start_server("--listen 127.0.0.1:0");
    declare(sandbox, backend).ok();
    server
}

pub fn declare(sandbox: &Sandbox, backend: &str) -> Call {
    sandbox.write("cluster.yaml", format!("clusters:\n  hpc:\n    backend: {{{backend}}}"));
    sandbox.scalebox("cluster create cluster.yaml")
}

#[test]
fn a_job_offers_its_node_keeps_the_token_private_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    let _server =
        site(&sandbox, &format!("{BACKEND}, node: {{cpu: 3, licence: 1}}, time_limit: 90m, idle_seconds: 0.5"));
    let run = "echo > started; until [ -e go ]; do sleep 0.05; done";
    sandbox.app(&format!("cluster: hpc\nmodules: {{m: {{run: '{run}', parameters: {{slot_req.licence: 1}}}}}}"));
    let app = sandbox.scalebox("run a").app_id();
    sandbox.wait_for_file("started");
    let resources = sandbox.scalebox("host show n1 --json").json()["resources"].take();
    assert_eq!([&resources["cpu"], &resources["licence"]], [3, 1]);
    let environment = std::fs::read_to_string(format!("/proc/{}/environ", sandbox.agent_pid("n1"))).unwrap();
    let token = environment.split('\0').find_map(|variable| variable.strip_prefix("SCALEBOX_JOIN=")).unwrap();
    let submitted = sandbox.read("submitted");
    assert!(submitted.contains(" 01:30:00 ") && submitted.ends_with("700\n600\n") && !submitted.contains(token));
    sandbox.shell("grep -rF \"$0\" $SCALEBOX_HOME/data").arg(token).exits(1);
    sandbox.write("go", "");
    sandbox.scalebox(format!("app wait {app}")).ok();
    wait_until("the job to go", || sandbox.scalebox("cluster show hpc --json").json()["jobs"] == serde_json::json!([]));
    assert_eq!(sandbox.shell("find tmp $SCALEBOX_HOME/data/.scalebox-jobs -mindepth 1").ok(), "");
    assert!(sandbox.scalebox("cluster show hpc --json").json()["problem"].is_null());
}

#[test]
fn an_unknown_placeholder_is_reported_at_its_line() {
    let sandbox = Sandbox::new();
    let said = declare(&sandbox, &BACKEND.replace("{walltime}", "{wall_time}")).fails(1);
    for part in ["unknown placeholder `{wall_time}` in submit", "{walltime}", "cluster.yaml:3"] {
        assert_contains(&said, part);
    }
    sandbox.scalebox("cluster show hpc").fails(2);
}

#[test]
fn a_submit_that_prints_no_id_is_reported_with_its_output_and_the_next_one_waits() {
    let sandbox = Sandbox::new();
    let _server = site(&sandbox, &format!("{BACKEND}, max_nodes: 4"));
    sandbox.script("submit", &format!("echo >> {}; echo 'Your job has been queued'", sandbox.path("calls").display()));
    sandbox.app("cluster: hpc\nmodules: {m: {run: 'true'}}");
    sandbox.scalebox("run").stdin("a\nb\nc\n").ok();
    let calls = wait_for("the reason", || {
        let (calls, reason) = (sandbox.read("calls").len(), sandbox.scalebox("explain").ok());
        let pause = reason.split_once("gave no job id: Your job has been queued; a node is asked for again in ")?.1;
        Some((calls, pause.split(' ').next()?.parse::<u32>().ok()?)).filter(|(_, seconds)| *seconds > 5)
    });
    // The pause is over 5 s only after the second call.
    assert!(calls.0 <= 2, "{calls:?}");
    assert_eq!(sandbox.shell("ls -A $SCALEBOX_HOME/data/.scalebox-jobs").ok(), "");
}

#[test]
fn a_job_that_has_taken_its_token_runs_though_no_agent_has_joined() {
    let sandbox = Sandbox::new();
    let _server = site(&sandbox, BACKEND);
    sandbox.script("submit", "rm ${3%/*}/token; setsid sleep 600 > /dev/null 2>&1 & echo $!");
    let job = sandbox.scalebox("cluster allocate --json").json()["id"].as_str().unwrap().parse().unwrap();
    wait_until("it to run", || sandbox.scalebox("cluster show hpc --json").json()["jobs"][0]["state"] == "running");
    sandbox.scalebox("cluster release").ok();
    wait_until("it to be cancelled", || !is_alive(job));
}

#[test]
fn the_gone_text_counts_on_standard_output_beside_a_warning() {
    let sandbox = Sandbox::new();
    let backend = BACKEND.replace("kill -0 {id}", "echo Unknown job {id}; echo old client >&2; exit 1");
    let _server = site(&sandbox, &format!("{backend}, gone_text: Unknown job"));
    sandbox.script("submit", "echo 4711");
    sandbox.script("cancel", "exit 0");
    assert_contains(&sandbox.scalebox("cluster allocate").fails(1), "job 4711 (n1) has left the queue");
}
