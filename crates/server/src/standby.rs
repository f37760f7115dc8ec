//! Waiting for the lead, or for the database. Whoever connects meanwhile is sent away.

use crate::election::{self, BEAT};
use crate::instance::{Instance, Listeners, SIGNALS};
use crate::lock_file::{LockFile, RENEWAL};
use crate::log;
use crate::peers::{Peers, Rights};
use mio::{Events, Poll};
use scalebox_protocol::{Call, FromServer, Link, RefusalKind, Reply, Request, ToServer};
use scalebox_store::Observed;
use std::io::Read;
use std::time::{Duration, Instant};

/// Well below the time after which a standby takes over, so that the leader is the first to reconnect to the database.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Time for `h0`'s agent to dial once more, and be told to end its tasks.
const SHUTDOWN_TIME: Duration = Duration::from_millis(200);

struct Standby {
    poll: Poll,
    listeners: Listeners,
    peers: Peers,
    /// Why this server does not lead.
    reason: String,
    /// What `h0`'s agent is told, once this machine is known not to be `h0`.
    agent_refusal: Option<&'static str>,
    is_stopping: bool,
}

/// Returns when this server leads, or with None when it has been stopped.
pub(crate) fn wait_for_lead(instance: &mut Instance) -> anyhow::Result<Option<Observed>> {
    let (mut standby, mut last_answer, mut last_renewal) = (None, Instant::now(), Instant::now());
    loop {
        let candidate = instance.candidate.as_mut().expect("only servers on a database stand by");
        let (polled, is_follower) = (candidate.poll_election(), candidate.is_follower);
        polled.iter().for_each(|(observed, _)| election::publish(&instance.options.home, observed));
        let (reason, pause) = match polled {
            Ok((observed, true)) => return Ok(Some(observed)),
            Ok(_) => {
                last_answer = Instant::now();
                (format!("another server leads on {}", instance.location), BEAT)
            }
            Err(error) if !instance.has_opened() => return Err(instance.open_error(error)),
            Err(error) => {
                (instance.open_error(error).to_string(), (last_answer.elapsed() / 4).clamp(BEAT, LONGEST_PAUSE))
            }
        };
        let standby = match &mut standby {
            Some(standby) => standby,
            None => standby.insert(Standby::new(instance)?),
        };
        if standby.reason != reason {
            log(format!("server {} is a standby: {reason}", std::process::id()));
            standby.reason = reason;
        }
        standby.agent_refusal = is_follower.then_some("another server has taken over, and its machine is h0 now");
        standby.serve_for(pause);
        if standby.is_stopping || !instance.locks.iter().all(LockFile::is_held) {
            instance.mark_stop();
            (standby.agent_refusal, standby.is_stopping) = (Some("the server is stopping"), false);
            standby.serve_for(SHUTDOWN_TIME);
            standby.peers.leave_open();
            return Ok(None);
        }
        if last_renewal.elapsed() > RENEWAL {
            last_renewal = Instant::now();
            instance.locks.iter().filter(|lock| lock.is_on_network).for_each(LockFile::renew);
        }
    }
}

impl Standby {
    fn new(instance: &mut Instance) -> anyhow::Result<Self> {
        let poll = Poll::new()?;
        let (listeners, peers) =
            (instance.open_listeners(poll.registry())?, Peers::new(poll.registry().try_clone()?, SIGNALS, None));
        Ok(Self { poll, listeners, peers, reason: String::new(), agent_refusal: None, is_stopping: false })
    }

    fn serve_for(&mut self, time: Duration) {
        let (until, mut events) = (Instant::now() + time, Events::with_capacity(64));
        while let Some(left) = until.checked_duration_since(Instant::now()).filter(|_| !self.is_stopping) {
            let _a_signal_may_interrupt = self.poll.poll(&mut events, Some(left));
            self.is_stopping = self.listeners.signals.read(&mut [0; 64]).is_ok();
            while self.listeners.network.as_ref().is_some_and(|network| network.accept().is_ok()) {}
            while self
                .listeners
                .unix
                .accept()
                .and_then(|(stream, _)| self.peers.add(Link::unix(stream), Rights::Owner))
                .is_ok()
            {}
            self.answer_peers();
        }
    }

    fn answer_peers(&mut self) {
        for peer in self.peers.matching(|_| true) {
            while let Some(message) = self.peers.receive(peer) {
                match (message, self.agent_refusal) {
                    (ToServer::Call(Call { id, request: Request::StopServer }), _) => {
                        self.is_stopping = true;
                        self.peers.send(peer, &FromServer::Answer(id, Ok(Reply::Done)));
                    }
                    (ToServer::Call(Call { id, .. }), _) => {
                        let refusal = RefusalKind::Unreachable.because(&self.reason);
                        self.peers.send(peer, &FromServer::Answer(id, Err(refusal)));
                    }
                    (_, Some(why)) => self.peers.refuse(peer, why.into()),
                    (_, None) => self.peers.close(peer),
                }
            }
        }
        self.peers.flush();
        self.peers.gone.clear();
    }
}
