//! `semaphore` and `semagroup`.

use super::{Owner, example};
use crate::context::{Context, switch, variable};
use crate::listing;
use crate::output;
use anyhow::{Result, bail, ensure};
use scalebox_model::ConflictAction;
use scalebox_protocol::{Extreme, Name, Selected, ask};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Create one counter, or many from a file or a JSON map
    #[command(after_help = example!("scalebox semaphore create parts:a 4", "scalebox semaphore create '{\"a\":1,\"b\":2}'"))]
    Create(Create),
    /// Print a counter, or a JSON map of those that a regex matches
    #[command(after_help = example!("scalebox semaphore get 'parts:.+'"))]
    Get(Selector),
    /// Add 1 and print the new value
    #[command(after_help = example!("scalebox semaphore increment done"))]
    Increment(Selector),
    /// Subtract 1 and print the new value
    #[command(after_help = example!("scalebox semaphore decrement parts:a"))]
    Decrement(Selector),
    /// Add a number, which may be negative, and print the new value
    #[command(visible_alias = "add-value", after_help = example!("scalebox semaphore increment-n parts:a -3"))]
    IncrementN(Add),
    /// Delete a counter, or those that a regex matches
    #[command(after_help = example!("scalebox semaphore delete parts:a"))]
    Delete(Selector),
    /// Print all counters, or those that start with a pattern
    #[command(visible_alias = "list", after_help = example!("scalebox semaphore ls parts:"))]
    Ls { pattern: Option<String> },
}

#[derive(clap::Args)]
pub struct Create {
    /// The counter's name, or a JSON map of names to values
    #[arg(required_unless_present = "sema_file", conflicts_with = "sema_file")]
    name: Option<String>,
    /// Its first value
    #[arg(allow_negative_numbers = true)]
    value: Option<i64>,
    /// A file of `"name":n` lines, or a JSON map
    #[arg(long, value_name = "FILE")]
    sema_file: Option<PathBuf>,
    /// IGNORE or OVERWRITE a counter that exists already [default: $CONFLICT_ACTION]
    #[arg(long, value_name = "ACTION")]
    conflict_action: Option<ConflictAction>,
    #[arg(long = "batch-size", hide = true)]
    _batch_size: Option<u64>,
}

#[derive(clap::Args)]
pub struct Selector {
    /// A name; or a regex, if it starts with ^ or holds .* or .+
    name: String,
    /// Read NAME as a regex, whatever it holds
    #[arg(long)]
    regex: bool,
}

impl From<String> for Selector {
    fn from(name: String) -> Self {
        Self { name, regex: false }
    }
}

impl From<Selector> for Name {
    fn from(Selector { name, regex }: Selector) -> Self {
        Self { text: name, is_regex: regex }
    }
}

