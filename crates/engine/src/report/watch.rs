//! Progress for `app wait`. A watcher is answered when its app has changed, so no client polls.

use crate::state::timers::Timer;
use crate::{Engine, Fault, Handled, MILLISECOND, Micros, PeerId, Stored};
use scalebox_model::*;
use scalebox_protocol::{ModuleProgress, Progress, Reply, RequestId};

const PAUSE: Micros = 100 * MILLISECOND;

#[derive(Default)]
pub(crate) struct Watchers {
    waiting: Vec<Watcher>,
    /// Grows with changes that may matter to any app, such as a lost host.
    pub epoch: u64,
}

struct Watcher {
    peer: PeerId,
    id: RequestId,
    app: AppId,
    seen: u64,
    not_before: Micros,
}

impl Watchers {
    pub fn forget(&mut self, peer: PeerId) {
        self.waiting.retain(|watcher| watcher.peer != peer);
    }
}

impl Engine {
    /// Even a first look is answered after the next scheduling pass, so that it shows no stall that is none.
    pub(crate) fn watch(
        &mut self,
        peer: PeerId,
        id: RequestId,
        app: AppId,
        seen: Option<u64>,
    ) -> Handled<Option<Reply>> {
        self.find_app(app)?;
        let (seen, not_before) = seen.map_or((u64::MAX, self.now), |seen| (seen, self.now + PAUSE));
        self.watchers.waiting.push(Watcher { peer, id, app, seen, not_before });
        Ok(None)
    }

    pub(crate) fn answer_watchers(&mut self) -> Stored<()> {
        for watcher in std::mem::take(&mut self.watchers.waiting) {
            if self.apps.contains_key(&watcher.app) && !self.is_settled(watcher.app) {
                let has_changed = self.version(watcher.app) != watcher.seen;
                if !has_changed || self.now < watcher.not_before {
                    if has_changed {
                        self.timers.set_no_later_than(Timer::Watchers, watcher.not_before);
                    }
                    self.watchers.waiting.push(watcher);
                    continue;
                }
            }
            match self.progress(watcher.app) {
                Ok(progress) => self.answer(watcher.peer, watcher.id, Ok(Reply::Progress(progress))),
                Err(Fault::Refused(refusal)) => self.answer(watcher.peer, watcher.id, Err(refusal)),
                Err(Fault::Store(error)) => return Err(error),
            }
        }
        Ok(())
    }

    fn version(&self, app: AppId) -> u64 {
        self.apps[&app].live.version + self.watchers.epoch
    }

    /// An ended app's slots must have run their teardown, and any app's deletions must be done, on hosts that are up.
    fn is_settled(&self, id: AppId) -> bool {
        let app = &self.apps[&id];
        if app.live.leased_tasks > 0 || !app.chores.is_empty() || self.has_outgoing(id) {
            return false;
        }
        let is_up = |host: &HostId| self.hosts.contains_key(host) && self.host_status(*host) == HostStatus::Up;
        if app.live.pending_cleanups.iter().any(|(host, count)| *count > 0 && is_up(host)) {
            return false;
        }
        let mut modules = app.modules.iter().map(|module| &self.modules[module]);
        if app.status.has_ended() {
            return modules.flat_map(|module| &module.live.slots.running).all(|slot| !is_up(&self.slots[slot].host));
        }
        let gave_up = app.status == AppStatus::Running && modules.any(|module| module.paused);
        gave_up || app.live.open_tasks == 0 && app.open_inputs.is_empty()
    }

    pub(super) fn progress(&self, id: AppId) -> Handled<Progress> {
        let app = self.find_app(id)?;
        let settled = self.is_settled(id);
        let waiting = if !settled && self.nothing_runs(id) { self.waiting_in(id)? } else { Vec::new() };
        let module = |id: &ModuleId| {
            let module = &self.modules[id];
            ModuleProgress {
                name: module.live.spec.name.clone(),
                visible: !module.live.spec.hidden,
                slots_on: self.slots_on(&module.live.slots.running),
                tasks: module.shown_counts(),
            }
        };
        Ok(Progress {
            version: self.version(id),
            status: app.status,
            result: app.result.clone(),
            modules: app.modules.iter().map(module).collect(),
            settled,
            stall: if self.is_stalled(id, &waiting) { waiting } else { Vec::new() },
            problems: self.problems(id)?,
        })
    }
}
