//! `variable` and `global`.

use super::semaphore::Selector;
use super::{Owner, example};
use crate::context::Context;
use crate::listing;
use anyhow::Result;
use scalebox_protocol::ask;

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
    pub name: String,
    #[arg(allow_hyphen_values = true)]
    pub value: String,
}

pub(super) fn execute(owner: Owner, command: Command, context: &mut Context) -> Result<()> {
    match command {
        Command::Get(name) => {
            let (name, scope) = (name.into(), owner.to_read(context)?);
            listing::selected(context.client.call(ask::Variable { scope, name })?)
        }
        Command::Set(Set { name, value }) => {
            let scope = owner.to_change(context)?;
            context.change(ask::SetVariable { scope, name, value })
        }
        Command::Delete(name) => {
            let (name, scope) = (name.into(), owner.to_change(context)?);
            context.change(ask::DeleteVariable { scope, name })
        }
        Command::Ls { pattern } => {
            let query = ask::Variables { scope: owner.to_read(context)?, pattern: pattern.unwrap_or_default() };
            let values = context.client.call(query)?;
            context.format().named_values(values)
        }
    }
}
