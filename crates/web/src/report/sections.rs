//! A report as sentences and tables, the same on a terminal and in a page.

use super::format::{duration, percent, rounded, size};
use super::{AppReport, Figures, HostReport};
use scalebox_model::{TaskId, counted, describe_fields};
use scalebox_protocol::AllocatedTime;

pub struct Section {
    pub title: &'static str,
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

/// Of stalls and of sick hosts, each.
const MOST_FINDINGS: usize = 10;
const TIME_COLUMNS: [&str; 5] = ["attempts", "failed", "per second", "mean wait", "mean run"];
const USE_COLUMNS: [&str; 6] = ["cpu time", "peak memory", "read", "read rate", "written", "write rate"];

impl AppReport {
    pub fn title(&self) -> String {
        format!("{} (app {}) is {}, outcome {}", self.name, self.app_id, self.status, self.outcome)
    }

    /// What a reader should know first.
    pub fn findings(&self) -> Vec<String> {
        let counts = self.tasks.by_status().into_iter().filter(|(_, count)| *count > 0);
        let counts: String = counts.map(|(status, count)| format!(", {count} {status}")).collect();
        let took = if self.seconds > 0.0 { format!(", in {}", duration(self.seconds)) } else { String::new() };
        let mut lines = vec![format!("{}{counts}{took}.", counted(self.tasks.total(), "task"))];
        lines.extend(
            (self.tasks_to_come > 0).then(|| format!("About {} to come.", counted(self.tasks_to_come, "more task"))),
        );
        lines.extend(self.seconds_left.map(|left| format!("About {} left.", duration(left))));
        lines.extend(self.stall.iter().take(MOST_FINDINGS).map(|reason| format!("Stalled: {reason}.")));
        let stuck = self.stuck_modules.iter().filter(|_| self.stall.is_empty()).take(MOST_FINDINGS);
        lines.extend(stuck.map(|module| format!("No task of {module} can start, so the time left is not known.")));
        lines.extend(self.allocated_time.map(allocated));
        lines.extend(self.overdue.iter().take(MOST_FINDINGS).map(|reason| format!("Overdue: {reason}.")));
        let bottleneck = self.bottleneck.as_ref().zip(self.bottleneck_reason.as_ref());
        lines.extend(bottleneck.map(|(module, reason)| format!("Bottleneck: {module}. Its {reason}.")));
        let concerns: Vec<_> = self.hosts.iter().filter_map(|row| Some((row, row.concern.as_ref()?))).collect();
        let machine =
            |row: &HostReport| row.machine.as_ref().map(|name| format!(" Its machine is {name}.")).unwrap_or_default();
        let (named, others) = concerns.split_at(concerns.len().min(MOST_FINDINGS));
        lines.extend(
            named
                .iter()
                .map(|(row, concern)| format!("In {}, host {} {concern}.{}", row.module, row.host, machine(row))),
        );
        lines.extend(
            (!others.is_empty()).then(|| format!("And {} like these.", counted(others.len() as u64, "more case"))),
        );
        lines
    }

    /// Those that have rows.
    pub fn sections(&self) -> Vec<Section> {
        let all = [
            self.module_times(),
            self.failure_groups(),
            self.failed_tasks(),
            self.phases(),
            self.host_times(),
            self.use_of_hosts(),
            self.slow(),
            self.what_ran(),
        ];
        all.into_iter().filter(|section| !section.rows.is_empty()).collect()
    }

    fn module_times(&self) -> Section {
        let rows = self.modules.iter().filter(|module| module.figures.attempts > 0).map(|module| {
            let runs = [module.median_run_seconds, module.p95_run_seconds, module.max_run_seconds].map(duration);
            let slots = [module.slots_used.to_string(), percent(module.busy)];
            [&[module.name.clone()][..], &times(&module.figures), &runs, &slots].concat()
        });
        let columns = [&["module"][..], &TIME_COLUMNS, &["median", "95%", "longest", "slots", "busy"]].concat();
        Section { title: "Modules", columns, rows: rows.collect() }
    }

    fn host_times(&self) -> Section {
        let has_machines = self.hosts.iter().any(|row| row.machine.is_some());
        let rows = self.hosts.iter().map(|row| {
            let machine = has_machines.then(|| row.machine.clone().unwrap_or_default());
            [&[row.module.clone(), row.host.clone()][..], &times(&row.figures), machine.as_slice()].concat()
        });
        let columns = [&["module", "host"][..], &TIME_COLUMNS, has_machines.then_some("machine").as_slice()].concat();
        Section { title: "Hosts", columns, rows: rows.collect() }
    }

