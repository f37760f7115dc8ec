//! `app`.

use super::app_output::AppOutput;
use super::app_source::{FileOptions, Server};
use super::report::Report;
use super::run::{self, Run};
use super::suspend::Foreground;
use super::wait::Watch;
use super::{example, interrupt, seconds};
use crate::client::Client;
use crate::context::Context;
use crate::exit::not_found;
use crate::output;
use anyhow::{Context as _, Result};
use scalebox_appfile::read_reviver;
use scalebox_model::{AppId, AppStatus, Submitter};
use scalebox_protocol::{AppView, ask};
use std::time::{Duration, Instant};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// The same as `scalebox run`
    #[command(visible_alias = "create", after_help = run::EXAMPLE)]
    Run(Box<Run>),
    /// List apps
    #[command(visible_alias = "ls", after_help = example!("scalebox app list --json"))]
    List,
    /// Show an app
    #[command(after_help = example!("scalebox app show 3"))]
    Show(OneApp),
    /// Print the name of the app's router
    #[command(after_help = example!("scalebox app get-router --app-id 3"))]
    GetRouter(OneApp),
    /// Show progress until the app has nothing left to do
    #[command(after_help = example!("scalebox app wait --app-id 3 --timeout 3600"))]
    Wait {
        #[command(flatten)]
        app: OneApp,
        /// Stop waiting after this long, with exit code 124
        #[arg(long, value_name = "SECONDS", value_parser = seconds)]
        timeout: Option<Duration>,
        #[command(flatten)]
        foreground: Foreground,
    },
    /// Print the output of every task that has ended; exit 1 if that is not the whole
    #[command(after_help = example!("scalebox app output --app-id 3 -k > sums.txt"))]
    Output(AppOutput),
    /// Say where the time went: rates, phases, outliers, failures by cause, and the bottleneck
    #[command(after_help = example!("scalebox app report 3", "scalebox app report 3 --html report.html --trace trace.json"))]
    Report(Report),
    /// Draw the modules and the ways between them
    #[command(after_help = example!("scalebox app graph 3", "scalebox app graph 3 --format dot | dot -Tsvg > app.svg"))]
    Graph(super::app_graph::AppGraph),
    /// Start no more tasks; those that run finish
    #[command(after_help = example!("scalebox app pause 3"))]
    Pause {
        #[command(flatten)]
        app: OneApp,
        /// Also stop the tasks that run, as Ctrl-C does; they run again after `app resume`
        #[arg(long)]
        interrupt: bool,
    },
    /// Go on after a pause, a Ctrl-C or too many failures, or start an app that was created INITIAL
    #[command(after_help = example!("scalebox app resume 3"))]
    Resume(OneApp),
    /// Cancel all unfinished tasks and end the app
    #[command(after_help = example!("scalebox app cancel 3"))]
    Cancel(OneApp),
    /// End the app's tasks and remove it with all its records
    #[command(after_help = example!("scalebox app delete 3"))]
    Delete(OneApp),
    /// Delete the apps that succeeded long ago, with all their records
    #[command(after_help = example!("scalebox app prune --older-than 30d --dry-run", "scalebox app prune --older-than 30d --failed"))]
    Prune(super::prune::Prune),
    /// Apply a changed app file to a live app
    #[command(after_help = example!("scalebox app update --app-id 3 -e prod.env path/to/app"))]
    Update(Box<super::update::Update>),
    /// Let the app send tasks to an app on another server, with `task add --remote-cluster`
    #[command(after_help = example!("scalebox app add-remote --app-id 3 --remote-cluster archive --remote-app-id 8"))]
    AddRemote(super::remote::AddLink),
    /// Mark the app FINISHED: running tasks end normally, and no more start
    #[command(after_help = example!("scalebox app set-finished --app-id 3 'all 40 beams done'"))]
    SetFinished {
        /// The app's result
        #[arg(allow_negative_numbers = true)]
        text: Option<String>,
        /// The same, as a flag
        #[arg(long, value_name = "TEXT", conflicts_with = "text", allow_hyphen_values = true)]
        result: Option<String>,
    },
    /// Set the app's status
    #[command(after_help = example!("scalebox app set-status --app-id 3 FINISHED --result done"))]
    SetStatus {
        /// INITIAL, RUNNING, PAUSED, FINISHED or CANCELLED
        #[arg(value_name = "STATUS", required_unless_present = "status", value_parser = status)]
        word: Option<AppStatus>,
        /// The same, as a flag
        #[arg(long, conflicts_with = "word", value_parser = status)]
        status: Option<AppStatus>,
        /// The app's result
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        result: Option<String>,
    },
}

