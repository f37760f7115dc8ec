//! `on_end` commands while the apps work, and afterwards years of `keep_days` and a prune, with crashes in between.

use crate::checks::{Check, Checked, ensure};
use crate::world::World;
use scalebox_engine::{Effect, EndCommand, Input, PeerId, SECOND, SPECS, Store, Task, TaskStore};
use scalebox_model::*;
use scalebox_protocol::*;
use std::collections::{BTreeMap, BTreeSet};

/// Far more than any jump of the wall clock.
const KEEP_DAYS: i64 = 1_000;
const CRASHES: usize = 2;

impl World {
    pub fn run_end_command(&mut self, command: &EndCommand) -> Checked<Input> {
        let (app, outcome) = (command.app, command.outcome);
        let summary = Summary::from_answer(self.server.disk.reader().read(Read::Summary(app), None));
        let modules = summary.unwrap_or_default().modules.into_values();
        let attempts: u64 = modules.flat_map(|module| module.hosts.into_values()).map(|totals| totals.attempts).sum();
        let is_new = self.last_rests.insert(app, (outcome, attempts)) != Some((outcome, attempts));
        ensure!(is_new || self.ledger.has_restored, Check::Once, "on_end of app {app} ran twice for {outcome}");
        ensure!(outcome != AppOutcome::Running, Check::Justified, "on_end ran while app {app} was at work");
        self.net.count(format!("on_end: {outcome}"));
        Ok(Input::EndCommandResult(app, Ok(())))
    }

    /// The agents and clients take no part in this.
    pub fn keep_house(&mut self) -> Checked {
        self.server.disk.fill_after(None);
        self.reload()?;
        let mut before = BTreeMap::new();
        for view in self.all_apps()? {
            let stored = self.server.disk.writer().document(SPECS, &view.id.to_string())?.unwrap_or_default();
            let spec: AppSpec = serde_json::from_str(&stored).map_err(scalebox_engine::StoreError::from)?;
            let spec = AppSpec { keep_days: Some(KEEP_DAYS as f64), ..spec }.into();
            // A quota that has shrunk refuses the update.
            let _ = self.call(ask::UpdateApp { app: view.id, spec })?;
            before.insert(view.id, (self.stored_tasks(view.id)?.len() as u64, view.tasks));
        }
        self.let_sweeps_run(false)?;
        let has_expired = self.all_apps()?.iter().any(|app| app.expired_tasks > 0);
        ensure!(!has_expired, Check::Durable, "keep_days has deleted tasks before their time");

        self.server.wall_offset += 3 * KEEP_DAYS * 86_400 * SECOND as i64;
        for round in 0..=CRASHES {
            self.reload()?;
            self.let_sweeps_run(round < CRASHES)?;
        }
        for view in self.all_apps()? {
            self.check_what_is_left(&view, before[&view.id])?;
            for task in self.stored_tasks(view.id)?.iter().filter(|_| self.net.one_in(4)).collect::<Vec<_>>() {
                // An app that has ended refuses. Any other must find all that it needs.
                let _ = self.call(ask::RerunTasks(Rerun::Tasks(vec![task.id])))?;
            }
        }
        self.let_sweeps_run(false)?;
        self.check_prune()
    }

    fn check_what_is_left(&mut self, view: &AppView, (rows, counts): (u64, Counts)) -> Checked {
        let (left, app, expired) = (self.stored_tasks(view.id)?, view.id, view.expired_tasks);
        ensure!(view.tasks == counts, Check::Counts, "keep_days has changed the counts of app {app}");
        ensure!(left.len() as u64 + expired == rows, Check::Counts, "{} of {rows} left, {expired} expired", left.len());
        let ids: BTreeSet<_> = left.iter().map(|task| task.id).collect();
        for task in &left {
            let mut needed = task.lineage().into_iter().flat_map(|own| own.parents.iter().chain(&own.after));
            ensure!(needed.all(|id| ids.contains(id)), Check::Durable, "task {} has lost what it depends on", task.id);
            let has_vtask = task.vtask.map(|id| self.server.disk.writer().vtask(id)).transpose()? != Some(None);
            ensure!(has_vtask, Check::Durable, "task {} has lost its vtask", task.id);
        }
        self.net.count(if expired > 0 { "keep_days deletes tasks" } else { "keep_days keeps all tasks" });
        Ok(())
    }

