//! Deletions that an agent must do after a commit. Each is stored, and sent until the agent confirms it.

use crate::state::entities::{PendingCleanup, StoredCleanup};
use crate::{Engine, Stored};
use scalebox_model::*;
use scalebox_protocol::{Cleanup, Removal, ToAgent};

impl Engine {
    /// `removed-files.txt` of an attempt that has succeeded. A vtask keeps what a restart would need.
    pub(super) fn take_removals(&mut self, attempt: AttemptId, host: HostId, removals: Vec<Removal>) -> Stored<()> {
        let Some(mut task) = self.flight.task(attempt).filter(|_| !removals.is_empty()).cloned() else { return Ok(()) };
        let (scratch, inputs): (Vec<_>, _) = removals.into_iter().partition(|removal| removal.in_scratch);
        let paths = |removals: Vec<Removal>| removals.into_iter().map(|removal| removal.path.0).collect::<Vec<_>>();
        if !scratch.is_empty() {
            self.clean(host, task.app, StoredCleanup::Paths(paths(scratch)));
        }
        match task.vtask {
            _ if inputs.is_empty() => {}
            None => self.clean(host, task.app, StoredCleanup::Paths(paths(inputs))),
            Some(vtask) => {
                self.vtask_mut(vtask)?.has_leftovers = true;
                task.extra.held_removals = Some((host, paths(inputs)));
                self.save_task(task)?;
            }
        }
        Ok(())
    }

    pub(crate) fn clean(&mut self, host: HostId, app: AppId, what: StoredCleanup) {
        if self.hosts.contains_key(&host) {
            let id = self.next_id(|ids| &mut ids.cleanup);
            self.cleanups.insert(id, PendingCleanup { host, app, what });
            self.count_cleanup(id, 1);
            self.send_cleanup(id);
        }
    }

    pub(crate) fn cleanups_of(&self, host: HostId) -> Vec<CleanupId> {
        self.cleanups.iter().filter(|(_, cleanup)| cleanup.host == host).map(|(id, _)| *id).collect()
    }

    pub(crate) fn send_cleanup(&mut self, id: CleanupId) {
        let cleanup = &self.cleanups[&id];
        let what = match cleanup.what.clone() {
            StoredCleanup::Paths(paths) => Cleanup::Paths(paths.into_iter().map(Text).collect()),
            StoredCleanup::Other(what) => what,
        };
        self.tell(cleanup.host, ToAgent::Clean(id, what));
    }

    pub(crate) fn on_cleaned(&mut self, host: HostId, id: CleanupId) {
        if self.cleanups.get(&id).is_some_and(|cleanup| cleanup.host == host) {
            self.count_cleanup(id, -1);
            self.cleanups.remove(&id);
        }
    }

    pub(crate) fn count_cleanup(&mut self, id: CleanupId, delta: i64) {
        let PendingCleanup { host, app, .. } = *self.cleanups[&id];
        if self.apps.contains_key(&app) {
            let app = self.apps.live(&app);
            app.version += 1;
            let count = app.pending_cleanups.entry(host).or_default();
            *count = count.saturating_add_signed(delta);
        }
    }
}
