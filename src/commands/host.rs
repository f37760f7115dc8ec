//! `host`.

use super::{example, slot};
use crate::context::Context;
use crate::exit::not_found;
use crate::new_tasks::key_value;
use anyhow::{Result, bail};
use scalebox_protocol::{HostChange, HostView, ask};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List hosts
    #[command(visible_alias = "ls", after_help = example!("scalebox host list --json"))]
    List(List),
    #[command(hide = true)]
    Status {
        host: Option<String>,
        #[command(flatten)]
        list: List,
    },
    /// Show a host
    #[command(after_help = example!("scalebox host show n7"))]
    Show(OneHost),
    /// Let a host finish its tasks and vtasks, and start no new ones there
    #[command(after_help = example!("scalebox host drain n7"))]
    Drain {
        #[command(flatten)]
        host: OneHost,
        /// Restart its vtasks from their heads elsewhere, and do not wait for them
        #[arg(long = "move")]
        moves: bool,
    },
    /// Let a drained host take work again
    #[command(after_help = example!("scalebox host undrain n7"))]
    Undrain(OneHost),
    /// Forget a host
    #[command(after_help = example!("scalebox host delete n7"))]
    Delete(OneHost),
    /// Set a host's parameters; an empty value removes one
    #[command(after_help = example!("scalebox host set n7 default_runtime=podman total.cpu=32"))]
    Set {
        #[command(flatten)]
        host: OneHost,
        #[arg(required = true, value_name = "NAME=VALUE", allow_negative_numbers = true)]
        parameters: Vec<String>,
    },
    /// Put a host's slots that are in ERROR or quarantine back to work
    #[command(after_help = example!("scalebox host recover n7"))]
    Recover(OneHost),
}

#[derive(clap::Args)]
pub struct List {
    /// Only hosts of this cluster
    #[arg(long)]
    cluster: Option<String>,
    /// Only hosts whose name, as SHORT.CLUSTER, starts with this
    #[arg(long, conflicts_with = "csv")]
    prefix: Option<String>,
    /// Print the hosts that take work as `plan` and `simulate` read them
    #[arg(long)]
    csv: bool,
}

#[derive(clap::Args)]
pub struct OneHost {
    /// The host, as SHORT or SHORT.CLUSTER
    host: String,
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        let (OneHost { host }, change) = match self {
            Self::List(options) | Self::Status { host: None, list: options } => return list(options, context),
            Self::Show(OneHost { host }) | Self::Status { host: Some(host), .. } => {
                return context.format().show(&find(&host, context)?);
            }
            Self::Recover(OneHost { host }) => {
                let host = Some(find(&host, context).map(|_| host)?);
                return slot::recover(ask::RecoverSlots { app: None, module: None, slot: None, host }, context);
            }
            Self::Drain { host, moves: false } => (host, HostChange::Drain),
            Self::Drain { host, moves: true } => (host, HostChange::DrainAndMove),
            Self::Undrain(host) => (host, HostChange::Undrain),
            Self::Delete(host) => (host, HostChange::Delete),
            Self::Set { host, parameters } => (host, HostChange::Set(pairs(&parameters)?)),
        };
        context.change(ask::Host { host, change })
    }
}

/// `NAME=VALUE …`, or one `NAME VALUE`.
fn pairs(words: &[String]) -> Result<BTreeMap<String, String>> {
    match words {
        [name, value] if !name.contains('=') => Ok([(name.clone(), value.clone())].into()),
        _ => words.iter().map(|word| key_value(word).map_err(anyhow::Error::msg)).collect(),
    }
}

fn list(List { cluster, prefix, csv }: List, context: &mut Context) -> Result<()> {
    if csv {
        return super::live::print_hosts(cluster.as_deref(), context);
    }
    let mut hosts = context.client.call(ask::Hosts)?;
    hosts.retain(|host| cluster.as_ref().is_none_or(|cluster| host.cluster == *cluster));
    hosts.retain(|host| {
        prefix.as_ref().is_none_or(|start| format!("{}.{}", host.name, host.cluster).starts_with(start))
    });
    let columns = ["name", "cluster", "status", "drained", "address", "slots_on", "tasks_running", "resources", "used"];
    context.format().list(&hosts, &columns)
}

/// A server that has just been made does not know yet what its own host has, and so could not warn of a misfit.
pub fn await_head(context: &mut Context) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(3);
    let started = Instant::now();
    while context.client.call(ask::Status)?.hosts_up == 0 && started.elapsed() < TIMEOUT {
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

fn find(name: &str, context: &mut Context) -> Result<HostView> {
    let mut hosts = context.client.call(ask::Hosts)?;
    hosts.retain(|host| host.name == name || name.split_once('.') == Some((&host.name, &host.cluster)));
    if let [first, second, ..] = &hosts[..] {
        bail!("more than one cluster has a host {name}: say {name}.{} or {name}.{}", first.cluster, second.cluster);
    }
    hosts.pop().ok_or_else(|| not_found(format!("there is no host `{name}`")))
}
