//! Printing the output of an app's tasks, for `app output` and `run --wait -- CMD`.

use super::app::OneApp;
use super::suspend::Foreground;
use super::task;
use super::wait::Watch;
use crate::client::Client;
use crate::context::{Context, variable};
use crate::exit::incomplete;
use crate::listing::Format;
use crate::tags::Tagger;
use crate::{output, progress};
use anyhow::Result;
use scalebox_model::{AppId, AppStatus, LineSyntax, ModuleId, Text, Wait, counted};
use scalebox_protocol::{Counts, CutOutputs, OutputFilter, Progress, TaskOutput, ask};
use scalebox_web::{ExactTask, base64_unless_utf8};
use serde_json::value::RawValue;
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct AppOutput {
    #[command(flatten)]
    app: OneApp,
    /// Only this module's tasks
    #[arg(long, value_name = "NAME")]
    module: Option<String>,
    /// In the order of the input, not the order in which the tasks ended
    #[arg(long, short = 'k')]
    keep_order: bool,
    /// Go on as more tasks end, until the app has nothing left to do
    #[arg(long, short = 'f')]
    follow: bool,
    #[command(flatten)]
    foreground: Foreground,
}

impl AppOutput {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        let app = self.app.to_read(context)?;
        let module = context.module_filter(app, self.module)?;
        let with_tasks = context.format() == Format::Json;
        let filter = OutputFilter { app, module: module.clone(), input_order: self.keep_order, with_tasks, after: 0 };
        let mut outputs = Outputs::new(filter);
        let client = &mut context.client;
        let mut gaps = if self.follow {
            let watch = Watch { started: Instant::now(), app, timeout: None };
            let progress = self.foreground.during(app, client, |client| watch.follow(Some(&mut outputs), client))?;
            missing_work(app, module, progress, context)?
        } else {
            // The look comes first, since a task that ends during the printing may have been passed over.
            let progress = client.call(ask::Watch { app, seen: None })?;
            let gaps = missing_work(app, module, progress, context)?;
            outputs.print_all(&mut context.client)?;
            gaps
        };
        gaps.extend(outputs.cuts.describe());
        incomplete(gaps)
    }
}

/// Why tasks that have succeeded are not all that there should be.
fn missing_work(app: AppId, module: Option<String>, progress: Progress, context: &mut Context) -> Result<Vec<String>> {
    let Progress { mut modules, status, settled, problems: mut gaps, .. } = progress;
    let printed = modules.iter().filter(|other| module.as_ref().is_none_or(|name| other.name == *name));
    let expired_tasks: u64 = printed.map(|module| module.expired_tasks).sum();
    if expired_tasks > 0 {
        gaps.push(format!("`keep_days` has deleted the output of {}", counted(expired_tasks, "task")));
    }
    // The app of a task that reads its output is never done, so only what that task reads counts.
    if let Some(own) = variable::<ModuleId>("MODULE_ID")?.filter(|_| context.client.in_task())
        && variable("APP_ID")? == Some(app)
    {
        let own = context.module(app, own)?.name;
        modules.retain(|other| other.name != own && module.as_ref().is_none_or(|name| other.name == *name));
    }
    let tasks: Counts = modules.iter().map(|module| module.tasks).sum();
    if tasks.failed > 0 {
        let failed = counted(tasks.failed, "task");
        gaps.push(format!("{failed} failed, which `scalebox task list --app-id {app} --failed` lists"));
    }
    let to_come = if status == AppStatus::Finished { tasks.running } else { tasks.unfinished() };
    if to_come > 0 {
        gaps.push(format!("app {app} has {}; --follow waits for the rest", counted(to_come, "unfinished task")));
    } else if !settled && !status.has_ended() {
        let explain = ask::Explain { app: Some(app), module: None, task: None };
        let waiting = context.client.call(explain)?.waiting;
        if waiting.iter().any(|waiting| matches!(waiting.reason, Wait::InputOpen { .. })) {
            gaps.push(format!("app {app} is still getting its input; --follow waits for the rest"));
        }
    }
    Ok(gaps)
}

