//! A program cannot start because the host is short of processes, memory or open files. The runner takes some of
//! these itself, so it makes room by ending its slot, and the server starts another later.

use super::{Slot, Stage};
use crate::runner::AgentLink;
use crate::runner::programs::Hook;
use crate::wire::FromRunner;
use scalebox_model::limits;
use scalebox_outside::ends_in_shortage;
use std::time::{Duration, Instant};

const TEARDOWN_PAUSE: Duration = Duration::from_millis(100);

/// `teardown.sh` has no later slot to run in, so it waits for room.
pub(super) struct LateTeardown {
    next_try: Instant,
    last_try: Instant,
}

impl Slot {
    /// Says whether a shortage is why the program could not start.
    pub(super) fn ends_for_shortage(&mut self, agent: &mut AgentLink, message: &str) -> bool {
        let is_short = ends_in_shortage(message);
        if is_short {
            agent.send(&FromRunner::Shortage(message.into()));
            self.wind_down(agent);
            if !self.has_run_anything {
                self.stage = Stage::Ended(None);
            }
        }
        is_short
    }

    /// Says whether the hook's failure to start has been dealt with.
    pub(super) fn puts_off_hook(&mut self, agent: &mut AgentLink, hook: Hook, message: &str) -> bool {
        let now = Instant::now();
        if let Some(late) = &mut self.late_teardown {
            late.next_try = now + TEARDOWN_PAUSE;
            return ends_in_shortage(message) && now < late.last_try;
        }
        let is_short = self.ends_for_shortage(agent, message);
        if is_short && hook == Hook::Teardown {
            let last_try = now + Duration::from_secs(limits::TEARDOWN_SECONDS);
            self.late_teardown = Some(LateTeardown { next_try: now + TEARDOWN_PAUSE, last_try });
        }
        is_short
    }

    pub(super) fn teardown_due(&self) -> Option<Instant> {
        self.late_teardown.as_ref().filter(|_| self.running.is_none()).map(|late| late.next_try)
    }
}
