//! `cluster up` and `down` through a real sshd on loopback, with its own configuration and keys.

use crate::support::*;
use std::net::{TcpListener, TcpStream};

/// The hosts' home directory, whose name a shell would misread.
const REMOTE_HOME: &str = "remote (a) $(touch x)";

pub struct Lab {
    pub fleet: Fleet,
    sshd: Process,
    pub port: u16,
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Lab {
    pub fn new() -> Self {
        let (fleet, port) = (Fleet::new(&[]), free_port());
        let dir = fleet.dir().display().to_string();
        fleet
            .shell("mkdir -p /run/sshd; for key in host user other; do ssh-keygen -q -t ed25519 -N '' -f $key; done")
            .ok();
        std::fs::create_dir(fleet.path(REMOTE_HOME)).unwrap();
        let server = format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {dir}/host\nAuthorizedKeysFile {dir}/user.pub\nPidFile none
            StrictModes no\nUsePAM yes\nPasswordAuthentication no\nKbdInteractiveAuthentication no
            SetEnv \"HOME={dir}/{REMOTE_HOME}\"\n"
        );
        let sshd = fleet.program("/usr/sbin/sshd").arg("-Def").arg(fleet.write("sshd_config", server)).spawn();
        wait_until("sshd to listen", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        let client = format!(
            "HostName 127.0.0.1\nIdentityFile {dir}/user\nUserKnownHostsFile {dir}/known_hosts\nStrictHostKeyChecking yes
            RequestTTY force\nRemoteCommand tmux\nSessionType none\nStdinNull yes\nForkAfterAuthentication yes\n"
        );
        fleet.write("ssh_config", client);
        // ssh looks for its configuration in the account's home, whatever HOME says.
        fleet.script("bin/ssh", &format!("echo \"$*\" >> {dir}/logins; exec /usr/bin/ssh -F {dir}/ssh_config \"$@\""));
        let lab = Self { fleet, sshd, port };
        lab.trust("host.pub");
        lab
    }

    fn trust(&self, key: &str) {
        self.fleet.write("known_hosts", format!("[127.0.0.1]:{} {}", self.port, self.fleet.read(key)));
    }

    fn declare(&self, hosts: &str) {
        let parameters = format!("{{uname: root, port: {}}}", self.port);
        self.fleet.write("lab.yaml", format!("clusters: {{lab: {{parameters: {parameters}, hosts: {{{hosts}}}}}}}"));
        self.fleet.scalebox("cluster create lab.yaml").ok();
    }

    fn cluster(&self, command: &str) -> Call {
        self.fleet.shell(&format!("PATH=$PWD/bin:$PATH scalebox cluster {command}"))
    }

    fn remote_files(&self) -> usize {
        std::fs::read_dir(self.fleet.path(REMOTE_HOME)).unwrap().count()
    }
}

#[test]
fn agents_are_installed_restarted_and_removed() {
    let mut lab = Lab::new();
    lab.declare("n1: {ip_addr: 127.0.0.1}, n2: {label: known to ssh by its name, parameters: {agent_dir: ~/}}");
    lab.cluster("up lab").ok();
    lab.cluster("up").ok();
    assert_eq!((lab.remote_files(), lab.fleet.lines("logins").len()), (2, 2));
    assert!(!lab.fleet.path(REMOTE_HOME).join("~").exists());
    let app = lab.fleet.run("cluster: lab\nmodules: {work: {run: 'true', slots: ['n1:1']}}", "a b");
    lab.fleet.finish(app, 0);

    let first = lab.fleet.agent_pid("n1");
    let environment = std::fs::read_to_string(format!("/proc/{first}/environ")).unwrap();
    let token = environment.split('\0').find_map(|variable| variable.strip_prefix("SCALEBOX_JOIN=")).unwrap();
    for shown in [lab.fleet.read("logins"), lab.fleet.shell("ps -eww -o args").ok(), lab.sshd.stderr()] {
        assert!(!shown.contains(token));
    }
    lab.fleet.restart_server();
    kill(first);
    let second = wait_for("another agent", || Some(lab.fleet.agent_pid("n1")).filter(|pid| *pid != first));
    lab.fleet.scalebox(format!("task add --app-id {app} --sink-module work c")).ok();
    lab.fleet.finish(app, 0);

    let other = lab.fleet.agent_pid("n2");
    lab.cluster("down lab").ok();
    assert!(!is_alive(second) && !is_alive(other));
    assert_eq!(lab.remote_files(), 0);
    assert!(!lab.fleet.path("x").exists());
}

#[test]
fn a_deleted_host_comes_back_with_its_own_port() {
    let lab = Lab::new();
    let hosts = format!("{{n1: {{uname: root, port: {}}}}}", lab.port);
    lab.fleet
        .write("lab.yaml", format!("clusters: {{lab: {{parameters: {{port: {}}}, hosts: {hosts}}}}}", free_port()));
    lab.fleet.shell("scalebox cluster create lab.yaml").ok();
    lab.cluster("up").ok();
    lab.fleet.shell("scalebox host drain n1 && scalebox host delete n1").ok();
    wait_until("its files to go", || lab.remote_files() == 0);
    for command in ["up", "up", "down"] {
        lab.cluster(command).ok();
    }
    assert_eq!(lab.remote_files(), 0);
    assert!(lab.fleet.lines("logins").iter().all(|login| login.contains(&format!("-p {} ", lab.port))));
}

#[test]
fn a_binary_is_copied_again_only_if_it_is_damaged() {
    let lab = Lab::new();
    lab.declare("n1: {}");
    lab.cluster("up").ok();
    let binary = std::fs::read_link(format!("/proc/{}/exe", lab.fleet.agent_pid("n1"))).unwrap();
    let on_binary = |line: &str| lab.fleet.shell(line).env("BINARY", &binary).ok();
    let restart = || {
        let old = lab.fleet.agent_pid("n1");
        kill(old);
        wait_until("another agent", || lab.fleet.agent_pid("n1") != old);
    };
    let identity = || on_binary(r#"stat -c '%i %y' "$BINARY""#);
    let first = identity();
    restart();
    assert_eq!(identity(), first);
    on_binary(
        r#"cp -p "$BINARY" whole; cp -p whole bad; dd if=/dev/zero of=bad bs=4k count=1 conv=notrunc; mv bad "$BINARY""#,
    );
    restart();
    on_binary(r#"cmp whole "$BINARY""#);
    lab.cluster("down").ok();
}

#[test]
fn an_unreachable_host_and_a_changed_key_are_reported_once_in_sshs_words() {
    let lab = Lab::new();
    lab.trust("other.pub");
    lab.declare(&format!("n1: {{ip_addr: 127.0.0.1}}, n2: {{port: {}}}", free_port()));
    let said = lab.cluster("up").fails(1);
    assert_eq!(said.matches("REMOTE HOST IDENTIFICATION HAS CHANGED").count(), 1, "{said}");
    assert_contains(&said, "host n2: ssh: connect to host 127.0.0.1");
    let app = lab.fleet.run("cluster: lab\nmodules: {work: {run: 'true'}}", "a");
    lab.fleet.wait_for_reason(app, "Connection refused");
    assert_eq!(lab.remote_files(), 0);

    lab.trust("host.pub");
    lab.fleet.finish(app, 0);
    assert!(lab.fleet.lines("logins").len() <= 6);
    assert_eq!(lab.fleet.scalebox("event list --json").ok().matches("Connection refused").count(), 1);
    lab.cluster("down").ok();
    assert_eq!(lab.remote_files(), 0);
}

#[test]
fn files_are_listed_and_moved_from_another_host() {
    let lab = Lab::new();
    let file = lab.fleet.write("in (a)/d/$(touch x) *", "text");
    lab.fleet.app(&format!(
        "modules:
           list: {{base_image: 'builtin:dir-list', environments: ['PREFIX_URL=root@n1:{}${{PWD}}/in (a)'], sink_modules: [move]}}
           move: {{base_image: 'builtin:file-copy', environments: ['TARGET_URL=${{PWD}}/out', KEEP_SOURCE=no]}}",
        lab.port
    ));
    lab.fleet.shell("echo . | PATH=$PWD/bin:$PATH scalebox run --wait --timeout 60").ok();
    assert_eq!((lab.fleet.read("out/d/$(touch x) *").as_str(), file.exists()), ("text", false));
}
