//! What must hold when nothing moves, and when all is done.

use super::{Check, Checked, Snapshot, ensure};
use crate::Focus;
use crate::agent::Agent;
use crate::workloads::NESTED;
use crate::world::World;
use scalebox_engine::{SharedStore, Task, TaskState, TaskStore, Vtask};
use scalebox_model::*;
use scalebox_protocol::*;
use std::collections::BTreeSet;

impl World {
    fn attempts_of(&self, task: TaskId) -> Checked<Vec<AttemptView>> {
        match self.server.disk.reader().read(Read::Task(task), None) {
            Ok(Reply::Task(_, attempts)) => Ok(attempts),
            other => Err(Check::Answers.violated(format!("reading task {task} gave {other:?}"))),
        }
    }

    /// No message is on its way, no script runs, and every short pause has passed.
    pub fn check_quiet(&mut self, snapshot: &Snapshot, is_room_kept: bool) -> Checked {
        let leased = snapshot.tasks.iter().any(|task| task.state.is_leased());
        ensure!(!leased, Check::NoLeak, "no agent holds a task that is shown as handed out: {snapshot}");
        let could_run = snapshot.waiting.iter().filter(|entry| entry.tasks > 0).any(|entry| match entry.reason {
            Wait::NodeComing { .. } | Wait::AgentStarting { .. } => false,
            Wait::NoFit(_) | Wait::NoCpu(_) | Wait::Quota { .. } | Wait::Check { .. } if is_room_kept => false,
            Wait::Check { .. } | Wait::FreeSpace { .. } => true,
            // The files of failed items must have given way.
            Wait::DirQuota { ref holders, .. } => holders.unfinished.vtasks == 0 && !self.is_disk_full(snapshot, entry),
            ref reason => reason.passes_by_itself(),
        });
        ensure!(!could_run, Check::WorkEnds, "nothing runs, and yet: {snapshot}");
        if !is_room_kept {
            self.check_replicas(snapshot)?;
        }
        let hosts = self.query(ask::Hosts)?;
        let is_lost = |name: &String| hosts.iter().any(|host| host.name == *name && host.status == HostStatus::Lost);
        for task in snapshot.tasks.iter().filter(|task| task.state == TaskState::Ready) {
            let vtask = snapshot.vtask_of(task).filter(|vtask| !was_judged(vtask));
            let has_run_there = |host: &String| {
                snapshot.members(task.vtask.unwrap_or_default()).any(|member| {
                    member.state == TaskState::Succeeded
                        && member.host.as_ref() == Some(host)
                        && snapshot.spec_of(member).admission.vtask_role.is_some()
                })
            };
            let is_stranded = vtask.is_some_and(|vtask| vtask.hosts.values().any(|h| is_lost(h) && has_run_there(h)));
            ensure!(!is_stranded, Check::WorkEnds, "the vtask of task {} waits for a lost host: {snapshot}", task.id);
        }
        if self.net.focus.is_some_and(Focus::is_unattended) {
            self.check_good_items(snapshot)?;
        }
        let mut failed = snapshot.tasks.iter().filter(|task| task.state == TaskState::Failed);
        failed.try_for_each(|task| self.check_failure(snapshot, task))
    }

    /// On each host that the entry blames. A wait queue gives its head's reason, whichever hosts it runs on itself.
    fn is_disk_full(&self, snapshot: &Snapshot, entry: &Waiting) -> bool {
        let image = entry.module.as_ref().and_then(|name| snapshot.module(name).launch.image.as_deref());
        let is_blamed = |agent: &&Agent| match image {
            Some("builtin:wait-queue") => agent.holds_back_heads(snapshot.id, &entry.reason),
            _ => entry.hosts.contains(&agent.name),
        };
        let mut blamed = self.agents.iter().filter(is_blamed).peekable();
        blamed.peek().is_some() && blamed.all(|agent| agent.disk.is_full(self.net.now))
    }

