//! `app update`: read an app's file again, as `run` read it.

use super::app_source::{FileOptions, Server, source_at, source_here};
use crate::context::Context;
use crate::output;
use anyhow::{Context as _, Result, bail, ensure};
use scalebox_appfile::{AppSource, DEFAULT_APP_FILE};
use scalebox_model::{AppId, MaxFailures};
use scalebox_protocol::{AppView, ask};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Update {
    /// The app, in place of --app-id; then its directory, file or git address [default: where it came from]
    #[arg(value_name = "ID] [DIR|FILE")]
    words: Vec<PathBuf>,
    #[command(flatten)]
    files: FileOptions,
    /// Replace the --max-failures that `run` was given
    #[arg(long, value_name = "N|N%")]
    max_failures: Option<MaxFailures>,
}

impl Update {
    pub fn execute(mut self, context: &mut Context) -> Result<()> {
        let id_in = |word: &PathBuf| word.to_str()?.parse::<AppId>().ok().filter(|_| context.options.app_id.is_none());
        let (id, place) = match &self.words[..] {
            [] => (None, None),
            [word] if word.exists() || id_in(word).is_none() => (None, Some(word)),
            [word] => (id_in(word), None),
            [word, place] if id_in(word).is_some() => (id_in(word), Some(place)),
            _ => bail!("this command takes [ID] [DIR|FILE]"),
        };
        let app = id.map_or_else(|| context.app(), Ok)?;
        let source = match self.files.source(place.map(AsRef::as_ref)) {
            Some(source) => source,
            None => own_source(&context.app_view(app)?)?,
        };
        self.files.earlier = *context.client.call(ask::Invocation(app))?;
        let file = self.files.read(&source, Server::Start)?;
        let mut spec = file.app.context("the file has no `modules` section")?;
        if !file.start_tasks.is_empty() {
            output::note("an update adds no `start_task`; `scalebox task add` adds new ones, and skips the others");
        }
        if file.plan.tasks.iter().any(|task| task.is_start) {
            output::note(
                "an update adds no task for a new row or file; `scalebox run` does, and skips what is up to date",
            );
        }
        spec.invocation.max_failures = self.max_failures;
        let updated = context.change(ask::UpdateApp { app, spec: spec.into() })?;
        output::warn(&updated.warnings);
        Ok(())
    }
}

/// The file in the working directory may be a newer copy, or another app's.
fn own_source(app: &AppView) -> Result<AppSource> {
    let id = app.id;
    match app.source.as_deref().map(|source| source_at(source.as_ref())) {
        Some(AppSource::File(own)) => {
            let is_another =
                source_here().is_some() && Path::new(DEFAULT_APP_FILE).canonicalize().ok() != own.canonicalize().ok();
            ensure!(
                !is_another,
                "app {id} came from {}, not the {DEFAULT_APP_FILE} here: name one of them",
                own.display()
            );
            Ok(AppSource::File(own))
        }
        Some(own) => Ok(own),
        None => source_here().filter(|_| !app.literal_lines).with_context(|| format!("app {id} has no file: name one")),
    }
}
