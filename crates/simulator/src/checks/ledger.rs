//! What clients and agents have sent, heard and run.

use super::fairness::Shares;
use super::gangs::Gangs;
use super::{Check, Checked, ensure};
use crate::network::Network;
use crate::script::ROUTER;
use crate::site::Site;
use crate::workloads::{App, number_of};
use crate::world::World;
use scalebox_engine::{TaskState, TaskStore};
use scalebox_model::*;
use scalebox_protocol::*;
use std::collections::{BTreeMap, BTreeSet};

/// A semaphore that only users increment.
pub const TALLY: &str = "tally";

#[derive(Default)]
pub struct Ledger {
    pub dispatched: BTreeMap<AttemptId, TaskId>,
    pub reported: BTreeMap<AttemptId, Outcome>,
    /// Attempts that the server has asked to stop.
    pub signalled: BTreeSet<AttemptId>,
    /// Attempts whose success must not count, and why.
    pub in_vain: BTreeMap<AttemptId, String>,
    /// Calls refused for another reason than a superseded attempt.
    pub refused: BTreeMap<AttemptId, Refusal>,
    /// Tasks outside vtasks that an audit has seen succeeded.
    pub succeeded: BTreeSet<TaskId>,
    pub has_deleted_hosts: bool,
    pub has_restored: bool,
    pub gangs: Gangs,
    pub promises: super::backfill::Promises,
    pub learned_claims: Vec<Amount>,
    runners: BTreeSet<RunnerId>,
    /// The attempts that have run a `rerun: never` script, by the app's number, the module and the body. A restore
    /// may give the same work another task id.
    unrepeatable_runs: BTreeMap<(AppId, String, String), Vec<AttemptId>>,
    shares: Option<Shares>,
    pub(super) writers: super::outputs::Writers,
}

impl Ledger {
    pub fn new(site: &Site) -> Self {
        Self { shares: site.contest.clone().map(Shares::new), ..Self::default() }
    }

    pub fn note_request(&mut self, app: &mut App, change: &Change) {
        match change {
            Change::DeleteApp { .. } => app.is_deleted = true,
            Change::AddTasks { tasks, .. } => {
                app.is_overwritten |= tasks.iter().any(|task| task.headers.contains_key("conflict_action"));
            }
            Change::RerunTasks(_) => app.is_overwritten = true,
            Change::RetryTasks(_) | Change::RetryVtask(_) => app.retries_asked += 1,
            Change::CancelTasks(_)
            | Change::WithdrawTasks { .. }
            | Change::FailVtask(_)
            | Change::SetAppStatus { status: AppStatus::Cancelled, .. } => {
                app.was_cancelled_in_part = true;
            }
            Change::Shared(_) => app.counts_asked += 1,
            Change::Host { change: HostChange::Delete, .. } => self.has_deleted_hosts = true,
            _ => {}
        }
    }

    pub fn note_acknowledged(&mut self, app: &mut App, change: &Change, reply: &Reply) -> Checked {
        match (change, reply) {
            (Change::AddTasks { tasks, .. }, _) if *tasks == app.plan.starts => app.acknowledged.starts = tasks.len(),
            (Change::Shared(_), Reply::Number(value)) => {
                ensure!(!app.acknowledged.counts.contains(value), Check::Durable, "two increments both gave {value}");
                app.acknowledged.counts.push(*value);
            }
            _ => {}
        }
        Ok(())
    }

