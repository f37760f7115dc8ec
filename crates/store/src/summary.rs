//! An app's attempts, summed up. The writer saves the sums now and then, and a reader adds the attempts since. So no
//! task pays for a write of its own, and no reader goes through more than a few attempts.

use crate::sql::{Connection, Row, values};
use scalebox_engine::{AttemptRecord, Stored};
use scalebox_model::*;
use scalebox_protocol::*;

/// The sums are saved after this many attempts, or more where they are long, as with very many hosts.
const ATTEMPTS_PER_SAVE: usize = 1_024;
const SAVED_BYTES_PER_ATTEMPT: usize = 64;
/// This much of a record's text takes as long to read as one more attempt.
const TEXT_BYTES_PER_ATTEMPT: usize = 4 << 10;
const MOST_STEPS: i64 = 120;
const FIRST_STEP_US: i64 = 125_000;
const RECENT_SECONDS: i64 = 60;
const MOST_PHASES: usize = 32;
const MOST_SLOW_ATTEMPTS: usize = 10;
const MOST_FAILURE_GROUPS: usize = 24;
const MOST_EXAMPLES: usize = 5;
const MOST_CHARACTERS: usize = 300;

/// Counts down to the next save of one app's sums.
pub(crate) struct SaveDue(usize);

impl Default for SaveDue {
    fn default() -> Self {
        Self(ATTEMPTS_PER_SAVE)
    }
}

impl SaveDue {
    pub fn after_saving(bytes: usize) -> Self {
        Self(ATTEMPTS_PER_SAVE.max(bytes / SAVED_BYTES_PER_ATTEMPT))
    }

    /// Says whether the save is due.
    pub fn count_attempt(&mut self, text_bytes: usize) -> bool {
        self.0 = self.0.saturating_sub(1 + text_bytes / TEXT_BYTES_PER_ATTEMPT);
        self.0 == 0
    }
}

pub(crate) fn current(database: &(dyn Connection + 'static), app: AppId) -> Stored<Summary> {
    let saved = database.one("SELECT record FROM summaries WHERE app = ?1", values![app], |mut row| row.take_json())?;
    let mut summary: Summary = saved.unwrap_or_default();
    let sql = "SELECT seq, module, source, task, number, host, slot, code, cause, waiting_since, started, recorded, \
               duration_us, cpu_us, peak_memory_kb, details, CASE WHEN code <> 0 THEN stderr END, \
               length(stdout) + length(stderr) + CASE WHEN stdout_chunks = 0 THEN 0 ELSE \
               (SELECT COALESCE(sum(length(bytes)), 0) FROM output_chunks WHERE attempt = attempts.id) END \
               FROM attempts WHERE app = ?1 AND seq > ?2 ORDER BY seq";
    database.scan(sql, values![app, summary.through], &mut |row| {
        add(&mut summary, &Attempt::read(row)?);
        Ok(true)
    })?;
    Ok(summary)
}

/// For an attempt with no output in chunks. The caller must set `through`, which the store gives.
pub(crate) fn add_record(summary: &mut Summary, record: &AttemptRecord) {
    let AttemptRecord { module, task, number, slot, outcome, waiting_since, recorded, .. } = *record;
    let Measured { started, duration_us, cpu_us, peak_memory_kb, ref stdout, ref stderr, ref details } =
        record.measured;
    let attempt = Attempt {
        position: summary.through,
        module,
        source: record.source.as_deref(),
        task,
        number,
        host: &record.host,
        slot,
        outcome,
        waiting_since,
        started,
        recorded,
        duration_us,
        cpu_us,
        peak_memory_kb,
        details: details.as_deref().cloned().unwrap_or_default(),
        stderr: (outcome.code != 0).then_some(&stderr.0[..]),
        kept_bytes: (stdout.0.len() + stderr.0.len()) as u64,
    };
    add(summary, &attempt);
}

struct Attempt<'a> {
    position: u64,
    module: ModuleId,
    source: Option<&'a str>,
    task: TaskId,
    number: u32,
    host: &'a str,
    slot: SlotId,
    outcome: Outcome,
    waiting_since: WallTime,
    started: Option<WallTime>,
    recorded: WallTime,
    duration_us: u64,
    cpu_us: u64,
    peak_memory_kb: u64,
    details: Details,
    /// Only of a failure.
    stderr: Option<&'a [u8]>,
    kept_bytes: u64,
}

impl<'a> Attempt<'a> {
    fn read(mut row: Row<'a>) -> Stored<Self> {
        Ok(Self {
            position: row.take()?,
            module: row.take()?,
            source: row.take()?,
            task: row.take()?,
            number: row.take()?,
            host: row.take()?,
            slot: row.take()?,
            outcome: Outcome { code: row.take()?, cause: row.take()? },
            waiting_since: row.take()?,
            started: row.take()?,
            recorded: row.take()?,
            duration_us: row.take()?,
            cpu_us: row.take()?,
            peak_memory_kb: row.take()?,
            details: row.take_json_or_default()?,
            stderr: row.take()?,
            kept_bytes: row.take()?,
        })
    }