    /// Every good item succeeds with no operator, unless too few have met a failing host to show what it is.
    fn check_good_items(&self, snapshot: &Snapshot) -> Checked {
        let mut have_failed = 0;
        for task in &snapshot.tasks {
            let attempts = if task.state.status().is_some() { self.attempts_of(task.id)? } else { Vec::new() };
            have_failed +=
                usize::from(attempts.iter().any(|attempt| attempt.cause == Cause::Exit && attempt.code != 0));
        }
        let bad_tasks =
            || snapshot.tasks.iter().filter(|task| task.state == TaskState::Failed && self.storm.is_bad_task(task.id));
        let is_of_bad_item =
            |task: &Task| bad_tasks().any(|bad| bad.id == task.id || bad.vtask.is_some() && bad.vtask == task.vtask);
        let is_whole = snapshot.shown().all(|task| task.state == TaskState::Succeeded || is_of_bad_item(task));
        let is_unproven = self.net.focus == Some(Focus::Sick) && (1..3).contains(&have_failed);
        ensure!(is_whole || is_unproven, Check::WorkEnds, "an item is lost to its host: {snapshot}");
        Ok(())
    }

    fn check_failure(&self, snapshot: &Snapshot, task: &Task) -> Checked {
        let (faults, attempts, id) = (&snapshot.spec_of(task).faults, self.attempts_of(task.id)?, task.id);
        let Some(Outcome { cause, code }) = task.outcome else {
            return Err(Check::Justified.violated(format!("task {id} has failed with no outcome")));
        };
        if let Some(refusal) = task.attempt.and_then(|attempt| self.ledger.refused.get(&attempt)) {
            return Err(Check::Justified.violated(format!("task {id} has failed, as a call was refused: {refusal}")));
        }
        let is_justified = match cause {
            Cause::Exit => faults.retry_rules.rule_for(code).is_none_or(|rule| {
                let is_covered = |attempt: &&AttemptView| {
                    attempt.cause == Cause::Exit && faults.retry_rules.rule_for(attempt.code) == Some(rule)
                };
                let (runs, budget) = (attempts.iter().filter(is_covered).count(), 1 + rule.retries as usize);
                let app = &self.apps[snapshot.number];
                let had_free_runs = !faults.no_quarantine
                    || task.vtask.is_some()
                    || app.retries_asked > 0
                    || app.is_overwritten
                    || app.plan.has_dependencies;
                snapshot.is_updated || runs == budget || runs > budget && had_free_runs
            }),
            Cause::Lost | Cause::Interrupted => {
                let losses = attempts.iter().filter(|attempt| attempt.cause == Cause::Lost).count();
                // After a restore, a head or a binder may fail in the place of a `rerun: never` task of its vtask.
                let begins_vtask =
                    snapshot.spec_of(task).admission.vtask_role.is_some() || snapshot.spec_of(task).name == "bind";
                let stands_in = self.ledger.has_restored && begins_vtask;
                faults.never_rerun || stands_in || task.vtask.is_some() || losses >= limits::LOSSES_PER_TASK as usize
            }
            _ => false,
        };
        let message = attempts.last().and_then(|attempt| attempt.message.as_deref()).unwrap_or_default();
        ensure!(is_justified, Check::Justified, "task {id} has failed with {cause} {code} {message}");
        Ok(())
    }

    /// The tasks and counters are those of a run with no faults.
    pub fn check_result(&self, snapshot: &Snapshot) -> Checked {
        let plan = &self.apps[snapshot.number].plan;
        let mut tasks: Vec<_> =
            snapshot.shown().map(|task| (snapshot.spec_of(task).name.clone(), task.body.to_string())).collect();
        tasks.sort();
        let (surplus, missing) = (difference(&tasks, &plan.tasks), difference(&plan.tasks, &tasks));
        ensure!(tasks == plan.tasks, Check::Once, "surplus tasks: {surplus:?}, missing: {missing:?}: {snapshot}");
        for (name, expected) in &plan.semaphores {
            let value = snapshot.semaphores.get(name).copied().unwrap_or(0);
            ensure!(value == *expected, Check::Once, "semaphore {name} ends at {value}, not {expected}");
        }
        Ok(())
    }

