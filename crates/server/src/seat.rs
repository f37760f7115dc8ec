//! What a server's process holds whether or not it leads: the home, the store's place, and its sockets.

use crate::claim::Claim;
use crate::election::Candidate;
use crate::head_agent::HeadAgent;
use crate::{Options, identity, listener, location, log, reserve};
use anyhow::anyhow;
use mio::{Interest, Registry, Token};
use scalebox_engine::Stored;
use scalebox_protocol::{listen_unix, private_file};
use scalebox_store::{Leadership, Location, Writer};
use signal_hook::consts::{SIGINT, SIGTERM};
use std::io;
use std::net::TcpListener;
use std::os::unix::net::{UnixListener, UnixStream};

pub(crate) const UNIX: Token = Token(0);
pub(crate) const NETWORK: Token = Token(1);
pub(crate) const SIGNALS: Token = Token(2);

pub(crate) struct Seat {
    pub options: Options,
    pub location: Location,
    /// On PostgreSQL.
    pub candidate: Option<Candidate>,
    pub head_agent: HeadAgent,
    pub network: Option<TcpListener>,
    /// The home's socket and the signals, once the store has been accepted.
    local: Option<(UnixListener, UnixStream)>,
    pub claims: Vec<Claim>,
}

/// A seat's sockets, as one event loop watches them.
pub(crate) struct Doors {
    pub unix: mio::net::UnixListener,
    pub network: Option<mio::net::TcpListener>,
    pub signals: mio::net::UnixStream,
}

impl Seat {
    pub fn take(mut options: Options) -> anyhow::Result<Self> {
        options.home.create()?;
        reserve::give_up_if_full(&options.home);
        let on_home = Claim::take(options.home.0.join("server.lock"))?;
        let (location, on_store) = location::choose(&options)?;
        let claims = [on_home].into_iter().chain(on_store).collect();
        let network = listener::open(&mut options)?;
        let addresses = network.as_ref().map(TcpListener::local_addr).transpose()?.map(identity::addresses_of);
        let candidate = match &location {
            Location::Postgres(database) => Some(Candidate::new(*database.clone(), addresses.unwrap_or_default())),
            Location::Sqlite(_) => None,
        };
        let head_agent = HeadAgent::new(options.background);
        Ok(Self { options, location, candidate, head_agent, network, local: None, claims })
    }

    pub fn has_opened(&self) -> bool {
        self.local.is_some()
    }

    pub fn unopened(&self, error: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("cannot open the store {}: {error}", self.location)
    }

    pub fn writer(&self, leadership: Option<Leadership>) -> Stored<Writer> {
        match &self.location {
            Location::Sqlite(file) => file.writer(),
            Location::Postgres(database) => database.writer(leadership.expect("only a leader writes")),
        }
    }

    /// The first call is what makes this the home's server, so it comes once the store has been accepted.
    pub fn open_doors(&mut self, registry: &Registry) -> anyhow::Result<Doors> {
        let (unix, signals) = match &self.local {
            Some(local) => local,
            None => {
                self.set_markers()?;
                reserve::set_aside(&self.options.home);
                let signals = watch_signals()?;
                self.local.insert((listen_unix(&self.options.home.server_socket())?, signals))
            }
        };
        unix.set_nonblocking(true)?;
        let mut doors = Doors {
            unix: mio::net::UnixListener::from_std(unix.try_clone()?),
            network: None,
            signals: mio::net::UnixStream::from_std(signals.try_clone()?),
        };
        registry.register(&mut doors.unix, UNIX, Interest::READABLE)?;
        registry.register(&mut doors.signals, SIGNALS, Interest::READABLE)?;
        if let Some(network) = &self.network {
            network.set_nonblocking(true)?;
            let network = doors.network.insert(mio::net::TcpListener::from_std(network.try_clone()?));
            registry.register(network, NETWORK, Interest::READABLE)?;
        }
        Ok(doors)
    }

    fn set_markers(&self) -> anyhow::Result<()> {
        let Options { home, background, .. } = &self.options;
        let _there_may_be_none = [home.stopped_marker(), home.foreground_marker()].map(std::fs::remove_file);
        let _there_may_be_none = std::fs::remove_dir_all(crate::transfers_dir(home));
        if self.candidate.is_none() {
            let _there_may_be_none = std::fs::remove_file(home.leader_file());
        }
        location::remember(home, &self.location)?;
        // A full disk must not keep the server from starting.
        if let Err(error) = listener::remember(&self.options, self.network.as_ref()) {
            log(error);
        }
        if !background {
            private_file().open(home.foreground_marker())?;
        }
        Ok(())
    }

    pub fn mark_stop(&self) {
        if let Err(error) = private_file().open(self.options.home.stopped_marker()) {
            log(format!("cannot mark the stop as deliberate: {error}"));
        }
    }

    pub fn leave(self) {
        log("the server has stopped");
        if self.claims.iter().all(Claim::is_held) {
            let _ = std::fs::remove_file(self.options.home.server_socket());
        }
    }
}

fn watch_signals() -> io::Result<UnixStream> {
    let (reader, writer) = UnixStream::pair()?;
    reader.set_nonblocking(true)?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
    }
    Ok(reader)
}
