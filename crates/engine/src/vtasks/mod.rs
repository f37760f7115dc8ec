//! vtasks: who is a member, and when the whole has succeeded or failed.
//!
//! They live in the store. An input edits copies in `touched_vtasks`, and [`Engine::settle_vtasks`] draws the
//! consequences and writes them when the input ends, so that a result and its follow-on tasks count as one step.

mod affinity;
mod bind;
mod permits;
mod recovery;

use crate::schedule::Seat;
use crate::state::entities::StoredCleanup;
use crate::tasks::{FROM_MODULE, Source, VTASK_ID, VTASK_PERMIT};
use crate::{CallKey, CallRecord, Engine, Handled, Spot, StoreError, Stored, Task, TaskState, Trace, Vtask};
use scalebox_model::*;
use scalebox_protocol::{Cleanup, RefusalKind, Reply, VtaskDir};

impl Engine {
    pub(crate) fn role(&self, module: ModuleId) -> Option<VtaskRole> {
        self.modules[&module].live.spec.admission.vtask_role
    }

    pub(crate) fn module_with_role(&self, app: AppId, role: VtaskRole) -> Option<ModuleId> {
        self.apps[&app].modules.iter().copied().find(|module| self.role(*module) == Some(role))
    }

    pub(crate) fn peek_vtask(&self, id: VtaskId) -> Stored<Option<Vtask>> {
        self.touched_vtasks.get(&id).map_or_else(|| self.store.vtask(id), |vtask| Ok(Some(vtask.clone())))
    }

    /// A vtask that a user has named.
    pub(crate) fn find_vtask(&self, id: VtaskId) -> Handled<Vtask> {
        let vtask = self.peek_vtask(id)?.filter(|vtask| self.apps.contains_key(&vtask.app));
        Ok(vtask.ok_or_else(|| RefusalKind::NotFound.because(format!("there is no vtask {id}")))?)
    }

