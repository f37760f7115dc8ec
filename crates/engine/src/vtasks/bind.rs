//! `vtask bind`: a permit taken ahead of the head. The binding task is a member, so the permit returns if it fails or
//! ends without a head.

use crate::schedule::Seat;
use crate::tasks::{Source, VTASK_ID, VTASK_PERMIT};
use crate::{Engine, Handled, Stored, Task, TaskState};
use scalebox_model::*;
use scalebox_protocol::RefusalKind;
use std::collections::BTreeSet;

impl Engine {
    /// For a `wait-queue` module, the head whose permits it waits for.
    pub(crate) fn head_behind_wait_queue(&self, id: ModuleId) -> Option<ModuleId> {
        let module = &self.modules[&id];
        module
            .live
            .spec
            .launch
            .is_builtin(Builtin::WaitQueue)
            .then(|| self.module_with_role(module.app, VtaskRole::Head))?
    }

    /// Whatever may let a head start, a permit or a seat that works again, may let its wait queue start too.
    pub(crate) fn wake_wait_queues(&mut self, head: ModuleId) {
        if self.role(head) == Some(VtaskRole::Head) {
            for queue in self.apps[&self.modules[&head].app].modules.clone() {
                if queue != head && self.head_behind_wait_queue(queue) == Some(head) {
                    self.wake_module(queue);
                }
            }
        }
    }

    /// The working seat of the head that has most free permits.
    pub(crate) fn freest_seat(&self, head: ModuleId) -> Stored<Option<Seat>> {
        let mut freest = (0, None);
        for seat in self.seats(head).filter(|seat| self.is_usable(*seat)) {
            let free = self.permit_name(seat).map_or(Ok(i64::MAX), |name| self.permits(head, &name))?;
            if free > freest.0 {
                freest = (free, Some(seat));
            }
        }
        Ok(freest.1)
    }

    pub(crate) fn bind_vtask(&mut self, task: Option<Task>) -> Handled<String> {
        let invalid = |message: &str| RefusalKind::Invalid.because(message);
        let task = task.ok_or_else(|| invalid("`vtask bind` works only inside a task"))?;
        let head = self
            .module_with_role(task.app, VtaskRole::Head)
            .ok_or_else(|| invalid("the app has no module with vtask_role head"))?;
        let own = task.vtask.map(|id| self.find_vtask(id)).transpose()?;
        let id = match own {
            // An earlier attempt has bound it.
            Some(vtask) if vtask.binder == Some(task.id) && vtask.status != VtaskStatus::Cancelled => vtask.id,
            Some(vtask) if vtask.status != VtaskStatus::Cancelled => {
                return Err(invalid(&format!("this task is in vtask {} already", vtask.id)).into());
            }
            _ => match self.freest_seat(head)? {
                Some(seat) => self.bind_at(seat, task)?,
                // The permit that let it start has gone since, so its head will wait for one.
                None if self.head_behind_wait_queue(task.module).is_some() => return Ok(String::new()),
                None => return Err(invalid("no host or group has a free permit").into()),
            },
        };
        let vtask = self.find_vtask(id)?;
        Ok(match self.spot_of_permit(&vtask) {
            crate::Spot::Slot(index) => index.to_string(),
            _ => vtask.host.unwrap_or_default(),
        })
    }

    fn bind_at(&mut self, seat: Seat, task: Task) -> Stored<VtaskId> {
        let id = self.new_vtask(seat.module, &task.body);
        self.grant_permit(id, seat)?;
        let host = (self.modules[&seat.module].live.spec.routing.mode != DistMode::Default)
            .then(|| self.hosts[&seat.host].name.clone());
        let vtask = self.vtask_mut(id)?;
        vtask.binder = Some(task.id);
        vtask.hosts.extend(host.map(|name| (seat.host, name)));
        let permit = vtask.permit.clone();
        self.move_task(task, TaskState::Running, |task| {
            (task.vtask, task.extra.has_bound) = (Some(id), true);
            task.headers.insert(VTASK_ID.into(), id.to_string());
            task.headers.extend(permit.map(|name| (VTASK_PERMIT.into(), name)));
        })?;
        Ok(id)
    }

    /// Gives a planned head the vtask that was bound for it, if there is one, and sends it where the permit is.
    pub(crate) fn claim_bound_vtask(
        &self,
        claimed: &mut BTreeSet<VtaskId>,
        source: &Source,
        named: Option<VtaskId>,
        head: &mut Task,
    ) -> Stored<()> {
        let Some(id) = named.or(source.task.as_ref().and_then(|task| task.vtask)) else { return Ok(()) };
        let vtask = self.peek_vtask(id)?.filter(|vtask| vtask.head.is_none() && vtask.status == VtaskStatus::Running);
        if let Some(vtask) = vtask.filter(|vtask| vtask.head_module == head.module && claimed.insert(id)) {
            head.vtask = Some(id);
            head.extra.rebound = Some(self.spot_of_permit(&vtask));
        }
        Ok(())
    }

    /// Gives back a permit whose head has not been emitted. After that the engine returns it when the vtask ends,
    /// so a script that also unbinds at the end changes nothing.
    pub(crate) fn unbind_vtask(&mut self, id: VtaskId) -> Handled<()> {
        let vtask = self.find_vtask(id)?;
        if vtask.head.is_none() && vtask.status == VtaskStatus::Running {
            self.dissolve(id)?;
        }
        Ok(())
    }

    /// Ends a vtask that has no head. Its members go on as ordinary tasks.
    pub(super) fn dissolve(&mut self, id: VtaskId) -> Stored<()> {
        self.end_vtask(id, VtaskStatus::Cancelled)?;
        self.drop_directories(id)?;
        self.store.vtask_members(id)?.into_iter().try_for_each(|member| self.discharge(member))
    }

    /// Makes a member an ordinary task.
    pub(super) fn discharge(&mut self, member: TaskId) -> Stored<()> {
        let mut task = self.task(member)?;
        if task.state == TaskState::Succeeded {
            self.close_member(&mut task)?;
        }
        let state = if task.state == TaskState::AwaitsPermit { TaskState::Ready } else { task.state };
        self.move_task(task, state, |task| {
            (task.vtask, task.lane.admitted) = (None, false);
            task.headers.retain(|name, _| name != VTASK_ID && name != VTASK_PERMIT);
        })
    }
}
