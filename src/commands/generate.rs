//! `generate`: files for other tools, made from the same tables as the parsers.

use super::{CommandLine, example};
use crate::output;
use anyhow::{Context as _, Result};
use clap::CommandFactory;
use std::path::PathBuf;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Print a completion script for a shell
    #[command(after_help = example!("scalebox generate completions bash > scalebox.bash"))]
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for every command
    #[command(after_help = example!("scalebox generate man share/man/man1"))]
    Man { dir: PathBuf },
    /// Print the JSON Schema of app files
    #[command(after_help = example!("scalebox generate schema > app.schema.json"))]
    Schema,
}

impl Command {
    pub fn execute(self) -> Result<()> {
        let mut commands = CommandLine::command();
        match self {
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut commands, "scalebox", &mut script);
                output::write(&script)
            }
            Self::Man { dir } => std::fs::create_dir_all(&dir)
                .and_then(|()| clap_mangen::generate_to(commands, &dir))
                .with_context(|| format!("cannot write to {}", dir.display())),
            Self::Schema => output::write(format!("{:#}\n", scalebox_appfile::json_schema()).as_bytes()),
        }
    }
}
