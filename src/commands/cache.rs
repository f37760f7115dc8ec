//! `cache`: the results that later runs may reuse.

use super::example;
use crate::context::Context;
use crate::output;
use anyhow::{Context as _, Result};
use scalebox_model::counted;
use scalebox_protocol::ask;
use std::path::PathBuf;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Forget earlier results, so that their tasks run again; no file is touched
    #[command(after_help = example!("scalebox cache clear ."))]
    Clear {
        /// Only those that lie in this directory, or whose apps were run from it [default: all]
        dir: Option<PathBuf>,
    },
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        let Self::Clear { dir } = self;
        let dir = dir.unwrap_or("/".into());
        // The directory may be gone.
        let dir = dir.canonicalize().or_else(|_| std::path::absolute(&dir)).context("cannot find the directory")?;
        let (mut next, mut results) = (Some(String::new()), 0);
        while let Some(after) = next {
            let cleared = context.change(ask::ClearCache { dir: dir.to_string_lossy().into(), after })?;
            (next, results) = (cleared.next, results + cleared.results);
        }
        output::line(format_args!("forgot {}", counted(results, "result")))
    }
}
