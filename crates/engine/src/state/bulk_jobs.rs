//! Each app's work on many tasks or vtasks, which is done in pieces.

use super::{PeerId, State, Stored, TaskState, keep};
use scalebox_model::*;
use scalebox_protocol::{RefusalKind, Reply, RequestId, TaskFilter};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Action {
    Retry,
    /// For `app cancel`.
    Cancel,
    /// For `task cancel`.
    Dismiss,
    Rerun,
}

impl Action {
    pub fn applies_to(self, state: TaskState) -> bool {
        match self {
            Self::Retry => state.is_unsuccessful() || state == TaskState::Initial,
            Self::Rerun => state.is_unsuccessful() || state == TaskState::Succeeded,
            Self::Cancel => state.is_open(),
            Self::Dismiss => state.is_open() || state == TaskState::Failed,
        }
    }
}

/// An action on every matching task that existed when it began.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BulkJob {
    pub action: Action,
    pub filter: TaskFilter,
    pub after: TaskId,
    pub last: TaskId,
    /// The request that is answered with `touched` when the job ends.
    #[serde(default)]
    pub request: Option<RequestId>,
    #[serde(default)]
    pub touched: u64,
}

/// A look at each of an app's unfinished vtasks, after a host's loss or the app's cancellation. No task of the app
/// starts meanwhile, since its vtask's data may be gone.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct VtaskScan {
    pub lost_hosts: BTreeSet<HostId>,
    /// Those of them that have ended as planned.
    pub ended_hosts: BTreeSet<HostId>,
    /// Hosts that are quarantined, each with the reason, and hosts that are drained with `--move`.
    pub sick_hosts: std::collections::BTreeMap<HostId, String>,
    pub drained_hosts: BTreeSet<HostId>,
    pub after: VtaskId,
}

impl BulkJob {
    pub fn new(action: Action, filter: TaskFilter) -> Self {
        Self { action, filter, after: TaskId(0), last: TaskId(0), request: None, touched: 0 }
    }

    pub fn takes(&self, state: TaskState) -> bool {
        match self.filter.status {
            Some(status) => self.action.applies_to(state) && state.status() == Some(status),
            // A failure is dismissed only when it is asked for by name.
            None => self.action.applies_to(state) && !(self.action == Action::Dismiss && state == TaskState::Failed),
        }
    }
}

impl State {
    pub fn has_bulk_jobs(&self) -> bool {
        let (catalog, meta) = (&self.catalog, self.meta());
        !catalog.apps_with_bulk_jobs.is_empty()
            || !catalog.apps_with_vtask_scans.is_empty()
            || !self.groups.apps_with_walks.is_empty()
            || !catalog.gone_with_lanes.is_empty()
            || meta.staged_list.is_some()
            || !meta.purges.is_empty()
            || meta.has_old_answers
    }

    /// While it has, its counts of tasks are not the whole truth, so it is neither done nor stalled.
    pub fn has_work_in_pieces(&self, id: AppId) -> bool {
        let app = self.app(id);
        !app.bulk_jobs.is_empty()
            || app.vtask_scan.is_some()
            || !app.walks.is_empty()
            || self.staged_list().is_some_and(|list| list.apps.contains(&id))
    }

    pub fn queue_bulk_job(&mut self, app: AppId, job: BulkJob) {
        self.catalog.owed_answers.extend(job.request.map(|request| (request, (app, None))));
        self.catalog.apps.edit(&app).bulk_jobs.push_back(job);
        self.catalog.apps_with_bulk_jobs.insert(app);
    }

    /// The first job of the first app that has one.
    pub fn next_bulk_job(&self) -> Option<(AppId, BulkJob)> {
        let app = *self.catalog.apps_with_bulk_jobs.first()?;
        Some((app, self.app(app).bulk_jobs.front()?.clone()))
    }

    /// Replaces the app's first job with what is left of it.
    pub fn update_bulk_job(&mut self, app: AppId, job: BulkJob) -> Stored<()> {
        self.touch_app(app);
        let bulk_jobs = &mut self.catalog.apps.edit(&app).bulk_jobs;
        if job.after < job.last {
            bulk_jobs[0] = job;
            return Ok(());
        }
        bulk_jobs.pop_front();
        keep(&mut self.catalog.apps_with_bulk_jobs, app, !bulk_jobs.is_empty());
        let Some(request) = job.request else { return Ok(()) };
        if let Some((_, Some(peer))) = self.catalog.owed_answers.remove(&request) {
            self.answer(peer, request, Ok(Reply::Count(job.touched)));
        }
        self.store_answer(request, &Reply::Count(job.touched))
    }

    /// Says whether a bulk job will answer the request. If so, the answer goes to this peer.
    pub fn await_bulk_job(&mut self, request: RequestId, peer: PeerId) -> bool {
        self.catalog.owed_answers.get_mut(&request).map(|(_, asker)| *asker = Some(peer)).is_some()
    }

    pub fn next_vtask_scan(&self) -> Option<(AppId, VtaskScan)> {
        let app = *self.catalog.apps_with_vtask_scans.first()?;
        Some((app, self.app(app).vtask_scan.clone()?))
    }

    pub fn set_vtask_scan(&mut self, app: AppId, scan: Option<VtaskScan>) {
        if scan.is_some() || self.app(app).vtask_scan.is_some() {
            keep(&mut self.catalog.apps_with_vtask_scans, app, scan.is_some());
            self.edit_app(app).vtask_scan = scan;
        }
    }

    pub(super) fn rebuild_bulk_jobs(&mut self, id: AppId) {
        let catalog = &mut self.catalog;
        let app = &catalog.apps[&id];
        keep(&mut catalog.apps_with_bulk_jobs, id, !app.bulk_jobs.is_empty());
        keep(&mut catalog.apps_with_vtask_scans, id, app.vtask_scan.is_some());
        keep(&mut self.groups.apps_with_walks, id, !app.walks.is_empty());
        catalog.owed_answers.extend(app.bulk_jobs.iter().filter_map(|job| Some((job.request?, (id, None)))));
    }

    pub(super) fn forget_bulk_jobs(&mut self, id: AppId) {
        self.catalog.apps_with_bulk_jobs.remove(&id);
        self.catalog.apps_with_vtask_scans.remove(&id);
        self.groups.apps_with_walks.remove(&id);
        let owed: Vec<_> = self.catalog.owed_answers.extract_if(.., |_, (app, _)| *app == id).collect();
        for (request, peer) in owed.into_iter().filter_map(|(request, (_, peer))| Some((request, peer?))) {
            self.answer(peer, request, Err(RefusalKind::NotFound.because(format!("app {id} has been deleted"))));
        }
    }
}
