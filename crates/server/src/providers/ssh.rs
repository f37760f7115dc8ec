//! Starting and removing an agent with one log-in, through the user's own `ssh`. It is no batch provider: the engine
//! names the host, and there is no queue.

use super::script_with;
use scalebox_engine::SshLogin;
use scalebox_outside::{self as outside, SSH_OPTIONS};
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::Duration;

const SCRIPT: &str = include_str!("ssh_agent.sh");
/// Enough to copy the binary over a slow link.
const TIMEOUT: Duration = Duration::from_secs(300);

/// Gives the end of the log of the agent that is or was on that host.
pub fn start_agent(login: &SshLogin, token: &str) -> anyhow::Result<String> {
    let binary = File::open("/proc/self/exe")?;
    let metadata = binary.metadata()?;
    let (size, stamp) = (metadata.len().to_string(), format!("{}-{}", metadata.len(), metadata.mtime()));
    let variables = [("action", "start"), ("token", token), ("size", &size), ("stamp", &stamp)];
    let output = log_in(login, &variables, binary)?;
    // What comes before the mark is from the user's shell files.
    Ok(outside::one_line(output.split_once("log tail:").map_or("", |(_, words)| words)))
}

pub fn remove_agent(login: &SshLogin) -> anyhow::Result<()> {
    log_in(login, &[("action", "remove")], io::empty()).map(drop)
}

/// The script and its values go through standard input, ahead of `rest`. So the token is in no command line, and the
/// user's login shell, of whatever family, sees only fixed text.
fn log_in(login: &SshLogin, variables: &[(&str, &str)], rest: impl Read + Send + 'static) -> anyhow::Result<String> {
    let place = [
        ("host", login.host.as_str()),
        ("cluster", &login.cluster),
        ("parent", login.parent.as_deref().unwrap_or_default()),
        ("directory", &login.directory),
    ];
    let script = script_with(&[&place, variables].concat(), &[SCRIPT])?;
    let mut ssh = Command::new("ssh");
    ssh.envs(&login.environment).args(SSH_OPTIONS);
    ssh.args(login.user.iter().flat_map(|user| ["-l", user])).args(login.port.iter().flat_map(|port| ["-p", port]));
    ssh.args(["--", &login.destination]);
    ssh.arg(format!("sh -c 'eval \"$(dd bs=1 count={} 2>/dev/null)\"'", script.len()));
    outside::run(&mut ssh, Cursor::new(script).chain(rest), TIMEOUT)
}
