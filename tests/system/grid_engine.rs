//! Nodes from a real Grid Engine: a master and a queue of three slots, in network and host-name namespaces of the test's own.

use crate::support::*;

const INSTALL: &str = r#"
    set -e; V=/var/lib/gridengine L=/usr/lib/gridengine U=/usr/share/gridengine S=/var/spool/gridengine
    chmod 755 .. .; mkdir -p $SGE_ROOT; cd $SGE_ROOT; mkdir -p default/common db qmaster/job_scripts execd
    ln -s $V/bin $V/lib $V/util $V/utilbin .
    sed "s/^admin_user.*/admin_user none/; s#$S/spooldb#$PWD/db#; s#$S#$PWD#" $V/default/common/bootstrap > default/common/bootstrap
    echo localhost > default/common/act_qmaster
    sed "s/^\(min_[ug]id\) .*/\1 0/; s#$S#$PWD#; s/^load_report_time.*/load_report_time 00:00:02/" $U/default-configuration > conf
    $L/spoolinit berkeleydb libspoolb $PWD/db init
    $L/spooldefaults configuration conf
    $L/spooldefaults complexes $U/util/resources/centry
    $L/spooldefaults usersets $U/util/resources/usersets
    $L/spooldefaults managers root"#;
/// The queue keeps its default shell, which is csh.
const ADD_QUEUE: &str = r#"
    set -e; mkdir tmp; qconf -as localhost
    qconf -ssconf | sed 's/^schedule_interval.*/schedule_interval 0:0:1/' > scheduler; qconf -Msconf scheduler
    qconf -sq | sed -E "s/^(qname).*/\1 all.q/; s/^(hostlist).*/\1 localhost/; s/^(slots).*/\1 3/
        s/^(load_thresholds|pe_list).*/\1 NONE/; s#^(tmpdir).*#\1 $PWD/tmp#" > queue
    qconf -Aq queue"#;

/// The server is stopped first, while the master can still hear it.
struct Site {
    processes: Vec<Process>,
    master: Option<Process>,
    namespaces: Process,
    sandbox: Sandbox,
}

impl std::ops::Deref for Site {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Site {
    fn new(backend: &str) -> Self {
        let sandbox = Sandbox::new();
        let hold =
            "exec unshare --net --uts sh -ec 'ip link set lo up; hostname localhost; echo > up; exec sleep infinity'";
        let namespaces = sandbox.shell(&format!("PATH=$PATH:/usr/sbin; {hold}")).spawn();
        sandbox.wait_for_file("up");
        let mut site = Self { processes: Vec::new(), master: None, namespaces, sandbox };
        site.inside(INSTALL).ok();
        site.start_master();
        site.inside(ADD_QUEUE).ok();
        for line in ["SGE_ND=1 exec /usr/lib/gridengine/sge_execd", "exec scalebox server start --listen 127.0.0.1:0"] {
            site.processes.insert(0, site.inside(line).spawn());
        }
        wait_until("the server to start", || site.has_server());
        site.declare(backend);
        site
    }

    fn inside(&self, line: &str) -> Call {
        let enter = self.program("nsenter").arg(format!("--target={}", self.namespaces.pid()));
        let call =
            ["--net", "--uts", "bash", "-c", line].iter().fold(enter, Call::arg).env("SGE_ROOT", self.path("sge"));
        call.env("SGE_CELL", "default").env("SGE_QMASTER_PORT", "6444").env("SGE_EXECD_PORT", "6445")
    }

    fn start_master(&mut self) {
        self.master = Some(self.inside("SGE_ND=1 exec /usr/lib/gridengine/sge_qmaster").spawn());
        wait_until("the master to answer", || self.inside("qconf -sm").run().code == 0);
    }

    fn declare(&self, backend: &str) {
        self.write("cluster.yaml", format!("clusters: {{hpc: {{backend: {{type: gridengine, {backend}}}}}}}"));
        self.scalebox("cluster create cluster.yaml").ok();
    }