    pub fn note_spawn(&mut self, net: &mut Network, apps: &[App], slot: &SlotSpec, task: &Assignment) -> Checked {
        let (number, module) = (number_of(slot), &slot.module_name);
        self.shares.iter_mut().try_for_each(|shares| shares.note_start(net, apps, number))?;
        let request = match module == ROUTER {
            true => TaskRequest::default(),
            false => TaskRequest::from_headers(&task.headers).expect("it was accepted"),
        };
        // `oom_growth` may have given it more.
        let is_granted = |(name, amount): (&String, &Amount)| slot.grant.resources.get(name) >= Some(amount);
        let is_met = request.resources().iter().all(is_granted) && request.max_ms() == task.max_ms;
        ensure!(is_met, Check::Placed, "task {} asks for {}, and has {:?}", task.task, request.as_str(), slot.grant);
        if self.gangs.is_further_member(task.attempt) {
            net.count("a further member of a gang runs");
            return Ok(());
        }
        self.writers.note_spawn(slot, task);
        let app = &apps[number];
        let never_reruns = |spec: &ModuleSpec| spec.name == *module && spec.faults.never_rerun;
        if app.is_overwritten || !app.plan.spec.modules.iter().any(never_reruns) {
            return Ok(());
        }
        let body = task.body.to_string();
        let equal_lines = app.plan.tasks.iter().filter(|task| (&task.0, &task.1) == (module, &body)).count();
        let runs = self.unrepeatable_runs.entry((slot.app, module.clone(), body)).or_default();
        runs.push(task.attempt);
        // A failure that the script itself reports may earn a retry.
        let has_exited = |outcome: &Outcome| outcome.cause == Cause::Exit && !outcome.is_success();
        let is_excused =
            |attempt| self.gangs.members_of(attempt).any(|it| self.reported.get(&it).is_some_and(has_exited));
        let unexcused = runs.iter().filter(|attempt| !is_excused(**attempt));
        let (of_task, of_body) =
            (unexcused.clone().filter(|attempt| self.dispatched[attempt] == task.task).count(), unexcused.count());
        let allowed = 1 + app.retries_asked as usize;
        ensure!(of_task <= allowed, Check::NeverRerun, "task {} has run {of_task} times", task.task);
        ensure!(
            of_body <= allowed * equal_lines,
            Check::NeverRerun,
            "{module} has run `{}` {of_body} times",
            task.body
        );
        Ok(())
    }

    pub fn note_answer(&mut self, attempt: AttemptId, answer: &Answer) {
        let refusal = answer.as_ref().err().filter(|refusal| refusal.kind != RefusalKind::Stale);
        self.refused.extend(refusal.map(|refusal| (attempt, refusal.clone())));
    }

    pub fn note_report(&mut self, report: &Report) {
        self.reported.extend(report.batch.iter().chain([&report.attempt]).map(|attempt| (*attempt, report.outcome)));
    }
}

impl World {
    /// Sees a message as it leaves the server.
    pub fn witness(&mut self, message: &FromServer) -> Checked {
        let ledger = &mut self.ledger;
        match message {
            FromServer::Agent(ToAgent::Run(runner, tasks)) => {
                for Assignment { attempt, task, .. } in tasks {
                    let is_new = ledger.dispatched.insert(*attempt, *task).is_none();
                    ensure!(is_new, Check::Durable, "attempt {attempt} is handed out twice");
                }
                tasks.iter().for_each(|task| ledger.gangs.note_dispatched(task));
                tasks.iter().try_for_each(|task| self.check_claim(*runner, task))?;
            }
            FromServer::Agent(ToAgent::StartMember(_, attempt, _)) => ledger.gangs.check_start(*attempt)?,
            FromServer::Agent(ToAgent::StartSlot(slot)) => {
                ensure!(ledger.runners.insert(slot.runner), Check::Durable, "runner {} starts twice", slot.runner);
            }
            // `Lost` is for what the engine no longer knows, which may have succeeded.
            FromServer::Agent(ToAgent::Stop(attempt, cause)) if *cause != Cause::Lost => {
                ledger.signalled.insert(*attempt);
                if *cause == Cause::Preempted {
                    self.check_eviction(*attempt)?;
                }
            }
            FromServer::Agent(ToAgent::Confirm(attempts)) => {
                for attempt in attempts {
                    let task = self.server.disk.writer().task(ledger.dispatched[attempt])?;
                    if task.as_ref().is_some_and(|it| it.state == TaskState::Succeeded && it.attempt == Some(*attempt))
                    {
                        ledger.gangs.check_success(*attempt, &ledger.reported)?;
                    }
                    let is_open = task.is_some_and(|task| task.state.is_leased() && task.attempt == Some(*attempt));
                    ensure!(!is_open, Check::Durable, "attempt {attempt} is confirmed, and open in the store");
                }
            }
            _ => {}
        }
        Ok(())
    }
}
