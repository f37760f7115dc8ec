//! Nodes from a real Slurm: a controller and two node daemons of the test's own, on loopback.

use crate::support::*;
use serde_json::Value;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

/// The server is stopped first, while Slurm can still hear it.
struct Site {
    server: Process,
    _daemons: Vec<Process>,
    sandbox: Sandbox,
}

impl std::ops::Deref for Site {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

fn slurm(sandbox: &Sandbox, line: &str) -> Call {
    sandbox.shell(&format!("PATH=$PATH:/usr/sbin; exec {line}")).env("SLURM_CONF", sandbox.path("slurm.conf"))
}

fn configuration(dir: &str) -> String {
    let listeners = [(); 4].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [controller, first, second, absent] = listeners.map(|listener| listener.local_addr().unwrap().port());
    let machine = rustix::system::uname().nodename().to_string_lossy().split('.').next().unwrap().to_owned();
    format!(
        "ClusterName=test
        SlurmctldHost={machine}(127.0.0.1)
        SlurmctldPort={controller}
        SlurmUser=root
        AuthInfo=socket={dir}/munge.socket
        StateSaveLocation={dir}/state
        SlurmdSpoolDir={dir}/spool-%n
        SlurmctldPidFile={dir}/controller.pid
        SlurmdPidFile={dir}/%n.pid
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        MpiDefault=none
        MailProg=/bin/true
        SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0,sched_interval=1
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU_Memory
        NodeName=DEFAULT RealMemory=2048
        NodeName=a NodeHostname={machine} NodeAddr=127.0.0.1 Port={first} CPUs=2
        NodeName=b NodeHostname={machine} NodeAddr=127.0.0.1 Port={second} CPUs=2
        NodeName=c NodeHostname={machine} NodeAddr=127.0.0.1 Port={absent} CPUs=64 State=DOWN
        PartitionName=main Nodes=a,b Default=YES MaxTime=60 State=UP
        PartitionName=big Nodes=c Hidden=YES State=UP\n"
    )
}

impl Site {
    fn new() -> Self {
        Self::with_variables("")
    }

    /// The server gets these `NAME=VALUE` words.
    fn with_variables(variables: &str) -> Self {
        let sandbox = Sandbox::new();
        let dir = sandbox.dir().display().to_string();
        sandbox.write("slurm.conf", configuration(&dir));
        let key = sandbox.write("munge.key", scalebox_protocol::random_secret().repeat(2));
        std::fs::set_permissions(key, std::fs::Permissions::from_mode(0o600)).unwrap();
        sandbox.shell("mkdir state spool-a spool-b tmp").ok();
        let files = ["key-file=munge.key", "socket=munge.socket", "pid-file=munge.pid", "seed-file=munge.seed"];
        let files = files.map(|option| format!("--{}", option.replace('=', &format!("={dir}/")))).join(" ");
        let mut daemons = vec![slurm(&sandbox, &format!("munged --foreground --force {files}")).spawn()];
        wait_until("munge to start", || sandbox.path("munge.socket").exists());
        for line in ["slurmctld -D", "slurmd -D -N a", "slurmd -D -N b"] {
            daemons.insert(0, slurm(&sandbox, line).spawn());
        }
        wait_until("two idle nodes", || {
            daemons.iter_mut().for_each(|daemon| assert!(daemon.is_running(), "{}", daemon.stderr()));
            slurm(&sandbox, "sinfo --partition=main --noheader --format=%t:%D").run().stdout == "idle:2\n"
        });
        Self { server: Self::serve(&sandbox, "127.0.0.1:0", variables), _daemons: daemons, sandbox }
    }

    fn serve(sandbox: &Sandbox, address: &str, variables: &str) -> Process {
        let start =
            slurm(sandbox, &format!("env {variables} scalebox server start --listen {address} --host-timeout 10"));
        let server = start.env("TMPDIR", sandbox.path("tmp")).spawn();
        wait_until("the server to start", || sandbox.has_server());
        server
    }

