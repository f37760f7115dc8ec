//! `app prune`.

use crate::context::Context;
use crate::output;
use anyhow::{Result, ensure};
use scalebox_model::{counted, parse_age};
use scalebox_protocol::{PruneRule, Pruning};

#[derive(clap::Args)]
pub struct Prune {
    /// How long an app must have been at rest: a number and s, m, h, d or w
    #[arg(long, value_name = "AGE", value_parser = parse_age)]
    older_than: f64,
    /// Delete failed apps too
    #[arg(long)]
    failed: bool,
    /// Delete nothing, and list what would go
    #[arg(long)]
    dry_run: bool,
}

impl Prune {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        ensure!(
            context.options.app_id.is_none(),
            "`app prune` looks at all apps; `scalebox app delete` takes a single one"
        );
        let rule = PruneRule { older_than_seconds: self.older_than, failed: self.failed, dry_run: self.dry_run };
        let mut pruning = Pruning::new(rule);
        while let Some(request) = pruning.request() {
            pruning.add(context.client.call(request)?);
        }
        let apps = pruning.apps;
        if !apps.is_empty() {
            context.format().list(&apps, &["id", "name", "outcome", "size"])?;
        }
        let bytes: u64 = apps.iter().map(|app| app.size_bytes).sum();
        let size = if bytes > 0 { format!(", about {}", scalebox_web::size_text(bytes)) } else { String::new() };
        let verb = if self.dry_run { "would delete" } else { "deleted" };
        output::note(format_args!("{verb} {}{size}", counted(apps.len() as u64, "app")));
        Ok(())
    }
}
