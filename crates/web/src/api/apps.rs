//! Apps: creating them, changing them, and why they wait.

use super::tasks::{AddedTasks, TaskInput, new_tasks};
use super::{Page, Paging, done};
use crate::error::{Handled, Problem};
use crate::server::Server;
use axum::Json;
use axum::extract::{Path, Query as Params};
use axum::http::StatusCode;
use scalebox_appfile::{AppFile, AppSource, Context, Report, read_app, read_app_from_text, read_reviver};
use scalebox_model::*;
use scalebox_protocol::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

/// Of the server's own variables, those that an app gets.
const INHERITED: [&str; 5] = ["PATH", "HOME", "LANG", "LD_LIBRARY_PATH", "TZ"];

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(list_apps, create_app))
        .routes(routes!(validate))
        .routes(routes!(prune_apps))
        .routes(routes!(get_app, update_app, delete_app))
        .routes(routes!(pause_app))
        .routes(routes!(resume_app))
        .routes(routes!(cancel_app))
        .routes(routes!(set_app_status))
        .routes(routes!(list_modules))
        .routes(routes!(explain))
}

/// An app file: its text, or where it is. With both, paths in the text are relative to `path`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct AppInput {
    #[schema(example = "modules: {greet: {run: echo hello $1}}")]
    yaml: Option<String>,
    /// A directory or file on the server's machine, or a git address.
    path: Option<String>,
    /// They fill `${NAME}`, and plain processes get them.
    #[serde(default)]
    variables: BTreeMap<String, String>,
    /// Start tasks, for a new app.
    #[serde(default)]
    tasks: Vec<TaskInput>,
}

#[derive(Serialize, ToSchema)]
struct Accepted {
    app_id: AppId,
    tasks: AddedTasks,
    warnings: Vec<String>,
}

impl AppInput {
    /// Gives the file and its warnings.
    pub(super) async fn read(self, server: &Server) -> Handled<(AppFile, Vec<String>)> {
        self.read_after(Invocation::default(), server).await
    }

    async fn read_after(self, earlier: Invocation, server: &Server) -> Handled<(AppFile, Vec<String>)> {
        let (clusters, home) = (server.ask(ask::Clusters).await?, server.home.clone());
        crate::blocking::on_own_thread(move || self.read_blocking(earlier, &home, &clusters)).await?
    }

    fn read_blocking(
        self,
        earlier: Invocation,
        home: &Home,
        clusters: &[ClusterView],
    ) -> Handled<(AppFile, Vec<String>)> {
        let mut context = context_of_server(earlier, home, clusters, self.variables)?;
        let mut report = Report::default();
        let file = match (self.yaml, self.path) {
            (Some(text), directory) => {
                context.working_dir.extend(directory);
                read_app_from_text(&text, &context, &mut report)
            }
            (None, Some(path)) if scalebox_appfile::is_git_address(&path) => {
                read_app(&AppSource::Git(path), &context, &mut report)
            }
            (None, Some(path)) => {
                let path = context.working_dir.join(path);
                let source = if path.is_dir() { AppSource::Dir(path) } else { AppSource::File(path) };
                read_app(&source, &context, &mut report)
            }
            (None, None) => return Err(Problem::invalid("give the field `yaml` or the field `path`")),
        };
        let messages = report.render(false);
        let mut file = file.ok_or_else(|| Problem::invalid(messages.trim_end()))?;
        file.start_tasks.extend(new_tasks(self.tasks)?);
        Ok((file, messages.split_terminator("\n\n").map(Into::into).collect()))
    }
}

/// A request has no shell. It stands for one in the home directory, with `variables` and a few of the server's own.
fn context_of_server<'a>(
    earlier: Invocation,
    home: &'a Home,
    clusters: &'a [ClusterView],
    variables: BTreeMap<String, String>,
) -> Handled<Context<'a>> {
    let is_bad =
        |(name, value): &(&String, &String)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0');
    if let Some((name, _)) = variables.iter().find(is_bad) {
        return Err(Problem::invalid(format!("variables: {name:?} needs a name with no `=`, and can hold no NUL")));
    }
    let data_root = |name: &str| {
        let known = clusters.iter().find(|cluster| cluster.name == name).map(|cluster| cluster.data_root.clone());
        Ok(known.unwrap_or_else(|| home.default_data_root().display().to_string()))
    };
    let mut context = Context::of_process(&home.0, Vec::new(), data_root).map_err(Problem::internal)?;
    context.environment.retain(|name, _| INHERITED.iter().chain(&VISIBLE_DEVICES).any(|kept| name == kept));
    context.environment.extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
    context.earlier = earlier;
    context.working_dir = std::env::home_dir().unwrap_or(context.working_dir);
    Ok(context)
}

fn spec_of(app: Option<AppSpec>) -> Handled<Box<AppSpec>> {
    app.map(Box::new).ok_or_else(|| Problem::invalid("the file has no `modules` section"))
}