    /// The ids of the jobs in the queue.
    fn queue(&self) -> Vec<String> {
        self.inside("qstat | awk 'NR > 2 { print $1 }' | sort -n").ok().lines().map(String::from).collect()
    }

    fn joined(&self, count: usize) {
        wait_until("jobs to join", || {
            let jobs = self.scalebox("cluster show hpc --json").json()["jobs"].take();
            jobs.as_array().unwrap().iter().filter(|job| job["state"] == "joined").count() == count
        });
    }

    fn events(&self) -> String {
        self.scalebox("event list --json").ok()
    }
}

#[test]
fn a_pipeline_outlasts_a_killed_job_and_an_outage_of_the_master() {
    let mut site = Site::new("max_nodes: 4, idle_seconds: 2");
    site.app(
        "cluster: hpc\nmodules:\n  first: {run: 'echo $$ >> pids; until [ -e go ]; do sleep 0.1; done; scalebox task add --sink-module second $1'}\n  second: {run: 'echo $1 >> done'}",
    );
    let app = site.scalebox("run").stdin(numbers(12).replace(' ', "\n")).app_id();
    site.joined(3);
    wait_until("a fourth job, which has no slot", || site.queue() == ["1", "2", "3", "4"]);
    let environment = std::fs::read_to_string(format!("/proc/{}/environ", site.agent_pid("n1"))).unwrap();
    let token = environment.split('\0').find_map(|variable| variable.strip_prefix("SCALEBOX_JOIN=")).unwrap();
    site.inside("qstat -j 1,4 | grep -F $TOKEN || grep -rF $TOKEN sge").env("TOKEN", token).exits(1);

    let pids = wait_for("three tasks", || Some(site.read("pids")).filter(|pids| pids.lines().count() == 3));
    site.inside("qdel 1").ok();
    wait_until("a job in its place", || site.queue() == ["2", "3", "4", "5"]);
    assert_eq!(pids.lines().filter(|pid| is_alive(pid.parse().unwrap())).count(), 2);
    site.joined(3);

    site.master.take().unwrap().kill();
    wait_until("the outage to show", || {
        site.scalebox("explain").ok().contains("job 5 (n1) is unconfirmed (error: commlib")
    });
    site.start_master();
    wait_until("the job to be found again", || site.scalebox("explain").ok().contains("job 5 (n1) is queued"));
    assert_eq!(site.queue(), ["2", "3", "4", "5"]);

    site.write("go", "");
    site.scalebox(format!("app wait --timeout 85 {app}")).ok();
    assert_eq!(sorted_lines(&site.read("done")), sorted_lines(&numbers(12).replace(' ', "\n")));
    wait_until("the idle nodes to be given back", || site.queue().is_empty());
    assert_eq!(site.events().matches(r#""level":"error""#).count(), 1, "{}", site.events());
}

#[test]
fn a_successor_is_held_until_its_predecessor_has_ended() {
    let site = Site::new("time_limit: 12s");
    site.app("cluster: hpc\nmodules: {m: {run: 'until [ -e go ]; do sleep 0.1; done'}}");
    let app = site.scalebox("run a").app_id();
    wait_until("a successor", || site.inside("qstat").ok().contains("hqw"));
    wait_until("it to take over", || site.scalebox("task list --json").json()["attempts"] == 2);
    site.write("go", "");
    site.scalebox(format!("app wait --timeout 85 {app}")).ok();
    assert!(!site.events().contains(r#""level":"error""#), "{}", site.events());
}

#[test]
fn the_doctor_passes_on_what_grid_engine_says() {
    let site = Site::new("qsub_args: -q nowhere");
    let doctor = |code| site.scalebox("doctor --cluster hpc").exits(code).stdout;
    assert_contains(&doctor(1), r#"unknown queue "nowhere""#);
    site.declare("qsub_args: -wd /nowhere");
    assert_contains(&doctor(1), "can't chdir to /nowhere");
    site.declare("qsub_args: -q all.q");
    assert_contains(&doctor(0), "with cpu=1 ");
}
