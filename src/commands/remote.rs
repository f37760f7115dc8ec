//! `cluster add-remote` and `app add-remote`.

use super::agent::TokenSource;
use crate::context::{Context, variable};
use crate::output;
use anyhow::{Context as _, Result};
use scalebox_model::AppId;
use scalebox_protocol::{RefusalKind, RemoteApp, RemoteClient, ask, random_bytes};

#[derive(clap::Args)]
pub struct AddServer {
    /// What this server will call the other
    name: String,
    #[command(flatten)]
    token: TokenSource,
}

impl AddServer {
    /// A server that is down can be added, since the outbox waits for it. One that refuses the token cannot.
    pub fn execute(self, context: &mut Context) -> Result<()> {
        let token = self.token.read()?;
        match RemoteClient::dial(&token) {
            Err(refusal) if refusal.kind == RefusalKind::Unreachable => {
                output::note(format_args!("{refusal}; tasks for {} will wait until it answers", self.name));
            }
            dialled => drop(dialled.with_context(|| format!("remote cluster {} was not added", self.name))?),
        }
        context.change(ask::AddServer { name: self.name, token: token.to_string() })
    }
}

#[derive(clap::Args)]
pub struct AddLink {
    /// The remote cluster, as `cluster add-remote` named it [default: $REMOTE_CLUSTER]
    #[arg(value_name = "CLUSTER")]
    name: Option<String>,
    /// The id or name of the app there [default: this app's name]
    #[arg(value_name = "REMOTE_APP")]
    to: Option<String>,
    /// CLUSTER, as a flag
    #[arg(long, visible_alias = "cluster", value_name = "CLUSTER", conflicts_with = "name")]
    remote_cluster: Option<String>,
    /// REMOTE_APP, as a flag
    #[arg(long, visible_alias = "remote-app", value_name = "REMOTE_APP", conflicts_with = "to")]
    remote_app_id: Option<String>,
}

impl AddLink {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        let server = self.name.or(self.remote_cluster).or(variable("REMOTE_CLUSTER")?);
        let server = server.context("which cluster? `scalebox app add-remote --remote-cluster NAME`")?;
        let app = context.app()?;
        let to = match self.to.or(self.remote_app_id) {
            Some(text) => text.parse::<AppId>().map_or(RemoteApp::Named(text), RemoteApp::Id),
            None => RemoteApp::Named(context.app_view(app)?.name),
        };
        let stream = u64::from_le_bytes(random_bytes());
        context.change(ask::Link { app, server, to, stream })
    }
}