async fn accept(
    server: &Server,
    change: impl Ask<Reply = Created>,
    mut all_warnings: Vec<String>,
) -> Handled<Json<Accepted>> {
    let Created { app: app_id, added, warnings } = server.ask(change).await?;
    all_warnings.extend(warnings);
    Ok(Json(Accepted { app_id, tasks: added.into(), warnings: all_warnings }))
}

/// List apps
#[utoipa::path(
    get, path = "/apps", tag = "apps", params(Paging),
    responses((status = OK, description = "In id order", body = Page<AppView>))
)]
async fn list_apps(server: Server, Params(paging): Params<Paging>) -> Handled<Json<Page<AppView>>> {
    paging.page(apps_after(&server, AppId(paging.after()), paging.limit()? as usize + 1).await?, |app| app.id.0)
}

/// At least `wanted`, if there are so many.
pub(crate) async fn apps_after(server: &Server, mut after: AppId, wanted: usize) -> Handled<Vec<AppView>> {
    let mut apps = Vec::new();
    while apps.len() < wanted {
        let limit = u32::try_from(wanted - apps.len()).unwrap_or(u32::MAX);
        let page = server.ask(ask::AppsAfter { after, limit }).await?;
        let Some(last) = page.last() else { break };
        after = last.id;
        apps.extend(page);
    }
    Ok(apps)
}

/// Create an app and start it
#[utoipa::path(
    post, path = "/apps", tag = "apps",
    responses((status = CREATED, description = "The app and its tasks are durable", body = Accepted))
)]
async fn create_app(server: Server, Json(input): Json<AppInput>) -> Handled<(StatusCode, Json<Accepted>)> {
    let (file, mut warnings) = input.read(&server).await?;
    let (spec, mut tasks) = (spec_of(file.app)?, file.start_tasks);
    tasks.extend(file.plan.into_start_tasks(&spec));
    if tasks.len() > scalebox_model::limits::HTTP_TASKS {
        let (count, most) = (tasks.len(), scalebox_model::limits::HTTP_TASKS);
        return Err(Problem::invalid(format!(
            "{count} start tasks are past the limit of {most} for one request: use `scalebox run`"
        )));
    }
    let change = ask::CreateApp { spec, tasks, input: None };
    warnings.extend(super::cluster::declare(&server, file.clusters, true).await?);
    Ok((StatusCode::CREATED, accept(&server, change, warnings).await?))
}

#[derive(Serialize, ToSchema)]
struct Valid {
    warnings: Vec<String>,
}

/// Check an app or cluster file, and create nothing
#[utoipa::path(
    post, path = "/validate", tag = "apps",
    responses((status = OK, description = "It has no errors", body = Valid))
)]
async fn validate(server: Server, Json(input): Json<AppInput>) -> Handled<Json<Valid>> {
    Ok(Json(Valid { warnings: input.read(&server).await?.1 }))
}

pub(super) async fn app_view(server: &Server, app: AppId) -> Handled<AppView> {
    let found = server.ask(ask::Apps(Some(app))).await?.pop();
    found.ok_or_else(|| Problem::not_found(format!("there is no app {app}")))
}

/// Show an app
#[utoipa::path(
    get, path = "/apps/{app}", tag = "apps",
    responses((status = OK, description = "The app", body = AppView))
)]
async fn get_app(server: Server, Path(app): Path<AppId>) -> Handled<Json<AppView>> {
    app_view(&server, app).await.map(Json)
}

/// Apply a changed app file to a live app
#[utoipa::path(
    put, path = "/apps/{app}", tag = "apps",
    responses((status = OK, description = "It is applied", body = Accepted))
)]
async fn update_app(server: Server, Path(app): Path<AppId>, Json(input): Json<AppInput>) -> Handled<Json<Accepted>> {
    if !input.tasks.is_empty() {
        return Err(Problem::invalid(format!("tasks: an update adds none; post them to /api/v1/apps/{app}/tasks")));
    }
    let (file, warnings) = input.read_after(*server.ask(ask::Invocation(app)).await?, &server).await?;
    accept(&server, ask::UpdateApp { app, spec: spec_of(file.app)? }, warnings).await
}

async fn set(server: Server, app: AppId, input: impl Into<StatusInput>) -> Handled<StatusCode> {
    let StatusInput { status, result, variables } = input.into();
    let view = app_view(&server, app).await?;
    let is_revived = view.status.has_ended() && !status.has_ended();
    let reviver = if is_revived { Some(reviver_of(&server, view, variables).await?.into()) } else { None };
    done(&server, ask::SetAppStatus { app, status, result, reviver }).await
}

async fn reviver_of(server: &Server, app: AppView, variables: BTreeMap<String, String>) -> Handled<Submitter> {
    let earlier = *server.ask(ask::Invocation(app.id)).await?;
    let (clusters, home) = (server.ask(ask::Clusters).await?, server.home.clone());
    let read = crate::blocking::on_own_thread(move || {
        let (context, mut report) = (context_of_server(earlier, &home, &clusters, variables)?, Report::default());
        let reviver = read_reviver(&context, &app.cluster, &mut report);
        reviver.ok_or_else(|| Problem::invalid(report.render(false).trim_end()))
    });
    read.await?
}

