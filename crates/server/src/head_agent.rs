//! Keeping `h0`'s agent running. It is a process of its own, so that tasks outlive a crash of the server.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use scalebox_protocol::Home;
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub(crate) struct HeadAgent {
    restarts_server: bool,
    /// The limit on open files from before the server raised its own. Tasks inherit it.
    files: Rlimit,
    child: Option<Child>,
    next_try: Instant,
    pause: Duration,
}

impl HeadAgent {
    pub fn new(restarts_server: bool) -> Self {
        let files = getrlimit(Resource::Nofile);
        let _already_at_most = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        Self { restarts_server, files, child: None, next_try: Instant::now(), pause: FIRST_PAUSE }
    }

    pub fn next_try(&self) -> Instant {
        self.next_try
    }

    pub fn note_up(&mut self) {
        self.pause = FIRST_PAUSE;
        self.collect_child();
    }

    fn collect_child(&mut self) {
        self.child.take_if(|child| !matches!(child.try_wait(), Ok(None)));
    }

    /// If an earlier server's agent is still running, the new agent finds the home locked and exits.
    pub fn start(&mut self, home: &Home) {
        self.next_try = Instant::now() + self.pause;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        self.collect_child();
        if self.child.is_none()
            && let Err(error) = self.spawn(home)
        {
            crate::log(format!("cannot start the agent of h0: {error}"));
        }
    }

    fn spawn(&mut self, home: &Home) -> std::io::Result<()> {
        let mut command = crate::own_binary(home, &["agent", "--head"])?;
        command.args(self.restarts_server.then_some("--restarts-server")).env_remove("SCALEBOX_JOIN");
        let files = self.files;
        // SAFETY: setrlimit is a plain system call.
        self.child = Some(unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, files)?)) }.spawn()?);
        Ok(())
    }
}
