//! What attempts have left: reports, timelines, exports and output.

use super::apps::app_view;
use crate::error::{Handled, Problem};
use crate::server::Server;
use crate::{AppReport, Export, ExportFormat, ExportStep, budget};
use axum::Json;
use axum::extract::{Path, Query as Params};
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse};
use scalebox_model::*;
use scalebox_protocol::*;
use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

const TIMELINE_SPANS: u32 = 2_000;
const HOST_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(get_report))
        .routes(routes!(get_report_page))
        .routes(routes!(get_timeline))
        .routes(routes!(export_attempts))
        .routes(routes!(get_stdout))
        .routes(routes!(get_live_output))
}

async fn report(server: &Server, app: AppId) -> Handled<AppReport> {
    let data = server.ask(ask::Report(app)).await?;
    let modules = server.ask(ask::Modules(Some(app))).await?;
    let explanation = server.ask(ask::Explain { app: Some(app), module: None, task: None }).await?;
    Ok(AppReport::new(app_view(server, app).await?, &modules, *data, &explanation, SystemTime::now().into()))
}

/// Rates, time left, the bottleneck, outliers and failures by cause
#[utoipa::path(
    get, path = "/apps/{app}/report", tag = "records",
    responses((status = OK, description = "The report", body = AppReport))
)]
async fn get_report(server: Server, Path(app): Path<AppId>) -> Handled<Json<AppReport>> {
    report(&server, app).await.map(Json)
}

/// The report as one self-contained page
#[utoipa::path(
    get, path = "/apps/{app}/report.html", tag = "records",
    responses((status = OK, description = "The page", body = String, content_type = "text/html"))
)]
async fn get_report_page(server: Server, Path(app): Path<AppId>) -> Handled<Html<String>> {
    Ok(Html(report(&server, app).await?.html()))
}

#[derive(Serialize, ToSchema)]
struct Timeline {
    /// The server's time, in microseconds since the Unix epoch.
    now_us: i64,
    /// The last 2,000 attempts to end, newest first.
    ended: Vec<Span>,
    /// Each from when its slot was free for it, until now.
    running: Vec<Span>,
}

/// When and where the latest attempts ran
#[utoipa::path(
    get, path = "/apps/{app}/timeline", tag = "records",
    responses((status = OK, description = "The timeline", body = Timeline))
)]
async fn get_timeline(server: Server, Path(app): Path<AppId>) -> Handled<Json<Timeline>> {
    let slots = server.ask(ask::Slots(Some(app))).await?;
    let ended = server.ask(ask::Timeline { app, limit: TIMELINE_SPANS }).await?;
    let now_us = WallTime::from(SystemTime::now()).0;
    let running = |slot: SlotView| {
        let last = ended.iter().find(|span| span.slot == slot.id);
        let free_at = last.map_or(0, |span| span.started_us.0.saturating_add_unsigned(span.duration_us));
        let start = free_at.max(slot.dispatched?.0.0);
        let (started_us, duration_us) = (WallTime(start), now_us.saturating_sub(start).max(0) as u64);
        let SlotView { task, module, host, id, .. } = slot;
        Some(Span { task_id: task?, module, host, slot: id, started_us, duration_us, succeeded: false })
    };
    Ok(Json(Timeline { now_us, running: slots.into_iter().filter_map(running).collect(), ended }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ExportOptions {
    format: ExportFormat,
    /// Leave out standard output, standard error and custom text.
    brief: Option<bool>,
}

/// Every attempt, as CSV, as JSON lines or as a trace for Perfetto
#[utoipa::path(
    get, path = "/apps/{app}/attempts", tag = "records", params(ExportOptions),
    responses((
        status = OK, description = "In the order in which they ended",
        content(("text/csv"), ("application/jsonl"), ("application/json"))
    ))
)]
async fn export_attempts(
    server: Server,
    Path(app): Path<AppId>,
    Params(options): Params<ExportOptions>,
) -> Handled<impl IntoResponse> {
    app_view(&server, app).await?;
    let export = Export::new(app, options.format, options.brief != Some(true));
    let pieces = budget::streamed((server, export), async |(server, mut export): (Server, Export)| {
        let piece = match export.next_step() {
            Some(ExportStep::Page(page)) => export.take_page(&server.ask(page).await?),
            Some(ExportStep::Chunk(chunk)) => export.take_chunk(&server.ask(chunk).await?.0),
            None => return Ok(None),
        };
        Ok(Some((piece, (server, export))))
    });
    let kind = match options.format {
        ExportFormat::Csv => "text/csv; charset=utf-8",
        ExportFormat::JsonLines => "application/jsonl",
        ExportFormat::Trace => "application/json",
    };
    Ok(([(header::CONTENT_TYPE, kind)], pieces?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct WhichAttempt {
    /// From 1 [default: the last that has ended]
    attempt: Option<u32>,
}

/// An attempt's standard output, byte for byte
///
/// It is all there even if it is too long for the record, which then has `stdout_chunks`. Output that was cut is
/// refused with 409; the record has what is left of it.
#[utoipa::path(
    get, path = "/tasks/{task}/stdout", tag = "records", params(WhichAttempt),
    responses((status = OK, description = "The bytes", content_type = "application/octet-stream"))
)]
async fn get_stdout(
    server: Server,
    Path(task): Path<TaskId>,
    Params(which): Params<WhichAttempt>,
) -> Handled<impl IntoResponse> {
    let (_, records) = server.ask(ask::Task(task)).await?;
    let record = records.into_iter().rfind(|record| which.attempt.is_none_or(|number| record.attempt == number));
    let record = record.ok_or_else(|| Problem::not_found(format!("task {task} has no such attempt that has ended")))?;
    if let Some(cut) = record.describe_cut() {
        return Err(Problem::new(StatusCode::CONFLICT, cut));
    }
    let (attempt, chunks) = (record.id, record.stdout_chunks);
    let body = match chunks {
        0 => record.stdout.0.into(),
        _ => budget::streamed((server, 0), move |(server, index): (Server, u32)| async move {
            if index == chunks {
                return Ok(None);
            }
            let piece = server.ask(ask::OutputChunk { attempt, index }).await?.0;
            Ok(Some((piece, (server, index + 1))))
        })?,
    };
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], body))
}

/// From the answer before: its `attempt_id`, and the `next` of each stream.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Cursor {
    attempt_id: Option<u64>,
    stdout: Option<u64>,
    stderr: Option<u64>,
}

/// What a running task has printed
#[utoipa::path(
    get, path = "/tasks/{task}/output", tag = "records", params(Cursor),
    responses((status = OK, description = "Null if it does not run", body = Option<LiveOutput>))
)]
async fn get_live_output(
    server: Server,
    Path(task): Path<TaskId>,
    Params(cursor): Params<Cursor>,
) -> Handled<Json<Option<LiveOutput>>> {
    let [attempt, stdout, stderr] = [cursor.attempt_id, cursor.stdout, cursor.stderr].map(Option::unwrap_or_default);
    let query = ask::LiveOutput { task, cursor: OutputCursor { attempt: AttemptId(attempt), stdout, stderr } };
    let silent = |_| Problem::new(StatusCode::SERVICE_UNAVAILABLE, "the task's host does not answer");
    tokio::time::timeout(HOST_TIMEOUT, server.call(query)).await.map_err(silent)?.map(Json)
}
