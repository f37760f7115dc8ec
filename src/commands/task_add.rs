//! `task add` and `vtask add-subtask`.

use crate::batches::Batches;
use crate::client::Client;
use crate::context::{Context, switch, variable};
use crate::graph_input::{ranked, read_graph};
use crate::input::{self, Input, Syntax};
use crate::new_tasks::{TaskOptions, Template};
use crate::output;
use anyhow::{Context as _, Result, ensure};
use scalebox_model::{After, AppId, LineFormat, ModuleId, TaskId, VtaskId};
use scalebox_protocol::{Added, REMOTE_CLUSTER, REMOTE_LINE, UsualSecondsOf, ask};
use serde_json::json;
use std::ffi::OsString;

#[derive(clap::Args, Default)]
// Scripts write `-h NAME=VALUE` for a header, so help has only its long flag.
#[command(disable_help_flag = true, mut_arg("header", |header| header.visible_short_alias('h')))]
pub struct TaskAdd {
    /// The task's body; without one, task lines are read from standard input
    #[arg(allow_negative_numbers = true)]
    body: Option<OsString>,
    #[arg(last = true, hide = true, value_name = "BODY", conflicts_with = "body")]
    body_after_dashes: Option<OsString>,
    /// The module that gets the tasks; then no line names one [default: $SINK_MODULE, else the router or the first module]
    #[arg(long, visible_alias = "module", value_name = "MODULE")]
    sink_module: Option<String>,
    /// In a task: add at once, not when the task succeeds [default: $DIRECT_WRITE_IN_AGENT]
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "yes", value_name = "yes|no")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(alias = "direct-write-in-agent")]
    direct: Option<bool>,
    /// Start the tasks only when these have succeeded
    #[arg(long, value_name = "ID,…", value_delimiter = ',', conflicts_with = "graph")]
    after: Vec<TaskId>,
    /// Send the tasks to the app that `app add-remote` has linked on this server [default: $REMOTE_CLUSTER]
    #[arg(long, value_name = "CLUSTER")]
    remote_cluster: Option<String>,
    #[command(flatten)]
    options: TaskOptions,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
}

impl TaskAdd {
    pub fn one(sink_module: Option<String>, headers: Option<String>, direct: Option<bool>, body: OsString) -> Self {
        Self {
            sink_module,
            direct,
            body_after_dashes: Some(body),
            options: TaskOptions::with_headers(headers),
            ..Self::default()
        }
    }

    pub fn execute(mut self, vtask: Option<VtaskId>, context: &mut Context) -> Result<()> {
        let remote = self.remote_cluster.take().or(variable("REMOTE_CLUSTER")?).filter(|name| !name.is_empty());
        let in_task = context.client.in_task();
        let direct = self.direct.map_or_else(|| switch("DIRECT_WRITE_IN_AGENT"), Ok)? || !in_task;
        let mut template = self.options.template()?;
        template.headers.extend(self.options.requests.headers());
        template.headers.extend(vtask.map(|vtask| ("_vtask_id".into(), vtask.to_string())));
        template.headers.extend(remote.clone().map(|name| (REMOTE_CLUSTER.into(), name)));
        let body = self.body.take().filter(|word| !self.options.claims(word)).or(self.body_after_dashes.take());
        ensure!(body.is_none() || self.options.task_file.is_none(), "give a BODY or --task-file, not both");
        ensure!(body.is_none() || self.options.graph.is_none(), "give a BODY or --graph, not both");
        template.after = After::tasks(std::mem::take(&mut self.after));
        let single = body.map(|body| template.task(body)).transpose()?;
        let app = context.app()?;
        // $SINK_MODULE and module ids are about this server's apps.
        template.module = if remote.is_some() { self.sink_module.clone() } else { self.target(app, context)? };
        let (added, answer) = if let Some(mut task) = single {
            task.module = template.module;
            let added = context.change(ask::AddTasks { app, tasks: vec![task], direct })?;
            let answer = added.first.map_or(json!({"num_tasks": added.created}), |id| json!({"task_id": id}));
            (added, answer)
        } else {
            let added = match &self.options.graph {
                Some(path) => add_graph(path, app, direct, &template, context)?,
                None => self.add_lines(app, direct, template, context)?,
            };
            (added.clone(), json!({"num_tasks": added.created}))
        };
        if !in_task {
            input::note_skipped(&added, app);
        }
        if direct { output::json(&answer) } else { Ok(()) }
    }

