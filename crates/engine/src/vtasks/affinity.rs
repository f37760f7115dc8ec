//! Each host has a `VTASK_DIR` of its own. Once a member has left files in one, the others run on that host.

use crate::tasks::TARGET_HEADERS;
use crate::{Engine, Spot, Stored, Task, TaskState, Vtask};
use scalebox_model::*;

impl Engine {
    /// The first host with files of the vtask on which this member can run. A router, and a task with a target of its
    /// own, stay where they are sent.
    fn host_with_data<'a>(&self, vtask: &'a Vtask, task: &Task) -> Option<&'a String> {
        let module = &self.modules[&task.module].live;
        let is_named = |name: &&str| task.header(name).is_some_and(|value| !value.is_empty());
        let has_target = task.extra.target != Spot::Any
            && (TARGET_HEADERS.iter().any(is_named) || module.spec.routing.pod_id.is_some());
        if module.is_router || has_target || task.state == TaskState::Held || vtask.head == Some(task.id) {
            return None;
        }
        vtask.data_hosts.iter().find(|name| self.may_have_slot_on(task.module, name))
    }

    /// For a task that is being added.
    pub(crate) fn keep_with_data(&self, task: &mut Task) -> Stored<()> {
        let Some(vtask) = task.vtask.map(|id| self.peek_vtask(id)).transpose()?.flatten() else { return Ok(()) };
        let host = self.host_with_data(&vtask, task).filter(|_| self.role(task.module) != Some(VtaskRole::Head));
        if let Some(spot) = host.map(|name| Spot::Host(name.clone())).filter(|spot| spot != task.spot()) {
            task.extra.rebound = Some(spot);
        }
        Ok(())
    }

    /// For an attempt that has files in its `VTASK_DIR`. Members that run side by side may each begin on another
    /// host. If this one is not where the first has left its files, it must run again there, and this says why.
    pub(crate) fn note_vtask_files(&mut self, attempt: AttemptId) -> Stored<Option<String>> {
        let Some((task, id)) = self.flight.task(attempt).and_then(|task| Some((task.clone(), task.vtask?))) else {
            return Ok(None);
        };
        let (mut vtask, here) = (self.vtask_mut(id)?.clone(), task.host.clone().unwrap_or_default());
        if let Some(host) = self.host_with_data(&vtask, &task).filter(|host| **host != here) {
            return Ok(Some(format!("it left files in VTASK_DIR on {here}, but its vtask keeps them on {host}")));
        }
        if vtask.data_hosts.contains(&here) {
            return Ok(None);
        }
        vtask.data_hosts.push(here);
        self.vtask_mut(id)?.data_hosts.clone_from(&vtask.data_hosts);
        for member in self.store.vtask_members(id)? {
            let task = self.task(member)?;
            let has_run = matches!(task.state, TaskState::Succeeded | TaskState::Cleared);
            let spot = self.host_with_data(&vtask, &task).map(|name| Spot::Host(name.clone()));
            let Some(spot) = spot.filter(|spot| !has_run && spot != task.spot()) else { continue };
            let is_elsewhere =
                task.state == TaskState::Queued && task.host.clone().map(Spot::Host) != Some(spot.clone());
            let (state, slot) = (task.state, task.extra.lease.as_ref().map(|lease| lease.slot));
            self.move_task(task, state, |task| (task.lane.spot, task.extra.rebound) = (spot.clone(), Some(spot)))?;
            if let Some(slot) = slot.filter(|_| is_elsewhere) {
                self.recall(slot, 0);
            }
        }
        Ok(None)
    }

    /// A call may tell others that the attempt's files are there, so one from the wrong host must not go through.
    pub(crate) fn note_vtask_files_at_call(&mut self, attempt: AttemptId) -> Stored<()> {
        let Some(why) = self.note_vtask_files(attempt)? else { return Ok(()) };
        self.on_started(attempt)?;
        let mut task = self.flight.task(attempt).expect("it has just been looked at").clone();
        let slot = self.flight.attempts[&attempt].slot;
        self.fence(&mut task, &why)?;
        let outcome = Outcome::of(Cause::Interrupted);
        task.outcome = Some(outcome);
        self.judge(task, slot, outcome)
    }
}
