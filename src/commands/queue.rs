//! `queue`.

use super::example;
use crate::context::Context;
use crate::output;
use anyhow::{Result, ensure};
use scalebox_protocol::ask;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Add a value
    #[command(after_help = example!("scalebox queue push disks /data/d3 5"))]
    Push {
        queue: String,
        #[arg(allow_hyphen_values = true)]
        value: String,
        /// The highest comes out first
        #[arg(allow_negative_numbers = true, default_value_t = 0.0)]
        priority: f64,
    },
    /// Remove and print the value of highest priority
    #[command(after_help = example!("scalebox queue pull disks"))]
    Pull { queue: String },
    /// Print the value of highest priority
    #[command(after_help = example!("scalebox queue peek disks"))]
    Peek { queue: String },
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        let value = match self {
            Self::Push { queue, value, priority } => {
                ensure!(priority.is_finite(), "the priority `{priority}` is not a finite number");
                return context.change(ask::Push { queue, value, priority });
            }
            Self::Pull { queue } => context.change(ask::Pull { queue })?,
            Self::Peek { queue } => context.client.call(ask::Peek { queue })?,
        };
        output::line(value)
    }
}
