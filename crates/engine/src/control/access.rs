//! What a task may ask: about its own app, globals and queues, and to add tasks to apps of the same project.

use crate::state::entities::{App, AppLive};
use crate::state::table::Entry;
use crate::{Engine, Handled};
use scalebox_model::*;
use scalebox_protocol::*;

fn denied(what: impl std::fmt::Display) -> Refusal {
    RefusalKind::Denied.because(format!("a task may not {what}"))
}

impl Engine {
    pub(crate) fn find_app(&self, id: AppId) -> Result<&Entry<App, AppLive>, Refusal> {
        self.apps.get(&id).ok_or_else(|| RefusalKind::NotFound.because(format!("there is no app {id}")))
    }

    pub(crate) fn find_module(&self, app: AppId, name: &str) -> Result<ModuleId, Refusal> {
        let modules = &self.find_app(app)?.live.modules;
        modules.get(name).copied().ok_or_else(|| {
            let names: Vec<_> = modules.keys().map(String::as_str).collect();
            RefusalKind::NotFound.because(format!("app {app} has no module `{name:.200}`; it has {}", names.join(", ")))
        })
    }

    pub(crate) fn check_same_project(&self, own: AppId, other: AppId) -> Result<(), Refusal> {
        let same = self.find_app(own)?.live.spec.project == self.find_app(other)?.live.spec.project;
        same.then_some(()).ok_or_else(|| denied(format!("reach app {other}, which is in another project")))
    }

    pub(super) fn check_access(&self, own: AppId, request: &Request) -> Handled<()> {
        let app = match request {
            Request::Change(change) | Request::ChangeEachAttempt(change) => match change {
                Change::AddTasks { app, .. } | Change::SetInput { app, .. } => {
                    return Ok(self.check_same_project(own, *app)?);
                }
                Change::CreateApp { .. } | Change::UpdateApp { .. } => {
                    return Err(denied("create or update apps").into());
                }
                Change::Remote(RemoteChange::AddServer { .. } | RemoteChange::Deliver(_))
                | Change::Host { .. }
                | Change::CreateCluster(_)
                | Change::Cluster { .. }
                | Change::SetQuota { .. }
                | Change::RevokeToken(_)
                | Change::RecoverSlots { app: None, .. } => {
                    return Err(denied("change hosts, clusters, quotas or tokens").into());
                }
                change => self.app_of_change(change)?,
            },
            Request::Query(Query::ModuleNames(app) | Query::Apps(Some(app))) => {
                return Ok(self.check_same_project(own, *app)?);
            }
            Request::Query(Query::Tokens) => return Err(denied("list tokens").into()),
            Request::Query(Query::Modules(app) | Query::Slots(app) | Query::Explain { app, task: None, .. }) => *app,
            Request::Query(Query::Explain { task: Some(task), .. }) => Some(self.find_task(*task)?.app),
            Request::Query(Query::Watch { app, .. }) => Some(*app),
            Request::Query(Query::Shared(query)) => self.app_of_scope(query.scope())?,
            // The rest is about the cluster, or is narrowed to the task's own app where it is answered.
            _ => None,
        };
        match app {
            Some(app) if app != own => Err(denied(format!("reach app {app}: its own is {own}")).into()),
            _ => Ok(()),
        }
    }

    pub(super) fn app_of_change(&self, change: &Change) -> Handled<Option<AppId>> {
        Ok(match change {
            Change::UpdateApp { app, .. }
            | Change::SetAppStatus { app, .. }
            | Change::InterruptApp { app }
            | Change::DeleteApp { app }
            | Change::SetInput { app, .. }
            | Change::AddTasks { app, .. }
            | Change::RetryTasks(TaskSelection::Matching(TaskFilter { app, .. }))
            | Change::CancelTasks(TaskSelection::Matching(TaskFilter { app, .. })) => Some(*app),
            Change::RetryTasks(TaskSelection::One(task))
            | Change::CancelTasks(TaskSelection::One(task))
            | Change::SetHeader { task, .. } => Some(self.find_task(*task)?.app),
            Change::FailVtask(vtask) | Change::RetryVtask(vtask) | Change::UnbindVtask(Some(vtask)) => {
                Some(self.find_vtask(*vtask)?.app)
            }
            Change::RecoverSlots { app, .. } => *app,
            Change::Remote(RemoteChange::Link { app, .. }) => Some(*app),
            Change::Shared(change) => self.app_of_scope(change.scope())?,
            Change::AddEvent(event) => self.app_of_event(event)?,
            Change::CreateApp { .. }
            | Change::Host { .. }
            | Change::CreateCluster(_)
            | Change::Cluster { .. }
            | Change::Remote(_)
            | Change::SetQuota { .. }
            | Change::BindVtask
            | Change::UnbindVtask(None)
            | Change::RevokeToken(_) => None,
        })
    }

    fn app_of_scope(&self, scope: Scope) -> Handled<Option<AppId>> {
        Ok(if scope == Scope::Server { None } else { Some(self.owner_of(scope)?.app) })
    }

    pub(super) fn app_of_event(&self, event: &NewEvent) -> Handled<Option<AppId>> {
        Ok(match (event.task, event.slot, event.app) {
            (Some(task), ..) => Some(self.find_task(task)?.app),
            (_, Some(slot), _) if self.slots.contains_key(&slot) => Some(self.app_of_slot(slot)),
            (_, Some(slot), _) => return Err(RefusalKind::NotFound.because(format!("there is no slot {slot}")).into()),
            (.., app) => app.map(|app| self.find_app(app).map(|_| app)).transpose()?,
        })
    }

    /// The store still has rows of a deleted app for a while, and does not know which names are mistyped.
    pub(super) fn check_read(&self, read: &Read) -> Handled<()> {
        match read {
            Read::Tasks { filter: TaskFilter { app, module: Some(name), .. }, .. }
            | Read::TaskPage { filter: TaskFilter { app, module: Some(name), .. }, .. } => {
                self.find_module(*app, name)?;
            }
            Read::Tasks { filter: TaskFilter { app, .. }, .. }
            | Read::TaskPage { filter: TaskFilter { app, .. }, .. }
            | Read::Attempts { app, .. }
            | Read::Timeline { app, .. }
            | Read::Summary(app)
            | Read::LatestEvents { app: Some(app), .. }
            | Read::Output { app, .. }
            | Read::Vtasks { app, .. }
            | Read::Events { app: Some(app), .. } => drop(self.find_app(*app)?),
            Read::Task(task) => drop(self.find_task(*task)?),
            Read::Vtask(vtask) => drop(self.find_vtask(*vtask)?),
            Read::OutputChunk { .. } | Read::Events { .. } | Read::LatestEvents { .. } => {}
        }
        Ok(())
    }
}
