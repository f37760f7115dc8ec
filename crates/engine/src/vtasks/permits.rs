//! `vtask_size`: semaphores whose permits the engine takes and gives back.

use crate::schedule::Seat;
use crate::{Engine, Lane, Owner, Spot, Stored, Task, TaskState};
use scalebox_model::*;

impl Engine {
    pub(crate) fn permit_name(&self, seat: Seat) -> Option<String> {
        let spec = &self.modules[&seat.module].live.spec;
        spec.admission.vtask_size.filter(|_| matches!(spec.admission.vtask_role, None | Some(VtaskRole::Head)))?;
        Some(match spec.routing.mode {
            DistMode::Default => format!("vtask_size:{}", spec.name),
            DistMode::HostBound => format!("host_vtask_size:{}:{}", spec.name, self.hosts[&seat.host].name),
            DistMode::SlotBound => format!("slot_vtask_size:{}:{}", spec.name, self.slots[&seat.slot?].index),
        })
    }

    /// A semaphore that someone has deleted starts again at the module's size.
    pub(crate) fn permits(&self, module: ModuleId, name: &str) -> Stored<i64> {
        let module = &self.modules[&module];
        let stored = self.store.semaphore(Owner::app(module.app), name)?;
        Ok(stored.or(module.live.spec.admission.vtask_size).unwrap_or(i64::MAX))
    }

    pub(crate) fn create_permits(&mut self, seat: Seat) -> Stored<()> {
        let Some(name) = self.permit_name(seat) else { return Ok(()) };
        let module = &self.modules[&seat.module];
        let (owner, admission) = (Owner::app(module.app), module.live.spec.admission.clone());
        for name in admission.vtask_size_sema_copy.then(|| format!(":{name}")).into_iter().chain([name]) {
            if self.store.semaphore(owner, &name)?.is_none() {
                self.set_semaphore(owner, &name, admission.vtask_size)?;
            }
        }
        Ok(())
    }

    pub(crate) fn take_permit(&mut self, module: ModuleId, name: &str) -> Stored<()> {
        let left = self.permits(module, name)? - 1;
        self.set_semaphore(Owner::app(self.modules[&module].app), name, Some(left))
    }

    pub(super) fn grant_permit(&mut self, id: VtaskId, seat: Seat) -> Stored<()> {
        let (permit, host) = (self.permit_name(seat), self.hosts[&seat.host].name.clone());
        if let Some(name) = &permit {
            self.take_permit(seat.module, name)?;
        }
        let vtask = self.vtask_mut(id)?;
        (vtask.status, vtask.permit, vtask.reason) = (VtaskStatus::Running, permit, None);
        (vtask.host, vtask.slot, vtask.data_lost) = (Some(host), seat.slot, false);
        Ok(())
    }

    /// Leaves the vtask waiting, until the caller says otherwise.
    pub(super) fn return_permit(&mut self, id: VtaskId) -> Stored<()> {
        let vtask = self.vtask_mut(id)?;
        let held = std::mem::replace(&mut vtask.status, VtaskStatus::Waiting) == VtaskStatus::Running;
        let (app, permit) = (vtask.app, vtask.permit.clone());
        match permit.filter(|_| held) {
            Some(name) => self.add_if_exists(Owner::app(app), &name, 1).map(drop),
            None => Ok(()),
        }
    }

    /// For a head that will run again. If nothing ties its vtask to a place, the permit goes back, so that it may go
    /// anywhere. Otherwise it keeps the permit, and this gives the place.
    pub(crate) fn loosen_head(&mut self, task: &Task) -> Stored<Option<Spot>> {
        let Some(id) = task.vtask.filter(|_| self.role(task.module) == Some(VtaskRole::Head)) else { return Ok(None) };
        let vtask = self.vtask_mut(id)?.clone();
        if task.spot().is_bound() {
            return Ok(None);
        }
        if vtask.members > 1 {
            return Ok(Some(self.spot_of_head(&vtask, task)));
        }
        self.return_permit(id)?;
        self.vtask_mut(id)?.hosts.clear();
        self.drop_directories(id).map(|()| None)
    }

    /// For a head that is retried after another member has taken the permit again.
    pub(crate) fn spot_of_running_head(&self, task: &Task) -> Stored<Option<Spot>> {
        let vtask = task.vtask.map(|id| self.peek_vtask(id)).transpose()?.flatten();
        let is_its_head = |vtask: &crate::Vtask| vtask.head == Some(task.id) && vtask.status == VtaskStatus::Running;
        Ok(vtask.filter(is_its_head).map(|vtask| self.spot_of_head(&vtask, task)))
    }

