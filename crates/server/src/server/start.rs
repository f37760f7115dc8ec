//! Opening what a server needs, in an order that leaves nothing changed if it is refused.

use super::{LAST_RESERVED, Server, WAKER, clock};
use crate::election::{self, BEAT, Term};
use crate::identity::Identity;
use crate::peers::Peers;
use crate::seat::Seat;
use crate::workers::Workers;
use crate::{log, standby};
use anyhow::Context;
use mio::{Poll, Waker};
use scalebox_engine::{Config, Engine};
use scalebox_protocol::ServerView;
use std::sync::Arc;
use std::time::Instant;

/// Enough that those in `/metrics` stay.
const APPS_KEPT_IN_MEMORY: usize = scalebox_model::limits::APPS_IN_METRICS + 28;

impl Server {
    /// On PostgreSQL it first waits for the lead, and gives None if it is stopped meanwhile.
    pub fn start(mut seat: Seat) -> anyhow::Result<Option<Self>> {
        loop {
            let poll = Poll::new()?;
            let waker = Arc::new(Waker::new(poll.registry(), WAKER)?);
            let mut term = None;
            if seat.candidate.is_some() {
                let Some(observed) = standby::wait_for_lead(&mut seat)? else {
                    seat.leave();
                    return Ok(None);
                };
                term = seat.candidate.as_mut().map(|candidate| candidate.begin_term(observed, waker.clone()));
            }
            let epoch = Instant::now();
            match load(&seat, term.as_mut(), epoch) {
                Ok(loaded) => return Self::assemble(seat, term, loaded, (poll, waker), epoch).map(Some),
                Err(error) if term.is_some() && seat.has_opened() => log(seat.unopened(error)),
                Err(error) => return Err(seat.unopened(error)),
            }
            std::thread::sleep(4 * BEAT);
        }
    }

    fn assemble(
        mut seat: Seat,
        term: Option<Term>,
        (engine, identity): (Engine, Option<Identity>),
        (poll, waker): (Poll, Arc<Waker>),
        epoch: Instant,
    ) -> anyhow::Result<Self> {
        let threads = scalebox_outside::Threads::new().context("cannot start a thread")?;
        let (doors, home) = (seat.open_doors(poll.registry())?, seat.options.home.clone());
        let listening = engine.config.server.listen.as_ref().map(|at| format!(", listening on {at}"));
        let leading = term.as_ref().map(|term| format!(", as the leader of epoch {}", term.observed.leader.epoch));
        let details: String = listening.into_iter().chain(leading).collect();
        log(format!("server {} is up in {}{details}", std::process::id(), home.0.display()));
        Ok(Self {
            peers: Peers::new(poll.registry().try_clone()?, LAST_RESERVED),
            workers: Workers::new(seat.location.clone(), threads.clone(), waker.clone()),
            errands: crate::errands::Errands::new(threads, waker.clone()),
            couriers: crate::couriers::Couriers::new(waker),
            dashboards: Vec::new(),
            dashboard_tokens: Default::default(),
            web: None,
            batch: Default::default(),
            stop: None,
            restore: None,
            idle_since: None,
            last_reading: Instant::now(),
            last_agent: scalebox_engine::PeerId(0),
            last_renewal: epoch,
            next_probe: None,
            accept_again: None,
            engine,
            epoch,
            home,
            seat,
            term,
            poll,
            doors,
            identity,
        })
    }
}

fn load(seat: &Seat, term: Option<&mut Term>, epoch: Instant) -> anyhow::Result<(Engine, Option<Identity>)> {
    let home = &seat.options.home;
    let mut store = seat.writer(term.as_ref().map(|term| term.observed.leader))?;
    let listen = seat.network.as_ref().map(|listener| listener.local_addr()).transpose()?;
    let identity = listen.map(|address| Identity::load(&mut store, home, address)).transpose()?;
    if let (Some(term), Some(identity)) = (term, &identity) {
        term.observed.fingerprint = Some(identity.fingerprint.clone());
        election::publish(home, &term.observed);
    }
    let server = ServerView {
        pid: std::process::id(),
        version: env!("CARGO_PKG_VERSION").into(),
        home: home.0.display().to_string(),
        listen: listen.map(|address| address.to_string()),
        store: seat.location.to_string(),
        unwritable: None,
    };
    let config = Config {
        host_timeout: seat.options.host_timeout.as_micros() as u64,
        default_data_root: home.default_data_root().display().to_string(),
        server,
        apps_kept_in_memory: APPS_KEPT_IN_MEMORY,
    };
    Ok((Engine::load(Box::new(store), config, clock(epoch)).map_err(|(_, error)| error)?, identity))
}