    pub(crate) fn vtask_mut(&mut self, id: VtaskId) -> Stored<&mut Vtask> {
        use std::collections::btree_map::Entry;
        Ok(match self.touched_vtasks.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(
                self.store.vtask(id)?.ok_or_else(|| StoreError(format!("vtask {id} is missing from the store")))?,
            ),
        })
    }

    fn new_vtask(&mut self, head_module: ModuleId, body: &Text) -> VtaskId {
        let id = self.next_id(|ids| &mut ids.vtask);
        let app = self.modules[&head_module].app;
        self.touched_vtasks.insert(id, Vtask::new(id, app, head_module, body, self.wall));
        id
    }

    /// Makes a planned task a member of the vtask that its headers name, if its module takes part in vtasks.
    pub(crate) fn choose_vtask(&self, source: &Source, task: &mut Task) -> Stored<()> {
        let id = task.header(VTASK_ID).and_then(|id| id.parse().ok());
        let from_tail = source.task.as_ref().filter(|from| self.role(from.module) == Some(VtaskRole::Tail));
        if let Some(vtask) =
            from_tail.and_then(|tail| tail.vtask).filter(|_| from_tail.is_some_and(|tail| tail.app == task.app))
        {
            (task.vtask, task.state) = (Some(vtask), TaskState::Held);
        } else if let Some(id) =
            id.filter(|_| self.role(task.module).is_some() || self.modules[&task.module].live.is_router)
        {
            // A cancelled vtask that has its head may be retried, and needs all its members then.
            let is_open = |vtask: &Vtask| match vtask.status {
                VtaskStatus::Cancelled => vtask.head.is_some(),
                status => status != VtaskStatus::Succeeded,
            };
            task.vtask =
                self.peek_vtask(id)?.filter(|vtask| vtask.app == task.app && is_open(vtask)).map(|vtask| vtask.id);
        }
        Ok(())
    }

    /// Tells the vtask of a task that is being added to it, or that is leaving it.
    pub(crate) fn enrol(&mut self, source: &Source, task: &Task) -> Stored<()> {
        let Some(id) = task.vtask else { return self.note_leaving(source, || leaving_digest(task)) };
        let cluster = &self.modules[&task.module].live.spec.cluster;
        let host = if let Spot::Host(name) = task.spot() { self.host_named(cluster, name) } else { None };
        let host = host.map(|id| (id, self.hosts[&id].name.clone(), self.hosts[&id].status));
        let is_head = self.role(task.module) == Some(VtaskRole::Head);
        let vtask = self.vtask_mut(id)?;
        vtask.has_leftovers |= task.extra.has_calls;
        match host {
            _ if task.state == TaskState::Held => vtask.has_leftovers = true,
            Some((host, _, HostStatus::Lost)) if !vtask.outlived.contains(&host) => vtask.stranded_on = Some(host),
            Some((host, name, _)) => drop(vtask.hosts.insert(host, name)),
            None => {}
        }
        if is_head && task.state != TaskState::Held {
            vtask.head = Some(task.id);
        }
        Ok(())
    }

    /// The emitter's vtask, and its head, under which it records the tasks that leave it.
    fn left_vtask(&self, source: &Source) -> Stored<Option<(Vtask, TaskId)>> {
        let vtask = source.task.as_ref().and_then(|from| from.vtask).map(|id| self.peek_vtask(id)).transpose()?;
        Ok(vtask.flatten().and_then(|vtask| vtask.head.map(|head| (vtask, head))))
    }

    pub(crate) fn note_leaving(&mut self, source: &Source, digest: impl FnOnce() -> [u8; 16]) -> Stored<()> {
        let Some((vtask, head)) = self.left_vtask(source)? else { return Ok(()) };
        let trace = Trace::LeftVtask(vtask.restarts);
        let record = CallRecord::new(AttemptId(0), Reply::Done, trace);
        self.vtask_mut(vtask.id)?.has_leftovers = true;
        self.store.put_call(vtask.app, head, &CallKey { digest: digest(), occurrence: 0 }, Some(&record))
    }

    /// Whether the vtask emitted this task before it was restarted, perhaps from another host or another member.
    pub(crate) fn left_before_restart(&self, source: &Source, digest: impl FnOnce() -> [u8; 16]) -> Stored<bool> {
        let Some((vtask, head)) = self.left_vtask(source)?.filter(|(vtask, _)| vtask.restarts > 0) else {
            return Ok(false);
        };
        let record = self.store.call(vtask.app, head, &CallKey { digest: digest(), occurrence: 0 })?;
        Ok(record.is_some_and(|record| matches!(record.trace, Trace::LeftVtask(restarts) if restarts < vtask.restarts)))
    }

    /// The state in which a task waits for a slot, and whether its lane is an admitted one.
    pub(crate) fn waiting_state(&self, task: &Task) -> Stored<(TaskState, bool)> {
        let Some(vtask) = task.vtask.map(|id| self.peek_vtask(id)).transpose()?.flatten() else {
            return Ok((TaskState::Ready, false));
        };
        Ok(match vtask.status {
            VtaskStatus::Running => (TaskState::Ready, true),
            // A head with no other member takes its permit as a new one does.
            _ if vtask.head == Some(task.id) && vtask.members == 1 => (TaskState::Ready, false),
            VtaskStatus::Waiting => (TaskState::AwaitsPermit, true),
            // One member's failure does not stop the others, but the member itself needs the permit back.
            _ if task.outcome.is_some() && !task.state.is_leased() && task.state != TaskState::Delayed => {
                (TaskState::AwaitsPermit, true)
            }
            _ => (TaskState::Ready, true),
        })
    }

    pub(crate) fn count_member(&mut self, task: &Task, delta: i64) -> Stored<()> {
        let Some(id) = task.vtask.filter(|_| task.state.status().is_some()) else { return Ok(()) };
        let is_tail = self.role(task.module) == Some(VtaskRole::Tail);
        let vtask = self.vtask_mut(id)?;
        for (count, applies) in [
            (&mut vtask.members, true),
            (&mut vtask.open, task.state.is_open()),
            (&mut vtask.unsuccessful, task.state.is_unsuccessful()),
            (&mut vtask.awaiting_permit, task.state == TaskState::AwaitsPermit),
            (&mut vtask.tails_succeeded, is_tail && task.state == TaskState::Succeeded),
        ] {
            *count = count.checked_add_signed(delta * i64::from(applies)).expect("a count stays above zero");
        }
        if task.state.is_unsuccessful() && delta > 0 {
            vtask.reason.get_or_insert_with(|| format!("task {} did not succeed", task.id));
        }
        Ok(())
    }

    /// For a task that is being handed to a slot: starts its vtask if it is a head, and names its `VTASK_DIR`.
    pub(crate) fn admit_to_vtask(
        &mut self,
        seat: Seat,
        task: &Task,
        headers: &mut Headers,
    ) -> Stored<Option<VtaskDir>> {
        if self.role(task.module) != Some(VtaskRole::Head) {
            return task.vtask.map(|id| self.directory_on(id, seat.host)).transpose();
        }
        let id = task.vtask.unwrap_or_else(|| self.new_vtask(task.module, &task.body));
        if !task.lane.admitted {
            self.grant_permit(id, seat)?;
        }
        let vtask = self.vtask_mut(id)?;
        (vtask.head, vtask.replaces) = (Some(task.id), task.extra.earlier_vtasks.clone());
        headers.insert(VTASK_ID.into(), id.to_string());
        headers.extend(vtask.permit.clone().map(|name| (VTASK_PERMIT.into(), name)));
        self.directory_on(id, seat.host).map(Some)
    }

    /// It is noted before the start, of which the engine may never hear.
    fn directory_on(&mut self, id: VtaskId, host: HostId) -> Stored<VtaskDir> {
        let vtask = self.vtask_mut(id)?;
        vtask.directories.insert(host);
        Ok(vtask.directory())
    }

    pub(crate) fn note_member_start(&mut self, task: &Task, slot: SlotId) -> Stored<()> {
        let Some(id) = task.vtask else { return Ok(()) };
        let (module, host) = (&self.modules[&task.module].live, self.slots[&slot].host);
        let (is_router, never_rerun, name) =
            (module.is_router, module.spec.faults.never_rerun, self.hosts[&host].name.clone());
        let vtask = self.vtask_mut(id)?;
        // A restart does not repeat what came before the head.
        vtask.unrepeatable |= never_rerun && vtask.head.is_some();
        if !is_router {
            vtask.hosts.insert(host, name);
        }
        Ok(())
    }

    pub(crate) fn settle_vtasks(&mut self) -> Stored<()> {
        while let Some(id) = self.touched_vtasks.keys().next().copied() {
            self.settle_vtask(id)?;
            if let Some(vtask) = self.touched_vtasks.remove(&id) {
                self.store.put_vtask(&vtask)?;
            }
        }
        Ok(())
    }

    fn settle_vtask(&mut self, id: VtaskId) -> Stored<()> {
        if let Some(host) = self.vtask_mut(id)?.stranded_on.take() {
            self.recover_vtask(id, host)?;
        }
        let vtask = self.vtask_mut(id)?.clone();
        let has_tail = self.module_with_role(vtask.app, VtaskRole::Tail).is_some();
        let app_is_cancelled = self.apps[&vtask.app].status == AppStatus::Cancelled;
        let is_whole = vtask.open == 0 && vtask.unsuccessful == 0;
        match vtask.status {
            VtaskStatus::Succeeded => {}
            VtaskStatus::Running | VtaskStatus::Waiting if app_is_cancelled => {
                self.end_vtask(id, VtaskStatus::Cancelled)?
            }
            _ if vtask.awaiting_permit > 0 => self.await_permit(id)?,
            VtaskStatus::Running if vtask.unsuccessful > vtask.excused => self.end_vtask(id, VtaskStatus::Failed)?,
            VtaskStatus::Running | VtaskStatus::Waiting if vtask.open == 0 && vtask.unsuccessful > 0 => {
                self.end_vtask(id, VtaskStatus::Failed)?;
            }
            VtaskStatus::Running if is_whole && vtask.head.is_none() => self.dissolve(id)?,
            // Its binder has bound another.
            VtaskStatus::Cancelled if vtask.members == 0 => self.drop_directories(id)?,
            VtaskStatus::Running if is_whole && (!has_tail || vtask.tails_succeeded > 0) => self.finish_vtask(id)?,
            _ => {}
        }
        self.keep_or_drop_directories(id)
    }

    /// The permit returns in the same transaction, however the vtask ends.
    fn end_vtask(&mut self, id: VtaskId, status: VtaskStatus) -> Stored<()> {
        self.return_permit(id)?;
        let vtask = self.vtask_mut(id)?;
        (vtask.status, vtask.excused) = (status, 0);
        Ok(())
    }

    fn finish_vtask(&mut self, id: VtaskId) -> Stored<()> {
        self.end_vtask(id, VtaskStatus::Succeeded)?;
        self.drop_directories(id)?;
        let vtask = self.vtask_mut(id)?;
        vtask.reason = None;
        if !vtask.has_leftovers {
            return Ok(());
        }
        for member in self.store.vtask_members(id)? {
            let mut task = self.task(member)?;
            self.close_member(&mut task)?;
            if task.state == TaskState::Held {
                let starts_initial = self.modules[&task.module].live.spec.tasks_start_initial;
                let state = if starts_initial { TaskState::Initial } else { TaskState::Ready };
                self.move_task(task, state, |task| (task.vtask, task.lane.admitted) = (None, false))?;
            }
        }
        Ok(())
    }

    /// Lets go of what a member has kept for a restart that can no longer come.
    fn close_member(&mut self, task: &mut Task) -> Stored<()> {
        if let Some((host, paths)) = task.extra.held_removals.take() {
            self.clean(host, task.app, StoredCleanup::Paths(paths));
        }
        self.close_calls(task)
    }

    fn drop_directories(&mut self, id: VtaskId) -> Stored<()> {
        let vtask = self.vtask_mut(id)?;
        let (directory, hosts) = (vtask.directory(), std::mem::take(&mut vtask.directories));
        vtask.data_hosts.clear();
        vtask.generation += u32::from(!hosts.is_empty());
        for host in hosts {
            self.clean(host, directory.app, StoredCleanup::Other(Cleanup::VtaskDir(directory)));
        }
        Ok(())
    }

    /// The newest failed vtasks keep their directories for a look.
    fn keep_or_drop_directories(&mut self, id: VtaskId) -> Stored<()> {
        let vtask = self.vtask_mut(id)?;
        let has_stopped = matches!(vtask.status, VtaskStatus::Failed | VtaskStatus::Cancelled) && vtask.open == 0;
        let (app, keeps) = (vtask.app, has_stopped && !vtask.directories.is_empty());
        if keeps == self.apps[&app].kept_vtasks.contains(&id) {
            return Ok(());
        }
        let kept = &mut self.apps.edit(&app).kept_vtasks;
        kept.retain(|other| *other != id);
        kept.extend(keeps.then_some(id));
        if kept.len() > limits::FAILED_VTASK_DIRS {
            let oldest = kept.pop_front().expect("it is not empty");
            self.vtask_mut(oldest)?.data_lost = true;
            self.drop_directories(oldest)?;
        }
        Ok(())
    }
}

pub(crate) fn leaving_digest(task: &Task) -> [u8; 16] {
    let digest = crate::shared::digest(&(task.module, task.header(FROM_MODULE), &task.body));
    if task.extra.occurrence == 0 { digest } else { crate::shared::digest(&(digest, task.extra.occurrence)) }
}
