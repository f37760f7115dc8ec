//! Keeping `h0`'s agent running. It is a process of its own, so that tasks outlive a crash of the server.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use scalebox_protocol::Home;
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub(crate) struct HeadAgent {
    restarts_server: bool,
    /// The limit on open files from before the server raised its own. Tasks inherit it.
    files: Rlimit,
    is_child_alive: Arc<AtomicBool>,
    next_try: Instant,
    pause: Duration,
}

impl HeadAgent {
    pub fn new(restarts_server: bool) -> Self {
        let files = getrlimit(Resource::Nofile);
        let _already_at_most = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        Self { restarts_server, files, is_child_alive: Arc::default(), next_try: Instant::now(), pause: FIRST_PAUSE }
    }

    pub fn next_try(&self) -> Instant {
        self.next_try
    }

    pub fn note_up(&mut self) {
        self.pause = FIRST_PAUSE;
    }

    /// If an earlier server's agent is still there, the new one finds its lock and leaves.
    pub fn start(&mut self, home: &Home) {
        self.next_try = Instant::now() + self.pause;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        if !self.is_child_alive.load(Ordering::Relaxed)
            && let Err(error) = self.spawn(home)
        {
            crate::log(format!("cannot start the agent of h0: {error}"));
        }
    }

    fn spawn(&self, home: &Home) -> std::io::Result<()> {
        let mut command = crate::own_binary(home, &["agent", "--head"])?;
        command.args(self.restarts_server.then_some("--restarts-server")).env_remove("SCALEBOX_JOIN");
        let files = self.files;
        // SAFETY: setrlimit is a plain system call.
        let mut child = unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, files)?)) }.spawn()?;
        let is_alive = self.is_child_alive.clone();
        is_alive.store(true, Ordering::Relaxed);
        std::thread::spawn(move || {
            let _ = child.wait();
            is_alive.store(false, Ordering::Relaxed);
        });
        Ok(())
    }
}
