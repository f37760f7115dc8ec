//! `quota`.

use super::example;
use crate::context::Context;
use crate::exit::not_found;
use crate::new_tasks::key_value;
use anyhow::Result;
use scalebox_model::Amount;
use scalebox_protocol::ask;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Limit what a project's slots may claim in all; an empty value removes a limit
    #[command(after_help = example!("scalebox quota set survey cpu=64 mem_gb=256"))]
    Set {
        /// The `project` that apps name; `default` is that of apps that name none
        project: String,
        #[arg(required = true, value_name = "RESOURCE=AMOUNT", value_parser = limit)]
        limits: Vec<(String, Option<Amount>)>,
    },
    /// List quotas, and how much of each is in use
    #[command(visible_alias = "ls", after_help = example!("scalebox quota list --json"))]
    List,
    /// Show a project's quota
    #[command(visible_alias = "get", after_help = example!("scalebox quota show survey"))]
    Show { project: String },
    /// Remove a project's quota
    #[command(after_help = example!("scalebox quota delete survey"))]
    Delete { project: String },
}

fn limit(text: &str) -> Result<(String, Option<Amount>), String> {
    let (name, amount) = key_value(text)?;
    Ok((name, (!amount.is_empty()).then(|| amount.parse()).transpose()?))
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        let (project, limits) = match self {
            Self::Set { project, limits } => (project, limits.into_iter().collect()),
            Self::Delete { project } => (project, Default::default()),
            Self::List => {
                let quotas = context.client.call(ask::Quotas)?;
                return context.format().list(&quotas, &["project", "limits", "used"]);
            }
            Self::Show { project } => {
                let quotas = context.client.call(ask::Quotas)?;
                let quota = quotas.iter().find(|quota| quota.project == project);
                return context
                    .format()
                    .show(quota.ok_or_else(|| not_found(format!("project {project} has no quota")))?);
            }
        };
        context.change(ask::SetQuota { project, limits })
    }
}
