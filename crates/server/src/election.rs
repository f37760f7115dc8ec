//! When to take the lead of the servers on one database, and noticing that it has been lost.

use crate::log;
use mio::Waker;
use scalebox_engine::{StoreError, Stored};
use scalebox_protocol::{Home, JoinToken, random_bytes, replace_file};
use scalebox_store::{Election, Leadership, Observed, Postgres};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

pub(crate) const BEAT: Duration = Duration::from_millis(250);
/// Patience is counted in a standby's own beats, so a database that stalls everyone deposes no one.
const BEATS_FOR_SILENT_LEADER: u32 = 20;
const BEATS_FOR_DEAD_LEADER: u32 = 2;

pub(crate) struct Candidate {
    pub database: Postgres,
    id: i32,
    addresses: Vec<String>,
    election: Option<Election>,
    /// The leader and its beats at the last look, and for how many looks they have been so.
    last_look: Option<(Leadership, Option<i64>)>,
    same_looks: u32,
    /// For a leader with no session. It is long after the database was away, since the leader too is reconnecting.
    patience: u32,
    /// Whether another server has been seen to beat as the leader.
    pub follows: bool,
}

/// Goes on beating on a thread of its own, so that a long turn of the loop does not cost the lead.
pub(crate) struct Term {
    pub observed: Observed,
    news: Receiver<Stored<Observed>>,
    _ends_the_thread: Sender<()>,
}

impl Candidate {
    pub fn new(database: Postgres, addresses: Vec<String>) -> Self {
        let id = (i32::from_le_bytes(random_bytes()) & i32::MAX).max(1);
        Self { database, id, addresses, election: None, last_look: None, same_looks: 0, patience: 0, follows: false }
    }

    /// Beats once, and takes the lead if that is due. Says whether it has.
    pub fn look(&mut self) -> Stored<(Observed, bool)> {
        let looked = self.look_and_take_over();
        if looked.is_err() {
            self.start_afresh();
        }
        looked
    }

    fn start_afresh(&mut self) {
        (self.election, self.last_look, self.patience, self.follows) = (None, None, BEATS_FOR_SILENT_LEADER, false);
    }

    fn look_and_take_over(&mut self) -> Stored<(Observed, bool)> {
        let election = match &self.election {
            Some(election) => election,
            None => self.election.insert(Election::join(&self.database, self.id, &self.addresses)?),
        };
        let seen = election.beat()?;
        let look = (seen.leader, seen.leader_beats);
        let last_look = self.last_look.replace(look);
        self.same_looks = if last_look == Some(look) { self.same_looks + 1 } else { 0 };
        if seen.leader_beats.is_some() {
            self.patience = BEATS_FOR_DEAD_LEADER;
            self.follows |= last_look.is_some_and(|last| last != look);
        }
        let patience = if seen.leader_beats.is_some() { BEATS_FOR_SILENT_LEADER } else { self.patience };
        let is_due = seen.leader.server == self.id || self.same_looks >= patience;
        Ok(match is_due.then(|| election.take_over(seen.leader)).transpose()?.flatten() {
            Some(leader) => (Observed { leader, leader_beats: None, ..seen }, true),
            None => (seen, false),
        })
    }

    /// For what [`Candidate::look`] gave when it took the lead.
    pub fn begin_term(&mut self, observed: Observed, waker: Arc<Waker>) -> Term {
        let election = self.election.take().expect("it has just been elected");
        self.start_afresh();
        let ((sender, news), (_ends_the_thread, ended)) = (channel(), channel());
        let mut known = observed.clone();
        scalebox_outside::start_thread(move || {
            let tell = |news| drop((sender.send(news), waker.wake()));
            while ended.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout) {
                match election.beat().map(|seen| Observed { leader_beats: None, ..seen }) {
                    Ok(seen) if seen == known => {}
                    Ok(seen) if seen.leader == known.leader => {
                        known = seen.clone();
                        tell(Ok(seen));
                    }
                    Ok(_) => return tell(Err(StoreError("another server has become the leader".into()))),
                    Err(error) => return tell(Err(error)),
                }
            }
        });
        Term { observed, news, _ends_the_thread }
    }
}

impl Term {
    /// Says whether `observed` has changed. An error ends the term.
    pub fn catch_up(&mut self) -> Stored<bool> {
        let latest = self.news.try_iter().last().transpose()?;
        Ok(latest.map(|observed| self.observed = observed).is_some())
    }
}

/// Leaves the way to the leader where commands and `h0`'s agent find it, even when this server has died.
pub(crate) fn publish(home: &Home, observed: &Observed) {
    let Observed { addresses, secret, fingerprint, .. } = observed.clone();
    let token = JoinToken { addresses, fingerprint: fingerprint.unwrap_or_default(), secret };
    if let Err(error) = replace_file(&home.leader_file(), &token.to_string()) {
        log(error);
    }
}