    fn use_of_hosts(&self) -> Section {
        let mut rows = Vec::new();
        for module in &self.modules {
            let hosts = self.hosts.iter().filter(|row| row.module == module.name);
            let mut places: Vec<_> = hosts.map(|row| (row.host.as_str(), &row.figures)).collect();
            if places.len() > 1 {
                places.insert(0, ("(all)", &module.figures));
            }
            let row = |(host, figures): (&str, _)| [&[module.name.clone(), host.into()][..], &usage(figures)].concat();
            rows.extend(places.into_iter().map(row));
        }
        Section { title: "CPU, memory and I/O", columns: [&["module", "host"][..], &USE_COLUMNS].concat(), rows }
    }

    fn phases(&self) -> Section {
        let phases = self.modules.iter().flat_map(|module| module.phases.iter().map(move |phase| (module, phase)));
        let rows = phases.map(|(module, phase)| {
            let (name, count) = (phase.name.clone(), phase.count.to_string());
            vec![module.name.clone(), name, count, duration(phase.mean_seconds), percent(phase.share)]
        });
        let columns = vec!["module", "phase", "times", "mean", "of run time"];
        Section { title: "Phases", columns, rows: rows.collect() }
    }

    fn slow(&self) -> Section {
        let rows = self.outliers.iter().map(|slow| {
            let (task, factor) = (slow.task_id.to_string(), format!("{:.1}x", slow.times_median));
            vec![
                slow.module.clone(),
                slow.host.clone(),
                task,
                duration(slow.seconds),
                factor,
                id_text(slow.parent_task_id),
                slow.body.clone(),
                describe_fields(&slow.fields),
            ]
        });
        let columns = vec!["module", "host", "task", "ran", "against median", "parent", "body", "fields"];
        Section { title: "Outliers", columns, rows: rows.collect() }
    }

    fn failed_tasks(&self) -> Section {
        let tasks = self.failures.iter().flat_map(|group| group.tasks.iter().map(move |task| (group, task)));
        let rows = tasks.map(|(group, task)| {
            let (id, cause) = (task.task_id.to_string(), format!("{} {}", group.cause, group.code));
            let (parent, fields) = (id_text(task.parent_task_id), describe_fields(&task.fields));
            vec![group.module.clone(), cause, id, parent, task.body.clone(), fields]
        });
        let columns = vec!["module", "cause", "task", "parent", "body", "fields"];
        Section { title: "First tasks that failed", columns, rows: rows.collect() }
    }

    fn what_ran(&self) -> Section {
        let rows = self.ran.iter().flat_map(|ran| {
            let lines = ran.command.iter().flat_map(|command| command.lines()).enumerate();
            let lines = lines.map(|(number, line)| (if number == 0 { "command" } else { "" }, line));
            let others = [("directory", ran.directory.as_str())]
                .into_iter()
                .chain(ran.image.as_deref().map(|image| ("image", image)))
                .chain(ran.image_digests.iter().map(|digest| ("digest", digest.as_str())))
                .chain(ran.commit.as_deref().map(|commit| ("commit", commit)));
            lines.chain(others).map(|(what, value)| vec![ran.module.clone(), what.into(), value.into()])
        });
        Section { title: "What ran", columns: vec!["module", "what", "value"], rows: rows.collect() }
    }

    fn failure_groups(&self) -> Section {
        let rows = self.failures.iter().map(|group| {
            let tasks: Vec<_> = group.task_ids.iter().map(ToString::to_string).collect();
            let (cause, attempts) = (format!("{} {}", group.cause, group.code), group.attempts.to_string());
            vec![group.module.clone(), cause, attempts, group.hosts.join(" "), tasks.join(" "), group.message.clone()]
        });
        let columns = vec!["module", "cause", "attempts", "first hosts", "first tasks", "message"];
        Section { title: "Failures", columns, rows: rows.collect() }
    }
}

fn id_text(task: Option<TaskId>) -> String {
    task.map(|task| task.to_string()).unwrap_or_default()
}

fn allocated(time: AllocatedTime) -> String {
    let [useful, redone, idle] =
        [time.useful_seconds, time.redone_seconds, time.idle_seconds].map(|part| percent(part / time.node_seconds));
    format!(
        "Allocated: {} of node time, {useful} useful, {redone} redone and {idle} idle.",
        duration(time.node_seconds)
    )
}

fn times(figures: &Figures) -> [String; 5] {
    let Figures { attempts, failed_attempts, per_second, mean_wait_seconds, mean_run_seconds, .. } = *figures;
    [
        attempts.to_string(),
        failed_attempts.to_string(),
        rounded(per_second),
        duration(mean_wait_seconds),
        duration(mean_run_seconds),
    ]
}

fn usage(figures: &Figures) -> [String; 6] {
    [
        duration(figures.cpu_seconds),
        size(figures.peak_memory_kb as f64 * 1024.0, ""),
        size(figures.input_bytes as f64, ""),
        size(figures.input_bytes_per_second, "/s"),
        size(figures.output_bytes as f64, ""),
        size(figures.output_bytes_per_second, "/s"),
    ]
}
