//! The wait in the agent's and the runner's event loops.

use std::io;
use std::time::Duration;

/// A signal ends the wait early, with no events and no error.
pub fn wait(poll: &mut mio::Poll, events: &mut mio::Events, timeout: Option<Duration>) -> io::Result<()> {
    poll.poll(events, timeout)
        .or_else(|error| if error.kind() == io::ErrorKind::Interrupted { Ok(()) } else { Err(error) })
}
