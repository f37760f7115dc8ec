//! A temporary installation. Dropping it ends every process that was started in it.

use super::{Call, Process, Signal, send_signal, wait_for, wait_until, within};
use scalebox_protocol::{Home, connect_unix};
use serde_json::Value;
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_scalebox");

pub struct Sandbox {
    root: PathBuf,
    binary: PathBuf,
    /// Who runs its commands, if not the user of the tests.
    user: Option<u32>,
    _directory: TempDir,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self::new()
    }
}

impl Sandbox {
    pub fn new() -> Self {
        let directory = TempDir::with_prefix("scalebox-").unwrap();
        let root = directory.path().canonicalize().unwrap();
        for name in ["work", "user"] {
            std::fs::create_dir(root.join(name)).unwrap();
        }
        Self { root, binary: BINARY.into(), user: None, _directory: directory }
    }

    /// Root may read any file, so under root its commands run as `nobody`.
    pub fn of_ordinary_user() -> Self {
        const NOBODY: u32 = 65_534;
        let mut sandbox = Self::new();
        if rustix::process::geteuid().is_root() {
            // The build directory may be closed to that user.
            let copy = sandbox.root.join("bin/scalebox");
            sandbox.program("install").arg("-D").arg(BINARY).arg(&copy).ok();
            sandbox.program("chown").arg("-R").arg(NOBODY.to_string()).arg(&sandbox.root).ok();
            (sandbox.binary, sandbox.user) = (copy, Some(NOBODY));
        }
        sandbox
    }

    /// Copies a file or directory of the repository into the working directory, for the sandbox's user.
    pub fn copy_in(&self, path: &str) {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
        assert!(Command::new("cp").arg("-r").arg(source).arg(self.dir()).status().unwrap().success());
        if let Some(user) = self.user {
            assert!(Command::new("chown").arg("-R").arg(user.to_string()).arg(self.dir()).status().unwrap().success());
        }
    }

    /// Holds all the rest. A test that needs another `SCALEBOX_HOME` puts it here, so that its processes are ended.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// `SCALEBOX_HOME`. It does not exist until a command makes it.
    pub fn home(&self) -> PathBuf {
        self.root.join("home")
    }

    pub fn agent_home(&self, name: &str) -> PathBuf {
        self.root.join(format!("agent-{name}"))
    }

    /// `HOME`.
    pub fn user_home(&self) -> PathBuf {
        self.root.join("user")
    }

    /// The working directory of commands, and so of plain tasks.
    pub fn dir(&self) -> PathBuf {
        self.root.join("work")
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.dir().join(relative)
    }

    /// Writes a file in the working directory, and the directories above it.
    pub fn write(&self, relative: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(relative);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path
    }

    /// Writes an executable bash script. `lines` need no `#!` line.
    pub fn script(&self, relative: impl AsRef<Path>, lines: &str) -> PathBuf {
        // Were it open in this process while another test forks, it could not be executed ("text file busy").
        let (path, mut install) = (self.path(relative), Command::new("install"));
        let mut child = install.args(["-D", "/dev/stdin"]).arg(&path).stdin(Stdio::piped()).spawn().unwrap();
        write!(child.stdin.take().unwrap(), "#!/usr/bin/env bash\n{}\n", dedent(lines)).unwrap();
        assert!(child.wait().unwrap().success());
        path
    }

    /// Writes `app.yaml`. The indentation that all its lines share is dropped.
    pub fn app(&self, yaml: &str) -> PathBuf {
        self.write("app.yaml", dedent(yaml) + "\n")
    }

    /// A file that does not exist yet is empty.
    pub fn read(&self, relative: impl AsRef<Path>) -> String {
        std::fs::read_to_string(self.path(relative)).unwrap_or_default()
    }

    /// Waits until a script has written a whole line to the file, and gives its text without the last line end.
    #[track_caller]
    pub fn wait_for_file(&self, relative: &str) -> String {
        wait_for(&format!("a line in {relative}"), || self.read(relative).strip_suffix('\n').map(String::from))
    }

    /// `arguments` are split as a shell would, and nothing in them is expanded.
    pub fn scalebox(&self, arguments: impl AsRef<str>) -> Call {
        let arguments = shlex::split(arguments.as_ref()).expect("quotes that match");
        arguments.into_iter().fold(self.program(&self.binary), Call::arg)
    }

    /// A bash command line, with `scalebox` on its path.
    pub fn shell(&self, line: &str) -> Call {
        self.program("bash").arg("-c").arg(line)
    }

    /// Any program, with the sandbox's directory and variables and none of the developer's.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Call {
        let path = format!("{}:{}", self.binary.parent().unwrap().display(), std::env::var("PATH").unwrap());
        let mut command = Command::new(program);
        command.current_dir(self.dir()).env_clear().env("PATH", path).env("LANG", "C.UTF-8");
        command.env("HOME", self.user_home()).env("SCALEBOX_HOME", self.home());
        command
            .envs(["DOCKER_HOST", "LLVM_PROFILE_FILE"].iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        Call::new(command)
    }

