//! Waiting for the lead, or for the database. Whoever connects meanwhile is sent away.

use crate::claim::{Claim, RENEWAL};
use crate::election::{self, BEAT};
use crate::log;
use crate::peers::{Peers, Rights};
use crate::seat::{Doors, SIGNALS, Seat};
use mio::{Events, Poll};
use scalebox_protocol::{Call, FromServer, Link, RefusalKind, Reply, Request, ToServer};
use scalebox_store::Observed;
use std::io::Read;
use std::time::{Duration, Instant};

/// Well below a standby's patience, so that the leader is the first to be back.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Time for `h0`'s agent to dial once more, and be told to end its tasks.
const FAREWELL: Duration = Duration::from_millis(200);

struct Standby {
    poll: Poll,
    doors: Doors,
    peers: Peers,
    /// Why it does not lead.
    reason: String,
    /// Set once this machine is known not to be `h0`.
    dismissal: Option<&'static str>,
    is_stopping: bool,
}

/// Returns when this server leads, or with None when it has been stopped.
pub(crate) fn wait_for_lead(seat: &mut Seat) -> anyhow::Result<Option<Observed>> {
    let (mut standby, mut last_answer, mut last_renewal) = (None, Instant::now(), Instant::now());
    loop {
        let candidate = seat.candidate.as_mut().expect("only servers on a database stand by");
        let (looked, follows) = (candidate.look(), candidate.follows);
        looked.iter().for_each(|(observed, _)| election::publish(&seat.options.home, observed));
        let (reason, pause) = match looked {
            Ok((observed, true)) => return Ok(Some(observed)),
            Ok(_) => {
                last_answer = Instant::now();
                (format!("another server leads on {}", seat.location), BEAT)
            }
            Err(error) if !seat.has_opened() => return Err(seat.unopened(error)),
            Err(error) => (seat.unopened(error).to_string(), (last_answer.elapsed() / 4).clamp(BEAT, LONGEST_PAUSE)),
        };
        let standby = match &mut standby {
            Some(standby) => standby,
            None => standby.insert(Standby::new(seat)?),
        };
        if standby.reason != reason {
            log(format!("server {} is a standby: {reason}", std::process::id()));
            standby.reason = reason;
        }
        standby.dismissal = follows.then_some("another server has taken over, and its machine is h0 now");
        standby.attend(pause);
        if standby.is_stopping || !seat.claims.iter().all(Claim::is_held) {
            seat.mark_stop();
            (standby.dismissal, standby.is_stopping) = (Some("the server is stopping"), false);
            standby.attend(FAREWELL);
            standby.peers.leave_open();
            return Ok(None);
        }
        if last_renewal.elapsed() > RENEWAL {
            last_renewal = Instant::now();
            seat.claims.iter().filter(|claim| claim.is_on_network).for_each(Claim::renew);
        }
    }
}

impl Standby {
    fn new(seat: &mut Seat) -> anyhow::Result<Self> {
        let poll = Poll::new()?;
        let (doors, peers) = (seat.open_doors(poll.registry())?, Peers::new(poll.registry().try_clone()?, SIGNALS));
        Ok(Self { poll, doors, peers, reason: String::new(), dismissal: None, is_stopping: false })
    }

    fn attend(&mut self, time: Duration) {
        let (until, mut events) = (Instant::now() + time, Events::with_capacity(64));
        while let Some(left) = until.checked_duration_since(Instant::now()).filter(|_| !self.is_stopping) {
            let _a_signal_may_interrupt = self.poll.poll(&mut events, Some(left));
            self.is_stopping = self.doors.signals.read(&mut [0; 64]).is_ok();
            while self.doors.network.as_ref().is_some_and(|network| network.accept().is_ok()) {}
            while self
                .doors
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
                match (message, self.dismissal) {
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