#[derive(clap::Args)]
pub struct OneApp {
    /// The app, in place of --app-id
    #[arg(conflicts_with = "app_id")]
    id: Option<AppId>,
}

impl Command {
    pub fn execute(self, context: &mut Context) -> Result<()> {
        match self {
            Self::Run(run) => run.execute(context),
            Self::List => {
                let apps = all_apps(&mut context.client)?;
                context.format().list(&apps, &["id", "name", "status", "outcome", "size", "created", "tasks"])
            }
            Self::Show(app) => {
                let app = app.to_read(context)?;
                let mut shown = serde_json::json!(context.app_view(app)?);
                let modules = context.client.call(ask::Modules(Some(app)))?;
                let pinned = modules.into_iter().filter_map(|module| Some((module.name, module.commit?)));
                shown["code_commits"] = pinned.collect();
                context.format().show(&shown)
            }
            Self::GetRouter(app) => {
                let app = app.to_read(context)?;
                let router = context.modules(app)?.into_iter().find(|module| module.router);
                output::line(router.ok_or_else(|| not_found(format!("app {app} has no router")))?.name)
            }
            Self::Wait { app, timeout, foreground } => {
                let watch = Watch { started: Instant::now(), app: app.to_read(context)?, timeout };
                let progress =
                    foreground.during(watch.app, &mut context.client, |client| watch.follow(None, client))?;
                watch.summarise(&progress, &mut context.client)
            }
            Self::Output(output) => output.execute(context),
            Self::Graph(graph) => graph.execute(context),
            Self::Report(report) => report.execute(context),
            Self::Pause { app, interrupt: true } => {
                let app = app.to_change(context)?;
                interrupt::stop_tasks(app, &mut context.client)?;
                output::note(interrupt::how_to_resume(app, false));
                Ok(())
            }
            Self::Pause { app, .. } => set_status(app.to_change(context)?, AppStatus::Paused, None, context),
            Self::Resume(app) => set_status(app.to_change(context)?, AppStatus::Running, None, context),
            Self::Cancel(app) => set_status(app.to_change(context)?, AppStatus::Cancelled, None, context),
            Self::Delete(app) => {
                let app = app.to_change(context)?;
                context.change(ask::DeleteApp { app })
            }
            Self::Prune(prune) => prune.execute(context),
            Self::AddRemote(add) => add.execute(context),
            Self::Update(update) => update.execute(context),
            Self::SetFinished { text, result } => {
                set_status(context.app()?, AppStatus::Finished, text.or(result), context)
            }
            Self::SetStatus { word, status, result } => {
                set_status(context.app()?, word.or(status).context("which status?")?, result, context)
            }
        }
    }
}

impl OneApp {
    pub fn to_read(&self, context: &mut Context) -> Result<AppId> {
        self.id.map_or_else(|| context.app_or_newest(), Ok)
    }

    fn to_change(&self, context: &mut Context) -> Result<AppId> {
        self.id.map_or_else(|| context.app(), Ok)
    }
}

/// OFF is the original Scalebox's word for PAUSED.
fn status(word: &str) -> Result<AppStatus, String> {
    if word.eq_ignore_ascii_case("OFF") { Ok(AppStatus::Paused) } else { word.parse() }
}

pub fn all_apps(client: &mut Client) -> Result<Vec<AppView>> {
    let mut apps = client.call(ask::Apps(None))?;
    while let Some(after) = apps.last().map(|app| app.id) {
        let page = client.call(ask::AppsAfter { after, limit: u32::MAX })?;
        if page.is_empty() {
            break;
        }
        apps.extend(page);
    }
    Ok(apps)
}

fn set_status(app: AppId, status: AppStatus, result: Option<String>, context: &mut Context) -> Result<()> {
    let reviver = if status.has_ended() { None } else { reviver_of(app, context)? };
    context.change(ask::SetAppStatus { app, status, result, reviver })
}

/// An app that has ended has lost its variables, and gets this command's.
fn reviver_of(app: AppId, context: &mut Context) -> Result<Option<Box<Submitter>>> {
    let view = context.app_view(app)?;
    if !view.status.has_ended() {
        return Ok(None);
    }
    let mut files = FileOptions::default();
    files.earlier = *context.client.call(ask::Invocation(app))?;
    let reviver = files.checked(Server::Start, |context, report| read_reviver(context, &view.cluster, report))?;
    super::inheritance::warn_of_server_limits(&reviver, context)?;
    Ok(Some(reviver.into()))
}
