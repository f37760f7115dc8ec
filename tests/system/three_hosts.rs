//! Three hosts that share no disk with each other or with the head, on a network of their own.

use crate::namespace::Namespace;
use crate::support::*;
use std::fs;

const ITEMS: u64 = 60;
const VTASK_SIZE: u64 = 3;
const QUOTA_BYTES: u64 = 5 << 19;
const START_SERVER: &str = "exec scalebox server start --listen 10.0.0.1:7070 --host-timeout 4";

const APP: &str = r#"
    modules:
      stage:
        slots: ["^n:3"]
        arguments: {code_path: ./stage, dir_quota_gb: {"((@p:scratch_dir))": 0.00244140625}, task_disk_gb: 0.0009765625}
        parameters: {vtask_role: head, vtask_size: 3, task_dist_mode: HOST-BOUND, pod_id: disk}
      digest:
        slots: ["^n"]
        arguments: {code_path: ./digest}
        parameters: {vtask_role: core, task_dist_mode: HOST-BOUND, pod_id: disk}
      gather:
        slots: [h0]
        parameters: {vtask_role: tail}
        run: SEMAPHORE_AUTO_CREATE=yes scalebox semaphore increment gathered
    "#;

/// Each item reserves 1 MiB for its whole life, so the quota admits two, whether large or small. Each notes what its host then holds.
const STAGE: &str = r#"
    yes $1 | head -c $(($1 / 10 % 2 ? 1024 : 1048576)) > $VTASK_DIR/item
    find $LOCAL_TMPDIR/.. -name item -printf '%s\n' | awk '{ bytes += $1 } END { print NR, bytes }' >> $HOME/usage
    scalebox task add --sink-module digest $1"#;

const DIGEST: &str = r#"
    set -e
    while [ -e $HOME/hold ]; do echo $$ > $HOME/held; sleep 0.05; done
    sleep 0.1
    sum=$(md5sum < $VTASK_DIR/item)
    scalebox task add --sink-module gather $1-${sum%% *}"#;

struct Host<'a> {
    name: String,
    sandbox: &'a Sandbox,
    agent: Process,
    namespace: Namespace<'a>,
}

impl<'a> Host<'a> {
    fn join(sandbox: &'a Sandbox, head: &Namespace<'a>, number: u8) -> Self {
        let (name, namespace) = (format!("n{number}"), head.nested());
        let wire = format!("ip link add {name} type veth peer uplink netns {}", namespace.pid());
        head.shell(&format!("{wire} && ip address add 10.0.{number}.1/24 dev {name} && ip link set {name} up")).ok();
        let address = format!("ip address add 10.0.{number}.2/24 dev uplink && ip link set uplink up");
        namespace.shell(&format!("{address} && ip route add 10.0.0.1 via 10.0.{number}.1")).ok();
        namespace.mount_tmpfs(sandbox.root(), "256m");

        let token = sandbox.scalebox("server join-token").ok();
        let agent = namespace.shell(&format!("mkdir $HOME && exec scalebox agent --name {name}"));
        let agent = agent.env("SCALEBOX_JOIN", token.trim()).spawn();
        sandbox.agent_pid(&name);
        Self { name, sandbox, agent, namespace }
    }

    fn file(&self, name: &str) -> std::path::PathBuf {
        self.namespace.path(&self.sandbox.user_home().join(name))
    }

    /// Makes sure that the host is in the middle of an item.
    fn hold(&self) {
        fs::write(self.file("hold"), "").unwrap();
        wait_until("the host to hold an item", || self.file("held").exists());
    }

    fn wait_until_lost(&self) {
        let status = || self.sandbox.scalebox(format!("host show --json {}", self.name)).json()["status"].take();
        wait_until("the host to be lost", || status() == "lost");
    }

    /// How many items, and how many bytes, it held after each staging.
    fn usage(&self) -> Vec<(u64, u64)> {
        let log = fs::read_to_string(self.file("usage")).unwrap();
        let pairs = log.lines().map(|line| line.split_once(' ').unwrap());
        pairs.map(|(items, bytes)| (items.parse().unwrap(), bytes.parse().unwrap())).collect()
    }
}

fn results(sandbox: &Sandbox, app: u64) -> Vec<String> {
    sandbox.scalebox(format!("app wait --timeout 80 --app-id {app}")).ok();
    assert_eq!(sandbox.scalebox(format!("semaphore get --app-id {app} gathered")).ok(), format!("{ITEMS}\n"));
    routes(&sandbox.tasks(app))
}

#[test]
fn a_killed_host_a_partition_and_a_server_restart_change_no_result() {
    let sandbox = Sandbox::new();
    let head = Namespace::new(&sandbox);
    head.shell("ip link set lo up && ip address add 10.0.0.1/32 dev lo").ok();
    let mut server = head.shell(START_SERVER).spawn();
    wait_until("the server to start", || sandbox.has_server());
    let mut hosts = [1, 2, 3].map(|number| Host::join(&sandbox, &head, number));
    sandbox.app(APP);
    sandbox.script("stage/run.sh", STAGE);
    sandbox.script("digest/run.sh", DIGEST);
    let start = || sandbox.scalebox("run").stdin(numbers(ITEMS as usize).replace(' ', "\n")).app_id();
    let without_faults = results(&sandbox, start());

    let [killed, cut_off, steady] = &mut hosts;
    let app = start();
    [&killed, &cut_off, &steady].iter().for_each(|host| host.hold());
    killed.agent.kill();
    head.shell(&format!("ip link set {} down", cut_off.name)).ok();
    fs::remove_file(cut_off.file("hold")).unwrap();
    cut_off.wait_until_lost();
    killed.wait_until_lost();
    head.shell(&format!("ip link set {} up", cut_off.name)).ok();
    sandbox.agent_pid(&cut_off.name);

    fs::remove_file(steady.file("hold")).unwrap();
    sandbox.wait_for_tasks(app, "succeeded", ITEMS);
    server.kill();
    let _next_server = head.shell(START_SERVER).spawn();
    wait_until("the server to start", || sandbox.has_server());
    assert_eq!(results(&sandbox, app), without_faults);

    let vtasks = sandbox.scalebox(format!("vtask list --json --app-id {app}")).rows();
    let restarted = vtasks.iter().filter(|vtask| vtask["restarts"] != 0).count() as u64;
    assert!((2..=2 * VTASK_SIZE).contains(&restarted), "{restarted} vtasks restarted");
    let usage: Vec<_> = hosts.iter().flat_map(Host::usage).collect();
    assert_eq!(usage.iter().map(|(items, _)| *items).max(), Some(QUOTA_BYTES >> 20));
    assert!(usage.iter().all(|(_, bytes)| *bytes <= QUOTA_BYTES), "{usage:?}");
}