    fn check_prune(&mut self) -> Checked {
        let (before, mut pruned, mut next) = (self.all_apps()?, BTreeSet::new(), Some(AppId(0)));
        let rule = PruneRule { older_than_seconds: 0.0, failed: self.net.rng.bool(), dry_run: self.net.one_in(3) };
        while let Some(after) = next {
            let piece = self.call(ask::PruneApps { rule, after })?;
            let piece = piece.map_err(|refusal| Check::Answers.violated(refusal.message))?;
            pruned.extend(piece.apps.iter().map(|app| app.id));
            next = piece.next;
        }
        self.let_sweeps_run(false)?;
        let left: BTreeSet<_> = self.all_apps()?.iter().map(|app| app.id).collect();
        for AppView { id, outcome, .. } in before {
            let may_go = outcome == AppOutcome::Succeeded || rule.failed && outcome == AppOutcome::Failed;
            ensure!(may_go || !pruned.contains(&id), Check::Justified, "app {id} was pruned, though {outcome}");
            let is_gone = pruned.contains(&id) && !rule.dry_run;
            ensure!(is_gone != left.contains(&id), Check::Durable, "after the prune, app {id} is gone: {}", !is_gone);
            ensure!(!is_gone || self.stored_tasks(id)?.is_empty(), Check::NoLeak, "pruned app {id} still has tasks");
            self.net.count(if is_gone { "an app is pruned" } else { "an app outlasts a prune" });
        }
        Ok(())
    }

    fn reload(&mut self) -> Checked {
        self.drop_process("the server crashes");
        self.load_unaudited(None)
    }

    /// Until the engine has nothing to do for a while. With `is_cut_short`, its last batch is left uncommitted.
    fn let_sweeps_run(&mut self, is_cut_short: bool) -> Checked {
        let mut turns = if is_cut_short { self.net.rng.u32(1..20) } else { u32::MAX };
        let mut until = self.net.now + 2 * SECOND;
        loop {
            let now = self.server.clock(self.net.now);
            let engine = self.server.engine.as_mut().expect("it was loaded");
            engine.schedule(now)?;
            turns -= 1;
            if turns == 0 {
                return Ok(());
            }
            engine.commit()?;
            let pause = engine.next_deadline().map_or(u64::MAX, |deadline| deadline.saturating_sub(now.monotonic));
            // The pieces of a sweep follow one another more closely than anything else does.
            until = until.max(self.net.now + SECOND / 20);
            match self.net.now.saturating_add(pause) {
                next if next < until => self.net.now = next,
                _ => return Ok(()),
            }
        }
    }

    fn call<A: Ask>(&mut self, ask: A) -> Checked<Result<A::Reply, Refusal>> {
        let (id, now) = (self.net.request_id(), self.server.clock(self.net.now));
        let engine = self.server.engine.as_mut().expect("it was loaded");
        engine.apply(now, Input::Call(PeerId(u64::MAX), Role::Admin, Call { id, request: ask.into_request() }))?;
        let answer = engine.commit()?.into_iter().find_map(|effect| match effect {
            Effect::Send(_, FromServer::Answer(answered, answer)) if answered == id => Some(answer),
            _ => None,
        });
        let answer = answer.ok_or_else(|| Check::Answers.violated("a request about old records has no answer"))?;
        Ok(A::Reply::from_answer(answer))
    }

    fn all_apps(&mut self) -> Checked<Vec<AppView>> {
        self.call(ask::Apps(None))?.map_err(|refusal| Check::Answers.violated(refusal.message))
    }

    /// Those that users see.
    fn stored_tasks(&self, app: AppId) -> Checked<Vec<Task>> {
        let store = self.server.disk.writer();
        let rows = store.scan_tasks(app, TaskId(0), usize::MAX)?.into_iter();
        let tasks =
            rows.filter(|(.., state)| state.status().is_some()).filter_map(|(id, ..)| store.task(id).transpose());
        Ok(tasks.collect::<Result<_, _>>()?)
    }
}