    /// A head goes back to its permit. One that is good anywhere leaves it its own target, or else its files.
    fn spot_of_head(&self, vtask: &crate::Vtask, head: &Task) -> Spot {
        match self.spot_of_permit(vtask) {
            Spot::Any if head.spot().is_bound() => head.spot().clone(),
            Spot::Any => {
                let host = vtask.data_hosts.iter().find(|name| self.may_have_slot_on(head.module, name));
                host.cloned().map_or(Spot::Any, Spot::Host)
            }
            spot => spot,
        }
    }

    pub(super) fn spot_of_permit(&self, vtask: &crate::Vtask) -> Spot {
        let slot = vtask.slot.and_then(|slot| self.slots.get(&slot));
        match self.modules[&vtask.head_module].live.spec.routing.mode {
            DistMode::Default => None,
            DistMode::HostBound => vtask.host.clone().map(Spot::Host),
            DistMode::SlotBound => slot.map(|slot| Spot::Slot(slot.index)),
        }
        .unwrap_or_default()
    }

    /// A member of a failed vtask has been retried.
    pub(super) fn await_permit(&mut self, id: VtaskId) -> Stored<()> {
        let vtask = self.vtask_mut(id)?.clone();
        if vtask.data_lost && vtask.head.is_some() && self.may_restart_unasked(&vtask)? {
            return self.restart_vtask(id, "its local data was gone when it was retried");
        }
        let vtask = self.vtask_mut(id)?;
        if vtask.status == VtaskStatus::Running {
            return self.release_members(id);
        }
        vtask.status = VtaskStatus::Waiting;
        let (module, permit) = (vtask.head_module, vtask.permit.clone());
        if self.modules.live(&module).resuming.entry(permit).or_default().insert(id) {
            self.wake_module(module);
        }
        Ok(())
    }

    pub(crate) fn rebuild_resuming(&mut self, module: ModuleId) -> Stored<()> {
        if self.role(module) == Some(VtaskRole::Head) {
            let waiting = self.store.vtasks_in_status(self.modules[&module].app, VtaskStatus::Waiting, usize::MAX)?;
            for vtask in waiting.into_iter().filter(|vtask| vtask.head_module == module && vtask.awaiting_permit > 0) {
                self.modules.live(&module).resuming.entry(vtask.permit).or_default().insert(vtask.id);
            }
        }
        Ok(())
    }

    /// Retried vtasks take free permits before new ones do, since their data is on disk already.
    pub(crate) fn resume_vtasks(&mut self, module: ModuleId) -> Stored<()> {
        for (permit, mut waiting) in std::mem::take(&mut self.modules.live(&module).resuming) {
            while let Some(id) = waiting.first().copied() {
                if permit.as_ref().map(|name| self.permits(module, name)).transpose()?.is_some_and(|free| free <= 0) {
                    self.modules.live(&module).resuming.insert(permit, waiting);
                    break;
                }
                waiting.remove(&id);
                let vtask = self.vtask_mut(id)?;
                if vtask.status == VtaskStatus::Waiting && vtask.awaiting_permit > 0 && vtask.permit == permit {
                    (vtask.status, vtask.excused, vtask.reason) = (VtaskStatus::Running, vtask.unsuccessful, None);
                    permit.iter().try_for_each(|name| self.take_permit(module, name))?;
                    self.release_members(id)?;
                }
            }
        }
        Ok(())
    }

    fn release_members(&mut self, id: VtaskId) -> Stored<()> {
        for member in self.store.vtask_members(id)? {
            let task = self.task(member)?;
            if task.state == TaskState::AwaitsPermit {
                let vtask = self.vtask_mut(id)?.clone();
                let spot =
                    if vtask.head == Some(member) { self.spot_of_head(&vtask, &task) } else { task.lane.spot.clone() };
                self.move_task(task, TaskState::Ready, |task| task.lane = Lane { spot, admitted: true })?;
            }
        }
        Ok(())
    }

    /// Applies a change of `vtask_size` to the semaphores, whatever permits are out and whichever seats are left.
    pub(crate) fn resize_permits(&mut self, module: ModuleId, by: i64) -> Stored<()> {
        let (owner, spec) = (Owner::app(self.modules[&module].app), self.modules[&module].live.spec.clone());
        for kind in ["", "host_", "slot_", ":", ":host_", ":slot_"] {
            let prefix = format!("{kind}vtask_size:{}", spec.name);
            for (name, value) in self.store.semaphores(owner, &prefix)? {
                if name == prefix || name[prefix.len()..].starts_with(':') {
                    self.set_semaphore(owner, &name, Some(value.saturating_add(by)))?;
                }
            }
        }
        Ok(())
    }
}
