//! What, besides failed tasks, keeps an app's results from being whole. Any problem makes `app wait` exit 1.

use crate::{Engine, Stored, TaskState, Vtask};
use scalebox_model::*;

/// How many vtasks of one status are read, and how many of them a problem names.
const VTASKS_READ: usize = 10_000;
const VTASKS_NAMED: usize = 10;

impl Engine {
    pub(super) fn problems(&self, id: AppId) -> Stored<Vec<String>> {
        let app = &self.apps[&id];
        let paused = app.modules.iter().map(|module| &self.modules[module]).filter(|module| module.paused);
        let paused = paused.map(|module| {
            format!("module {}: {}", module.live.spec.name, Wait::MaxFailures { failed: module.shown_counts().failed })
        });
        Ok(paused
            .chain(app.broken_inputs.values().map(|why| format!("an input stream broke: {why}")))
            .chain(self.cancelled_work(id))
            .chain(self.remote_problems(id))
            .chain(self.vtask_problems(id)?)
            .chain(app.doubtful_joins.iter().cloned())
            .collect())
    }

    /// A task that `task cancel` has dismissed is left out, since nobody wants its result.
    fn cancelled_work(&self, id: AppId) -> Vec<String> {
        let app = &self.apps[&id];
        let modules = app.modules.iter().map(|module| &self.modules[module]);
        let tasks: u64 = modules.map(|module| module.count(TaskState::Cancelled) - module.dismissed).sum();
        let mut problems = Vec::new();
        if tasks > 0 {
            problems.push(format!(
                "cancelling the app or a vtask has left {} undone, which `scalebox task list --app-id {id} --status \
                 cancelled` lists",
                counted(tasks, "task")
            ));
        }
        if app.status == AppStatus::Cancelled {
            if !app.open_inputs.is_empty() {
                problems.push("the app was cancelled before the end of its input".into());
            }
            problems.extend(self.link_views(id).into_iter().filter(|link| link.outbox > 0).map(|link| {
                let tasks = counted(link.outbox, "task");
                format!("the app was cancelled before it sent {tasks} to remote cluster {}", link.cluster)
            }));
        }
        problems
    }

    /// While tasks run or may start, any vtask can still get to its tail.
    fn vtask_problems(&self, id: AppId) -> Stored<Vec<String>> {
        let app = &self.apps[&id];
        let tasks_to_come = if app.status.has_ended() { app.live.leased_tasks } else { app.live.open_tasks };
        if tasks_to_come > 0 || self.module_with_role(id, VtaskRole::Head).is_none() {
            return Ok(Vec::new());
        }
        // A vtask with an open or unsuccessful member shows as that task.
        let unexplained = |status| {
            let mut vtasks = self.store.vtasks_in_status(id, status, VTASKS_READ)?;
            vtasks.retain(|vtask| vtask.open == 0 && vtask.unsuccessful == 0);
            Stored::Ok(vtasks)
        };
        let mut problems = Vec::new();
        let idle = unexplained(VtaskStatus::Running)?;
        if let Some((first, tail)) = idle.first().zip(self.module_with_role(id, VtaskRole::Tail)) {
            let (tail, joins) = (&self.modules[&tail].live.spec.name, self.open_joins(id, first)?);
            problems.push(format!("{} never reached tail module {tail}{joins}", named(&idle)));
        }
        let failed = unexplained(VtaskStatus::Failed)?;
        if let Some(first) = failed.first() {
            problems.push(format!("{} failed: {}", named(&failed), first.reason.as_deref().unwrap_or_default()));
        }
        // One with no head has been replaced by another.
        let mut cancelled = unexplained(VtaskStatus::Cancelled)?;
        cancelled.retain(|vtask| vtask.head.is_some());
        if !cancelled.is_empty() {
            problems.push(format!("cancelling the app has left {} unfinished", named(&cancelled)));
        }
        Ok(problems)
    }
}

/// As in "vtasks 1 (`a`), 2 (`b`)".
fn named(vtasks: &[Vtask]) -> String {
    let names = vtasks.iter().take(VTASKS_NAMED).map(|vtask| format!("{} (`{:.60}`)", vtask.id, vtask.body));
    let names = names.collect::<Vec<_>>().join(", ");
    match vtasks.len() {
        1 => format!("vtask {names}"),
        ..=VTASKS_NAMED => format!("vtasks {names}"),
        VTASKS_READ => format!("vtasks {names} and at least {} more", VTASKS_READ - VTASKS_NAMED),
        count => format!("vtasks {names} and {} more", count - VTASKS_NAMED),
    }
}
