//! `cron`: one long task that emits the time on a schedule.

use super::Task;
use super::schedule::Schedule;
use anyhow::{Context, anyhow, ensure};
use jiff::{Timestamp, tz::TimeZone};
use scalebox_model::{Builtin, NewTask, Text, TextReader, WallTime};
use scalebox_protocol::ask;
use std::io::ErrorKind;
use std::time::Duration;

/// A schedule is in wall time, so the clock is read again this often in case it has been set.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);

struct Entry {
    schedule: Schedule,
    /// None is the default sink.
    module: Option<String>,
    due: Timestamp,
}

impl Entry {
    /// `SCHEDULE[,MODULE]`. A schedule may hold commas of its own.
    fn parse(text: &str) -> anyhow::Result<Self> {
        let (schedule, module) = match (Schedule::parse(text), text.rsplit_once(',')) {
            (Err(_), Some((schedule, module))) => (Schedule::parse(schedule), Some(module.trim())),
            (whole, _) => (whole, None),
        };
        let schedule = schedule.map_err(|cause| anyhow!("the schedule `{text}`: {cause}"))?;
        let due = next_time(&schedule).with_context(|| format!("the schedule `{text}`"))?;
        Ok(Self { schedule, module: module.filter(|name| !name.is_empty()).map(String::from), due })
    }
}

fn next_time(schedule: &Schedule) -> anyhow::Result<Timestamp> {
    schedule.next_after(Timestamp::now(), &TimeZone::system()).context("its time never comes")
}

fn parse_file(text: &str) -> anyhow::Result<Vec<Entry>> {
    let lines = text.lines().map(|line| line.split('#').next().unwrap_or(line).trim());
    let entries = lines.zip(1..).filter(|(line, _)| !line.is_empty());
    let entries = entries.map(|(line, number)| Entry::parse(line).with_context(|| format!("line {number}")));
    let entries = entries.collect::<anyhow::Result<Vec<_>>>()?;
    ensure!(!entries.is_empty(), "it holds no schedule");
    Ok(entries)
}

/// The schedules come from an option, else from the file, else from the body.
fn entries(task: &Task) -> anyhow::Result<Vec<Entry>> {
    if let Some(text) = Builtin::SCHEDULE_OPTIONS.into_iter().find_map(|name| task.option(name)) {
        return Ok(vec![Entry::parse(&text)?]);
    }
    match std::fs::File::open(Builtin::SCHEDULE_FILE).map(TextReader::new).and_then(std::io::read_to_string) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(vec![Entry::parse(&task.body.to_string())?]),
        text => text.map_err(Into::into).and_then(|text| parse_file(&text)).context(Builtin::SCHEDULE_FILE),
    }
}

pub fn run(task: &mut Task) -> anyhow::Result<()> {
    let mut entries = entries(task)?;
    let count = task.option("count").map(|count| count.parse::<u64>()).transpose().context("count")?;
    for _ in 0..count.unwrap_or(u64::MAX) {
        let entry = entries.iter_mut().min_by_key(|entry| entry.due).expect("there is at least one");
        while let Ok(left) = Duration::try_from(Timestamp::now().duration_until(entry.due)) {
            std::thread::sleep(left.min(LONGEST_SLEEP));
        }
        let body = Text(WallTime(entry.due.as_microsecond()).to_string().into());
        let tasks = vec![NewTask { module: entry.module.clone(), body, ..NewTask::default() }];
        // No later attempt repeats a time, so a record of the call would only pile up.
        task.call(ask::EachAttempt(ask::AddTasks { app: task.app, tasks, direct: true }))?;
        entry.due = next_time(&entry.schedule)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_names_a_module_after_the_commas_of_a_schedule() {
        let entries = parse_file("# note\r\n@every 1m, a\r\n\r\n0,30 * * * mon,tue\n0,30 * * * 1,2,b # note");
        let modules: Vec<_> = entries.unwrap().into_iter().map(|entry| entry.module).collect();
        assert_eq!(modules, [Some("a".into()), None, Some("b".into())]);
        for (text, cause) in [("# note\n61 * * * *,a", "line 2"), ("\n", "no schedule"), ("0 0 30 2 *", "never")] {
            assert!(format!("{:#}", parse_file(text).err().unwrap()).contains(cause), "{text}");
        }
    }
}
