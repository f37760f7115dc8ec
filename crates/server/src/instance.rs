//! What a server's process holds whether or not it leads: its locks, the store's location, and its sockets.

use crate::election::ElectionCandidate;
use crate::head_agent::HeadAgent;
use crate::lock_file::LockFile;
use crate::{Options, listen_address, location, log, reserve, tls_identity};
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

pub(crate) struct Instance {
    pub options: Options,
    pub location: Location,
    /// Only servers on PostgreSQL hold elections.
    pub candidate: Option<ElectionCandidate>,
    pub head_agent: HeadAgent,
    pub network: Option<TcpListener>,
    /// The home's socket and the signal pipe, which are opened once the store has been accepted.
    local: Option<(UnixListener, UnixStream)>,
    pub locks: Vec<LockFile>,
}

/// An instance's sockets, as one event loop watches them.
pub(crate) struct Listeners {
    pub unix: mio::net::UnixListener,
    pub network: Option<mio::net::TcpListener>,
    pub signals: mio::net::UnixStream,
}

impl Instance {
    pub fn acquire(mut options: Options) -> anyhow::Result<Self> {
        options.home.create()?;
        reserve::release_if_full(&options.home);
        let on_home = LockFile::acquire(options.home.0.join("server.lock"))?;
        let (location, on_store) = location::choose(&options)?;
        let locks = [on_home].into_iter().chain(on_store).collect();
        let network = listen_address::open(&mut options)?;
        let addresses = network.as_ref().map(TcpListener::local_addr).transpose()?.map(tls_identity::addresses_of);
        let candidate = match &location {
            Location::Postgres(database) => {
                Some(ElectionCandidate::new(*database.clone(), addresses.unwrap_or_default()))
            }
            Location::Sqlite(_) => None,
        };
        let head_agent = HeadAgent::new(options.background);
        Ok(Self { options, location, candidate, head_agent, network, local: None, locks })
    }

    pub fn has_opened(&self) -> bool {
        self.local.is_some()
    }

    pub fn open_error(&self, error: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("cannot open the store {}: {error}", self.location)
    }

    pub fn writer(&self, leadership: Option<Leadership>) -> Stored<Writer> {
        match &self.location {
            Location::Sqlite(file) => file.writer(),
            Location::Postgres(database) => database.writer(leadership.expect("only a leader writes")),
        }
    }

    /// The first call binds the home's socket, which makes this the home's server. So call it only once the store has
    /// been accepted.
    pub fn open_listeners(&mut self, registry: &Registry) -> anyhow::Result<Listeners> {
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
        let mut listeners = Listeners {
            unix: mio::net::UnixListener::from_std(unix.try_clone()?),
            network: None,
            signals: mio::net::UnixStream::from_std(signals.try_clone()?),
        };
        registry.register(&mut listeners.unix, UNIX, Interest::READABLE)?;
        registry.register(&mut listeners.signals, SIGNALS, Interest::READABLE)?;
        if let Some(network) = &self.network {
            network.set_nonblocking(true)?;
            let network = listeners.network.insert(mio::net::TcpListener::from_std(network.try_clone()?));
            registry.register(network, NETWORK, Interest::READABLE)?;
        }
        Ok(listeners)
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
        if let Err(error) = listen_address::remember(&self.options, self.network.as_ref()) {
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

    pub fn shut_down(self) {
        log("the server has stopped");
        if self.locks.iter().all(LockFile::is_held) {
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
