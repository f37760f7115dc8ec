//! `/metrics`. Every figure is read when it is asked for, so that nothing is counted on the way of a task.

use crate::error::{Handled, Problem};
use crate::server::Server;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;
use scalebox_model::{AppId, ModuleId, SlotStatus, limits};
use scalebox_protocol::*;
use std::collections::BTreeMap;

type Labels = Vec<(&'static str, String)>;
type SlotCounts = BTreeMap<(ModuleId, SlotStatus), u64>;

#[derive(Debug)]
struct Metric {
    kind: MetricType,
    help: &'static str,
    samples: Vec<(Labels, f64)>,
}

#[derive(Debug, Default)]
struct Scrape(BTreeMap<&'static str, Metric>);

/// Metrics in Prometheus's text format
#[utoipa::path(
    get, path = "/metrics", tag = "server",
    responses((status = OK, description = "The metrics", body = String, content_type = "text/plain"))
)]
pub(crate) async fn metrics(server: Server) -> Handled<impl IntoResponse> {
    let mut scrape = Scrape::default();
    scrape.add_server(&server.ask(ask::Status).await?);
    server.ask(ask::MeasuredHosts).await?.iter().for_each(|host| scrape.add_host(host));
    let mut slots = SlotCounts::new();
    for slot in server.ask(ask::Slots(None)).await? {
        *slots.entry((slot.module_id, slot.status)).or_default() += 1;
    }
    let mut apps = crate::api::apps::apps_after(&server, AppId(0), usize::MAX).await?;
    apps.sort_by_key(|app| std::cmp::Reverse((app.tasks.unfinished() > 0 && !app.status.has_ended(), app.id)));
    for app in apps.iter().take(limits::APPS_IN_METRICS) {
        let figures = async { Ok((figures_of(&server, app.id).await?, is_stalled(&server, app).await?)) };
        let figures: Handled<_> = figures.await;
        let ((modules, summary), is_stalled) = match figures {
            // It has been deleted just now.
            Err(problem) if problem.status == StatusCode::NOT_FOUND => continue,
            figures => figures?,
        };
        scrape.add_app(app, is_stalled);
        for module in &modules {
            let hosts = summary.modules.get(&module.id).into_iter().flat_map(|sums| sums.hosts.values());
            scrape.add_module(module, &slots, hosts.copied().sum());
        }
    }
    let (mut registry, mut text) = (Registry::with_prefix("scalebox"), String::new());
    registry.register_collector(Box::new(scrape));
    prometheus_text::encode(&mut text, &registry).map_err(Problem::internal)?;
    Ok(([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text))
}

async fn is_stalled(server: &Server, app: &AppView) -> Handled<bool> {
    let may_wait = app.tasks.unfinished() > 0 || app.remotes.iter().any(|link| link.outbox > 0);
    Ok(may_wait && !server.ask(ask::Explain { app: Some(app.id), module: None, task: None }).await?.stalled.is_empty())
}

async fn figures_of(server: &Server, app: AppId) -> Handled<(Vec<ModuleView>, Summary)> {
    Ok((server.ask(ask::Modules(Some(app))).await?, server.ask(ask::Summary(app)).await?))
}

fn with(labels: &Labels, name: &'static str, value: impl ToString) -> Labels {
    [labels.clone(), vec![(name, value.to_string())]].concat()
}

impl Scrape {
    fn add(&mut self, kind: MetricType, name: &'static str, help: &'static str, labels: Labels, value: f64) {
        self.0.entry(name).or_insert(Metric { kind, help, samples: Vec::new() }).samples.push((labels, value));
    }

    fn add_server(&mut self, status: &StatusView) {
        self.add(Gauge, "build_info", "Always 1.", vec![("version", status.server.version.clone())], 1.0);
        let writable = status.server.unwritable.is_none().into();
        self.add(Gauge, "store_writable", "0 while changes are refused, as on a full disk.", Vec::new(), writable);
        self.add(Gauge, "apps", "Apps that the server keeps.", Vec::new(), status.apps as f64);
    }

    fn add_host(&mut self, host: &HostView) {
        let labels = vec![("cluster", host.cluster.clone()), ("host", host.name.clone())];
        let is_up = host.status == scalebox_model::HostStatus::Up;
        self.add(Gauge, "host_up", "1 while the host's agent is connected.", labels.clone(), is_up.into());
        self.add(Gauge, "host_drained", "1 while the host is drained.", labels.clone(), host.drained.into());
        self.add(Gauge, "host_tasks_running", "Busy slots on the host.", labels.clone(), host.tasks_running as f64);
        for (kind, amounts) in [
            ("total", &host.resources),
            ("requested", &host.claimed),
            ("reserved", &host.reserved),
            ("used", &host.used),
        ] {
            for (resource, amount) in amounts {
                let labels = with(&with(&labels, "resource", resource), "kind", kind);
                self.add(Gauge, "host_resources", "A host's resources, in their own units.", labels, amount.as_f64());
            }
        }
    }

    fn add_app(&mut self, app: &AppView, is_stalled: bool) {
        let labels = vec![("app", app.id.to_string())];
        self.add(Gauge, "app_info", "Always 1.", with(&with(&labels, "name", &app.name), "status", app.status), 1.0);
        self.add(Gauge, "app_stalled", "1 while nothing runs and nothing can be admitted.", labels, is_stalled.into());
    }

    fn add_module(&mut self, module: &ModuleView, slots: &SlotCounts, totals: Totals) {
        let labels = vec![("app", module.app_id.to_string()), ("module", module.name.clone())];
        for (status, count) in module.tasks.by_status() {
            self.add(Gauge, "tasks", "Tasks by status.", with(&labels, "status", status), count as f64);
        }
        for status in SlotStatus::ALL {
            let count = slots.get(&(module.id, *status)).copied().unwrap_or(0);
            self.add(Gauge, "slots", "Slots by status.", with(&labels, "status", status), count as f64);
        }
        for (name, help, value) in [
            ("attempts", "Attempts that have ended.", totals.attempts as f64),
            ("attempts_failed", "Attempts that have failed or were lost.", totals.failed as f64),
            ("attempt_wait_seconds", "Time that attempts waited before their start.", totals.waited_us as f64 / 1e6),
            ("attempt_run_seconds", "Time that attempts ran.", totals.ran_us as f64 / 1e6),
            ("attempt_cpu_seconds", "CPU time that attempts used.", totals.cpu_us as f64 / 1e6),
            ("input_bytes", "Bytes that scripts say they have read.", totals.input_bytes as f64),
            ("output_bytes", "Bytes that scripts say they have written.", totals.output_bytes as f64),
        ] {
            self.add(Counter, name, help, labels.clone(), value);
        }
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        for (name, metric) in &self.0 {
            let mut family = encoder.encode_descriptor(name, metric.help, None, metric.kind)?;
            for (labels, value) in &metric.samples {
                let mut sample = family.encode_family(labels)?;
                match metric.kind {
                    Counter => sample.encode_counter::<NoLabelSet, _, u64>(value, None)?,
                    _ => sample.encode_gauge(value)?,
                }
            }
        }
        Ok(())
    }
}
