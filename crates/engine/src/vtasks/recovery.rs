//! Restarting a vtask from its head, after a host that held its data is lost or when a person asks.

use crate::tasks::VTASK_PERMIT;
use crate::{CallRecord, Engine, Handled, Lane, Owner, Spot, Stored, Task, TaskExtra, TaskState};
use scalebox_model::*;
use scalebox_protocol::RefusalKind;

impl Engine {
    pub(crate) fn recover_vtasks(&mut self, host: HostId) -> Stored<()> {
        self.for_unfinished_vtasks(|engine, vtask| match vtask.hosts.contains_key(&host) {
            true => engine.recover_vtask(vtask.id, host),
            false => Ok(()),
        })
    }

    /// Their files on the hosts are no longer those of the backup's time.
    pub(crate) fn recover_restored_vtasks(&mut self) -> Stored<()> {
        self.for_unfinished_vtasks(|engine, vtask| match vtask.hosts.is_empty() && vtask.directories.is_empty() {
            true => Ok(()),
            false => engine.lose_data(vtask.id, "the state was restored from a backup"),
        })
    }

    fn for_unfinished_vtasks(&mut self, act: impl Fn(&mut Self, crate::Vtask) -> Stored<()>) -> Stored<()> {
        for app in self.apps.ids() {
            if self.module_with_role(app, VtaskRole::Head).is_none() {
                continue;
            }
            for status in [VtaskStatus::Running, VtaskStatus::Waiting, VtaskStatus::Failed, VtaskStatus::Cancelled] {
                for vtask in self.store.vtasks_in_status(app, status, usize::MAX)? {
                    act(self, vtask)?;
                    self.settle_vtasks()?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn recover_vtask(&mut self, id: VtaskId, lost: HostId) -> Stored<()> {
        let why = format!("host {} was lost", self.hosts[&lost].name);
        let vtask = self.vtask_mut(id)?;
        vtask.outlived.insert(lost);
        let vtask = vtask.clone();
        let is_group = self.modules[&vtask.head_module].live.spec.routing.mode == DistMode::SlotBound;
        if let Some(slot) = vtask.slot.filter(|slot| is_group && self.slots.contains_key(slot)) {
            self.slots.edit(&slot).lost_member = Some(lost);
        }
        self.lose_data(id, &why)
    }

    fn lose_data(&mut self, id: VtaskId, why: &str) -> Stored<()> {
        self.presume_starts(id)?;
        let vtask = self.vtask_mut(id)?;
        vtask.data_lost = true;
        let vtask = vtask.clone();
        match vtask.status {
            VtaskStatus::Succeeded => Ok(()),
            VtaskStatus::Failed | VtaskStatus::Cancelled => self.abort_members(id, Cause::Lost, why),
            _ if vtask.head.is_none() => self.dissolve(id),
            _ if vtask.unrepeatable => {
                self.abort_vtask(id, Cause::Lost, format!("{why} after a `rerun: never` member had started"))
            }
            _ if vtask.restarts + 1 >= limits::LOSSES_PER_TASK + vtask.restarts_by_hand => {
                self.abort_vtask(id, Cause::Lost, format!("{why}, and it has lost {} hosts", limits::LOSSES_PER_TASK))
            }
            _ => self.restart_vtask(id, why),
        }
    }

    /// A `rerun: never` member that has been handed out may have started, with the news still on its way.
    fn presume_starts(&mut self, id: VtaskId) -> Stored<()> {
        for member in self.store.vtask_members(id)? {
            let task = self.task(member)?;
            if task.state == TaskState::Queued && self.modules[&task.module].live.spec.faults.never_rerun {
                self.on_started(task.attempt.expect("a queued task has an attempt"))?;
            }
        }
        Ok(())
    }

    /// Whether every `rerun: never` member that has started is one that a person has just retried.
    pub(super) fn may_restart_unasked(&self, vtask: &crate::Vtask) -> Stored<bool> {
        let members = if vtask.unrepeatable { self.store.vtask_members(vtask.id)? } else { Vec::new() };
        for member in members {
            let task = self.task(member)?;
            let must_not_repeat = task.attempts > 0 && self.modules[&task.module].live.spec.faults.never_rerun;
            if must_not_repeat && task.state != TaskState::AwaitsPermit {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Fences every member, then clears all but the head, which waits for a permit as a new one does.
    pub(super) fn restart_vtask(&mut self, id: VtaskId, why: &str) -> Stored<()> {
        let vtask = self.vtask_mut(id)?.clone();
        // What came before the head stays done.
        let is_before = |member: &TaskId| vtask.head.is_some_and(|head| *member < head) && vtask.binder.is_some();
        let (before, members): (Vec<_>, Vec<_>) = self.store.vtask_members(id)?.into_iter().partition(is_before);
        before.into_iter().try_for_each(|member| self.discharge(member))?;
        self.reset_own_semaphores(vtask.app, &members)?;
        let mut head = None;
        for member in members {
            let mut task = self.task(member)?;
            self.fence(&mut task, why)?;
            // The restart undoes the member's success, so what its next run does not repeat is taken back.
            self.revise_calls(&task, |record| {
                let has_succeeded = record.has_succeeded && record.is_of_earlier_run;
                (!record.inside_vtask).then_some(CallRecord { has_succeeded, ..record })
            })?;
            let is_head = vtask.head == Some(member);
            self.move_task(task, TaskState::Cleared, reset)?;
            head = head.or(is_head.then_some(member));
        }
        self.store.clear_shared(Owner { app: vtask.app, vtask: id })?;
        self.return_permit(id)?;
        self.drop_directories(id)?;
        let restarted = self.vtask_mut(id)?;
        restarted.restarts += 1;
        restarted.hosts.clear();
        (restarted.binder, restarted.data_lost, restarted.unrepeatable, restarted.excused) = (None, false, false, 0);
        restarted.reason = Some(format!("restarted: {why}"));
        if let Some(head) = head {
            let head = self.task(head)?;
            let spot = self.spot_after_restart(&head, &vtask);
            self.move_task(head, TaskState::Ready, |head| {
                head.headers.remove(VTASK_PERMIT);
                head.extra.rebound = (spot != head.extra.target).then(|| spot.clone());
                head.lane = Lane { spot, admitted: false };
            })?;
        }
        self.log(Some(vtask.app), "vtask", "warn", format!("vtask {id} restarts from its head: {why}"))
    }

    /// The head's own target, unless that is the place that was lost or only a binding chose it.
    fn spot_after_restart(&self, head: &Task, vtask: &crate::Vtask) -> Spot {
        let cluster = &self.modules[&head.module].live.spec.cluster;
        let is_lost = |host: HostId| self.hosts.get(&host).is_none_or(|host| host.status == HostStatus::Lost);
        let slots = &self.modules[&head.module].live.slots.by_index;
        let is_gone = match head.spot() {
            Spot::Host(name) => self.host_named(cluster, name).is_none_or(is_lost),
            Spot::Slot(index) => slots
                .get(index)
                .is_none_or(|slot| self.slots[slot].lost_member.is_some_and(is_lost) || is_lost(self.slots[slot].host)),
            _ => true,
        };
        if is_gone || vtask.binder.is_some() { Spot::Any } else { head.spot().clone() }
    }

    fn abort_vtask(&mut self, id: VtaskId, cause: Cause, why: String) -> Stored<()> {
        self.abort_members(id, cause, &why)?;
        self.end_vtask(id, VtaskStatus::Failed)?;
        let vtask = self.vtask_mut(id)?;
        let (app, text) = (vtask.app, format!("vtask {id} has failed: {why}"));
        vtask.reason = Some(why);
        self.log(Some(app), "vtask", "error", text)
    }

    fn abort_members(&mut self, id: VtaskId, cause: Cause, why: &str) -> Stored<()> {
        let state = if cause == Cause::Cancelled { TaskState::Cancelled } else { TaskState::Failed };
        for member in self.store.vtask_members(id)? {
            let mut task = self.task(member)?;
            if task.state.is_open() {
                self.fence(&mut task, why)?;
                self.conclude(task, state, Outcome::of(cause))?;
            }
        }
        Ok(())
    }

    pub(crate) fn fail_vtask(&mut self, id: VtaskId) -> Handled<()> {
        if self.find_vtask(id)?.status == VtaskStatus::Succeeded {
            return Err(RefusalKind::Invalid.because(format!("vtask {id} has succeeded already")).into());
        }
        Ok(self.abort_vtask(id, Cause::Cancelled, "`vtask fail` ended it".into())?)
    }

    /// Goes on from the members that did not succeed. With none, or with its data gone, it starts from the head.
    pub(crate) fn retry_vtask(&mut self, id: VtaskId) -> Handled<()> {
        let vtask = self.find_vtask(id)?;
        if !matches!(vtask.status, VtaskStatus::Failed | VtaskStatus::Cancelled) {
            return Err(RefusalKind::Invalid
                .because(format!("vtask {id} has not failed: it is {}", vtask.status))
                .into());
        }
        self.check_not_cancelled(vtask.app)?;
        self.vtask_mut(id)?.restarts_by_hand = vtask.restarts + 1;
        if vtask.head.is_some() && (vtask.data_lost || vtask.unsuccessful == 0) {
            return Ok(self.restart_vtask(id, "`vtask retry` asked for it")?);
        }
        for member in self.store.vtask_members(id)? {
            let task = self.task(member)?;
            if task.state.is_unsuccessful() {
                self.retry_task(task)?;
            }
        }
        Ok(())
    }

    /// An overwritten head starts a new vtask, so its old one must not keep a permit.
    pub(crate) fn disown_head(&mut self, head: &Task) -> Stored<()> {
        let Some(id) = head.vtask.filter(|_| self.role(head.module) == Some(VtaskRole::Head)) else { return Ok(()) };
        if matches!(self.vtask_mut(id)?.status, VtaskStatus::Running | VtaskStatus::Waiting) {
            self.end_vtask(id, VtaskStatus::Cancelled)?;
            self.vtask_mut(id)?.reason = Some(format!("its head, task {}, was overwritten", head.id));
        }
        self.vtask_mut(id)?.head = None;
        Ok(())
    }

    /// Ends the vtasks of a cancelled app that have no task whose end would do it.
    pub(crate) fn cancel_vtasks(&mut self, app: AppId) -> Stored<()> {
        for vtask in self.store.vtasks_in_status(app, VtaskStatus::Running, usize::MAX)? {
            self.vtask_mut(vtask.id)?;
            self.settle_vtasks()?;
        }
        Ok(())
    }
}

/// Keeps a cleared task's identity and the fact that it has recorded calls.
fn reset(task: &mut Task) {
    let old = std::mem::take(&mut task.extra);
    task.extra = TaskExtra {
        target: old.target,
        rebound: old.rebound,
        emitter: old.emitter,
        given_headers: old.given_headers,
        occurrence: old.occurrence,
        streams: old.streams,
        overwrites: old.overwrites,
        earlier_vtasks: old.earlier_vtasks,
        has_calls: old.has_calls,
        pod: old.pod,
        ..TaskExtra::default()
    };
    (task.outcome, task.due) = (None, None);
}
