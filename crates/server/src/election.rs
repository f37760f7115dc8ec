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
/// A standby counts its own beats and not seconds, so a database that stalls every server deposes no leader.
const BEATS_FOR_SILENT_LEADER: u32 = 20;
const BEATS_FOR_DEAD_LEADER: u32 = 2;

pub(crate) struct ElectionCandidate {
    pub database: Postgres,
    id: i32,
    addresses: Vec<String>,
    election: Option<Election>,
    /// The leader and its count of beats as last seen. `unchanged_beats` counts our own beats since they changed.
    last_seen: Option<(Leadership, Option<i64>)>,
    unchanged_beats: u32,
    /// How long to wait for a leader that has no session. After an outage of the database this is long, since the
    /// leader is reconnecting too.
    beats_to_wait: u32,
    /// Whether another server has been seen to beat as the leader.
    pub is_follower: bool,
}

/// One term as the leader. It beats on a thread of its own, so that a long turn of the loop does not cost the lead.
pub(crate) struct Term {
    pub observed: Observed,
    updates: Receiver<Stored<Observed>>,
    _ends_the_thread: Sender<()>,
}

impl ElectionCandidate {
    pub fn new(database: Postgres, addresses: Vec<String>) -> Self {
        let id = (i32::from_le_bytes(random_bytes()) & i32::MAX).max(1);
        Self {
            database,
            id,
            addresses,
            election: None,
            last_seen: None,
            unchanged_beats: 0,
            beats_to_wait: 0,
            is_follower: false,
        }
    }

    /// Beats once, and takes the lead if the leader has been silent for long enough. The flag says whether this server
    /// now leads.
    pub fn poll_election(&mut self) -> Stored<(Observed, bool)> {
        let polled = self.beat_and_take_over();
        if polled.is_err() {
            self.start_afresh();
        }
        polled
    }

    fn start_afresh(&mut self) {
        (self.election, self.last_seen, self.beats_to_wait, self.is_follower) =
            (None, None, BEATS_FOR_SILENT_LEADER, false);
    }

    fn beat_and_take_over(&mut self) -> Stored<(Observed, bool)> {
        let election = match &self.election {
            Some(election) => election,
            None => self.election.insert(Election::join(&self.database, self.id, &self.addresses)?),
        };
        let seen = election.beat()?;
        let current = (seen.leader, seen.leader_beats);
        let last_seen = self.last_seen.replace(current);
        self.unchanged_beats = if last_seen == Some(current) { self.unchanged_beats + 1 } else { 0 };
        if seen.leader_beats.is_some() {
            self.beats_to_wait = BEATS_FOR_DEAD_LEADER;
            self.is_follower |= last_seen.is_some_and(|last| last != current);
        }
        let beats_to_wait = if seen.leader_beats.is_some() { BEATS_FOR_SILENT_LEADER } else { self.beats_to_wait };
        let is_due = seen.leader.server == self.id || self.unchanged_beats >= beats_to_wait;
        Ok(match is_due.then(|| election.take_over(seen.leader)).transpose()?.flatten() {
            Some(leader) => (Observed { leader, leader_beats: None, ..seen }, true),
            None => (seen, false),
        })
    }

    /// `observed` is what [`ElectionCandidate::poll_election`] returned when it took the lead.
    pub fn begin_term(&mut self, observed: Observed, waker: Arc<Waker>) -> Term {
        let election = self.election.take().expect("it has just been elected");
        self.start_afresh();
        let ((sender, updates), (_ends_the_thread, ended)) = (channel(), channel());
        let mut known = observed.clone();
        scalebox_outside::start_thread(move || {
            let tell = |updates| drop((sender.send(updates), waker.wake()));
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
        Term { observed, updates, _ends_the_thread }
    }
}

impl Term {
    /// Says whether `observed` has changed. An error ends the term.
    pub fn catch_up(&mut self) -> Stored<bool> {
        let latest = self.updates.try_iter().last().transpose()?;
        Ok(latest.map(|observed| self.observed = observed).is_some())
    }
}

/// Writes the servers' addresses and secret to the home, where commands and `h0`'s agent find them even after this
/// server has died.
pub(crate) fn publish(home: &Home, observed: &Observed) {
    let Observed { addresses, secret, fingerprint, .. } = observed.clone();
    let token = JoinToken { addresses, fingerprint: fingerprint.unwrap_or_default(), secret };
    if let Err(error) = replace_file(&home.leader_file(), &token.to_string()) {
        log(error);
    }
}
