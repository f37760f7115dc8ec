//! What a claim gives the slot's processes: amounts, device ids and a place for checkpoints.

use super::shapes::pinned_cores;
use crate::Engine;
use scalebox_model::*;
use std::collections::BTreeSet;

impl Engine {
    /// What the slot's agent is told of its claim.
    pub(crate) fn grant(&self, id: SlotId) -> Grant {
        let slot = &self.slots[&id];
        let Some(claim) = &slot.claim else { return Grant::default() };
        let (needs, ids) = (&self.modules[&slot.module].live.spec.needs, &self.hosts[&slot.host].devices);
        let device = |position: &u32| ids.get(*position as usize).cloned().unwrap_or_else(|| position.to_string());
        Grant {
            resources: claim.resources.clone(),
            devices: claim.devices.iter().map(device).collect(),
            limits_cpu: needs.resources.contains_key(CPU),
            pinned_cores: pinned_cores(needs, &claim.resources) as u32,
            best_effort: needs.best_effort,
        }
    }

    /// Under a data root, which other servers with apps of the same id may share.
    pub(crate) fn checkpoints_of(&self, app: AppId) -> String {
        format!(".checkpoints-{app}-{}", self.apps[&app].created.0)
    }

    pub(crate) fn checkpoint_paths(&self, app: AppId) -> Vec<Vec<u8>> {
        let modules = self.apps[&app].modules.iter().map(|module| &self.modules[module].live);
        let claiming = modules.filter(|module| !module.demand.resources.is_empty());
        let path = |root: String| format!("{root}/{}", self.checkpoints_of(app)).into_bytes();
        let paths: BTreeSet<_> = claiming.map(|module| path(self.data_root(&module.spec.cluster))).collect();
        paths.into_iter().collect()
    }
}
