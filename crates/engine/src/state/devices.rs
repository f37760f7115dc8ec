//! Which of the GPUs of the submitter's machine an app may use.

use super::{Demand, HEAD, State};
use scalebox_model::*;
use std::collections::BTreeSet;

impl State {
    pub fn is_submitters_machine(&self, app: AppId, host: HostId) -> bool {
        host == HEAD && self.app(app).live.spec.submitter.is_at(&self.host(HEAD).locality)
    }

    /// The positions of the devices of `h0` that are in the submitter's visible list. None if that leaves none out.
    pub(super) fn narrowed_devices(&self, app: AppId) -> Option<BTreeSet<u32>> {
        let (submitter, head) = (&self.app(app).live.spec.submitter, self.host(HEAD));
        let variable = |name: &str| Some(submitter.variable(name)?.to_string_lossy().into_owned());
        let is_visible = |position: &u32| {
            let id = head.devices.get(*position as usize).cloned().unwrap_or_else(|| position.to_string());
            head.device_names.get(*position as usize).cloned().unwrap_or_default().is_visible(&id, variable)
        };
        let offered = head.live.capacity.get(GPU).map_or(0, |gpus| gpus.rounded_up() as usize);
        let count = offered.max(head.devices.len()).min(scalebox_placement::MAX_DEVICES);
        let visible: BTreeSet<_> = (0..count as u32).filter(is_visible).collect();
        (self.is_submitters_machine(app, HEAD) && visible.len() < count).then_some(visible)
    }

    /// `h0` first offers the devices that the command which started it could see. It offers the rest too once the
    /// submitter of an app can see one of them.
    pub(super) fn offer_spare_devices(&mut self, app: AppId) {
        let head = &self.fleet.hosts[&HEAD];
        let first_spare = head.resources.get(GPU).map_or(0, |gpus| gpus.rounded_up() as u32);
        if !head.live.offers_all_devices
            && head.devices.len() > first_spare as usize
            && !self.catalog.apps[&app].status.has_ended()
            && self.is_submitters_machine(app, HEAD)
            && self.narrowed_devices(app).is_none_or(|visible| visible.last() >= Some(&first_spare))
        {
            self.fleet.hosts.live(&HEAD).offers_all_devices = true;
            self.book_host(HEAD);
        }
    }

    /// Call it when the host's devices may have changed.
    pub fn reshape_for_devices(&mut self, host: HostId) {
        if host == HEAD {
            let may_use = |demand: &Demand| demand.resources.contains_key(GPU) || demand.sizes.is_some();
            let using = self.catalog.modules.iter().filter(|(_, module)| may_use(&module.live.demand));
            for module in using.map(|(id, _)| *id).collect::<Vec<_>>() {
                self.shape_module(module);
            }
        }
    }
}
