//! What every command starts from: the common options, the variables that stand in for them, and the client.

use crate::client::Client;
use crate::exit::not_found;
use crate::listing::{Format, TableStyle};
use anyhow::{Context as _, Result, anyhow};
use scalebox_model::{AppId, ModuleId, parse_bool, variable_for_commands};
use scalebox_protocol::{AppView, Ask, ModuleView, Refusal, RefusalKind, ask};
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Common options")]
pub struct CommonOptions {
    /// The app [default: $APP_ID; commands that only read fall back on the newest app]
    #[arg(long, global = true, value_name = "ID")]
    pub app_id: Option<AppId>,
    /// The module, and so its app [default: $MODULE_ID]
    #[arg(long, global = true, value_name = "ID")]
    pub module_id: Option<ModuleId>,
    /// The task that a command is about; in a resident script, the task that makes the call
    #[arg(long, global = true, value_name = "ID")]
    pub task_id: Option<scalebox_model::TaskId>,
    /// Print lists and records as JSON, one object a line
    #[arg(long, global = true)]
    json: bool,
    /// Print the error, stalls and gaps in the results as JSON, for a program that runs this command
    #[arg(long, global = true, hide = true)]
    json_messages: bool,
    /// In a task: make the change again on every attempt, not once for the task
    #[arg(long, global = true)]
    pub each_attempt: bool,
    /// NAME=VALUE lines that fill ${NAME} in an app file, or else stand in for unset variables; a_b.env also loads a.env
    #[arg(long, short = 'e', global = true, value_name = "FILE")]
    pub env_file: Vec<PathBuf>,
    #[arg(long, alias = "no-header", global = true, hide = true)]
    no_head: bool,
    #[arg(long, global = true, hide = true)]
    no_truncate: bool,
    #[arg(long = "leaf-only", global = true, hide = true)]
    _leaf_only: bool,
}

pub struct Context {
    pub client: Client,
    pub options: CommonOptions,
}

impl Context {
    pub fn new(options: CommonOptions) -> Self {
        crate::output::TELLS_IN_JSON.store(options.json_messages, std::sync::atomic::Ordering::Relaxed);
        Self { client: Client::from_env().for_task(options.task_id), options }
    }

    pub fn format(&self) -> Format {
        let table = TableStyle { has_heading: !self.options.no_head, cuts_cells: !self.options.no_truncate };
        if self.options.json { Format::Json } else { Format::Plain(table) }
    }

    pub fn change<A: Ask>(&mut self, change: A) -> Result<A::Reply> {
        self.client.change(change, self.options.each_attempt)
    }

    /// The app that a flag or a variable names. Flags are stronger than variables.
    pub fn named_app(&mut self) -> Result<Option<AppId>> {
        if self.options.app_id.is_some() {
            return Ok(self.options.app_id);
        }
        let own_module = variable("MODULE_ID")?;
        let module = self.options.module_id.or(own_module);
        if module == own_module
            && let Some(app) = variable("APP_ID")?
        {
            return Ok(Some(app));
        }
        module.map(|module| self.find_app(Some(module))).transpose()
    }

    /// The app to change, which is never guessed.
    pub fn app(&mut self) -> Result<AppId> {
        self.named_app()?.context("which app? Give --app-id or set APP_ID; `scalebox app list` shows them")
    }

    pub fn app_or_newest(&mut self) -> Result<AppId> {
        self.named_app()?.map_or_else(|| self.find_app(None), Ok)
    }

    /// None when there is no app at all, which makes a list empty and is no error.
    pub fn app_to_list(&mut self) -> Result<Option<AppId>> {
        if let Some(app) = self.named_app()? {
            return Ok(Some(app));
        }
        match self.find_app(None) {
            Err(error) if error.downcast_ref().is_some_and(|no: &Refusal| no.kind == RefusalKind::NotFound) => Ok(None),
            found => found.map(Some),
        }
    }

    pub fn app_view(&mut self, app: AppId) -> Result<AppView> {
        let mut apps = self.client.call(ask::Apps(Some(app)))?;
        apps.pop().ok_or_else(|| not_found(format!("there is no app {app}")))
    }

    pub fn modules(&mut self, app: AppId) -> Result<Vec<ModuleView>> {
        self.client.call(ask::Modules(Some(app)))
    }

    pub fn module(&mut self, app: AppId, id: ModuleId) -> Result<ModuleView> {
        let module = self.modules(app)?.into_iter().find(|module| module.id == id);
        module.ok_or_else(|| not_found(format!("app {app} has no module with id {id}")))
    }

    /// The module that `--module` or else `--module-id` names as a filter.
    pub fn module_filter(&mut self, app: AppId, name: Option<String>) -> Result<Option<String>> {
        match (name, self.options.module_id) {
            (None, Some(id)) => Ok(Some(self.module(app, id)?.name)),
            (name, _) => Ok(name),
        }
    }

    fn find_app(&mut self, module: Option<ModuleId>) -> Result<AppId> {
        self.client.call(ask::FindApp { module })
    }
}

/// An environment variable. An empty one is unset.
pub fn variable<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>> {
    let text = variable_for_commands(name, |name| std::env::var_os(name));
    let Some(text) = text.filter(|text| !text.is_empty()) else { return Ok(None) };
    let text = text.to_string_lossy();
    text.parse().map(Some).map_err(|error| anyhow!("the variable {name}={text} is not valid: {error}"))
}

/// An environment variable that says yes or no.
pub fn switch(name: &str) -> Result<bool> {
    variable::<String>(name)?.map_or(Ok(false), |text| {
        parse_bool(&text).with_context(|| format!("the variable {name}={text} is not valid: use yes or no"))
    })
}
