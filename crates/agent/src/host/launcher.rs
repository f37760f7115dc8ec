//! The process that the agent starts for a slot: the runner itself, or an engine's client with the runner inside.

use super::jobs::{JobResult, Jobs};
use crate::processes::{descendants_of, kill_marked};
use crate::slot_dir::SlotDir;
use crate::wire::{AGENT_SOCKET, RunnerConfig, ToRunner};
use anyhow::Context;
use mio::net::UnixListener;
use mio::unix::pipe;
use mio::{Interest, Registry, Token};
use rustix::process::{Pid, Signal, kill_process};
use scalebox_model::RunnerId;
use scalebox_outside::output_tail;
use scalebox_protocol::{Link, listen_unix};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::Builder;
use std::time::{Duration, Instant};

const KEPT_OUTPUT_BYTES: usize = 4 << 10;
/// How long an engine's client may take to exit after its runner.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// Each slot has one event token for each of these.
#[derive(Clone, Copy)]
pub enum EventSource {
    Listener,
    Link,
    Output,
}

impl EventSource {
    const ALL: [Self; 3] = [Self::Listener, Self::Link, Self::Output];

    fn token(self, runner: RunnerId) -> Token {
        Token(super::FIRST_SLOT.0 + runner.0 as usize * Self::ALL.len() + self as usize)
    }

    pub fn of(token: Token) -> (RunnerId, Self) {
        let number = token.0 - super::FIRST_SLOT.0;
        (RunnerId((number / Self::ALL.len()) as u64), Self::ALL[number % Self::ALL.len()])
    }
}

/// What the launcher prints, which explains its failure.
pub struct LauncherOutput {
    program: String,
    pipe: pipe::Receiver,
    text: Vec<u8>,
}

impl LauncherOutput {
    /// Says whether the output has ended.
    pub fn read(&mut self) -> bool {
        let mut buffer = [0; KEPT_OUTPUT_BYTES];
        loop {
            match self.pipe.read(&mut buffer) {
                Ok(0) => return true,
                Ok(length) => self.text.extend(&buffer[..length]),
                Err(_) => return false,
            }
            self.text.drain(..self.text.len().saturating_sub(KEPT_OUTPUT_BYTES));
        }
    }

    pub fn describe_end(&mut self, status: Option<ExitStatus>) -> String {
        self.read();
        let how = status.map_or("did not exit".into(), |status| format!("ended with {status}"));
        format!("{} {how}: {}", self.program, output_tail(&self.text)).trim_end_matches([':', ' ']).into()
    }
}

pub struct Launcher {
    runner: RunnerId,
    child: Child,
    pub dir: SlotDir,
    pub output: LauncherOutput,
    /// The socket and the runner's config, until the runner has connected.
    awaited: Option<(UnixListener, Box<RunnerConfig>)>,
    pub link: Option<Link>,
    /// Once the runner has connected, unless it is in a namespace that the agent cannot see into.
    pub runner_pid: Option<Pid>,
}

impl Launcher {
    pub fn start(
        runner: RunnerId,
        command: Command,
        config: RunnerConfig,
        dir: SlotDir,
        registry: &Registry,
    ) -> anyhow::Result<Self> {
        match Self::spawn(runner, command, &dir, registry) {
            Ok((child, listener, output)) => {
                let awaited = Some((listener, Box::new(config)));
                Ok(Self { runner, child, dir, output, awaited, link: None, runner_pid: None })
            }
            Err(error) => {
                dir.discard();
                Err(error)
            }
        }
    }

