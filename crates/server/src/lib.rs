//! The loop: take a batch of inputs, apply, commit once, release effects.
//!
//! One thread owns the sockets, the engine and the store's writer, so a call costs no hand-over between threads.
//! While it waits for the disk, the next batch gathers in the sockets' buffers.

mod background;
mod blobs;
mod code_archive;
mod election;
mod head_agent;
mod instance;
mod large_messages;
mod listen_address;
mod location;
mod lock_file;
mod on_end;
mod peers;
mod providers;
mod reserve;
mod secrets;
mod senders;
mod server;
mod standby;
mod tls_identity;
mod workers;

pub use background::start_in_background;

use anyhow::Context;
use scalebox_protocol::Home;
use std::net::SocketAddr;
use std::time::Duration;

pub struct Options {
    pub home: Home,
    pub listen: Option<SocketAddr>,
    /// A `postgres://` URL, or the path of a SQLite file. None is the last server's, at first `state.db` in the home.
    pub store: Option<String>,
    pub host_timeout: Duration,
    /// Started by [`start_in_background`]: it reports to its starter, and leaves when it has been idle for long.
    pub background: bool,
}

/// Runs the server until it is stopped.
pub fn run(options: Options) -> anyhow::Result<()> {
    if options.background {
        background::detach();
    }
    let (background, unstarted) =
        (options.background, format!("cannot start a server in {}", options.home.0.display()));
    let started = instance::Instance::acquire(options).and_then(server::Server::start).context(unstarted);
    if background {
        background::report(&started);
    }
    let mut next = started?;
    while let Some(server) = next {
        next = server.serve()?.map(server::Server::start).transpose()?.flatten();
    }
    Ok(())
}

/// Holds backups while they are downloaded or uploaded.
fn transfers_dir(home: &Home) -> std::path::PathBuf {
    home.0.join("transfers")
}

/// Writes a line of the server's own log. A full disk or a closed terminal must not stop the server.
fn log(message: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "{} {message}", scalebox_model::WallTime::from(std::time::SystemTime::now()));
}

/// Starts this binary again, in a session of its own so that no terminal's signals reach it.
fn own_binary(home: &Home, arguments: &[&str]) -> std::io::Result<std::process::Command> {
    use std::os::unix::process::CommandExt;
    // The binary's path keeps the process's name in `ps`. `/proc/self/exe` still works when the file has been replaced.
    let path = std::env::current_exe().ok().filter(|path| path.exists());
    let mut command = std::process::Command::new(path.unwrap_or("/proc/self/exe".into()));
    command.args(arguments).env("SCALEBOX_HOME", &home.0).current_dir("/");
    command.stdin(std::process::Stdio::null()).stdout(std::process::Stdio::null()).stderr(home.open_log()?);
    // SAFETY: setsid is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    Ok(command)
}