action! {
    /// End an app's tasks and remove it with all its records
    delete_app: delete "/apps/{app}" in "apps", |app: AppId| ask::DeleteApp { app }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PruneInput {
    /// How long an app must have been at rest: a number and s, m, h, d or w.
    #[schema(example = "30d")]
    older_than: String,
    /// Delete failed apps too.
    #[serde(default)]
    failed: bool,
    /// Delete nothing, and list what would go.
    #[serde(default)]
    dry_run: bool,
}

/// Delete the apps that succeeded long ago, with all their records
#[utoipa::path(
    post, path = "/apps/prune", tag = "apps",
    responses((status = OK, description = "The apps, in id order", body = Vec<PrunedApp>))
)]
async fn prune_apps(server: Server, Json(input): Json<PruneInput>) -> Handled<Json<Vec<PrunedApp>>> {
    let age = parse_age(&input.older_than).map_err(|cause| Problem::invalid(format!("older_than: {cause}")))?;
    let rule = PruneRule { older_than_seconds: age, failed: input.failed, dry_run: input.dry_run };
    let mut pruning = Pruning::new(rule);
    while let Some(request) = pruning.request() {
        pruning.add(server.ask(request).await?);
    }
    Ok(Json(pruning.apps))
}

/// Start no more tasks; those that run finish
#[utoipa::path(post, path = "/apps/{app}/pause", tag = "apps", responses((status = NO_CONTENT, description = "Done")))]
async fn pause_app(server: Server, Path(app): Path<AppId>) -> Handled<StatusCode> {
    set(server, app, AppStatus::Paused).await
}

/// Go on after a pause or too many failures
#[utoipa::path(post, path = "/apps/{app}/resume", tag = "apps", responses((status = NO_CONTENT, description = "Done")))]
async fn resume_app(server: Server, Path(app): Path<AppId>) -> Handled<StatusCode> {
    set(server, app, AppStatus::Running).await
}

/// Cancel all unfinished tasks and end the app
#[utoipa::path(post, path = "/apps/{app}/cancel", tag = "apps", responses((status = NO_CONTENT, description = "Done")))]
async fn cancel_app(server: Server, Path(app): Path<AppId>) -> Handled<StatusCode> {
    set(server, app, AppStatus::Cancelled).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct StatusInput {
    status: AppStatus,
    result: Option<String>,
    /// For the tasks of a finished or cancelled app that this opens again. Its earlier ones have been erased.
    #[serde(default)]
    variables: BTreeMap<String, String>,
}

impl From<AppStatus> for StatusInput {
    fn from(status: AppStatus) -> Self {
        Self { status, result: None, variables: BTreeMap::new() }
    }
}

/// Set an app's status and result
#[utoipa::path(put, path = "/apps/{app}/status", tag = "apps", responses((status = NO_CONTENT, description = "Done")))]
async fn set_app_status(server: Server, Path(app): Path<AppId>, Json(input): Json<StatusInput>) -> Handled<StatusCode> {
    set(server, app, input).await
}

/// List an app's modules
#[utoipa::path(
    get, path = "/apps/{app}/modules", tag = "apps",
    responses((status = OK, description = "In stage order", body = Vec<ModuleView>))
)]
async fn list_modules(server: Server, Path(app): Path<AppId>) -> Handled<Json<Vec<ModuleView>>> {
    Ok(Json(server.ask(ask::Modules(Some(app))).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Subject {
    app: Option<u64>,
    module: Option<String>,
    task: Option<u64>,
}

#[derive(Serialize, ToSchema)]
struct Reasons {
    /// Apps in which nothing runs and nothing can be admitted.
    stalled: Vec<AppId>,
    waiting: Vec<Reason>,
    /// For a task that does not wait: what it does instead.
    note: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Reason {
    app_id: AppId,
    module: Option<String>,
    tasks: u64,
    hosts: Vec<String>,
    text: String,
    passes_by_itself: bool,
    /// The same with its numbers, as `scalebox explain --json` has it.
    #[schema(value_type = Value)]
    reason: Wait,
}

/// Say why work waits
#[utoipa::path(
    get, path = "/explain", tag = "apps", params(Subject),
    responses((status = OK, description = "The reasons", body = Reasons))
)]
async fn explain(server: Server, Params(Subject { app, module, task }): Params<Subject>) -> Handled<Json<Reasons>> {
    let query = ask::Explain { app: app.map(AppId), module, task: task.map(TaskId) };
    let found = server.ask(query).await?;
    let reason = |waiting: Waiting| Reason {
        text: waiting.message(),
        app_id: waiting.app_id,
        module: waiting.module,
        tasks: waiting.tasks,
        hosts: waiting.hosts,
        passes_by_itself: waiting.reason.passes_by_itself(),
        reason: waiting.reason,
    };
    Ok(Json(Reasons {
        stalled: found.stalled,
        waiting: found.waiting.into_iter().map(reason).collect(),
        note: found.note,
    }))
}
