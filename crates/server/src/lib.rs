//! The loop: take a batch of inputs, apply, commit once, release effects.

use scalebox_protocol::Home;
use std::net::SocketAddr;
use std::time::Duration;

pub struct Options {
    pub home: Home,
    pub listen: Option<SocketAddr>,
    pub store: Option<String>,
    pub host_timeout: Duration,
    pub background: bool,
}

/// Runs the server until it is stopped.
pub fn run(options: Options) -> anyhow::Result<()> {
    start_in_background(&options.home)
}

/// Returns once a server, whoever started it, takes connections.
pub fn start_in_background(home: &Home) -> anyhow::Result<()> {
    anyhow::bail!("this build has no server for {}", home.0.display())
}
