//! Tasks and vtasks.

use super::{Page, Paging, TextValue, Touched, done};
use crate::error::{Handled, Problem};
use crate::exact::{ExactAttempt, ExactTask};
use crate::server::Server;
use axum::Json;
use axum::extract::{Path, Query as Params};
use axum::http::StatusCode;
use scalebox_model::*;
use scalebox_protocol::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(list_tasks, add_tasks))
        .routes(routes!(add_graph))
        .routes(routes!(rerun_module))
        .routes(routes!(rerun_task))
        .routes(routes!(retry_tasks))
        .routes(routes!(cancel_tasks))
        .routes(routes!(get_task))
        .routes(routes!(retry_task))
        .routes(routes!(cancel_task))
        .routes(routes!(set_header, remove_header))
        .routes(routes!(list_vtasks))
        .routes(routes!(get_vtask))
        .routes(routes!(retry_vtask))
        .routes(routes!(fail_vtask))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TaskInput {
    body: String,
    /// By default the router, else the first module.
    module: Option<String>,
    /// Targets such as `to_host`, and `conflict_action`, are headers too.
    #[serde(default)]
    headers: BTreeMap<String, String>,
    /// They pass on to the tasks that follow from it.
    #[serde(default)]
    fields: BTreeMap<String, String>,
    /// It starts only when these tasks of the app have succeeded.
    #[serde(default)]
    after: Vec<TaskId>,
}

fn check_count(count: usize) -> Handled<()> {
    match limits::HTTP_TASKS {
        limit if count > limit => {
            Err(Problem::invalid(format!("tasks: {count} in one request are past the limit of {limit}")))
        }
        _ => Ok(()),
    }
}

pub(super) fn new_tasks(inputs: Vec<TaskInput>) -> Handled<Vec<NewTask>> {
    check_count(inputs.len())?;
    let checked = |(index, TaskInput { body, module, headers, fields, after })| {
        let task = NewTask { module, app: None, body: Text(body.into()), headers, fields, after: After::tasks(after) };
        task.check().map(|()| task).map_err(|why| Problem::invalid(format!("tasks[{index}]: {why}")))
    };
    inputs.into_iter().enumerate().map(checked).collect()
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TasksInput {
    tasks: Vec<TaskInput>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct AddedTasks {
    created: u64,
    /// Exact repeats, and clashes under IGNORE.
    skipped: u64,
    first_task_id: Option<TaskId>,
}

impl From<Added> for AddedTasks {
    fn from(added: Added) -> Self {
        Self { created: added.created, skipped: added.skipped, first_task_id: added.first }
    }
}

/// Tasks that match every field that is given.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Filter {
    module: Option<String>,
    status: Option<TaskStatus>,
    /// The short name.
    host: Option<String>,
    vtask: Option<u64>,
    /// The whole body, in which `*` stands for any text.
    body: Option<String>,
    /// `NAME=VALUE`, with `*` as in `body`.
    field: Option<String>,
}

/// The same in a body, where a mistyped field must not widen a cancel to every task.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Selection {
    module: Option<String>,
    status: Option<TaskStatus>,
    host: Option<String>,
    vtask: Option<u64>,
    body: Option<String>,
    field: Option<FieldPattern>,
}

#[derive(Deserialize, ToSchema)]
#[serde(try_from = "String")]
#[schema(value_type = String)]
struct FieldPattern((String, String));

impl TryFrom<String> for FieldPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (name, pattern) = text.split_once('=').ok_or_else(|| format!("field: `{text:.100}` is not NAME=VALUE"))?;
        Ok(Self((name.into(), pattern.into())))
    }
}

impl Selection {
    fn filter(self, app: AppId) -> TaskFilter {
        let Self { module, status, host, vtask, body, field } = self;
        let search = TaskSearch { body: body.map(Into::into), fields: field.into_iter().map(|it| it.0).collect() };
        TaskFilter { app, module, status, host, vtask: vtask.map(VtaskId), search }
    }

    fn in_app(self, app: AppId) -> TaskSelection {
        TaskSelection::Matching(self.filter(app))
    }
}

/// List an app's tasks
#[utoipa::path(
    get, path = "/apps/{app}/tasks", tag = "tasks", params(Filter, Paging),
    responses((status = OK, description = "In id order", body = Page<ExactTask>))
)]
async fn list_tasks(
    server: Server,
    Path(app): Path<AppId>,
    Params(Filter { module, status, host, vtask, body, field }): Params<Filter>,
    Params(paging): Params<Paging>,
) -> Handled<Json<Page<ExactTask>>> {
    let field = field.map(FieldPattern::try_from).transpose().map_err(Problem::invalid)?;
    let filter = Selection { module, status, host, vtask, body, field }.filter(app);
    let page = server.ask(ask::TaskPage { filter, after: paging.after(), limit: paging.limit()? }).await?;
    Ok(Json(Page { items: page.tasks.into_iter().map(ExactTask::from).collect(), next: page.next.map(u64::from) }))
}

/// Add tasks, all or none
#[utoipa::path(
    post, path = "/apps/{app}/tasks", tag = "tasks",
    responses((status = OK, description = "They are durable", body = AddedTasks))
)]
async fn add_tasks(server: Server, Path(app): Path<AppId>, Json(input): Json<TasksInput>) -> Handled<Json<AddedTasks>> {
    let change = ask::AddTasks { app, tasks: new_tasks(input.tasks)?, direct: true };
    Ok(Json(server.ask(change).await?.into()))
}

