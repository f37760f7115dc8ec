//! `server` and `token`.

use super::{backup, example, seconds};
use crate::context::Context;
use crate::output;
use anyhow::{Result, ensure};
use scalebox_model::{Role, TokenId};
use scalebox_protocol::{Home, ask};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run the server in the foreground
    #[command(after_help = example!("scalebox server start --listen 0.0.0.0:7070"))]
    Start {
        /// Also take agents and HTTPS here, with TLS and tokens
        #[arg(long, value_name = "ADDR:PORT", value_parser = socket_address)]
        listen: Option<SocketAddr>,
        /// Where the state is kept: a postgres:// URL or a SQLite file [default: the last server's, at first state.db in $SCALEBOX_HOME]
        #[arg(long, value_name = "URL")]
        store: Option<String>,
        /// A host that is silent for this long is lost
        #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
        host_timeout: Duration,
        #[arg(long, hide = true)]
        background: bool,
    },
    /// Stop the server and this machine's tasks, which run again later
    #[command(after_help = example!("scalebox server stop"))]
    Stop,
    /// Print a token with which agents join this server
    #[command(after_help = example!("scalebox server join-token > token.txt"))]
    JoinToken,
    /// Copy the whole state to a file, while the server goes on
    #[command(after_help = example!("scalebox server backup state.backup"))]
    Backup { file: PathBuf },
    /// Replace the whole state with a backup, from either kind of store
    #[command(after_help = example!("scalebox server restore state.backup"))]
    Restore { file: PathBuf },
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum TokenCommand {
    /// Print a new token
    #[command(after_help = example!("scalebox token create --role agent"))]
    Create {
        /// admin, read-only, agent or remote
        #[arg(long)]
        role: Role,
    },
    /// List tokens, without their secrets
    #[command(visible_alias = "ls", after_help = example!("scalebox token list"))]
    List,
    /// Revoke a token, and disconnect whoever uses it
    #[command(after_help = example!("scalebox token revoke 2"))]
    Revoke { id: TokenId },
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        match self {
            Self::Start { listen, store, host_timeout, background } => {
                ensure!(!host_timeout.is_zero(), "--host-timeout must be more than 0 seconds");
                let home = Home::from_env()?;
                scalebox_server::run(scalebox_server::Options { home, listen, store, host_timeout, background })
            }
            Self::Stop => {
                if !context.client.stop_server()? {
                    output::note("no server is running");
                }
                Ok(())
            }
            Self::Backup { file } => backup::back_up(&mut context.client, &file),
            Self::Restore { file } => backup::restore(&mut context.client, &file),
            Self::JoinToken => TokenCommand::Create { role: Role::Agent }.execute(context),
        }
    }
}

impl TokenCommand {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        match self {
            Self::Create { role } => output::line(context.client.call(ask::CreateToken { role })?),
            Self::List => {
                let tokens = context.client.call(ask::Tokens)?;
                context.format().list(&tokens, &["id", "role", "created", "revoked"])
            }
            Self::Revoke { id } => context.change(ask::RevokeToken(id)),
        }
    }
}

/// `:PORT` means every address of this machine.
fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') && !text.starts_with("::") { &format!("0.0.0.0{text}") } else { text };
    let mut addresses = text.to_socket_addrs().map_err(|error| format!("{error}; write it as 0.0.0.0:7070"))?;
    addresses.next().ok_or_else(|| "the name has no address".into())
}
