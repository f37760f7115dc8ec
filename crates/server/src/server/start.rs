//! Opening what a server needs, in an order that leaves nothing changed if it is refused.

use super::{LAST_RESERVED, Server, WAKER, clock};
use crate::election::{self, BEAT, Term};
use crate::instance::Instance;
use crate::peers::Peers;
use crate::tls_identity::TlsIdentity;
use crate::workers::Workers;
use crate::{log, standby};
use anyhow::Context;
use mio::{Poll, Waker};
use scalebox_engine::{Config, Engine};
use scalebox_protocol::ServerView;
use std::sync::Arc;
use std::time::Instant;

/// Enough that the apps which `/metrics` lists stay in memory.
const APPS_KEPT_IN_MEMORY: usize = scalebox_model::limits::APPS_IN_METRICS + 28;

impl Server {
    /// On PostgreSQL it first waits for the lead, and gives None if it is stopped meanwhile.
    pub fn start(mut instance: Instance) -> anyhow::Result<Option<Self>> {
        loop {
            let poll = Poll::new()?;
            let waker = Arc::new(Waker::new(poll.registry(), WAKER)?);
            let mut term = None;
            if instance.candidate.is_some() {
                let Some(observed) = standby::wait_for_lead(&mut instance)? else {
                    instance.shut_down();
                    return Ok(None);
                };
                term = instance.candidate.as_mut().map(|candidate| candidate.begin_term(observed, waker.clone()));
            }
            let clock_origin = Instant::now();
            match load(&instance, term.as_mut(), clock_origin) {
                Ok(loaded) => return Self::assemble(instance, term, loaded, (poll, waker), clock_origin).map(Some),
                Err(error) if term.is_some() && instance.has_opened() => log(instance.open_error(error)),
                Err(error) => return Err(instance.open_error(error)),
            }
            std::thread::sleep(4 * BEAT);
        }
    }

    fn assemble(
        mut instance: Instance,
        term: Option<Term>,
        (engine, identity): (Engine, Option<TlsIdentity>),
        (poll, waker): (Poll, Arc<Waker>),
        clock_origin: Instant,
    ) -> anyhow::Result<Self> {
        let threads = scalebox_outside::Threads::new().context("cannot start a thread")?;
        let (listeners, home) = (instance.open_listeners(poll.registry())?, instance.options.home.clone());
        let listening = engine.config().server.listen.as_ref().map(|at| format!(", listening on {at}"));
        let leading = term.as_ref().map(|term| format!(", as the leader of epoch {}", term.observed.leader.epoch));
        let details: String = listening.into_iter().chain(leading).collect();
        log(format!("server {} is up in {}{details}", std::process::id(), home.0.display()));
        let large_messages = crate::large_messages::LargeMessages::new(threads.clone(), waker.clone());
        Ok(Self {
            peers: Peers::new(poll.registry().try_clone()?, LAST_RESERVED, Some(large_messages)),
            workers: Workers::new(instance.location.clone(), threads.clone(), waker.clone()),
            providers: crate::providers::Providers::new(threads, waker.clone()),
            senders: crate::senders::Senders::new(waker),
            dashboards: Vec::new(),
            dashboard_tokens: Default::default(),
            web: None,
            batch: Default::default(),
            group_commit: Default::default(),
            stop: None,
            restore: None,
            idle_since: None,
            last_reading: Instant::now(),
            last_agent: scalebox_engine::PeerId(0),
            last_renewal: clock_origin,
            next_probe: None,
            accept_again: None,
            engine,
            clock_origin,
            home,
            instance,
            term,
            poll,
            listeners,
            identity,
        })
    }
}

fn load(
    instance: &Instance,
    term: Option<&mut Term>,
    clock_origin: Instant,
) -> anyhow::Result<(Engine, Option<TlsIdentity>)> {
    let home = &instance.options.home;
    let mut store = instance.writer(term.as_ref().map(|term| term.observed.leader))?;
    let listen = instance.network.as_ref().map(|listener| listener.local_addr()).transpose()?;
    let identity = listen.map(|address| TlsIdentity::load(&mut store, home, address)).transpose()?;
    if let (Some(term), Some(identity)) = (term, &identity) {
        term.observed.fingerprint = Some(identity.fingerprint.clone());
        election::publish(home, &term.observed);
    }
    let server = ServerView {
        pid: std::process::id(),
        version: env!("CARGO_PKG_VERSION").into(),
        home: home.0.display().to_string(),
        listen: listen.map(|address| address.to_string()),
        store: instance.location.to_string(),
        unwritable: None,
    };
    let config = Config {
        host_timeout: instance.options.host_timeout.as_micros() as u64,
        default_data_root: home.default_data_root().display().to_string(),
        server,
        apps_kept_in_memory: APPS_KEPT_IN_MEMORY,
    };
    Ok((Engine::load(Box::new(store), config, clock(clock_origin)).map_err(|(_, error)| error)?, identity))
}
