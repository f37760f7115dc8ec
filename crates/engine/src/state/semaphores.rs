//! Writing semaphores. Some of them are gates, so a write may wake a module.

use super::{Owner, State, StateChange, Stored, Target};

impl State {
    /// Gives the values before and after.
    pub fn add_if_exists(&mut self, owner: Owner, name: &str, delta: i64) -> Stored<Option<(i64, i64)>> {
        let Some(old) = self.store.semaphore(owner, name)? else { return Ok(None) };
        let new = old.saturating_add(delta);
        self.set_semaphore(owner, name, Some(new)).map(|()| Some((old, new)))
    }

    /// Its serial number tells it from an earlier semaphore of the same name, for which tasks have recorded calls.
    pub fn create_semaphore(&mut self, owner: Owner, name: &str, value: i64) -> Stored<()> {
        let serial = self.next_id(|ids| &mut ids.semaphore);
        self.store.create_semaphore(owner, name, value, serial)?;
        self.on_semaphore_change(owner, name, Some(value))
    }

    pub fn set_semaphore(&mut self, owner: Owner, name: &str, value: Option<i64>) -> Stored<()> {
        self.store.put_semaphore(owner, name, value)?;
        self.on_semaphore_change(owner, name, value)
    }

    /// Some semaphores are gates.
    fn on_semaphore_change(&mut self, owner: Owner, name: &str, value: Option<i64>) -> Stored<()> {
        let Some(app) = self.catalog.apps.get(&owner.app).filter(|_| owner == Owner::app(owner.app)) else {
            return Ok(());
        };
        let mut parts = name.splitn(3, ':');
        let (kind, module, place) = (parts.next().unwrap_or_default(), parts.next(), parts.next().unwrap_or_default());
        let Some(module) = module.and_then(|module| app.live.modules.get(module)).copied() else { return Ok(()) };
        let target = match kind {
            "node_progress" => {
                self.on_progress_change(module, place, value);
                return Ok(());
            }
            "host_vtask_size" => Target::Host(place.into()),
            "slot_vtask_size" => place.parse().map(Target::Slot).unwrap_or_default(),
            "vtask_size" => Target::Any,
            _ => return Ok(()),
        };
        self.catalog.apps.live(&owner.app).version += 1;
        self.note(StateChange::Permits(module, target));
        Ok(())
    }
}
