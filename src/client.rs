//! The connection to the server, or inside a task to the slot's runner. It outlasts restarts of the server.

use crate::leader::{Leader, SILENCE, Stream};
use crate::other_release::{self, OtherRelease};
use crate::output;
use anyhow::{Context as _, Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use scalebox_model::{AppId, InputId, TaskId};
use scalebox_protocol::*;
use std::io::ErrorKind;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// How long a command that has lost its server leaves the restart to whoever stopped it or runs it in the foreground.
const RESTART_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a new command gives a crashed server's supervisor, before it concludes that there is none.
const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a new command waits for another server to take over, where its own has gone.
const TAKE_OVER_TIMEOUT: Duration = Duration::from_secs(10);
const REDIAL_PAUSE: Duration = Duration::from_millis(25);
/// A request that the server dies on must not restart it for ever.
const MOST_SENDS: u32 = 50;

#[derive(Debug, thiserror::Error)]
#[error("the time ran out")]
pub struct TimedOut;

pub struct Client {
    slot_socket: Option<PathBuf>,
    connection: Option<Connection>,
    has_connected: bool,
    input: Option<(AppId, InputId)>,
    task: Option<TaskId>,
}

struct Connection {
    channel: Channel<Stream>,
    /// Set where another server may take this one's place.
    leader: Option<Leader>,
    holds_input: bool,
}

impl Client {
    /// It connects at its first call, so a command that is refused before then starts no server.
    pub fn from_env() -> Self {
        let slot_socket = std::env::var_os(SLOT_SOCKET_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
        Self { slot_socket, connection: None, has_connected: false, input: None, task: None }
    }

    pub fn for_task(self, task: Option<TaskId>) -> Self {
        Self { task: task.filter(|_| self.in_task()), ..self }
    }

    /// A client for another thread of this command. It too leaves a stopped server alone.
    pub fn sibling(&self) -> Self {
        Self { has_connected: self.has_connected, ..Self::from_env() }
    }

    pub fn in_task(&self) -> bool {
        self.slot_socket.is_some()
    }

    /// Whether its last call went to a server on another machine.
    pub fn reaches_another_machine(&self) -> bool {
        let Some(Stream::Tls(stream)) = self.connection.as_ref().map(|it| it.channel.stream()) else { return false };
        let (own, other) = (stream.sock.local_addr(), stream.sock.peer_addr());
        matches!((own, other), (Ok(own), Ok(other)) if own.ip() != other.ip() && !other.ip().is_loopback())
    }

    /// Whether a call would be answered without a server being started for it.
    pub fn finds_server(&self) -> Result<bool> {
        Ok(self.in_task() || Home::from_env()?.leader_token().is_some() || dial(&Home::from_env()?)?.is_some())
    }

    pub fn call<A: Ask>(&mut self, ask: A) -> Result<A::Reply> {
        self.call_until(ask, None)
    }

    /// `--each-attempt` means something only inside a task.
    pub fn change<A: Ask>(&mut self, change: A, each_attempt: bool) -> Result<A::Reply> {
        if each_attempt && self.in_task() { self.call(ask::EachAttempt(change)) } else { self.call(change) }
    }

    /// Fails with [`TimedOut`] at the deadline.
    pub fn call_until<A: Ask>(&mut self, ask: A, deadline: Option<Instant>) -> Result<A::Reply> {
        Ok(FromReply::from_reply(self.send(Call::new(ask), deadline)?)?)
    }

    fn send(&mut self, call: Call, deadline: Option<Instant>) -> Result<Reply> {
        let call = match self.task {
            Some(task) => ToServer::CallFor(task, call),
            None => ToServer::Call(call),
        };
        for _ in 0..MOST_SENDS {
            let mut connection = match self.connection.take() {
                Some(connection) => connection,
                None => self.connect_to_leader(deadline)?,
            };
            match connection.hold(self.input).and_then(|()| connection.exchange(&call, deadline)) {
                Ok(answer) => {
                    self.connection = Some(connection);
                    return Ok(answer?);
                }
                Err(WireError::Io(error)) if error.kind() == ErrorKind::WouldBlock => return Err(TimedOut.into()),
                Err(WireError::Closed | WireError::Io(_)) => std::thread::sleep(REDIAL_PAUSE),
                Err(WireError::Version { theirs }) if !self.in_task() => return Err(OtherRelease(theirs).into()),
                Err(error) => return Err(error).context("cannot talk to the server"),
            }
        }
        bail!(
            "the connection broke {MOST_SENDS} times before an answer came; see {}",
            Home::from_env()?.log().display()
        )
    }

    /// Opens an input stream, and opens it again on every later connection until [`Self::end_input`].
    pub fn hold_input(&mut self, app: AppId, input: InputId) -> Result<()> {
        self.input = Some((app, input));
        self.check_connection()
    }

    pub fn end_input(&mut self, state: InputState) -> Result<()> {
        if let Some((app, input)) = self.input.take() {
            self.call(ask::SetInput { app, input, state })?;
        }
        Ok(())
    }

    /// Blocks until `source` can be read. If the server restarts meanwhile, the input stream is opened again at once.
    pub fn wait_for(&mut self, source: BorrowedFd) -> Result<()> {
        loop {
            let mut watched = vec![PollFd::new(&source, PollFlags::IN)];
            let connection = self.connection.as_ref().filter(|_| self.input.is_some());
            watched.extend(connection.map(|connection| PollFd::new(connection.channel.stream(), PollFlags::IN)));
            rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            if !watched[0].revents().is_empty() {
                return Ok(());
            }
            self.check_connection()?;
        }
    }

    /// Returns once the server has gone, with false if there was none.
    pub fn stop_server(&mut self) -> Result<bool> {
        if self.in_task() {
            bail!("a task cannot stop the server");
        }
        let home = Home::from_env()?;
        let crashed = home.server_socket().exists() && !home.stopped_marker().exists();
        let timeout = if crashed { SUPERVISOR_TIMEOUT } else { Duration::ZERO };
        let Some(stream) = dial_for(&home, timeout)? else { return Ok(false) };
        let mut connection = Connection::new(stream);
        match connection.exchange(&ToServer::Call(Call::new(ask::StopServer)), None) {
            Ok(answer) => drop(answer?),
            Err(WireError::Closed | WireError::Io(_)) => {}
            Err(WireError::Version { .. }) => return other_release::stop(connection.channel.stream()).map(|()| true),
            Err(error) => return Err(error).context("cannot talk to the server"),
        }
        while connection.channel.receive::<FromServer>().is_ok() {}
        Ok(true)
    }

    fn check_connection(&mut self) -> Result<()> {
        self.call(ask::FindApp { module: None }).map(drop)
    }

    fn connect_to_leader(&mut self, deadline: Option<Instant>) -> Result<Connection> {
        if !self.in_task() {
            let home = Home::from_env()?;
            let timeout = match () {
                () if self.has_connected => RESTART_TIMEOUT,
                () if home.stopped_marker().exists() => SUPERVISOR_TIMEOUT,
                () => TAKE_OVER_TIMEOUT,
            };
            let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            let found = Leader::wait_for(&home, timeout.min(left));
            if let Some((channel, leader)) =
                found.map_err(|error| if left < timeout { TimedOut.into() } else { error })?
            {
                self.has_connected = true;
                return Ok(Connection { channel, leader: Some(leader), holds_input: false });
            }
        }
        self.connect(deadline).map(Connection::new)
    }

    fn connect(&mut self, deadline: Option<Instant>) -> Result<UnixStream> {
        if let Some(socket) = &self.slot_socket {
            return connect_unix(socket)
                .with_context(|| format!("cannot reach the task's slot at {}", socket.display()));
        }
        let home = Home::from_env()?;
        let lost_it = std::mem::replace(&mut self.has_connected, true);
        if let Some(stream) = dial(&home)? {
            return Ok(stream);
        }
        let (stopped, foreground) = (home.stopped_marker().exists(), home.foreground_marker().exists());
        if lost_it && (stopped || foreground) {
            output::note(format_args!("the server has gone; waiting {} s for it", RESTART_TIMEOUT.as_secs()));
            let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            match dial_for(&home, RESTART_TIMEOUT.min(left))? {
                Some(stream) => return Ok(stream),
                None if left < RESTART_TIMEOUT => return Err(TimedOut.into()),
                None if home.stopped_marker().exists() => bail!("the server was stopped; any command starts it again"),
                None => {}
            }
        } else if foreground
            && !stopped
            && let Some(stream) = dial_for(&home, SUPERVISOR_TIMEOUT)?
        {
            return Ok(stream);
        }
        start_and_dial(&home)
    }
}

impl Connection {
    fn new(stream: UnixStream) -> Self {
        Self { channel: Channel::new(Stream::Unix(stream)), leader: None, holds_input: false }
    }

    /// A refusal needs no handling here: whatever caused it refuses the tasks that follow too.
    fn hold(&mut self, input: Option<(AppId, InputId)>) -> Result<(), WireError> {
        if let Some((app, input)) = input.filter(|_| !self.holds_input) {
            let open = Call::new(ask::SetInput { app, input, state: InputState::Open });
            self.holds_input = self.exchange(&ToServer::Call(open), None)?.is_ok();
        }
        Ok(())
    }

    /// A leader that has frozen closes no connection, so its successor counts as that.
    fn receive(&mut self, deadline: Option<Instant>) -> Result<FromServer, WireError> {
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let Some(time) = left.into_iter().chain(self.leader.as_ref().map(|_| SILENCE)).min() else {
                return self.channel.receive();
            };
            self.channel.stream().set_read_timeout(Some(time.max(Duration::from_millis(1))))?;
            let received = self.channel.receive();
            self.channel.stream().set_read_timeout(None)?;
            if left == Some(time)
                || !matches!(&received, Err(WireError::Io(error)) if error.kind() == ErrorKind::WouldBlock)
            {
                return received;
            }
            if self.leader.as_ref().is_some_and(Leader::is_replaced) {
                return Err(WireError::Closed);
            }
        }
    }

    fn exchange(&mut self, call: &ToServer, deadline: Option<Instant>) -> Result<Answer, WireError> {
        // A peer that refuses us may close first, and what it said then is still there to be read.
        let _ = self.channel.send(call);
        Ok(match self.receive(deadline)? {
            FromServer::Answer(_, answer) => answer,
            FromServer::Refused(reason) => Err(RefusalKind::Denied.because(reason)),
            FromServer::Agent(_) => Err(RefusalKind::Invalid.because("the server took this command for an agent")),
        })
    }
}

/// None when no server listens.
fn dial(home: &Home) -> Result<Option<UnixStream>> {
    match connect_unix(&home.server_socket()) {
        Ok(stream) => Ok(Some(stream)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot connect to {}", home.server_socket().display())),
    }
}

fn dial_for(home: &Home, timeout: Duration) -> Result<Option<UnixStream>> {
    let started = Instant::now();
    loop {
        let stream = dial(home)?;
        if stream.is_some() || started.elapsed() >= timeout {
            return Ok(stream);
        }
        std::thread::sleep(REDIAL_PAUSE);
    }
}

/// The new server may be killed before the first connection to it, so this tries more than once.
fn start_and_dial(home: &Home) -> Result<UnixStream> {
    for _ in 0..MOST_SENDS {
        scalebox_server::start_in_background(home)?;
        if let Some(stream) = dial(home)? {
            return Ok(stream);
        }
    }
    bail!("the server ends as soon as it starts; see {}", home.log().display())
}