/// Add an explicit graph, all or none
#[utoipa::path(
    post, path = "/apps/{app}/graph", tag = "tasks",
    request_body(description = "JSON lines, as for `task add --graph`", content_type = "application/x-ndjson", content = String),
    responses((status = OK, description = "They are durable", body = AddedTasks))
)]
async fn add_graph(server: Server, Path(app): Path<AppId>, lines: axum::body::Bytes) -> Handled<Json<AddedTasks>> {
    let usual: BTreeMap<_, _> = server.ask(ask::UsualSeconds(UsualSecondsOf::App(app))).await?.into_iter().collect();
    let graph = crate::blocking::on_own_thread(move || Graph::read(&lines, Ok)).await?.map_err(Problem::invalid)?;
    let tasks = graph.into_tasks(|module| usual.get(&module.map(String::from)).copied());
    check_count(tasks.len())?;
    Ok(Json(server.ask(ask::AddTasks { app, tasks, direct: true }).await?.into()))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ModuleName {
    module: String,
}

action! {
    /// Run a module's finished tasks again, and then whatever depends on them
    rerun_module: post "/apps/{app}/tasks/rerun" in "tasks" counts,
    |app: AppId, which: ModuleName| ask::RerunTasks(Rerun::Module(app, which.module))
}
action! {
    /// Run a finished task again, and then whatever depends on it
    rerun_task: post "/tasks/{task}/rerun" in "tasks" counts,
    |task: TaskId| ask::RerunTasks(Rerun::Tasks(vec![task]))
}
action! {
    /// Run matching tasks again; with no status, the failed ones
    retry_tasks: post "/apps/{app}/tasks/retry" in "tasks" counts,
    |app: AppId, which: Selection| ask::RetryTasks(which.in_app(app))
}
action! {
    /// Cancel matching tasks
    cancel_tasks: post "/apps/{app}/tasks/cancel" in "tasks" counts,
    |app: AppId, which: Selection| ask::CancelTasks(which.in_app(app))
}

#[derive(Serialize, ToSchema)]
struct TaskRecord {
    #[serde(flatten)]
    task: ExactTask,
    /// Of the attempts that have ended, oldest first.
    records: Vec<ExactAttempt>,
}

/// Show a task and the record of each attempt
#[utoipa::path(
    get, path = "/tasks/{task}", tag = "tasks",
    responses((status = OK, description = "The task", body = TaskRecord))
)]
async fn get_task(server: Server, Path(task): Path<TaskId>) -> Handled<Json<TaskRecord>> {
    let (task, mut records) = server.ask(ask::Task(task)).await?;
    records.iter_mut().for_each(AttemptView::point_to_long_stdout);
    Ok(Json(TaskRecord { task: task.into(), records: records.into_iter().map(ExactAttempt::from).collect() }))
}

action! {
    /// Run a failed or cancelled task again
    retry_task: post "/tasks/{task}/retry" in "tasks" counts, |task: TaskId| ask::RetryTasks(TaskSelection::One(task))
}
action! {
    /// Cancel a task, and end its processes
    cancel_task: post "/tasks/{task}/cancel" in "tasks" counts,
    |task: TaskId| ask::CancelTasks(TaskSelection::One(task))
}

action! {
    /// Set one header
    set_header: put "/tasks/{task}/headers/{name}" in "tasks",
    |(task, name): (TaskId, String), input: TextValue| ask::SetHeader { task, name, value: Some(input.value) }
}
action! {
    /// Remove one header
    remove_header: delete "/tasks/{task}/headers/{name}" in "tasks",
    |(task, name): (TaskId, String)| ask::SetHeader { task, name, value: None }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct VtaskFilter {
    status: Option<VtaskStatus>,
}

/// List an app's vtasks
#[utoipa::path(
    get, path = "/apps/{app}/vtasks", tag = "vtasks", params(VtaskFilter, Paging),
    responses((status = OK, description = "In id order", body = Page<VtaskView>))
)]
async fn list_vtasks(
    server: Server,
    Path(app): Path<AppId>,
    Params(VtaskFilter { status }): Params<VtaskFilter>,
    Params(paging): Params<Paging>,
) -> Handled<Json<Page<VtaskView>>> {
    paging.stored_page(server.ask(ask::Vtasks { app, status, after: paging.after() }).await?, |vtask| vtask.id.0)
}

/// Show a vtask
#[utoipa::path(
    get, path = "/vtasks/{vtask}", tag = "vtasks",
    responses((status = OK, description = "The vtask", body = VtaskView))
)]
async fn get_vtask(server: Server, Path(vtask): Path<VtaskId>) -> Handled<Json<VtaskView>> {
    vtask_view(&server, vtask).await.map(Json)
}

pub(super) async fn vtask_view(server: &Server, vtask: VtaskId) -> Handled<VtaskView> {
    let found = server.ask(ask::Vtask(vtask)).await?.pop();
    found.ok_or_else(|| Problem::not_found(format!("there is no vtask {vtask}")))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct RetryOptions {
    /// Start from its head, on another host if there is one. The vtask may still be running.
    #[serde(default)]
    restart: bool,
}

/// Run a failed vtask again
#[utoipa::path(
    post, path = "/vtasks/{vtask}/retry", tag = "vtasks", params(RetryOptions),
    responses((status = NO_CONTENT, description = "Done"))
)]
async fn retry_vtask(
    server: Server,
    Path(vtask): Path<VtaskId>,
    Params(options): Params<RetryOptions>,
) -> Handled<StatusCode> {
    if options.restart {
        done(&server, ask::RestartVtask(vtask)).await
    } else {
        done(&server, ask::RetryVtask(vtask)).await
    }
}

action! {
    /// Fail a vtask, which frees its permit
    fail_vtask: post "/vtasks/{vtask}/fail" in "vtasks", |vtask: VtaskId| ask::FailVtask(vtask)
}
