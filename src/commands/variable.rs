//! `variable` and `global`.

use super::semaphore::Selector;
use super::{Owner, example};
use crate::client::reply;
use crate::context::Context;
use crate::{listing, output};
use anyhow::Result;
use scalebox_protocol::{Change, Query, Reply, SharedChange, SharedQuery};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Print a value, or a JSON map of those that a regex matches
    #[command(after_help = example!("scalebox variable get stage", "scalebox global get 'version_.+'"))]
    Get(Selector),
    /// Set a value
    #[command(after_help = example!("scalebox variable set stage calibrate", "scalebox global set version_a 3"))]
    Set(Set),
    /// Delete a value, or those that a regex matches
    #[command(after_help = example!("scalebox variable delete stage", "scalebox global delete version_a"))]
    Delete(Selector),
    /// Print all values, or those whose names start with a pattern
    #[command(visible_alias = "list", after_help = example!("scalebox variable ls", "scalebox global ls version_"))]
    Ls { pattern: Option<String> },
}

#[derive(clap::Args)]
pub struct Set {
    name: String,
    #[arg(allow_hyphen_values = true)]
    value: String,
}

pub(super) fn execute(owner: Owner, command: Command, context: &mut Context) -> Result<()> {
    match command {
        Command::Get(name) => {
            let (name, scope) = (name.into(), owner.to_read(context)?);
            match context.client.query(Query::Shared(SharedQuery::Variable { scope, name }))? {
                Reply::Texts(values) => listing::json_map(values),
                reply => output::line(reply!(reply, Text)),
            }
        }
        Command::Set(Set { name, value }) => {
            let scope = owner.to_change(context)?;
            context.change(Change::Shared(SharedChange::SetVariable { scope, name, value })).map(drop)
        }
        Command::Delete(name) => {
            let (name, scope) = (name.into(), owner.to_change(context)?);
            context.change(Change::Shared(SharedChange::DeleteVariable { scope, name })).map(drop)
        }
        Command::Ls { pattern } => {
            let query = SharedQuery::Variables { scope: owner.to_read(context)?, pattern: pattern.unwrap_or_default() };
            let values = reply!(context.client.query(Query::Shared(query))?, Texts);
            context.format().named_values(values)
        }
    }
}