    /// `task list --json`.
    #[track_caller]
    pub fn tasks(&self, app: u64) -> Vec<Value> {
        self.scalebox(format!("task list --json --app-id {app}")).rows()
    }

    /// Waits until at least `count` of the app's tasks have the status.
    #[track_caller]
    pub fn wait_for_tasks(&self, app: u64, status: &str, count: u64) {
        let counts = || self.scalebox(format!("app show --json --app-id {app}")).json()["tasks"].take();
        wait_until(&format!("{count} {status} tasks"), || counts()[status].as_u64().expect("a status") >= count);
    }

    /// Waits until one of the app's slots is in ERROR, and gives the reason.
    #[track_caller]
    pub fn slot_error(&self, app: u64) -> String {
        wait_for("a slot in ERROR", || {
            let slots = self.scalebox(format!("slot list --json --app-id {app}")).rows();
            Some(slots.iter().find(|slot| slot["status"] == "ERROR")?["reason"].as_str()?.into())
        })
    }

    /// Whether a server takes connections. Unlike a command, this starts none.
    pub fn has_server(&self) -> bool {
        connect_unix(&Home(self.home()).server_socket()).is_ok()
    }

    #[track_caller]
    pub fn server_pid(&self) -> u32 {
        self.scalebox("status --json").json()["server"]["pid"].as_u64().unwrap() as u32
    }

    /// The address of a server that was started with `--listen 127.0.0.1:0`, for starting it there again.
    #[track_caller]
    pub fn server_address(&self) -> String {
        self.scalebox("status --json").json()["server"]["listen"].as_str().expect("a server that listens").into()
    }

    /// Waits until the host is up.
    #[track_caller]
    pub fn agent_pid(&self, host: &str) -> u32 {
        wait_for(&format!("host {host} to be up"), || {
            let hosts = self.scalebox("host list --json").rows();
            let host = hosts.iter().find(|row| row["name"] == host && row["status"] == "up")?;
            Some(host["agent_pid"].as_u64()? as u32)
        })
    }

    /// `server start` with these options. It returns once the server takes connections.
    #[track_caller]
    pub fn start_server(&self, options: &str) -> Process {
        let mut server = self.scalebox(format!("server start {options}")).spawn();
        wait_until("the server to start", || {
            assert!(server.is_running(), "the server has ended: {}", server.stderr());
            self.has_server()
        });
        server
    }

    /// The call that starts a further agent, in a home of its own, on a server that listens.
    #[track_caller]
    pub fn agent(&self, name: &str, options: &str) -> Call {
        let token = self.scalebox("server join-token").ok();
        let call = self.scalebox(format!("agent --name {name} {options}"));
        call.env("SCALEBOX_HOME", self.agent_home(name)).env("SCALEBOX_JOIN", token.trim())
    }

    /// It returns once the host is up.
    #[track_caller]
    pub fn start_agent(&self, name: &str, options: &str) -> Process {
        let mut agent = self.agent(name, options).spawn();
        wait_until("the agent to join", || {
            assert!(agent.is_running(), "the agent has ended: {}", agent.stderr());
            let hosts = self.scalebox("host list --json").rows();
            hosts.iter().any(|host| host["agent_pid"] == agent.pid() && host["status"] == "up")
        });
        agent
    }

    /// The live processes whose `SCALEBOX_HOME` lies in this sandbox: servers and agents, however they were started.
    pub fn processes(&self) -> Vec<u32> {
        let mark = [b"SCALEBOX_HOME=", self.root.as_os_str().as_bytes(), b"/"].concat();
        let is_ours = |pid: &u32| {
            let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            environment.split(|&byte| byte == 0).any(|variable| variable.starts_with(&mark))
        };
        let entries = std::fs::read_dir("/proc").unwrap().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_ours).collect()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if self.has_server() {
            self.scalebox("server stop").spawn().ends_soon();
        }
        for (signal, seconds) in [(Signal::TERM, 3), (Signal::KILL, 15)] {
            within(Duration::from_secs(seconds), || {
                let left = self.processes();
                left.iter().for_each(|&pid| send_signal(pid, signal));
                left.is_empty().then_some(())
            });
        }
        if std::thread::panicking() {
            eprintln!("--- server log\n{}", std::fs::read_to_string(Home(self.home()).log()).unwrap_or_default());
        }
    }
}

fn dedent(text: &str) -> String {
    let lines = || text.trim_start_matches('\n').trim_end().lines();
    let indents = lines().filter(|line| !line.trim().is_empty()).map(|line| line.len() - line.trim_start().len());
    let shared = indents.min().unwrap_or(0);
    lines().map(|line| line.get(shared..).unwrap_or("")).collect::<Vec<_>>().join("\n")
}
