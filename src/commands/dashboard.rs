//! `dashboard`.

use crate::context::Context;
use crate::listing::Format;
use crate::output;
use anyhow::Result;
use scalebox_model::Role;
use scalebox_protocol::ask;

#[derive(clap::Args)]
pub struct Dashboard {
    /// The port on 127.0.0.1 [default: any that is free]
    #[arg(long)]
    port: Option<u16>,
    /// With a token that can look and cannot act
    #[arg(long)]
    read_only: bool,
}

impl Dashboard {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        let role = if self.read_only { Role::ReadOnly } else { Role::Admin };
        let scalebox_protocol::Dashboard { address, token } =
            context.client.call(ask::OpenDashboard { port: self.port, role })?;
        let url = format!("{address}?token={token}");
        if context.format() == Format::Json {
            return output::json(&serde_json::json!({"url": url, "api": format!("{address}api/v1"), "token": token}));
        }
        output::line(url)?;
        if let Some(listen) = context.client.call(ask::Status)?.server.listen {
            output::note(format_args!("the server also speaks HTTPS on {listen}, and takes the same token there"));
        }
        Ok(())
    }
}
