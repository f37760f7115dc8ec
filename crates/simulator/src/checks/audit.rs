//! What must hold after any commit and after any crash.

use super::{Check, Checked, Snapshot, TALLY, ensure};
use crate::world::World;
use scalebox_engine::{Engine, SPECS, Store, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::Counts;

impl World {
    pub fn audit(&mut self) -> Checked {
        self.audit_placement()?;
        self.snapshots()?.iter().try_for_each(|snapshot| self.audit_app(snapshot))
    }

    pub fn audit_app(&mut self, snapshot: &Snapshot) -> Checked {
        check_counts(snapshot)?;
        check_reasons(snapshot)?;
        self.check_acknowledged(snapshot)?;
        self.check_variables(snapshot)?;
        snapshot.tasks.iter().try_for_each(|task| self.check_task(snapshot, task))?;
        self.apps[snapshot.number].workload.audit(snapshot)
    }

    fn check_acknowledged(&self, snapshot: &Snapshot) -> Checked {
        let app = &self.apps[snapshot.number];
        let starts = snapshot.shown().filter(|task| task.header("from_module").is_none()).count();
        let acknowledged = &app.acknowledged;
        // A server that cannot write repeats its answer to an accepted list before it has released all of the rows.
        let is_accepted = self.server.engine.as_ref().is_some_and(Engine::has_accepted_list);
        let staged = snapshot.tasks.iter().filter(|task| is_accepted && task.state == TaskState::Staged);
        let stored = starts + staged.filter(|task| task.header("from_module").is_none()).count();
        ensure!(stored >= acknowledged.starts, Check::Durable, "{stored} of {} start tasks", acknowledged.starts);
        let seems_whole = !snapshot.has_open_input() && !snapshot.has_broken_input() && !snapshot.status.has_ended();
        let lacks_lines = acknowledged.has_stream && starts < app.plan.starts.len();
        ensure!(!(seems_whole && lacks_lines), Check::WholeInput, "only {starts} lines have come: {snapshot}");
        let tally = snapshot.semaphores.get(TALLY).copied().unwrap_or(0);
        let answered = acknowledged.counts.iter().max().copied().unwrap_or(0);
        ensure!(tally >= answered, Check::Durable, "a counter is {tally} after it was acknowledged at {answered}");
        ensure!(tally <= app.counts_asked, Check::Once, "{} increments have made {tally}", app.counts_asked);
        Ok(())
    }

    fn check_variables(&self, snapshot: &Snapshot) -> Checked {
        let spec = self.server.disk.writer().document(SPECS, &snapshot.id.to_string())?;
        let (is_stored, status) = (spec.is_some_and(|json| json.contains("API_KEY")), snapshot.status);
        // They stay until `on_end` has started with them.
        let may_be_kept = is_stored && self.apps[snapshot.number].plan.spec.on_end.is_some();
        ensure!(
            is_stored != status.has_ended() || may_be_kept,
            Check::Durable,
            "variables stored: {is_stored}, in a {status} app"
        );
        Ok(())
    }

    fn check_task(&mut self, snapshot: &Snapshot, task: &Task) -> Checked {
        let (app, ledger, id) = (&self.apps[snapshot.number], &mut self.ledger, task.id);
        let is_undone = task.state != TaskState::Succeeded && ledger.succeeded.contains(&id) && !app.is_overwritten;
        ensure!(!is_undone, Check::Durable, "task {id} had succeeded, and is {:?}", task.state);
        let is_cancelled = task.state == TaskState::Cancelled;
        ensure!(!is_cancelled || app.was_cancelled_in_part, Check::Justified, "nobody has cancelled task {id}");
        if task.state == TaskState::Succeeded {
            let attempt = task.attempt.unwrap_or_default();
            let reported = ledger.reported.get(&attempt);
            let is_success = reported.is_some_and(|it| [Outcome::SUCCESS, Outcome::of(Cause::Cached)].contains(it));
            ensure!(is_success, Check::Fenced, "task {id} succeeded on {reported:?}");
            ensure!(!ledger.signalled.contains(&attempt), Check::Fenced, "task {id} succeeded after it was signalled");
            let may_be_taken_back =
                task.lineage().is_some_and(|own| own.is_derived || !own.parents.is_empty() || !own.past.is_empty());
            ledger.succeeded.extend((task.vtask.is_none() && !may_be_taken_back).then_some(id));
        }
        Ok(())
    }
}

fn check_counts(snapshot: &Snapshot) -> Checked {
    for (id, (view, _)) in &snapshot.modules {
        let count = |status| {
            snapshot.tasks.iter().filter(|task| task.module == *id && task.state.status() == Some(status)).count()
                as u64
        };
        let is_cached = |task: &&Task| {
            task.module == *id && task.state == TaskState::Succeeded && task.outcome == Some(Outcome::of(Cause::Cached))
        };
        let rows = Counts {
            initial: count(TaskStatus::Initial),
            blocked: count(TaskStatus::Blocked),
            cached: snapshot.tasks.iter().filter(is_cached).count() as u64,
            ready: count(TaskStatus::Ready),
            queued: count(TaskStatus::Queued),
            running: count(TaskStatus::Running),
            succeeded: count(TaskStatus::Succeeded),
            failed: count(TaskStatus::Failed),
            cancelled: count(TaskStatus::Cancelled),
        };
        ensure!(view.tasks == rows, Check::Counts, "module {} counts {:?}, and has {rows:?}", view.name, view.tasks);
    }
    for vtask in &snapshot.vtasks {
        let count =
            |counts: fn(TaskState) -> bool| snapshot.members(vtask.id).filter(|task| counts(task.state)).count();
        let rows = [count(|_| true), count(TaskState::is_open), count(TaskState::is_unsuccessful)];
        let stored = [vtask.members, vtask.open, vtask.unsuccessful].map(|count| count as usize);
        ensure!(stored == rows, Check::Counts, "vtask {} counts {stored:?}, and has {rows:?}", vtask.id);
    }
    Ok(())
}

fn check_reasons(snapshot: &Snapshot) -> Checked {
    for (view, _) in snapshot.modules.values() {
        let entries = snapshot.waiting.iter().filter(|entry| entry.module.as_ref() == Some(&view.name));
        let (explained, waiting) =
            (entries.map(|entry| entry.tasks).sum::<u64>(), view.tasks.ready + view.tasks.initial + view.tasks.blocked);
        ensure!(
            explained >= waiting,
            Check::Explained,
            "{explained} of {waiting} in {} have a reason: {snapshot}",
            view.name
        );
    }
    Ok(())
}