#[derive(clap::Args)]
pub struct Add {
    #[command(flatten)]
    name: Option<Selector>,
    #[arg(allow_negative_numbers = true, required_unless_present = "sema_file")]
    n: Option<i64>,
    /// In place of NAME and N: a file of `"name":n` lines or a JSON map, whose numbers are all added, or none
    #[arg(long, value_name = "FILE", conflicts_with_all = ["name", "n"])]
    sema_file: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum GroupCommand {
    /// Print the largest member
    #[command(after_help = example!("scalebox semagroup max load:"))]
    Max { pattern: String },
    /// Print the smallest member
    #[command(after_help = example!("scalebox semagroup min load:"))]
    Min { pattern: String },
    /// Add 1 to the smallest member and print it
    #[command(after_help = example!("scalebox semagroup increment load:"))]
    Increment { pattern: String },
    /// Subtract 1 from the largest member and print it
    #[command(after_help = example!("scalebox semagroup decrement free:"))]
    Decrement { pattern: String },
    /// Print how far a member is above the smallest of its group
    #[command(visible_alias = "diff-min", after_help = example!("scalebox semagroup diffmin '(load:)n3'"))]
    Diffmin {
        #[arg(value_name = "(PREFIX)REST")]
        member: String,
    },
    /// Print how far a member is below the largest of its group
    #[command(visible_alias = "diff-max", after_help = example!("scalebox semagroup diffmax '(load:)n3'"))]
    Diffmax {
        #[arg(value_name = "(PREFIX)REST")]
        member: String,
    },
}

pub(super) fn execute(owner: Owner, command: Command, context: &mut Context) -> Result<()> {
    match command {
        Command::Create(create) => {
            let conflict = create.conflict_action.map_or_else(|| variable("CONFLICT_ACTION"), |flag| Ok(Some(flag)))?;
            let (values, scope) = (create.values()?, owner.to_change(context)?);
            context.change(ask::CreateSemaphores { scope, values, conflict })
        }
        Command::Get(name) => {
            let (name, auto_create, scope) = (name.into(), auto_create()?, owner.to_read(context)?);
            listing::selected(context.client.call(ask::Semaphore { scope, name, auto_create })?)
        }
        Command::Increment(name) => add(owner, name, 1, context),
        Command::Decrement(name) => add(owner, name, -1, context),
        Command::IncrementN(Add { name: Some(name), n: Some(n), .. }) => add(owner, name, n, context),
        Command::IncrementN(Add { sema_file, .. }) => add_each(owner, &sema_file.unwrap_or_default(), context),
        Command::Delete(name) => {
            let (name, scope) = (name.into(), owner.to_change(context)?);
            context.change(ask::DeleteSemaphore { scope, name })
        }
        Command::Ls { pattern } => {
            let query = ask::Semaphores { scope: owner.to_read(context)?, pattern: pattern.unwrap_or_default() };
            let values = context.client.call(query)?;
            context.format().named_values(values)
        }
    }
}

pub(super) fn execute_group(owner: Owner, command: GroupCommand, context: &mut Context) -> Result<()> {
    let members = match command {
        GroupCommand::Max { pattern } => extreme(owner, pattern, Extreme::Max, context)?,
        GroupCommand::Min { pattern } => extreme(owner, pattern, Extreme::Min, context)?,
        GroupCommand::Increment { pattern } => step(owner, pattern, Extreme::Min, context)?,
        GroupCommand::Decrement { pattern } => step(owner, pattern, Extreme::Max, context)?,
        GroupCommand::Diffmin { member } => return distance(owner, member, Extreme::Min, context),
        GroupCommand::Diffmax { member } => return distance(owner, member, Extreme::Max, context),
    };
    members.iter().try_for_each(|(name, value)| output::line(format_args!("{}:{value}", serde_json::json!(name))))
}

impl Add {
    pub fn one(name: Selector, n: i64) -> Self {
        Self { name: Some(name), n: Some(n), sema_file: None }
    }
}

impl Create {
    pub fn one(name: &str, value: i64) -> Self {
        Self { name: Some(name.into()), value: Some(value), sema_file: None, conflict_action: None, _batch_size: None }
    }

    fn values(self) -> Result<Vec<(String, i64)>> {
        let values = match (self.sema_file, self.name.unwrap_or_default(), self.value) {
            (Some(path), ..) => scalebox_appfile::read_semaphore_file(&path),
            (None, name, Some(value)) => Ok(vec![(name, value)]),
            (None, map, None) if map.trim_start().starts_with(['{', '"']) => scalebox_appfile::parse_semaphores(&map),
            (None, name, None) => bail!("the counter `{name}` needs a first value: `scalebox semaphore create NAME N`"),
        };
        values.map_err(anyhow::Error::msg)
    }
}

fn auto_create() -> Result<bool> {
    switch("SEMAPHORE_AUTO_CREATE")
}

fn add(owner: Owner, name: Selector, delta: i64, context: &mut Context) -> Result<()> {
    let (name, auto_create, scope) = (name.into(), auto_create()?, owner.to_change(context)?);
    listing::selected(context.change(ask::AddToSemaphore { scope, name, delta, auto_create })?)
}

fn add_each(owner: Owner, file: &Path, context: &mut Context) -> Result<()> {
    let mut deltas = BTreeMap::new();
    for (name, delta) in scalebox_appfile::read_semaphore_file(file).map_err(anyhow::Error::msg)? {
        ensure!(deltas.insert(name.clone(), delta).is_none(), "{} has `{name}` twice", file.display());
    }
    let (auto_create, scope) = (auto_create()?, owner.to_change(context)?);
    listing::selected(Selected::Many(context.change(ask::AddToSemaphores { scope, deltas, auto_create })?))
}

fn extreme(owner: Owner, pattern: String, member: Extreme, context: &mut Context) -> Result<Vec<(String, i64)>> {
    let scope = owner.to_read(context)?;
    context.client.call(ask::GroupExtreme { scope, pattern, member })
}

fn step(owner: Owner, pattern: String, member: Extreme, context: &mut Context) -> Result<Vec<(String, i64)>> {
    let scope = owner.to_change(context)?;
    context.change(ask::StepGroup { scope, pattern, member })
}

fn distance(owner: Owner, argument: String, from: Extreme, context: &mut Context) -> Result<()> {
    let scope = owner.to_read(context)?;
    output::line(context.client.call(ask::GroupDistance { scope, argument, from })?)
}
