//! Commands that change more than a common option names. To ignore the option would harm what it was meant to spare.

use super::{Command, Family, app, cluster, host, quota, server};
use crate::context::{CommonOptions, Context};
use anyhow::{Result, bail};

impl Command {
    pub(super) fn check_reach(&self, context: &Context) -> Result<()> {
        let CommonOptions { app_id, module_id, task_id, .. } = &context.options;
        // In a resident script, --task-id names the caller.
        let task =
            task_id.filter(|_| std::env::var_os("SCALEBOX_RESIDENT").is_none()).map(|id| format!("--task-id {id}"));
        let module = module_id.map(|id| format!("--module-id {id}"));
        let (whole, narrower) = match self {
            Self::App(Family { command }) => match command {
                app::Command::Cancel(_) | app::Command::Delete(_) => ("app", task.or(module)),
                app::Command::Pause { .. }
                | app::Command::Resume(_)
                | app::Command::Update(_)
                | app::Command::AddRemote(_) => ("app", task),
                _ => return Ok(()),
            },
            command => {
                let whole = match command {
                    Self::Host(Family { command: host::Command::Drain { .. } | host::Command::Delete(_) }) => "host",
                    Self::Cluster(Family { command: cluster::Command::Down(_) | cluster::Command::Release { .. } }) => {
                        "cluster"
                    }
                    Self::Quota(Family { command: quota::Command::Set { .. } | quota::Command::Delete { .. } }) => {
                        "project"
                    }
                    Self::Server(Family { command: server::Command::Stop | server::Command::Restore { .. } }) => {
                        "server"
                    }
                    _ => return Ok(()),
                };
                (whole, task.or(module).or(app_id.map(|id| format!("--app-id {id}"))))
            }
        };
        let Some(option) = narrower else { return Ok(()) };
        let noun = if option.starts_with("--app-id") { "app" } else { "task" };
        bail!(
            "this command acts on the whole {whole}, so it takes no {option}; nothing was changed. \
             To cancel only that, use `scalebox {noun} cancel {option}`"
        )
    }
}
