//! vtasks live in the store. An input edits copies, which are settled and written when it ends.

use super::{Candidate, Counted, Handled, Owner, State, StoreError, Stored, Task, TaskState, Vtask};
use scalebox_model::*;
use scalebox_protocol::RefusalKind;

impl State {
    /// The first of the vtasks that the current input has touched.
    pub fn first_touched_vtask(&self) -> Option<VtaskId> {
        self.touched_vtasks.keys().next().copied()
    }

    pub fn save_vtask(&mut self, id: VtaskId) -> Stored<()> {
        let Some((vtask, before)) = self.touched_vtasks.remove(&id) else { return Ok(()) };
        let after = Counted::of(&vtask);
        if after != before {
            self.count_vtask(&vtask, before, -1);
            self.count_vtask(&vtask, after, 1);
        }
        self.store.put_vtask(&vtask)
    }

    pub fn peek_vtask(&self, id: VtaskId) -> Stored<Option<Vtask>> {
        self.touched_vtasks.get(&id).map_or_else(|| self.store.vtask(id), |(vtask, _)| Ok(Some(vtask.clone())))
    }

    /// A vtask that a user has named.
    pub fn find_vtask(&self, id: VtaskId) -> Handled<Vtask> {
        let vtask = self.peek_vtask(id)?.filter(|vtask| self.catalog.apps.contains_key(&vtask.app));
        Ok(vtask.ok_or_else(|| RefusalKind::NotFound.because(format!("there is no vtask {id}")))?)
    }

    pub fn vtask_mut(&mut self, id: VtaskId) -> Stored<&mut Vtask> {
        use std::collections::btree_map::Entry;
        let (vtask, _) = match self.touched_vtasks.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let missing = || StoreError(format!("vtask {id} is missing from the store"));
                let vtask = self.store.vtask(id)?.ok_or_else(missing)?;
                let counted = Counted::of(&vtask);
                entry.insert((vtask, counted))
            }
        };
        Ok(vtask)
    }

    pub fn new_vtask(&mut self, head_module: ModuleId, body: &Text) -> VtaskId {
        let id = self.next_id(|ids| &mut ids.vtask);
        let app = self.catalog.modules[&head_module].app;
        self.touched_vtasks.insert(id, (Vtask::new(id, app, head_module, body, self.wall), Counted::Nowhere));
        id
    }

    pub(super) fn count_member(&mut self, task: &Task, delta: i64) -> Stored<()> {
        let Some(id) = task.vtask.filter(|_| task.state.status().is_some()) else { return Ok(()) };
        let is_tail = self.role(task.module) == Some(VtaskRole::Tail);
        let vtask = self.vtask_mut(id)?;
        for (count, applies) in [
            (&mut vtask.members, true),
            (&mut vtask.open, task.state.is_open()),
            (&mut vtask.blocked, task.state == TaskState::Blocked),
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

    pub(super) fn note_member_start(&mut self, task: &Task, slot: SlotId) -> Stored<()> {
        let Some(id) = task.vtask else { return Ok(()) };
        let (module, host) = (&self.catalog.modules[&task.module].live, self.fleet.slots[&slot].host);
        let (is_router, never_rerun, name) =
            (module.is_router, module.spec.faults.never_rerun, self.fleet.hosts[&host].name.clone());
        let vtask = self.vtask_mut(id)?;
        // A restart does not repeat what came before the head.
        vtask.unrepeatable |= never_rerun && vtask.head.is_some();
        if !is_router {
            vtask.hosts.insert(host, name);
        }
        Ok(())
    }

    pub fn permit_name(&self, candidate: Candidate) -> Option<String> {
        let spec = &self.module(candidate.module).live.spec;
        spec.admission.vtask_size.filter(|_| matches!(spec.admission.vtask_role, None | Some(VtaskRole::Head)))?;
        Some(match spec.routing.mode {
            DistMode::Default => format!("vtask_size:{}", spec.name),
            DistMode::HostBound => format!("host_vtask_size:{}:{}", spec.name, self.host(candidate.host).name),
            DistMode::SlotBound => format!("slot_vtask_size:{}:{}", spec.name, self.slot(candidate.slot?).index),
        })
    }

    /// A semaphore that someone has deleted starts again at the module's size.
    pub fn permits(&self, module: ModuleId, name: &str) -> Stored<i64> {
        let module = self.module(module);
        let stored = self.store.semaphore(Owner::app(module.app), name)?;
        Ok(stored.or(module.live.spec.admission.vtask_size).unwrap_or(i64::MAX))
    }
}
