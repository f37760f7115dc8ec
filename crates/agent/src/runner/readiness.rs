//! Runs a service's `ready` command beside it, again and again, until that passes.

use super::process::Process;
use super::programs::Programs;
use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Readiness {
    /// When the next probe starts, or the running one is killed.
    pub deadline: Instant,
    pause: Duration,
}

impl Readiness {
    pub fn new() -> Self {
        Self { deadline: Instant::now() + FIRST_PAUSE, pause: FIRST_PAUSE }
    }

    /// Call it after the service's children have been collected. An error means that the probe cannot start.
    pub fn has_passed(&mut self, service: &mut Process, programs: &mut Programs) -> Result<bool, String> {
        let now = Instant::now();
        match (service.probe, service.probe_passed.take()) {
            (_, Some(true)) => return Ok(true),
            (_, Some(false)) => {
                self.pause = (self.pause * 2).min(LONGEST_PAUSE);
                self.deadline = now + self.pause;
            }
            _ if now < self.deadline => {}
            (None, None) => match programs.start_probe() {
                Err(message) if scalebox_outside::ends_in_shortage(&message) => self.deadline = now + LONGEST_PAUSE,
                started => (service.probe, self.deadline) = (Some(started?), now + TIMEOUT),
            },
            (Some(probe), None) => {
                // SAFETY: it only sends a signal, to the group of a child that has not been collected.
                unsafe { libc::killpg(probe, libc::SIGKILL) };
                self.deadline = now + TIMEOUT;
            }
        }
        Ok(false)
    }
}
