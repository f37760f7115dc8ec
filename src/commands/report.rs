//! `app report` and `task export`.

use super::app::OneApp;
use crate::client::Client;
use crate::context::Context;
use crate::exit::incomplete;
use crate::listing::{Format, text_table};
use crate::output;
use anyhow::{Context as _, Result};
use scalebox_protocol::ask;
use scalebox_web::{AppReport, Export, ExportFormat, ExportStep};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

#[derive(clap::Args)]
pub struct Report {
    #[command(flatten)]
    app: OneApp,
    /// Write the report as one self-contained page; with no FILE, to standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    html: Option<PathBuf>,
    /// Write a timeline of every attempt, which Perfetto opens; with no FILE, to standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    trace: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct ExportAttempts {
    /// csv or jsonl [default: csv, or jsonl with --json]
    #[arg(long)]
    format: Option<ExportFormat>,
    /// Leave out standard output, standard error and custom text
    #[arg(long)]
    brief: bool,
}

impl Report {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        let app = self.app.to_read(context)?;
        let data = context.client.call(ask::Report(app))?;
        let why = context.client.call(ask::Explain { app: Some(app), module: None, task: None })?;
        let report =
            AppReport::new(context.app_view(app)?, &context.modules(app)?, *data, &why, SystemTime::now().into());
        if let Some(path) = &self.html {
            writer_to(path)?(report.html().as_bytes())?;
        }
        if let Some(path) = &self.trace {
            export(Export::new(app, ExportFormat::Trace, false), &mut context.client, writer_to(path)?)?;
        }
        match context.format() {
            _ if self.html.is_some() || self.trace.is_some() => Ok(()),
            Format::Json => output::json(&report),
            Format::Plain(_) => print(&report),
        }
    }
}

impl ExportAttempts {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        let by_default = if context.format() == Format::Json { ExportFormat::JsonLines } else { ExportFormat::Csv };
        let attempts = Export::new(context.app_or_newest()?, self.format.unwrap_or(by_default), !self.brief);
        export(attempts, &mut context.client, output::write)
    }
}

fn print(report: &AppReport) -> Result<()> {
    output::line(output::excerpt(&report.title()))?;
    report.findings().iter().try_for_each(output::line)?;
    for section in report.sections() {
        let heading = section.columns.iter().map(|name| name.to_uppercase()).collect();
        output::line(format_args!("\n{}\n{}", section.title, text_table([heading].into_iter().chain(section.rows))))?;
    }
    Ok(())
}

fn export(mut export: Export, client: &mut Client, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    while let Some(step) = export.next_step() {
        write(&match step {
            ExportStep::Page(page) => export.take_page(&client.call(page)?),
            ExportStep::Chunk(chunk) => export.take_chunk(&client.call(chunk)?.0),
        })?;
    }
    incomplete(export.cuts.describe())
}

/// `-` is standard output.
fn writer_to(path: &Path) -> Result<impl FnMut(&[u8]) -> Result<()>> {
    let failure = move || format!("cannot write {}", path.display());
    let mut file = (path != "-").then(|| std::fs::File::create(path)).transpose().with_context(failure)?;
    Ok(move |bytes: &[u8]| match &mut file {
        Some(file) => file.write_all(bytes).with_context(failure),
        None => output::write(bytes),
    })
}