/// Prints each task's output once, carrying on where it left off.
pub struct Outputs {
    filter: OutputFilter,
    cuts: CutOutputs,
    /// For `--tag`: how to read a body.
    tags: Option<LineSyntax>,
}

#[derive(serde::Serialize)]
struct Ended<'a> {
    #[serde(flatten)]
    task: ExactTask,
    stdout: &'a Text,
    stdout_cut_from: Option<u64>,
    stderr: &'a Text,
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<&'a RawValue>,
}

impl<'a> Ended<'a> {
    fn new(task: ExactTask, output: &'a TaskOutput) -> Result<Self> {
        let &TaskOutput { ref stdout, stdout_cut_from, ref stderr, .. } = output;
        let result = output.result.as_deref().map(serde_json::from_str).transpose()?;
        Ok(Self { task, stdout, stdout_cut_from, stderr, stdout_base64: base64_unless_utf8(stdout), result })
    }
}

impl Outputs {
    pub fn new(filter: OutputFilter) -> Self {
        Self { filter, cuts: CutOutputs::default(), tags: None }
    }

    pub fn with_tags(mut self, tags: Option<LineSyntax>) -> Self {
        (self.filter.with_tasks, self.tags) = (tags.is_some(), tags);
        self
    }

    /// Passes over the tasks that have not ended.
    pub fn print_all(&mut self, client: &mut Client) -> Result<()> {
        while self.print_page(true, client)? {}
        Ok(())
    }

    /// False if it broke off, so that the progress is still shown while page follows page.
    pub fn print_some(&mut self, client: &mut Client) -> Result<bool> {
        let started = Instant::now();
        while self.print_page(false, client)? {
            if started.elapsed() > Duration::from_millis(200) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// False when there was nothing new.
    fn print_page(&mut self, settled: bool, client: &mut Client) -> Result<bool> {
        let page = client.call(ask::Output { filter: self.filter.clone(), settled })?;
        progress::suspend(|| {
            let mut gathered = Vec::new();
            for mut ended in page.outputs {
                self.cuts.count(ended.task_id, ended.stdout_cut_from);
                if let (Some(syntax), Some(task)) = (&self.tags, &ended.task) {
                    let tag = syntax.row(&task.body.0).map_or_else(|_| task.body.0.clone(), |row| row.join(&b' '));
                    print_tagged(&ended, Tagger::new(Some(tag)), client)?;
                    continue;
                }
                let is_json = ended.task.is_some();
                if let Some(task) = ended.task.take() {
                    ended.stdout.0.extend(task::read_chunks(ended.attempt, ended.stdout_chunks, client)?);
                    serde_json::to_writer(&mut gathered, &Ended::new((*task).into(), &ended)?)?;
                    gathered.push(b'\n');
                } else {
                    gathered.extend(ended.stdout.0);
                }
                if is_json && ended.stdout_chunks > 0 {
                    output::write(&std::mem::take(&mut gathered))?;
                } else if !is_json && (ended.stdout_chunks > 0 || !ended.stderr.0.is_empty()) {
                    output::write(&std::mem::take(&mut gathered))?;
                    task::print_chunks(ended.attempt, ended.stdout_chunks, 0, client)?;
                    output::write_error(&ended.stderr.0);
                }
            }
            output::write(&gathered)
        })?;
        Ok(std::mem::replace(&mut self.filter.after, page.next) != page.next)
    }
}

fn print_tagged(ended: &TaskOutput, mut tagger: Tagger, client: &mut Client) -> Result<()> {
    let stderr = tagger.clone().tagged(&ended.stderr.0);
    output::write(&tagger.tagged(&ended.stdout.0))?;
    for index in 0..ended.stdout_chunks {
        output::write(&tagger.tagged(&task::read_chunk(ended.attempt, index, client)?))?;
    }
    output::write_error(&stderr);
    Ok(())
}
