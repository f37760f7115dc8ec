//! Opening what a server needs, in an order that leaves nothing changed if it is refused.

use super::{LAST_RESERVED, NETWORK, SIGNALS, Server, UNIX, WAKER, clock};
use crate::claim::{Claim, is_on_network};
use crate::head_agent::HeadAgent;
use crate::identity::Identity;
use crate::peers::Peers;
use crate::workers::Workers;
use crate::{Options, log};
use anyhow::{Context, anyhow, bail};
use mio::net::{TcpListener, UnixListener, UnixStream};
use mio::{Interest, Poll, Waker};
use scalebox_engine::{Config, Engine};
use scalebox_protocol::{Home, ServerView, listen_unix, private_file};
use scalebox_store::SqliteFile;
use signal_hook::consts::{SIGINT, SIGTERM};
use std::io::Read;
use std::time::Instant;

/// A file that a server gives up when it starts on a full disk. Even to read the store, it needs a little room.
const RESERVE: &str = "reserve";
const RESERVE_BYTES: u64 = 128 << 10;

impl Server {
    pub fn start(options: &Options) -> anyhow::Result<Self> {
        let home = options.home.clone();
        home.create()?;
        let has_room = rustix::fs::statvfs(&home.0).is_ok_and(|disk| disk.f_bavail * disk.f_frsize > 4 * RESERVE_BYTES);
        if !has_room {
            let _there_may_be_none = std::fs::remove_file(home.0.join(RESERVE));
        }
        let mut claims = vec![Claim::take(home.0.join("server.lock"))?];
        let file = store_file(options, &mut claims)?;
        let unopened = |error| anyhow!("cannot open the store {}: {error}", file.path.display());
        let store = file.writer().map_err(unopened)?;

        let poll = Poll::new()?;
        let network = options.listen.map(|address| {
            let mut listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
            poll.registry().register(&mut listener, NETWORK, Interest::READABLE)?;
            anyhow::Ok((Identity::load(&home, listener.local_addr()?)?, listener))
        });
        let network = network.transpose()?;
        let listen = network.as_ref().map(|(identity, _)| identity.address.to_string());
        let epoch = Instant::now();
        let engine = Engine::load(Box::new(store), config(options, listen.clone()), clock(epoch))
            .map_err(|(_, error)| unopened(error))?;

        set_markers(&home, options.background)?;
        if has_room && let Err(error) = set_reserve_aside(&home) {
            log(format!("cannot set disk space aside: {error}"));
        }
        let signals = watch_signals(&poll)?;
        let unix = listen_unix(&home.server_socket())?;
        unix.set_nonblocking(true)?;
        let mut unix = UnixListener::from_std(unix);
        poll.registry().register(&mut unix, UNIX, Interest::READABLE)?;
        log(format!(
            "server {} is up in {}{}",
            std::process::id(),
            home.0.display(),
            listen.map(|at| format!(", listening on {at}")).unwrap_or_default()
        ));
        let waker = std::sync::Arc::new(Waker::new(poll.registry(), WAKER)?);
        Ok(Self {
            peers: Peers::new(poll.registry().try_clone()?, LAST_RESERVED),
            workers: Workers::new(file, waker.clone()),
            couriers: crate::couriers::Couriers::new(waker),
            head_agent: HeadAgent::new(options.background),
            leaves_when_idle: options.background,
            dashboards: Vec::new(),
            dashboard_tokens: Default::default(),
            web: None,
            batch: Default::default(),
            stop: None,
            idle_since: None,
            last_renewal: epoch,
            next_probe: None,
            accept_again: None,
            engine,
            epoch,
            home,
            claims,
            poll,
            signals,
            unix,
            network,
        })
    }
}

fn store_file(options: &Options, claims: &mut Vec<Claim>) -> anyhow::Result<SqliteFile> {
    let path = match options.store.as_deref() {
        None => options.home.0.join("state.db"),
        Some(url) => match url.split_once("://") {
            Some((scheme, _)) if scheme != "sqlite" => {
                bail!("this version has no {scheme} store: --store takes the path of a SQLite file")
            }
            split => {
                let path = std::path::absolute(split.map_or(url, |(_, path)| path))?;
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

fn config(options: &Options, listen: Option<String>) -> Config {
    let (pid, version) = (std::process::id(), env!("CARGO_PKG_VERSION").into());
    Config {
        host_timeout: options.host_timeout.as_micros() as u64,
        default_data_root: options.home.default_data_root().display().to_string(),
        server: ServerView { pid, version, home: options.home.0.display().to_string(), listen, unwritable: None },
    }
}

fn set_markers(home: &Home, background: bool) -> std::io::Result<()> {
    let _there_may_be_none = [home.stopped_marker(), home.foreground_marker()].map(std::fs::remove_file);
    if background { Ok(()) } else { private_file().open(home.foreground_marker()).map(drop) }
}

fn set_reserve_aside(home: &Home) -> std::io::Result<()> {
    let mut file = private_file().append(true).open(home.0.join(RESERVE))?;
    std::io::copy(&mut std::io::repeat(1).take(RESERVE_BYTES.saturating_sub(file.metadata()?.len())), &mut file)
        .map(drop)
}

fn watch_signals(poll: &Poll) -> std::io::Result<UnixStream> {
    let (reader, writer) = std::os::unix::net::UnixStream::pair()?;
    reader.set_nonblocking(true)?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::low_level::pipe::register(signal, writer.try_clone()?)?;
    }
    let mut reader = UnixStream::from_std(reader);
    poll.registry().register(&mut reader, SIGNALS, Interest::READABLE)?;
    Ok(reader)
}