    fn declare(&self, backend: &str) {
        self.write("cluster.yaml", format!("clusters: {{hpc: {{backend: {{type: slurm, {backend}}}}}}}"));
        self.scalebox("cluster create cluster.yaml").ok();
    }

    fn run(&self, modules: &str, tasks: usize) -> u64 {
        self.app(&format!("cluster: hpc\nmodules: {{{modules}}}"));
        self.scalebox("run").stdin(numbers(tasks).replace(' ', "\n")).app_id()
    }

    fn finish(&self, app: u64) {
        let ended = self.scalebox(format!("app wait --timeout 85 --app-id {app}")).run();
        assert_eq!(ended.code, 0, "{}{}{}", ended.stderr, self.explain(), self.events());
    }

    fn explain(&self) -> String {
        self.scalebox("explain").ok()
    }

    fn events(&self) -> String {
        self.scalebox("event list --json").ok()
    }

    fn queue(&self) -> Vec<String> {
        slurm(self, "squeue --noheader --format=%i").ok().lines().map(String::from).collect()
    }

    fn jobs_ever(&self) -> usize {
        slurm(self, "squeue --noheader --states=all").ok().lines().count()
    }

    fn joined(&self, count: usize) -> Vec<Value> {
        wait_for("jobs to join", || {
            let jobs = self.scalebox("cluster show hpc --json").json()["jobs"].as_array().unwrap().clone();
            Some(jobs).filter(|jobs| jobs.iter().filter(|job| job["state"] == "joined").count() == count)
        })
    }
}

#[test]
fn an_app_outlives_allocations_that_time_out_or_are_cancelled() {
    let site = Site::new();
    site.declare("time_limit: 12s, max_nodes: 1, idle_seconds: 1");
    let run = "echo $1 >> started; until [ -e go ]; do sleep 0.1; done; sleep 2; echo $1 >> done";
    let app = site.run(&format!("work: {{run: '{run}', arguments: {{max_per_host: 1}}}}"), 7);
    site.wait_for_file("started");
    slurm(&site, &format!("scancel {}", site.queue()[0])).ok();
    wait_until("the loss to be reported", || {
        site.events().contains("has left the queue before its time, as CANCELLED")
    });
    site.write("go", "");
    site.finish(app);
    let done = site.read("done");
    assert!((1..=7).all(|task| done.contains(&format!("{task}\n"))), "{done}");
    assert!(site.jobs_ever() >= 3);
    wait_until("the queue to be empty", || site.queue().is_empty());
    assert_eq!(site.shell("ls tmp").ok(), "");
}

#[test]
fn a_chain_asks_for_one_node_and_a_request_that_none_could_meet_for_none() {
    let site = Site::new();
    site.declare("time_limit: 5, max_nodes: 2, idle_seconds: 3");
    for (setting, reason) in [
        ("slot_req: {cpu: 64}", "a slot needs cpu=64, and nodes have cpu=2"),
        ("slot_req: {gpu: 1}", "gpu=1, and nodes have cpu=2 gpu=0"),
        ("require: {zone: north}", "no node has the label zone"),
        ("task_max_seconds: 600", "task_max_seconds is 600"),
    ] {
        site.run(&format!("big: {{run: 'true', arguments: {{{setting}}}}}"), 3);
        wait_until(reason, || site.explain().contains(reason));
    }
    let step = |n| format!("s{n}: {{run: 'sleep 0.2; scalebox task add --sink-module s{} $1'}}, ", n + 1);
    site.finish(site.run(&((0..9).map(step).collect::<String>() + "s9: {run: 'echo $1 > end'}"), 1));
    assert_eq!((site.read("end").as_str(), site.jobs_ever()), ("1\n", 1));
    wait_until("the idle node to be let go", || site.queue().is_empty());
}

#[test]
fn jobs_survive_a_crash_of_the_server_and_end_when_it_stops() {
    let mut site = Site::new();
    site.declare("time_limit: 5, max_nodes: 3");
    site.run("work: {run: 'sleep 600', arguments: {max_per_host: 1}}", 9);
    site.joined(2);
    wait_until("a third job to be pending", || site.explain().contains("(n3) is pending"));
    let (address, queue) = (site.server_address(), site.queue());
    site.server.kill();
    site.server = Site::serve(&site, &address, "");
    site.scalebox("cluster release hpc n1").ok();
    assert_eq!(site.queue().iter().filter(|job| queue.contains(job)).count(), 2);
    site.scalebox("server stop").ok();
    assert_eq!(site.queue(), [""; 0]);
}

#[test]
fn a_job_holds_the_users_text_as_text_and_no_secret() {
    let site = Site::new();
    let text = "a b $(touch x) `touch y` 'q' {中,文}";
    let root = site.path(format!("{text} %j"));
    let backend = serde_json::json!({"type": "slurm", "sbatch_args": [format!("--comment={text}"), "--export=NONE"]});
    let cluster = serde_json::json!({"clusters": {"hpc": {"backend": backend, "parameters": {"data_root": root}}}});
    site.write("cluster.yaml", cluster.to_string());
    site.scalebox("cluster create cluster.yaml").ok();
    assert_contains(&site.scalebox("cluster allocate --nodes 2").fails(1), "max_nodes");
    let job = site.scalebox("cluster allocate --json").json()["id"].as_str().unwrap().to_owned();
    site.joined(1);
    assert_eq!(slurm(&site, "squeue --noheader --format=%k").ok().trim_end(), text);
    let environment = std::fs::read_to_string(format!("/proc/{}/environ", site.agent_pid("n1"))).unwrap();
    let token = environment.split('\0').find_map(|variable| variable.strip_prefix("SCALEBOX_JOIN=")).unwrap();
    let secret = token.parse::<scalebox_protocol::JoinToken>().unwrap().secret;
    let script = slurm(&site, &format!("scontrol write batch_script {job} -")).ok();
    assert_contains(&script, "--time-limit");
    for shown in [script, site.shell("ps -eww -o args").ok(), site.events(), site.server.stderr()] {
        assert!(!shown.contains(&secret) && !shown.contains(token));
    }
    site.scalebox("cluster release").ok();
    assert!(site.queue().is_empty());
    assert_eq!(site.shell("find . -name x -o -name y").ok(), "");
}

#[test]
fn a_wrong_partition_and_a_job_that_cannot_start_are_reported() {
    let site = Site::new();
    site.declare("partition: nowhere");
    assert_contains(&site.scalebox("cluster allocate").fails(1), "invalid partition specified: nowhere");
    let app = site.run("work: {run: 'true'}", 50);
    let pause = || site.explain().split_once("again in ")?.1.split(' ').next()?.parse::<u32>().ok();
    wait_until("a second failure to lengthen the pause", || pause() > Some(5));
    assert_contains(&site.explain(), "invalid partition");
    assert_eq!(site.events().matches("invalid partition specified").count(), 1);

    site.declare("time_limit: 2h");
    wait_until("the reason", || site.events().contains("(PartitionTimeLimit), and will not start by itself"));
    site.declare("time_limit: 5");
    site.finish(app);
}

#[test]
fn an_agent_offers_what_its_job_was_granted_whatever_the_servers_variables_say() {
    let site = Site::with_variables(
        "SBATCH_ARRAY_INX=1-2 SBATCH_WAIT=1 SQUEUE_PARTITION=big SLURM_MEM_PER_NODE=7 CUDA_VISIBLE_DEVICES=3 PGPASSWORD=p",
    );
    site.declare("sbatch_args: -c 1 --mem-per-cpu 512");
    site.scalebox("cluster allocate").ok();
    site.joined(1);
    let host = site.scalebox("host show n1 --json").json();
    assert_eq!(host["resources"], serde_json::json!({"cpu": 1, "mem_gb": 0.5}), "{host}");
    let environment = std::fs::read_to_string(format!("/proc/{}/environ", site.agent_pid("n1"))).unwrap();
    assert!(!environment.contains("PGPASSWORD") && !environment.contains("VISIBLE_DEVICES"));
    assert_eq!(site.jobs_ever(), 1);
}

#[test]
fn nodes_are_sized_in_the_partition_that_sbatch_will_use() {
    for (variables, backend) in [("SBATCH_PARTITION=big", ""), ("", "partition: main, sbatch_args: [-p, big]")] {
        let site = Site::with_variables(variables);
        site.declare(backend);
        site.run("big: {run: 'true', arguments: {slot_req: {cpu: 65}}}", 1);
        wait_until("the sizes", || site.explain().contains("a slot needs cpu=65, and nodes have cpu=64"));
    }
}

#[test]
fn a_suspended_job_is_named_and_kept() {
    let site = Site::new();
    site.declare("time_limit: 5");
    site.scalebox("cluster allocate").ok();
    site.joined(1);
    slurm(&site, "scontrol suspend 1").ok();
    let app = site.run("work: {run: 'true'}", 1);
    wait_until("the reason", || site.explain().contains("job 1 (n1) is suspended"));
    slurm(&site, "scontrol resume 1").ok();
    site.finish(app);
    assert_eq!(site.jobs_ever(), 1);
}

#[test]
fn a_job_whose_agent_hangs_is_cancelled() {
    let site = Site::new();
    site.declare("time_limit: 5");
    site.scalebox("cluster allocate").ok();
    site.joined(1);
    send_signal(site.agent_pid("n1"), Signal::STOP);
    wait_until("the job to be cancelled", || site.queue().is_empty());
    assert_contains(&site.events(), "is cancelled: it runs, but its agent is lost");
}

#[test]
fn a_node_whose_slot_fails_is_replaced_after_a_pause() {
    let site = Site::new();
    site.declare("time_limit: 5, idle_seconds: 1");
    site.script("code/setup.sh", &format!("[ -e {}/mended ]", site.dir().display()));
    site.script("code/run.sh", "true");
    let app = site.run("work: {arguments: {code_path: ./code}, slots: ['n1:1']}", 3);
    wait_until("the reason", || site.explain().contains("is given back, and its node a is excluded"));
    assert_contains(&site.explain(), "a slot is in ERROR");
    site.write("mended", "");
    site.finish(app);
}

#[test]
fn a_new_job_removes_the_scratch_of_a_dead_one_and_of_no_one_else() {
    let site = Site::new();
    site.write("bad.yaml", "clusters: {hpc: {backend: {type: slurm, scratch_dir: local}}}");
    assert_contains(&site.scalebox("cluster create bad.yaml").fails(1), "is an absolute path");
    let scratch = site.path("local disk/me");
    let backend =
        format!("time_limit: 5, max_nodes: 4, sbatch_args: -c 1 --mem 100, scratch_dir: {}", scratch.display());
    site.declare(&backend);
    let in_scratch = |line: &str| site.shell(line).dir(&scratch).ok();
    site.scalebox("cluster allocate --nodes 3").ok();
    site.joined(3);
    let [dead, orphaned, live] = ["n1", "n2", "n3"].map(|host| {
        let agent = site.agent_pid(host);
        let home = site.shell(&format!("grep -z ^SCALEBOX_HOME= /proc/{agent}/environ | tr -d '\\0'")).ok();
        let shell: u32 = site.shell(&format!("ps -o ppid= -p {agent}")).ok().trim().parse().unwrap();
        (agent, shell, home.rsplit('/').next().unwrap().to_owned())
    });
    [dead.1, dead.0].into_iter().for_each(kill);
    // The second job's lock is replaced by a free one, as if only its agent still ran.
    in_scratch(&format!(
        "mkdir -p {0}/scratch/closed && touch {0}/scratch/closed/data && chmod 0 {0}/scratch/closed
        mkdir scalebox-job-{{unmarked,other-node,other-user}} elsewhere && ln -s elsewhere scalebox-job-link
        touch scalebox-job-other-node/job-on-far {{scalebox-job-other-user,elsewhere}}/job-on-$(uname -n)
        chown -R nobody scalebox-job-other-user
        rm {1}/job-on-* && touch {1}/job-on-$(uname -n)",
        dead.2, orphaned.2
    ));
    let before = in_scratch("ls");
    wait_until("the loss to be reported", || site.events().contains("has left the queue before its time"));
    site.declare(&backend);
    site.scalebox("cluster allocate").ok();
    wait_until("a new job's directory", || in_scratch("ls").lines().any(|name| !before.contains(name)));
    let after = in_scratch("ls");
    assert_eq!(Vec::from_iter(before.lines().filter(|name| !after.contains(name))), [dead.2]);
    assert!(after.contains(&live.2) && !in_scratch("ls elsewhere").is_empty());
    assert_eq!(site.shell("ls tmp").ok(), "");
}

impl Site {
    /// These fields of `squeue`, for every job so far, oldest first.
    fn history(&self, format: &str) -> Vec<String> {
        let lines = slurm(self, &format!("squeue --noheader --states=all --sort=i '--format={format}'")).ok();
        lines.lines().map(|line| line.trim().to_owned()).collect()
    }
}

#[test]
fn a_node_whose_gate_stays_shut_is_excluded_beside_the_users_own_exclusions() {
    let site = Site::new();
    site.declare("time_limit: 30s, sbatch_args: [-x, c]");
    site.script("code/check.sh", r#"[ "$SLURMD_NODENAME" = b ]"#);
    site.script("code/run.sh", "true");
    site.finish(site.run("work: {arguments: {code_path: ./code}}", 3));
    assert_eq!(site.history("%N %x"), ["a c", "b a,c"]);
    assert_contains(
        &site.events(),
        "job 1 (n1) is given back, and its node a is excluded for 60 s: its gate stays shut",
    );
    assert_eq!(site.scalebox("cluster show hpc --json").json()["excluded_nodes"][0]["node"], "a");
}

#[test]
fn a_pending_job_does_not_get_a_drained_node_and_work_waits_while_every_node_is_excluded() {
    let site = Site::new();
    site.declare("time_limit: 5, max_nodes: 2, sbatch_args: [--exclude=b]");
    site.scalebox("cluster allocate --nodes 2").ok();
    site.joined(1);
    site.scalebox("host drain n1").ok();
    wait_until("the node to be given back", || site.queue() == ["2"]);
    assert_eq!(site.history("%T %x")[1], "PENDING a,b");

    site.scalebox("cluster release").ok();
    let app = site.run("work: {run: 'true'}", 1);
    wait_until("the refusal", || site.explain().contains("Requested node configuration is not available"));
    assert_contains(&site.explain(), "node a is excluded for another");
    site.declare("time_limit: 5, max_nodes: 2, sbatch_args: [--exclude=b]");
    site.finish(app);
}

#[test]
fn a_successor_waits_in_the_queue_for_its_predecessor_and_the_report_splits_their_time() {
    let site = Site::new();
    site.declare("time_limit: 12s");
    let app = site.run("work: {run: 'until [ -e go ]; do sleep 0.1; done'}", 2);
    wait_until("a successor", || site.history("%T %r") == ["RUNNING None", "PENDING Dependency"]);
    wait_until("it to take over", || site.joined(1)[0]["id"] == "2");
    site.write("go", "");
    site.finish(app);
    assert!(!site.events().contains("has left the queue"), "{}", site.events());
    let time = site.scalebox("app report --json").json()["allocated_time"].clone();
    let [all, useful, redone, idle] =
        ["node", "useful", "redone", "idle"].map(|part| time[format!("{part}_seconds")].as_f64().unwrap());
    assert!(useful > 0.0 && redone > 0.0 && (useful + redone + idle - all).abs() < 0.001, "{time}");
    assert_contains(&site.scalebox("app report").ok(), "% redone and");
}

#[test]
fn a_replica_moves_to_the_next_job_before_its_own_ends() {
    let site = Site::new();
    site.declare("time_limit: 30s, max_nodes: 2");
    let serve = r#"trap "echo down $SLURM_JOB_ID >> log; exit" TERM; echo up $SLURM_JOB_ID >> log; sleep 600 & wait"#;
    site.run(
        &format!("web: {{run: '{serve}', parameters: {{replicas: 1, ready: 'grep -q \"up $SLURM_JOB_ID\" log'}}}}"),
        0,
    );
    wait_until("the first replica to end", || site.wait_for_file("log").contains("down"));
    assert!(site.read("log").starts_with("up 1\nup 2\ndown 1\n"), "{}", site.read("log"));
    wait_until("the first job to be released", || !site.queue().contains(&"1".into()));
}

#[test]
fn a_task_has_its_jobs_variables_and_memory_and_not_the_login_nodes_directory() {
    let site = Site::with_variables("XDG_RUNTIME_DIR=/run/user/login");
    site.declare("time_limit: 5, sbatch_args: -c 2");
    let run =
        "srun -n1 printenv SLURM_JOB_ID > seen; echo $SLURM_MEM_PER_NODE $TMPDIR ${XDG_RUNTIME_DIR-unset} >> seen";
    site.finish(site.run(&format!("work: {{run: '{run}', parameters: {{slot_req.mem_gb: 0.25}}}}"), 1));
    assert_eq!((site.read("seen"), site.jobs_ever()), (format!("1\n512 {} unset\n", site.path("tmp").display()), 1));
}

#[test]
fn a_site_that_knows_no_gpus_gives_a_whole_node_with_those_that_it_has() {
    let site = Site::with_variables("PATH=$PWD/tools:$PATH");
    site.script("tools/nvidia-smi", r#"for n in 0 1; do echo "$n, GPU-${n}abc, NVIDIA A100"; done"#);
    site.declare("time_limit: 5, node: {gpu: 2}, sbatch_omit: [--mem, --gres]");
    site.finish(site.run("work: {run: 'echo $CUDA_VISIBLE_DEVICES > seen', parameters: {slot_req.gpu: 2}}", 1));
    assert_eq!(site.read("seen"), "0,1\n");
}

#[test]
fn a_job_of_another_name_is_not_cancelled_under_the_id_of_ours() {
    let site = Site::with_variables("PATH=$PWD/tools:$PATH");
    // As on a second cluster, the id that the server is told is also that of another job of the user's.
    slurm(&site, "sbatch --hold --output=/dev/null --wrap true").ok();
    site.script("tools/sbatch", "echo 1");
    site.script("tools/squeue", "[ -e cancelled ] || echo '1|PENDING|5:00|Priority'");
    site.script("tools/scancel", r#"/usr/bin/scancel "$@"; touch cancelled"#);
    site.declare("time_limit: 5");
    site.scalebox("cluster allocate").ok();
    site.scalebox("cluster release").ok();
    assert_eq!(site.queue(), ["1"]);
}

#[test]
fn the_doctor_follows_a_job_to_where_it_breaks() {
    let site = Site::new();
    let doctor = |backend, code| (site.declare(backend), site.scalebox("doctor --cluster hpc").exits(code).stdout).1;
    assert_contains(&doctor("partition: nowhere", 1), "invalid partition specified: nowhere");
    assert_contains(&doctor("time_limit: 2h", 1), "is pending (Partition");
    assert_contains(&doctor("time_limit: 5", 0), "it has succeeded, and the node sees");
    assert_eq!(site.queue(), [""; 0]);
}

#[test]
fn the_jobs_of_a_snakemake_workflow_share_one_allocation() {
    let site = Site::new();
    site.declare("time_limit: 5, max_nodes: 1, idle_seconds: 20");
    let rules = "
rule gather:
    input: expand('{part}.txt', part=['a', 'b', 'c'])
    output: 'all'
    threads: 2
    resources: runtime=2
    shell: 'cat {input} > {output}; echo $SCALEBOX_CPUS CPUs in $SLURM_JOB_ID >> {output}'
rule part:
    output: '{part}.txt'
    shell: 'echo {wildcards.part} in $SLURM_JOB_ID > {output}'
";
    crate::snakemake::snakemake(&site, rules, "--scalebox-cluster hpc").ok();
    assert_eq!((&*site.read("all"), site.jobs_ever()), ("a in 1\nb in 1\nc in 1\n2 CPUs in 1\n", 1));
}