    /// None leaves the choice to the app: the caller's default sink, or the module that takes start tasks.
    fn target(&self, app: AppId, context: &mut Context) -> Result<Option<String>> {
        if let Some(module) = self.sink_module.clone().filter(|module| !module.is_empty()) {
            return Ok(Some(module));
        }
        let (sink, own_module) = (variable::<String>("SINK_MODULE")?, variable::<ModuleId>("MODULE_ID")?);
        let named_module = context.options.module_id;
        if !context.client.in_task() {
            // $MODULE_ID says nothing about an app that a flag names.
            let module = named_module.or(own_module.filter(|_| context.options.app_id.is_none()));
            return match (sink, module) {
                (None, Some(module)) => Ok(Some(context.module(app, module)?.name)),
                (sink, _) => Ok(sink),
            };
        }
        if let Some(module) = named_module.filter(|&module| Some(module) != own_module) {
            return Ok(Some(context.module(app, module)?.name));
        }
        if variable("APP_ID")? == Some(app) {
            return Ok(sink);
        }
        // The platform sets $SINK_MODULE for the task's own app, and this is another.
        let modules = context.client.call(ask::ModuleNames(app))?;
        Ok(sink.filter(|sink| modules.contains(sink)))
    }

    fn add_lines(&self, app: AppId, direct: bool, mut template: Template, context: &mut Context) -> Result<Added> {
        let in_task = context.client.in_task();
        let is_remote = template.headers.contains_key(REMOTE_CLUSTER);
        let view = (!is_remote && !in_task).then(|| context.app_view(app)).transpose()?;
        let format = self.options.line_format(view.as_ref().is_some_and(|view| view.literal_lines));
        // Only a stream makes a broken one good, so then even a short list travels as one.
        let may_mend = view.as_ref().is_some_and(|view| !view.problems.is_empty());
        let lines_name_modules = self.sink_module.as_ref().is_none_or(String::is_empty);
        let modules = match view {
            _ if !lines_name_modules => Vec::new(),
            Some(view) => view.modules,
            None if is_remote => Vec::new(),
            None => context.client.call(ask::ModuleNames(app))?,
        };
        if is_remote && lines_name_modules && format == LineFormat::Parsed {
            template.headers.insert(REMOTE_LINE.into(), String::new());
        }
        let syntax = Syntax { format, modules, may_mix: in_task, template };
        let input = Input::open(self.options.task_file.as_deref(), syntax)?;
        let mut input = input.context("no task to add: give a BODY or --task-file, or pipe task lines")?;
        let tasks = input.first_batch()?;
        if input.has_more() && !in_task || may_mend && !tasks.is_empty() {
            context.client.hold_input(app, input::new_stream_id())?;
        }
        let each_attempt = context.options.each_attempt;
        let send = |client: &mut Client, tasks| client.change(ask::AddTasks { app, tasks, direct }, each_attempt);
        let sent = send(&mut context.client, tasks)
            .and_then(|mut added| input.send_rest(&mut context.client, &mut added, send).map(|()| added));
        input::end_stream(&mut context.client, sent)
    }
}

fn add_graph(
    path: &std::path::Path,
    app: AppId,
    direct: bool,
    template: &Template,
    context: &mut Context,
) -> Result<Added> {
    let graph = read_graph(path, template, &context.client.call(ask::ModuleNames(app))?)?;
    let mut input = Batches::new(ranked(graph, UsualSecondsOf::App(app), &mut context.client)?);
    if !context.client.in_task() {
        context.client.hold_input(app, input::new_stream_id())?;
    }
    let (each_attempt, mut added) = (context.options.each_attempt, Added::default());
    let send = |client: &mut Client, tasks| client.change(ask::AddTasks { app, tasks, direct }, each_attempt);
    let sent = input.send_rest(&mut context.client, &mut added, send).map(|()| added);
    input::end_stream(&mut context.client, sent)
}