    fn spawn(
        runner: RunnerId,
        mut command: Command,
        dir: &SlotDir,
        registry: &Registry,
    ) -> anyhow::Result<(Child, UnixListener, LauncherOutput)> {
        let listener = listen_unix(&dir.path.join(AGENT_SOCKET))?;
        listener.set_nonblocking(true)?;
        let mut listener = UnixListener::from_std(listener);
        registry.register(&mut listener, EventSource::Listener.token(runner), Interest::READABLE)?;
        let (reader, writer) = io::pipe()?;
        let mut pipe = pipe::Receiver::from(std::os::fd::OwnedFd::from(reader));
        pipe.set_nonblocking(true)?;
        registry.register(&mut pipe, EventSource::Output.token(runner), Interest::READABLE)?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).current_dir(&dir.path);
        let path = std::path::PathBuf::from(command.get_program());
        let child = command.spawn().with_context(|| format!("cannot run {}", path.display()))?;
        let program = path.file_name().unwrap_or_default().to_string_lossy().into();
        Ok((child, listener, LauncherOutput { program, pipe, text: Vec::new() }))
    }

    /// Accepts the runner's connection, if it has come, and queues its config.
    pub fn accept(&mut self, registry: &Registry) -> io::Result<()> {
        let (stream, _) = match self.awaited.as_ref().map(|(listener, _)| listener.accept()) {
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
            Some(accepted) => accepted?,
            None => return Ok(()),
        };
        let (_, config) = self.awaited.take().expect("it was just used");
        self.runner_pid = peer_of(&stream);
        let link = self.link.insert(Link::unix(stream));
        link.send(&ToRunner::Configure(config));
        link.register(registry, EventSource::Link.token(self.runner))
    }

    /// Gives a runner whose slot has ended its next one.
    pub fn reassign(
        mut self,
        runner: RunnerId,
        config: RunnerConfig,
        registry: &Registry,
        jobs: &Jobs,
    ) -> anyhow::Result<Self> {
        let link = self.link.as_mut().expect("a spare runner is connected");
        link.send(&ToRunner::Configure(Box::new(config)));
        let output = registry.reregister(&mut self.output.pipe, EventSource::Output.token(runner), Interest::READABLE);
        match output.and_then(|()| link.register(registry, EventSource::Link.token(runner))) {
            Ok(()) => Ok(Self { runner, ..self }),
            Err(error) => {
                self.dismiss(jobs);
                Err(error.into())
            }
        }
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Ends a runner that has no slot. It exits when its link closes.
    pub fn dismiss(self, jobs: &Jobs) {
        let Self { mut child, dir, .. } = self;
        jobs.threads.start(move || {
            wait_or_kill(&mut child, EXIT_TIMEOUT);
            dir.discard();
        });
    }

    pub fn has_exited_well(&mut self) -> bool {
        self.child.try_wait().is_ok_and(|status| status.is_some_and(|status| status.success()))
    }

    /// Ends all that is left of the slot. A runner that has said goodbye has killed its processes itself.
    pub fn sweep(self, jobs: &Jobs, has_said_goodbye: bool) -> LauncherOutput {
        let Self { runner, mut child, dir, output, link, .. } = self;
        let timeout = if link.is_some() { EXIT_TIMEOUT } else { Duration::ZERO };
        jobs.start(move || {
            // A process that waits for one of the launcher's helpers, such as its FUSE server, dies only with that
            // helper. So the kill runs beside the wait for the launcher.
            let status = std::thread::scope(|scope| {
                let kill = || kill_marked(|mark| mark.same_slot(dir.mark()));
                let lacks_thread = !has_said_goodbye && Builder::new().spawn_scoped(scope, kill).is_err();
                let status = wait_or_kill(&mut child, timeout);
                lacks_thread.then(kill);
                status
            });
            JobResult::Swept(runner, status, dir.remove())
        });
        output
    }
}

/// The kernel says 0 for a process in a foreign namespace, which `rustix` would take for a valid id.
fn peer_of(stream: &impl AsRawFd) -> Option<Pid> {
    let (mut peer, mut size) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: both pointers are to memory of the right type and size. On failure the id stays 0.
    unsafe {
        libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut size)
    };
    Pid::from_raw(peer.pid)
}

fn wait_or_kill(child: &mut Child, timeout: Duration) -> Option<ExitStatus> {
    let started = Instant::now();
    while let Ok(None) = child.try_wait() {
        if started.elapsed() >= timeout {
            let helpers = descendants_of(Pid::from_child(child));
            let _ = child.kill();
            helpers.into_iter().for_each(|helper| _ = kill_process(helper, Signal::KILL));
            let _ = child.wait();
            return None;
        }
        std::thread::sleep((started.elapsed() / 4).clamp(Duration::from_micros(200), Duration::from_millis(50)));
    }
    child.wait().ok()
}
