//! `queue`.

use super::example;
use crate::context::Context;
use crate::output;
use anyhow::{Context as _, Result, ensure};
use scalebox_model::limits;
use scalebox_protocol::{Refusal, RefusalKind, ask};
use serde::Serialize;
use std::io::{IsTerminal, Read};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Add a value
    #[command(after_help = example!("scalebox queue push disks /data/d3 5"))]
    Push {
        #[command(flatten)]
        queue: Queue,
        /// The value [default: all of standard input]
        #[arg(allow_hyphen_values = true)]
        value: Option<String>,
        #[arg(long, hide = true, allow_hyphen_values = true, conflicts_with = "value")]
        body: Option<String>,
        /// The highest comes out first [default: 0]
        #[arg(allow_negative_numbers = true)]
        priority: Option<f64>,
        #[arg(long = "priority", hide = true, allow_negative_numbers = true, conflicts_with = "priority")]
        priority_flag: Option<f64>,
    },
    /// Remove and print the value of highest priority
    #[command(after_help = example!("scalebox queue pull disks"))]
    Pull(Front),
    /// Print the value of highest priority
    #[command(after_help = example!("scalebox queue peek disks --count 3"))]
    Peek(Front),
    /// List the queues that hold values, with their lengths
    #[command(visible_alias = "list", after_help = example!("scalebox queue ls --prefix disks"))]
    Ls {
        /// Only queues whose names start with this
        #[arg(long, default_value = "", hide_default_value = true)]
        prefix: String,
    },
    /// Remove all of a queue's values
    #[command(after_help = example!("scalebox queue purge disks"))]
    Purge(Queue),
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Queue {
    #[arg(value_name = "QUEUE")]
    name: Option<String>,
    #[arg(long, hide = true)]
    queue: Option<String>,
}

#[derive(clap::Args)]
pub struct Front {
    #[command(flatten)]
    queue: Queue,
    /// Up to this many values, one a line
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(limits::QUEUE_VALUES_PER_CALL)))]
    count: u32,
}

#[derive(Serialize)]
struct Row {
    name: String,
    length: i64,
}

impl Queue {
    fn name(self) -> String {
        self.name.or(self.queue).unwrap_or_default()
    }
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        match self {
            Self::Push { queue, value, body, priority, priority_flag } => {
                let priority = priority.or(priority_flag).unwrap_or(0.0);
                ensure!(priority.is_finite(), "the priority `{priority}` is not a finite number");
                let value = value.or(body).map_or_else(read_value, Ok)?;
                context.change(ask::Push { queue: queue.name(), value, priority })
            }
            Self::Pull(Front { queue, count }) => pull(&queue.name(), count, context),
            Self::Peek(Front { queue, count }) => {
                context.client.call(ask::Peek { queue: queue.name(), count })?.iter().try_for_each(output::line)
            }
            Self::Ls { prefix } => context.format().list_pages(&["name", "length"], |last: Option<&Row>| {
                let after = last.map(|row| row.name.clone()).unwrap_or_default();
                let queues = context.client.call(ask::Queues { prefix: prefix.clone(), after })?;
                Ok(queues.into_iter().map(|(name, length)| Row { name, length }).collect())
            }),
            Self::Purge(queue) => context.change(ask::Purge { queue: queue.name() }),
        }
    }
}

/// Without its last line break, which printing the value adds again.
fn read_value() -> Result<String> {
    ensure!(!std::io::stdin().is_terminal(), "no value to push: give one, or pipe it");
    let mut bytes = Vec::new();
    std::io::stdin().take(limits::VALUE_BYTES as u64 + 2).read_to_end(&mut bytes)?;
    bytes.pop_if(|last| *last == b'\n');
    ensure!(bytes.len() <= limits::VALUE_BYTES, "the value is past the limit of {} bytes", limits::VALUE_BYTES);
    String::from_utf8(bytes).ok().context("the value is not UTF-8 text")
}

/// Each value is printed before the next is taken, so a reader that goes away leaves the rest in the queue.
fn pull(queue: &str, count: u32, context: &mut Context) -> Result<()> {
    let is_empty =
        |error: &anyhow::Error| error.downcast_ref().is_some_and(|no: &Refusal| no.kind == RefusalKind::NotFound);
    for pulled in 0..count {
        match context.change(ask::Pull { queue: queue.into() }) {
            Err(error) if pulled > 0 && is_empty(&error) => break,
            value => output::line(value?)?,
        }
    }
    Ok(())
}
