//! A workload with what happens to it: failures and measured use.

use super::Outcome;
use super::replay::Replay;
use crate::Workload;
use crate::columns::is_text;
use crate::problem::Problem;
use crate::read::parse_milliseconds;
use anyhow::{Context, Result, anyhow, ensure};
use rustc_hash::FxHashMap;
use scalebox_model::Resources;
use scalebox_placement::{CPU, Host, MEMORY, Policy};
use scalebox_sheet::Sheet;
use std::path::Path;

pub struct Scenario {
    pub workload: Workload,
    pub(crate) problem: Problem,
    pub(super) failures: Vec<Failure>,
    /// By item, what it uses from each time since its start, in order.
    pub(super) usage: FxHashMap<usize, Vec<(u64, Resources)>>,
    /// Whether requests queue, preempt and end. Otherwise each gets one try.
    pub(super) timed: bool,
    /// Whether a run with no times is sampled as it goes, too.
    pub(super) with_timeline: bool,
    /// Whether no request may overtake another.
    pub(super) is_first_come: bool,
}

pub(super) struct Failure {
    pub target: String,
    pub at_ms: u64,
    pub hosts: Vec<usize>,
}

impl Scenario {
    pub fn new(workload: Workload) -> Self {
        let timed = workload.items.iter().any(|item| item.arrive_ms.or(item.run_ms).is_some());
        let problem = Problem::new(&workload);
        let (failures, usage) = Default::default();
        Self { workload, problem, failures, usage, timed, with_timeline: false, is_first_come: false }
    }

    pub fn simulate(&self, policy: Policy, seed: u64) -> Outcome {
        let mut hosts: Vec<usize> = (0..self.workload.hosts.len()).collect();
        if seed != 0 {
            fastrand::Rng::with_seed(seed).shuffle(&mut hosts);
        }
        Replay::new(self, policy, hosts).outcome(policy)
    }

    /// Takes `TARGET@SECONDS`, where the target is a host's name, `LABEL=VALUE` or a value that only one label has.
    pub fn add_failure(&mut self, text: &str) -> Result<()> {
        let (target, seconds) =
            text.rsplit_once('@').with_context(|| format!("--fail {text}: write HOST_OR_LABEL@SECONDS"))?;
        let at_ms = parse_milliseconds(seconds).map_err(|cause| anyhow!("--fail {text}: {cause}"))?;
        let all = &self.workload.hosts;
        let select = |keep: &dyn Fn(&Host) -> bool| (0..all.len()).filter(|at| keep(&all[*at])).collect::<Vec<_>>();
        let mut hosts = select(&|host| host.name == target);
        if hosts.is_empty() {
            let (label, value) = match target.split_once('=') {
                Some((label, value)) => (label.to_lowercase(), value),
                None => {
                    let mut labels = all.iter().flat_map(|host| &host.labels).filter(|(_, value)| *value == target);
                    let label = labels.next().map(|(label, _)| label.clone()).unwrap_or_default();
                    ensure!(
                        labels.all(|(other, _)| *other == label),
                        "--fail {text}: write {label}={target}, since several labels have that value"
                    );
                    (label, target)
                }
            };
            hosts = select(&|host| host.label(label.trim_start_matches("label.")) == Some(value));
        }
        ensure!(!hosts.is_empty(), "--fail {text}: no host has the name or label `{target}`");
        self.failures.push(Failure { target: target.into(), at_ms, hosts });
        Ok(())
    }

    /// Gives a note for each column that was passed over.
    pub fn read_usage(&mut self, path: &Path) -> Result<Vec<String>> {
        let mut sheet = Sheet::read(path)?;
        let is_read = |heading: &str| ["name", "at_s", CPU, MEMORY].contains(&heading);
        let unused = (0..sheet.columns.len()).filter(|at| !is_read(&sheet.columns[*at]) && is_text(&sheet, *at));
        let notes = Vec::from_iter(unused).into_iter().map(|at| sheet.pass_over(at)).collect();
        sheet.check_cells_are_one_line()?;
        let items: FxHashMap<&str, usize> =
            self.workload.rows().map(|item| (self.workload.items[item].name.as_str(), item)).collect();
        for row in &sheet.rows {
            let (mut item, mut at_ms, mut used) = (0, 0, Resources::new());
            for (at, column) in sheet.columns.iter().enumerate() {
                match column.as_str() {
                    "name" => {
                        let unknown = || sheet.error(row, at, format!("no request is named `{}`", row.get(at)));
                        item = *items.get(row.get(at)).ok_or_else(unknown)?;
                    }
                    "at_s" => at_ms = sheet.number(row, at, parse_milliseconds)?.unwrap_or(0),
                    CPU | MEMORY => used.extend(sheet.amount(row, at)?.map(|amount| (column.clone(), amount))),
                    "" => {}
                    _ => return Err(sheet.header_error(at, "a usage file has only name, at_s, cpu and mem_gb")),
                }
            }
            // Limits are enforced, so nothing uses more than it asked for.
            let asked = &self.workload.items[item].request.resources;
            used.iter_mut().for_each(|(name, used)| *used = asked.get(name).copied().unwrap_or_default().min(*used));
            for member in self.workload.gang_of(item) {
                self.usage.entry(member).or_default().push((at_ms, used.clone()));
            }
        }
        self.usage.values_mut().for_each(|samples| samples.sort_by_key(|(at_ms, _)| *at_ms));
        Ok(notes)
    }
}
