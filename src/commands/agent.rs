//! `agent`.

use crate::context::variable;
use crate::new_tasks::key_value;
use anyhow::{Context as _, Result, anyhow};
use scalebox_model::{Amount, HEAD_HOST, TextReader, check_host_name, check_resource};
use scalebox_protocol::{Home, JoinToken};
use std::io::Read;
use std::path::PathBuf;

/// Far more than any token, so that the wrong file is refused quickly.
const JOIN_FILE_BYTES: u64 = 64 << 10;

#[derive(clap::Args)]
pub struct TokenSource {
    /// A file that holds the join token [default: the token in $SCALEBOX_JOIN]
    #[arg(long, value_name = "FILE")]
    join_file: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Agent {
    #[command(flatten)]
    token: TokenSource,
    /// The host's short name [default: this machine's]
    #[arg(long, value_parser = name)]
    name: Option<String>,
    /// The cluster to join [default: local]
    #[arg(long, value_parser = name)]
    cluster: Option<String>,
    /// The address by which `to_ip` names this host [default: the one from which it reaches the server]
    #[arg(long, value_name = "IP")]
    address: Option<String>,
    /// A label; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = key_value)]
    label: Vec<(String, String)>,
    /// An amount that replaces the discovered one, such as cpu=8; may be repeated
    #[arg(long, value_name = "NAME=AMOUNT", value_parser = resource)]
    resource: Vec<(String, Amount)>,
    /// Drain and exit within this time, and take no task whose task_max_seconds exceeds what is left
    #[arg(long, value_name = "SECONDS", value_parser = super::seconds)]
    time_limit: Option<std::time::Duration>,
    #[arg(long, hide = true)]
    leaves_when_forgotten: bool,
    #[arg(long, hide = true, conflicts_with_all = ["join_file", "name"])]
    head: bool,
    #[arg(long, hide = true, requires = "head")]
    restarts_server: bool,
}

impl Agent {
    pub fn execute(self) -> Result<()> {
        anyhow::ensure!(
            self.time_limit.is_none_or(|limit| !limit.is_zero()),
            "--time-limit must be more than 0 seconds"
        );
        scalebox_agent::run(scalebox_agent::Options {
            home: Home::from_env()?,
            join: if self.head { None } else { Some(self.token.read()?) },
            name: if self.head { Some(HEAD_HOST.into()) } else { self.name },
            cluster: self.cluster,
            address: self.address,
            labels: self.label.into_iter().collect(),
            resources: self.resource.into_iter().collect(),
            time_limit: self.time_limit,
            leaves_when_forgotten: self.head || self.leaves_when_forgotten,
            restart_server: self.restarts_server.then_some(scalebox_server::start_in_background),
        })
    }
}

impl TokenSource {
    /// Its errors never quote the text, which may be a secret.
    pub fn read(&self) -> Result<JoinToken> {
        let Some(path) = &self.join_file else {
            let text = variable::<String>("SCALEBOX_JOIN")?.context(
                "no join token: put what `scalebox server join-token` prints in SCALEBOX_JOIN or --join-file",
            )?;
            return text.parse().map_err(|error| anyhow!("SCALEBOX_JOIN: {error}"));
        };
        let text = std::fs::File::open(path)
            .and_then(|file| std::io::read_to_string(TextReader::new(file.take(JOIN_FILE_BYTES))));
        let text = text.with_context(|| format!("cannot read {}", path.display()))?;
        text.parse().map_err(|error| anyhow!("{}: {error}", path.display()))
    }
}

pub fn name(text: &str) -> Result<String, String> {
    check_host_name(text).map(|()| text.into())
}

fn resource(text: &str) -> Result<(String, Amount), String> {
    let (name, amount) = key_value(text)?;
    check_resource(&name)?;
    Ok((name, amount.parse()?))
}