    /// An attempt that someone stopped on purpose says nothing against its module or its host.
    fn has_failed(&self) -> bool {
        !self.outcome.is_success()
            && !matches!(self.outcome.cause, Cause::Cancelled | Cause::Interrupted | Cause::Preempted)
    }

    fn totals(&self) -> Totals {
        Totals {
            attempts: 1,
            failed: self.has_failed().into(),
            waited_us: self.started.map_or(0, |started| between(self.waiting_since, started)),
            ran_us: self.duration_us,
            cpu_us: self.cpu_us,
            peak_memory_kb: self.peak_memory_kb,
            input_bytes: self.details.input_bytes,
            output_bytes: self.details.output_bytes,
            kept_bytes: self.kept_bytes,
            period: self.started.map(|start| (start, WallTime(start.0.saturating_add_unsigned(self.duration_us)))),
        }
    }

    fn output_tail(&self) -> String {
        let stderr = String::from_utf8_lossy(self.stderr.unwrap_or_default());
        let last_line = stderr.rsplit(['\n', '\r']).map(without_colours).find(|line| !line.is_empty());
        let words = match (self.details.message.clone(), last_line) {
            // The message names the command that has failed, and that command has said why.
            (Some(message), Some(line)) if self.outcome.cause == Cause::Exit => format!("{message}: {line}"),
            (message, line) => message.or(line).unwrap_or_default(),
        };
        words.chars().take(MOST_CHARACTERS).collect()
    }
}

/// Drops a terminal's control sequences, which run from `ESC [` to a letter.
fn without_colours(line: &str) -> String {
    let mut parts = line.split("\x1b[");
    let first = parts.next();
    let rest = parts.filter_map(|part| Some(part.split_once(|c: char| c.is_ascii_alphabetic())?.1));
    first.into_iter().chain(rest).collect::<String>().trim().into()
}

/// Clocks differ between hosts, and may jump, so the later time can be the smaller.
fn between(earlier: WallTime, later: WallTime) -> u64 {
    later.0.saturating_sub(earlier.0).max(0) as u64
}

fn add(summary: &mut Summary, attempt: &Attempt) {
    let step = step_of(summary, attempt.recorded);
    summary.through = attempt.position;
    let module = summary.modules.entry(attempt.module).or_default();
    let host = host_key(attempt.host, attempt.details.machine.as_deref());
    update(&mut module.hosts, &host, |totals| *totals = *totals + attempt.totals());
    if let Some(source) = attempt.source.filter(|_| attempt.number == 1) {
        update(&mut module.sources, source, |count| *count += 1);
    }
    module.slots.insert(attempt.slot);
    module.activity.resize(module.activity.len().max(step + 1), (0, 0));
    module.activity[step].0 += u64::from(attempt.outcome.is_success());
    module.activity[step].1 += u64::from(attempt.has_failed());
    add_recent(module, attempt.recorded.0 / 1_000_000);
    if let Some(started) = attempt.started {
        add_duration(module, attempt);
        add_phases(&mut module.phases, started, attempt);
    }
    if attempt.has_failed() {
        add_failure(&mut module.failures, attempt);
    }
}

/// Copies the key only when it is new.
fn update<V: Default>(map: &mut std::collections::BTreeMap<String, V>, key: &str, change: impl FnOnce(&mut V)) {
    match map.get_mut(key) {
        Some(value) => change(value),
        None => change(map.entry(key.into()).or_default()),
    }
}

/// Steps double in length whenever there would be too many.
fn step_of(summary: &mut Summary, time: WallTime) -> usize {
    if summary.step_us == 0 {
        (summary.origin, summary.step_us) = (time, FIRST_STEP_US);
    }
    let elapsed = between(summary.origin, time) as i64;
    while elapsed / summary.step_us >= MOST_STEPS {
        summary.step_us *= 2;
        for module in summary.modules.values_mut() {
            let sum = |pair: &[(u64, u64)]| pair.iter().fold((0, 0), |sum, step| (sum.0 + step.0, sum.1 + step.1));
            module.activity = module.activity.chunks(2).map(sum).collect();
        }
    }
    (elapsed / summary.step_us) as usize
}

fn add_recent(module: &mut ModuleSummary, second: i64) {
    if !module.recent.contains_key(&second) {
        module.recent.retain(|kept, _| (second - RECENT_SECONDS..=second).contains(kept));
    }
    *module.recent.entry(second).or_default() += 1;
}

fn add_duration(module: &mut ModuleSummary, attempt: &Attempt) {
    let Attempt { task, host, duration_us, .. } = *attempt;
    *module.durations.entry(duration_class(duration_us)).or_default() += 1;
    let rank = module.slowest.partition_point(|slow| slow.duration_us >= duration_us);
    if rank < MOST_SLOW_ATTEMPTS {
        module.slowest.insert(rank, SlowAttempt { task, host: host.into(), duration_us });
        module.slowest.truncate(MOST_SLOW_ATTEMPTS);
    }
}

