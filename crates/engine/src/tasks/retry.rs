//! What an attempt's outcome means for its task: done, another run, or failed for good.

use crate::state::timers::Timer;
use crate::{Engine, Micros, SECOND, Spot, Stored, Task, TaskState, back_off, seconds};
use scalebox_model::*;

const LONGEST_RETRY_DELAY: Micros = 3_600 * SECOND;
const RETRIES_PER_BATCH: usize = 1_000;

impl Engine {
    pub(crate) fn judge(&mut self, mut task: Task, slot: SlotId, outcome: Outcome) -> Stored<()> {
        let never_rerun = self.modules[&task.module].live.spec.faults.never_rerun;
        match outcome.cause {
            _ if outcome.is_success() => {
                let module = task.module;
                (task.extra.failed_at, task.extra.on_free_run) = (None, false);
                self.conclude(task, TaskState::Succeeded, outcome)?;
                self.note_success(module, slot)
            }
            Cause::Cancelled => self.conclude(task, TaskState::Cancelled, outcome),
            Cause::Lost | Cause::Interrupted | Cause::Preempted => {
                task.extra.losses += u32::from(outcome.cause == Cause::Lost);
                if never_rerun || task.extra.losses >= limits::LOSSES_PER_TASK {
                    return self.fail(task);
                }
                // One loss may be chance. A host that kills every runner must not use up all that a task has.
                let host = self.slots[&slot].host;
                let leaves = outcome.cause == Cause::Lost && task.extra.losses > 1 && !task.lane.spot.is_bound();
                let spot = if leaves { Spot::AwayFromHost(host) } else { task.lane.spot.clone() };
                self.requeue(task, spot, None)
            }
            Cause::OutOfMemory if self.grow_memory(slot)? && !never_rerun => {
                let spot = task.lane.spot.clone();
                self.requeue(task, spot, None)
            }
            _ => self.on_failure(task, slot),
        }
    }

    /// Spends a retry on the task's last failure, or fails it for good.
    pub(crate) fn charge(&mut self, mut task: Task) -> Stored<()> {
        let faults = &self.modules[&task.module].live.spec.faults;
        let rule = task.outcome.and_then(|outcome| faults.retry_rules.rule_for(outcome.code));
        let Some(rule) = rule else { return self.fail(task) };
        let retries = &mut task.extra.retries;
        let spent_in_all = retries.iter().map(|(_, spent)| spent).sum();
        match retries.iter_mut().find(|(code, _)| *code == rule.code) {
            Some((_, spent)) if *spent < rule.retries => *spent += 1,
            None if rule.retries > 0 => retries.push((rule.code, 1)),
            _ => return self.fail(task),
        }
        let delay = faults.retry_delay_seconds.map(seconds).filter(|first| *first > 0).map(|first| {
            let delay = back_off(first, spent_in_all, LONGEST_RETRY_DELAY.max(first));
            // Jitter only adds, so that the stated delay is a minimum.
            delay + fastrand::Rng::with_seed(task.id.0 ^ u64::from(spent_in_all) << 48).u64(..=delay / 4)
        });
        let spot = self.elsewhere(&task);
        self.requeue(task, spot, delay)
    }

    /// Where the task should run after a failure.
    pub(crate) fn elsewhere(&self, task: &Task) -> Spot {
        match task.extra.failed_at {
            Some((host, _)) if !task.spot().is_bound() && self.has_other_host(task.module, host) => {
                Spot::AwayFromHost(host)
            }
            Some((_, slot)) if !task.spot().is_bound() && task.extra.on_free_run => Spot::AwayFromSlot(slot),
            _ => task.spot().clone(),
        }
    }

    pub(crate) fn requeue(&mut self, task: Task, spot: Spot, delay: Option<Micros>) -> Stored<()> {
        let spot = self.loosen_head(&task)?.unwrap_or(spot);
        if self.apps[&task.app].status == AppStatus::Cancelled {
            return self.conclude(task, TaskState::Cancelled, Outcome::of(Cause::Cancelled));
        }
        let Some(due) = delay.map(|delay| self.now + delay) else { return self.make_ready(task, spot) };
        self.timers.set_no_later_than(Timer::RetriesDue, due);
        // The clock is saved with the meta record, and `due` means nothing without it.
        self.meta.edit(&());
        self.move_task(task, TaskState::Delayed, |task| (task.due, task.lane.spot) = (Some(due), spot))
    }

    pub(crate) fn release_due_retries(&mut self) -> Stored<()> {
        let delayed = self.store.delayed_tasks(RETRIES_PER_BATCH)?;
        if delayed.len() == RETRIES_PER_BATCH {
            self.timers.set(Timer::RetriesDue, self.now + 1);
        }
        for task in delayed {
            match task.due {
                Some(due) if due > self.now => {
                    self.timers.set(Timer::RetriesDue, due);
                    break;
                }
                // The rows of a deleted app are on their way out.
                _ if !self.apps.contains_key(&task.app) => {}
                _ => {
                    let spot = task.lane.spot.clone();
                    self.make_ready(task, spot)?;
                }
            }
        }
        Ok(())
    }

    pub(crate) fn conclude(&mut self, task: Task, state: TaskState, outcome: Outcome) -> Stored<()> {
        self.move_task(task, state, |task| (task.outcome, task.due) = (Some(outcome), None))
    }

    fn fail(&mut self, task: Task) -> Stored<()> {
        let id = task.module;
        self.move_task(task, TaskState::Failed, |_| {})?;
        let module = &self.modules[&id];
        let failed = module.count(TaskState::Failed).saturating_sub(module.failures_forgiven);
        let reached = match module.live.spec.faults.max_failures {
            None => false,
            Some(MaxFailures::Count(most)) => failed >= most,
            Some(MaxFailures::Percent(share)) => failed as f64 * 100.0 >= share * self.expected_tasks(id) as f64,
        };
        if reached && !module.paused {
            let text = format!("module {} is paused: {failed} tasks have failed", module.live.spec.name);
            let app = module.app;
            self.modules.edit(&id).paused = true;
            self.recall_all(id);
            self.log(Some(app), "max_failures", "error", text)?;
        }
        Ok(())
    }

    /// The module's tasks so far, and those on their way through earlier stages. Without those, the first failure
    /// in a late stage would be all of its tasks.
    fn expected_tasks(&self, module: ModuleId) -> u64 {
        let stages = &self.apps[&self.modules[&module].app].modules;
        let earlier = stages.iter().take_while(|other| **other != module);
        let coming: u64 = earlier.map(|other| self.modules[other].shown_counts().unfinished()).sum();
        self.modules[&module].shown_counts().total() + coming
    }
}
