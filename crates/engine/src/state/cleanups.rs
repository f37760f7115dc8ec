//! Deletions that an agent has yet to confirm.

use super::{State, Table};
use scalebox_model::*;
use scalebox_protocol::Cleanup;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct PendingCleanup {
    pub host: HostId,
    pub app: AppId,
    pub what: StoredCleanup,
}

/// `Cleanup`, with paths as raw bytes, which JSON text would not keep.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum StoredCleanup {
    #[serde(alias = "Inputs")]
    Paths(Vec<Vec<u8>>),
    Other(Cleanup),
}

impl State {
    pub fn cleanups(&self) -> &Table<CleanupId, PendingCleanup> {
        &self.fleet.cleanups
    }

    pub fn add_cleanup(&mut self, cleanup: PendingCleanup) -> CleanupId {
        let id = self.next_id(|ids| &mut ids.cleanup);
        self.fleet.cleanups.insert(id, cleanup);
        self.count_cleanup(id, 1);
        id
    }

    pub fn cleanups_of(&self, host: HostId) -> Vec<CleanupId> {
        self.fleet.cleanups.iter().filter(|(_, cleanup)| cleanup.host == host).map(|(id, _)| *id).collect()
    }

    pub fn on_cleaned(&mut self, host: HostId, id: CleanupId) {
        if self.fleet.cleanups.get(&id).is_some_and(|cleanup| cleanup.host == host) {
            self.count_cleanup(id, -1);
            self.fleet.cleanups.remove(&id);
        }
    }

    pub(super) fn count_cleanup(&mut self, id: CleanupId, delta: i64) {
        let PendingCleanup { host, app, .. } = *self.fleet.cleanups[&id];
        if self.catalog.apps.contains_key(&app) {
            let app = self.catalog.apps.live(&app);
            app.version += 1;
            let count = app.pending_cleanups.entry(host).or_default();
            *count = count.saturating_add_signed(delta);
        }
    }
}
