//! Agents with a time limit, and what the server does when Slurm misbehaves.

use crate::support::*;

const CLUSTER: &str = "clusters: {hpc: {backend: {type: slurm, max_nodes: 5}, hosts: {login: {ip_addr: 127.0.0.1}}}}";

#[test]
fn a_host_takes_only_tasks_that_end_within_its_time() {
    let mut fleet = Fleet::new(&[]);
    fleet.join("n1", "--cluster short --time-limit 100");
    let app = |seconds: u32| {
        format!("cluster: short\nmodules: {{m: {{run: 'true', arguments: {{task_max_seconds: {seconds}}}}}}}")
    };
    let long = fleet.run(&app(300), "a");
    fleet.finish(fleet.run(&app(2), "a"), 0);
    fleet.wait_for_reason(long, "s left, and task_max_seconds is 300");
    assert_eq!(fleet.table(long, "status"), ["ready"]);
}

#[test]
fn an_agent_leaves_at_its_time_limit_and_its_task_runs_elsewhere() {
    let mut fleet = Fleet::new(&[]);
    let app = fleet.run("cluster: short\nmodules: {m: {run: './await go'}}", "a");
    let mut agent = fleet.agent("n1", "--cluster short --time-limit 3").spawn();
    assert_eq!(agent.wait().code, 0);
    fleet.release("go");
    fleet.join("n2", "--cluster short");
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "host"), ["n2"]);
}

#[test]
fn a_server_that_does_not_listen_says_what_to_do() {
    let sandbox = Sandbox::new();
    sandbox.app(&format!("{CLUSTER}\ncluster: hpc\nmodules: {{m: {{run: 'true'}}}}"));
    sandbox.scalebox("run").stdin("a\n").ok();
    for said in ["cluster up", "cluster allocate"].map(|command| sandbox.scalebox(command).fails(1)) {
        assert_contains(&said, "server start --listen");
    }
    assert_contains(&sandbox.scalebox("explain").ok(), "server start --listen");
}

/// Stand-ins for Slurm's commands, whose queue is the file `queue`.
fn with_stand_ins(sandbox: &Sandbox, sbatch: &str) -> Process {
    sandbox.script("bin/sbatch", &format!("echo >> submitted; {sbatch}"));
    sandbox.script("bin/squeue", "cat queue");
    sandbox.script("bin/scancel", "echo \"$*\" >> cancelled; : > queue");
    sandbox.script("bin/sinfo", "echo 'main*|8|16000|(null)'");
    sandbox.write("queue", "");
    let server = sandbox.shell("PATH=$PWD/bin:$PATH exec scalebox server start --listen 127.0.0.1:0").spawn();
    wait_until("the server to start", || sandbox.has_server());
    sandbox.app(&format!("{CLUSTER}\ncluster: hpc\nmodules: {{m: {{run: 'true'}}}}"));
    sandbox.scalebox("run").stdin("a\n").ok();
    server
}

#[test]
fn a_forgotten_job_is_reported_and_the_next_one_waits() {
    let sandbox = Sandbox::new();
    let _server = with_stand_ins(&sandbox, "echo '7;site'");
    let reason = "job 7 (n1) has left the queue before its agent joined; a node is asked for again in";
    wait_until("the reason", || sandbox.scalebox("explain").ok().contains(reason));
    assert_contains(&sandbox.scalebox("event list --json").ok(), "job 7 (n1) has left the queue");
}

#[test]
fn a_job_whose_sbatch_failed_after_submitting_it_is_cancelled() {
    let sandbox = Sandbox::new();
    let _server = with_stand_ins(&sandbox, "echo '8|PENDING|1:00:00|Priority' > queue; echo 'timed out' >&2; exit 1");
    assert_contains(&sandbox.wait_for_file("cancelled"), "--quiet 8");
    assert_contains(&sandbox.scalebox("explain").ok(), "timed out");
}

#[test]
fn a_script_that_exits_143_has_failed_unless_its_job_is_ending() {
    let mut fleet = Fleet::new(&[]);
    fleet.join("n1", "--cluster short --time-limit 600");
    let app = fleet.run("cluster: short\nmodules: {m: {run: 'exit 143'}}", "a");
    fleet.finish(app, 1);
    assert_eq!(fleet.table(app, "cause code attempts"), ["exit 143 1"]);

    let run = "[ $TASK_ATTEMPT = 2 ] || { echo $$ $PPID > pids; exec sleep 600; }";
    let app = fleet.run(&format!("cluster: short\nmodules: {{m: {{run: '{run}'}}}}"), "a");
    let pids: Vec<u32> = fleet.wait_for_file("pids").split(' ').map(|pid| pid.parse().unwrap()).collect();
    send_signal(pids[0], Signal::TERM);
    wait_until("the runner to collect the script", || !std::fs::exists(format!("/proc/{}", pids[0])).unwrap());
    send_signal(pids[1], Signal::TERM);
    fleet.finish(app, 0);
    assert_eq!(fleet.table(app, "attempts"), ["2"]);
}

#[test]
fn a_job_is_cancelled_by_its_name_on_its_own_cluster_and_a_revoked_record_holds_no_node() {
    let sandbox = Sandbox::new();
    let _server = with_stand_ins(&sandbox, "echo '7|PENDING|1:00:00|Priority' > queue; echo '7;east'");
    sandbox.script("bin/squeue", "[[ $* = *--federation* ]] && echo '7|REVOKED|0:00|None' && cat queue");
    wait_until("the job to be listed", || sandbox.scalebox("explain").ok().contains("is pending (Priority)"));
    sandbox.scalebox("app cancel --app-id 1").ok();
    sandbox.scalebox("cluster release hpc").ok();
    let cancelled = sandbox.wait_for_file("cancelled");
    assert!(
        cancelled.starts_with("--name=scalebox-hpc-") && cancelled.ends_with("--clusters=east --quiet 7"),
        "{cancelled}"
    );
}

#[test]
fn a_job_offers_the_memory_of_its_gpus() {
    let sandbox = Sandbox::new();
    let granted = "SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=1 SLURM_MEM_PER_GPU=1024 SLURM_JOB_GPUS=2,3 TMPDIR=$PWD";
    let sbatch = format!("cat > job; {granted} sh job > log 2>&1 & echo '7|RUNNING|1:00:00|None' > queue; echo 7");
    let _server = with_stand_ins(&sandbox, &sbatch);
    sandbox.agent_pid("n1");
    assert_eq!(sandbox.scalebox("host show n1 --json").json()["resources"]["mem_gb"], 2);
}
