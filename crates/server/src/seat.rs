//! What a server's process holds whether or not it leads: the home, the store's place, and its sockets.

use crate::claim::{Claim, is_on_network};
use crate::election::Candidate;
use crate::head_agent::HeadAgent;
use crate::{Options, identity, log, replace_file, secrets};
use anyhow::{Context, anyhow, bail};
use mio::{Interest, Registry, Token};
use scalebox_engine::Stored;
use scalebox_protocol::{Home, listen_unix, private_file};
use scalebox_store::{Leadership, Location, Postgres, SqliteFile, Writer};
use signal_hook::consts::{SIGINT, SIGTERM};
use std::io::{self, Read};
use std::net::TcpListener;
use std::os::unix::net::{UnixListener, UnixStream};

pub(crate) const UNIX: Token = Token(0);
pub(crate) const NETWORK: Token = Token(1);
pub(crate) const SIGNALS: Token = Token(2);

/// A file that a server gives up when it starts on a full disk. Even to read the store, it needs a little room.
const RESERVE: &str = "reserve";
const RESERVE_BYTES: u64 = 128 << 10;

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
    pub fn take(options: Options) -> anyhow::Result<Self> {
        let database = options.store.as_deref().filter(|url| Postgres::is_url(url)).map(database_at).transpose()?;
        options.home.create()?;
        if !has_room(&options.home) {
            let _there_may_be_none = std::fs::remove_file(options.home.0.join(RESERVE));
        }
        let mut claims = vec![Claim::take(options.home.0.join("server.lock"))?];
        let location = match &database {
            Some(database) => Location::Postgres(Box::new(database.clone())),
            None => Location::Sqlite(store_file(&options, &mut claims)?),
        };
        let listen = |address| TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"));
        let network = options.listen.map(listen).transpose()?;
        let addresses = network.as_ref().map(TcpListener::local_addr).transpose()?.map(identity::addresses_of);
        let candidate = database.map(|database| Candidate::new(database, addresses.unwrap_or_default()));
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
                if has_room(&self.options.home)
                    && let Err(error) = set_reserve_aside(&self.options.home)
                {
                    log(format!("cannot set disk space aside: {error}"));
                }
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
        let Options { home, store, background, .. } = &self.options;
        let _there_may_be_none = [home.stopped_marker(), home.foreground_marker()].map(std::fs::remove_file);
        let _there_may_be_none = std::fs::remove_dir_all(crate::transfers_dir(home));
        if self.candidate.is_none() {
            let _there_may_be_none = std::fs::remove_file(home.leader_file());
        }
        if store.is_some() {
            replace_file(&home.store_file(), &self.location.to_string())?;
        } else if let Some(last) = home.last_store().filter(|_| !background) {
            log(format!("the last server here kept its state in {last}; this one keeps it in {}", self.location));
            std::fs::remove_file(home.store_file())?;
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

fn database_at(url: &str) -> anyhow::Result<Postgres> {
    let database = Postgres::from_url(url).map_err(|error| anyhow!("cannot use the URL of --store: {error}"))?;
    secrets::hide_argument(url, &database.to_string());
    Ok(database)
}

fn store_file(options: &Options, claims: &mut Vec<Claim>) -> anyhow::Result<SqliteFile> {
    let inherited = if options.background { inherited_store(&options.home)? } else { None };
    let path = match options.store.as_ref().or(inherited.as_ref()) {
        None => options.home.0.join("state.db"),
        Some(url) => match url.split_once("://") {
            Some((scheme, _)) if scheme != "sqlite" => {
                bail!("there is no {scheme} store: --store takes a postgres:// URL or the path of a SQLite file")
            }
            split => {
                let path = std::path::absolute(split.map_or(url.as_str(), |(_, path)| path))?;
                claims
                    .push(Claim::take(path.with_added_extension("lock")).with_context(|| path.display().to_string())?);
                path
            }
        },
    };
    // SQLite gives its side files the mode of this one.
    private_file().open(&path).with_context(|| format!("cannot open the store {}", path.display()))?;
    Ok(SqliteFile { exclusive: is_on_network(&path)?, path })
}

/// A server that starts by itself goes on with the file that the last one used, or does not start.
fn inherited_store(home: &Home) -> anyhow::Result<Option<String>> {
    match home.last_store() {
        Some(store) if !std::path::Path::new(&store).is_file() => {
            bail!("its last server kept the state in {store}; run `scalebox server start --store URL`")
        }
        store => Ok(store),
    }
}

fn has_room(home: &Home) -> bool {
    rustix::fs::statvfs(&home.0).is_ok_and(|disk| disk.f_bavail * disk.f_frsize > 4 * RESERVE_BYTES)
}

fn set_reserve_aside(home: &Home) -> io::Result<()> {
    let mut file = private_file().append(true).open(home.0.join(RESERVE))?;
    io::copy(&mut io::repeat(1).take(RESERVE_BYTES.saturating_sub(file.metadata()?.len())), &mut file).map(drop)
}

fn watch_signals() -> io::Result<UnixStream> {
    let (reader, writer) = UnixStream::pair()?;
    reader.set_nonblocking(true)?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
    }
    Ok(reader)
}
