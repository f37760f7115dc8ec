//! Processes that a test has started, and signals by process id.

use super::{Ended, PATIENCE, app_id_in, show, wait_for, wait_until, within};
pub use rustix::process::Signal;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use tempfile::NamedTempFile;

/// Its output goes to files, so it never blocks on it. It is ended when this is dropped.
pub struct Process {
    child: Child,
    shown: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub(super) fn start(mut command: Command, stdin: Stdio) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        command.stdin(stdin).stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        let shown = show(&command);
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {shown}: {error}"));
        Self { child, shown, stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn send(&mut self, input: impl AsRef<[u8]>) {
        self.child.stdin.as_mut().expect("standard input is open").write_all(input.as_ref()).unwrap();
    }

    pub fn close_stdin(&mut self) {
        self.child.stdin = None;
    }

    /// What it has written so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.stdout).unwrap()).into()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.stderr).unwrap()).into()
    }

    /// Waits for the id that `run` prints.
    #[track_caller]
    pub fn app_id(&self) -> u64 {
        wait_for("the app's id", || app_id_in(&self.stderr()).or_else(|| app_id_in(&self.stdout())))
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            send_signal(self.pid(), signal);
        }
    }

    /// `kill -9`. It returns once the process has gone.
    pub fn kill(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }

    /// Standard input stays as it is: a command that reads it to the end needs [`Self::close_stdin`] first.
    #[track_caller]
    pub fn wait(&mut self) -> Ended {
        let Some(status) = within(PATIENCE, || self.child.try_wait().unwrap()) else {
            panic!("timed out waiting for {}\n--- stdout\n{}\n--- stderr\n{}", self.shown, self.stdout(), self.stderr())
        };
        let code = status.code().unwrap_or_else(|| 128 + status.signal().unwrap());
        Ended { code, stdout: self.stdout(), stdout_bytes: std::fs::read(&self.stdout).unwrap(), stderr: self.stderr() }
    }

    pub(super) fn ends_soon(&mut self) -> bool {
        within(Duration::from_secs(15), || (!self.is_running()).then_some(())).is_some()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::TERM);
        self.signal(Signal::CONT);
        if !self.ends_soon() {
            self.kill();
        }
    }
}

/// A process that has gone already is no error.
pub fn send_signal(pid: u32, signal: Signal) {
    let _ = rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).expect("a process id"), signal);
}

/// `kill -9`. It returns once the process has gone.
#[track_caller]
pub fn kill(pid: u32) {
    send_signal(pid, Signal::KILL);
    wait_until("a killed process to end", || !is_alive(pid));
}

/// A zombie has ended: in a container, nothing may be there to reap it.
pub fn is_alive(pid: u32) -> bool {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut stats = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("stat")).ok());
    stats.any(|stat| stat.rsplit_once(") ").is_some_and(|(_, state)| !state.starts_with(['Z', 'X'])))
}