fn add_phases(phases: &mut Vec<PhaseTotals>, started: WallTime, attempt: &Attempt) {
    for (name, _, duration_us) in script_phases(started, attempt.details.timestamps.iter().cloned()) {
        let name: String = name.chars().take(MOST_CHARACTERS).collect();
        if phases.len() < MOST_PHASES && phases.iter().all(|phase| phase.name != name) {
            phases.push(PhaseTotals { name: name.clone(), ..PhaseTotals::default() });
        }
        if let Some(phase) = phases.iter_mut().find(|phase| phase.name == name) {
            (phase.count, phase.total_us) = (phase.count + 1, phase.total_us.saturating_add(duration_us));
        }
    }
}

fn add_failure(groups: &mut Vec<FailureGroup>, attempt: &Attempt) {
    let find = |groups: &[FailureGroup], words: Option<&str>| {
        groups.iter().position(|group| {
            group.outcome == attempt.outcome
                && match (group.words.as_deref(), words) {
                    (Some(known), Some(words)) => gist(known).eq(gist(words)),
                    (known, words) => known == words,
                }
        })
    };
    let words = attempt.output_tail();
    let words = Some(words).filter(|words| groups.len() < MOST_FAILURE_GROUPS || find(groups, Some(words)).is_some());
    let index = find(groups, words.as_deref()).unwrap_or_else(|| {
        let (tasks, hosts) = Default::default();
        groups.push(FailureGroup { outcome: attempt.outcome, words, count: 0, tasks, hosts });
        groups.len() - 1
    });
    let group = &mut groups[index];
    group.count += 1;
    if group.tasks.len() < MOST_EXAMPLES && !group.tasks.contains(&attempt.task) {
        group.tasks.push(attempt.task);
    }
    if group.hosts.len() < MOST_EXAMPLES {
        group.hosts.insert(attempt.host.into());
    }
}

/// A message less what names one item: numbers, paths and quoted names. Chinese puts no spaces round those, so of a word
/// that has one, the other scripts' letters before any path or quote stay.
fn gist(message: &str) -> impl Iterator<Item = char> {
    const OPENINGS: [char; 7] = ['/', '\'', '"', '`', '“', '‘', '「'];
    message.split_whitespace().flat_map(|word| {
        let names_an_item = word.contains(|c: char| c.is_ascii_digit() || OPENINGS.contains(&c));
        word.chars().take_while(|c| !OPENINGS.contains(c)).filter(move |c| !names_an_item || !c.is_ascii())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attempt(second: i64, code: i32, stderr: &str) -> Attempt<'_> {
        let time = WallTime(second * 1_000_000);
        Attempt {
            position: second as u64,
            module: ModuleId(1),
            source: None,
            task: TaskId(second as u64),
            number: 1,
            host: "h0",
            slot: SlotId(1),
            outcome: Outcome::exit(code),
            waiting_since: WallTime(0),
            started: Some(time),
            recorded: time,
            duration_us: second as u64,
            cpu_us: 0,
            peak_memory_kb: 0,
            details: Details::default(),
            stderr: Some(stderr.as_bytes()),
            kept_bytes: 0,
        }
    }

    #[test]
    fn the_sums_stay_small_and_lose_no_attempt() {
        let mut summary = Summary::default();
        for second in 1..=5_000 {
            add(&mut summary, &attempt(second, (second % 2) as i32, &"word ".repeat(second as usize % 59)));
        }
        let module = &summary.modules[&ModuleId(1)];
        assert!(serde_json::to_string(&summary).unwrap().len() < 20_000);
        assert_eq!(module.activity.iter().fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1)), (2_500, 2_500));
        assert_eq!(module.failures.iter().map(|group| group.count).sum::<u64>(), 2_500);
        assert_eq!((module.hosts["h0"].attempts, module.slowest[0].task), (5_000, TaskId(5_000)));
    }

    #[test]
    fn failures_that_differ_only_in_the_item_are_one_group() {
        let mut groups = Vec::new();
        for (code, stderr) in [
            (1, "a\nno file /a/1\n"),
            (1, "50%\r\x1b[1;31mno file\x1b[0m /b/2\n\x1b[0m\n"),
            (2, "no file /c"),
            (1, "disk full"),
            (1, "第1行有误：/数据/甲"),
            (1, "第22行有误：/数据/乙"),
            (1, "磁盘3已满"),
        ] {
            add_failure(&mut groups, &attempt(1, code, stderr));
        }
        let shown: Vec<_> = groups.iter().map(|group| (group.words.as_deref().unwrap(), group.count)).collect();
        let chinese = [("第1行有误：/数据/甲", 2), ("磁盘3已满", 1)];
        assert_eq!(shown, [&[("no file /a/1", 2), ("no file /c", 1), ("disk full", 1)][..], &chinese].concat());
    }
}
