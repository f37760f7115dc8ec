//! The agent's own log.

use std::io::Write;

/// A log that cannot be written, as on a full disk, must not end the agent.
pub fn warn(message: std::fmt::Arguments) {
    let _ = writeln!(std::io::stderr(), "scalebox agent: {message}");
}
