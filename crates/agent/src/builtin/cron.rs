//! `cron`: one long task that emits the time on a schedule.

use super::Task;
use super::schedule::Schedule;
use anyhow::{Context, anyhow};
use jiff::{Timestamp, tz::TimeZone};
use scalebox_model::{Builtin, NewTask, Text, WallTime};
use scalebox_protocol::{Change, Request};
use std::time::Duration;

/// A schedule is in wall time, so the clock is read again this often in case it has been set.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);

pub fn run(task: &mut Task) -> anyhow::Result<()> {
    let text = Builtin::SCHEDULE_OPTIONS.into_iter().find_map(|name| task.option(name));
    let text = text.unwrap_or_else(|| task.body.to_string());
    let schedule = Schedule::parse(&text).map_err(|cause| anyhow!("the schedule `{text}`: {cause}"))?;
    let count = task.option("count").map(|count| count.parse::<u64>()).transpose().context("count")?;
    for _ in 0..count.unwrap_or(u64::MAX) {
        let due = schedule.next_after(Timestamp::now(), &TimeZone::system());
        let due = due.with_context(|| format!("the schedule `{text}` never comes"))?;
        while let Ok(left) = Duration::try_from(Timestamp::now().duration_until(due)) {
            std::thread::sleep(left.min(LONGEST_SLEEP));
        }
        let body = Text(WallTime(due.as_microsecond()).to_string().into());
        let tasks = vec![NewTask { body, ..NewTask::default() }];
        // No later attempt repeats a time, so a record of the call would only pile up.
        task.call(Request::ChangeEachAttempt(Change::AddTasks { app: task.app, tasks, direct: true }))?;
    }
    Ok(())
}