    fn check_records(&mut self, snapshot: &Snapshot) -> Checked {
        let (store, app) = (self.server.disk.writer(), &self.apps[snapshot.number]);
        for task in snapshot.shown() {
            let (attempts, id) = (self.attempts_of(task.id)?, task.id);
            let successes = attempts.iter().filter(|attempt| attempt.code == 0).count();
            let may_repeat = task.vtask.is_some() || app.is_overwritten || app.plan.has_dependencies;
            ensure!(
                successes == 1 || successes > 1 && may_repeat,
                Check::Once,
                "task {id} succeeded {successes} times"
            );
            if let Some(why) = task
                .attempt
                .and_then(|attempt| self.ledger.in_vain.get(&attempt))
                .filter(|_| !snapshot.vtask_of(task).is_some_and(was_judged))
            {
                return Err(Check::Fenced.violated(format!("the last run of task {id} counts, though {why}")));
            }
            // The other records stay, for a run that overwrites the task.
            let keeps_adds =
                store.calls(snapshot.id, id)?.iter().any(|(_, call)| matches!(call.reply, Reply::Added(_)));
            ensure!(!keeps_adds, Check::NoLeak, "task {id} still has a record of the tasks that it added");
            attempts.iter().for_each(|attempt| self.net.count(format!("attempt ends: {}", attempt.cause)));
        }
        let mut left: Vec<_> = app.plan.inputs.intersection(&self.shared_files).collect();
        let events = Read::Events { app: Some(snapshot.id), task: None, after: 0 };
        if let Ok(Reply::Events(events)) = self.server.disk.reader().read(events, None) {
            events.iter().for_each(|event| self.net.count(format!("event: {} {}", event.tag, event.level)));
            let is_spared = |input: &str, text: &str| text.contains("booted again") && text.ends_with(input);
            left.retain(|input| !events.iter().any(|event| is_spared(input, &event.text)));
        }
        // A deletion waits for the host that was asked for it.
        let has_lost_hosts = self.ledger.has_deleted_hosts || self.agents.iter().any(Agent::has_left_for_good);
        ensure!(left.is_empty() || has_lost_hosts, Check::NoLeak, "{left:?} were not removed");
        Ok(())
    }

    pub fn check_the_end(&mut self) -> Checked {
        let snapshots = self.snapshots()?;
        for snapshot in &snapshots {
            self.check_result(snapshot)?;
            self.check_records(snapshot)?;
            self.apps[snapshot.number].workload.audit_the_end(snapshot)?;
            let alarm = snapshot
                .problems
                .iter()
                .find(|problem| problem.contains("undone") || problem.contains("never reached"));
            ensure!(alarm.is_none(), Check::Counts, "all is done, and yet: {alarm:?}");
        }
        for id in self.apps.iter().filter(|app| app.is_deleted).filter_map(|app| app.id) {
            let rows = self.server.disk.writer().scan_tasks(id, TaskId(0), 1)?;
            ensure!(rows.is_empty(), Check::NoLeak, "deleted app {id} still has tasks in the store");
        }
        for app in self.query(ask::Apps(None))?.into_iter().filter(|app| app.name == NESTED) {
            ensure!(app.status.has_ended(), Check::NoLeak, "nested app {} outlasts its attempt", app.id);
            self.net.count(format!("a nested app is {}", app.status));
        }
        let slots = self.query(ask::Slots(None))?.into_iter();
        let shown_on: BTreeSet<_> = slots.filter(|slot| slot.status == SlotStatus::On).map(|slot| slot.id).collect();
        let on_hosts: BTreeSet<_> = self.agents.iter().flat_map(|agent| agent.slots()).map(|slot| slot.slot).collect();
        ensure!(
            shown_on == on_hosts,
            Check::NoLeak,
            "slots {shown_on:?} are shown as ON, and agents have {on_hosts:?}"
        );
        // A restored state does not know the directories of later vtasks. They go when their app is deleted.
        let may_keep_dirs = self.ledger.has_deleted_hosts || self.ledger.has_restored;
        for agent in self.agents.iter().filter(|agent| !agent.has_left_for_good()) {
            let (name, dirs) = (&agent.name, agent.vtask_dirs.keys());
            ensure!(agent.attempts().is_empty(), Check::NoLeak, "{name} still holds {:?}", agent.attempts());
            ensure!(dirs.len() == 0 || may_keep_dirs, Check::NoLeak, "{name} still has {dirs:?}");
        }
        self.check_outputs_are_free()
    }
}

/// What `all` has beyond `others`, with equal items counted one by one.
pub fn difference<'a, T: PartialEq>(all: &'a [T], others: &[T]) -> Vec<&'a T> {
    let mut left: Vec<_> = all.iter().collect();
    for other in others {
        if let Some(place) = left.iter().position(|item| *item == other) {
            left.remove(place);
        }
    }
    left
}

/// A person who retries a member of a vtask that must not restart has judged that what is left of its data will do.
fn was_judged(vtask: &Vtask) -> bool {
    vtask.unrepeatable && vtask.data_lost
}
