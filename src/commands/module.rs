//! `module`.

use super::example;
use crate::context::{Context, variable};
use crate::exit::not_found;
use anyhow::{Context as _, Result};
use scalebox_model::ModuleId;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List an app's modules, in stage order
    #[command(visible_alias = "ls", after_help = example!("scalebox module list --app-id 3"))]
    List,
    /// Show a module and its settings
    #[command(after_help = example!("scalebox module show reduce"))]
    Show {
        /// Its name or id [default: --module-id]
        module: Option<String>,
    },
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        match self {
            Self::List => {
                let modules = context.app_to_list()?.map(|app| context.modules(app)).transpose()?;
                context.format().list(&modules.unwrap_or_default(), &["id", "name", "image", "slots_on", "tasks"])
            }
            Self::Show { module } => show(module, context),
        }
    }
}

fn show(word: Option<String>, context: &mut Context) -> Result<()> {
    let id: ModuleId = match word {
        None => context.options.module_id.or(variable("MODULE_ID")?).context("which module? Give its name or id")?,
        Some(word) => {
            let app = context.app_or_newest()?;
            if let Some(module) = context.modules(app)?.iter().find(|module| module.name == word) {
                return context.format().show(module);
            }
            word.parse().map_err(|_| not_found(format!("app {app} has no module `{word}`")))?
        }
    };
    context.options.module_id = Some(id);
    let app = context.app()?;
    context.format().show(&context.module(app, id)?)
}
