//! What each caller may do and see, whichever way its request comes.
//!
//! A client has the role of its token. A task may ask about its own app, globals and queues, and add tasks to apps of
//! the same project.

use super::subject::Subject;
use crate::state::entities::{App, AppLive};
use crate::state::table::Entry;
use crate::{Engine, Handled};
use scalebox_model::*;
use scalebox_protocol::*;

fn denied(what: impl std::fmt::Display) -> Refusal {
    RefusalKind::Denied.because(format!("a task may not {what}"))
}

/// Refuses a request that a client with this role may not make. The server's owner is an admin.
pub fn authorize(role: Role, request: &Request) -> Result<(), Refusal> {
    let is_allowed = match request {
        _ if role == Role::Admin => true,
        Request::Query(Query::Ping) => true,
        Request::Query(Query::Invocation(_) | Query::Tokens) => false,
        Request::Query(_) | Request::Read(_) => role == Role::ReadOnly,
        // A join token serves for a link too, since an agent can add tasks anyway.
        Request::Change(Change::Remote(RemoteChange::Deliver(_))) => matches!(role, Role::Remote | Role::Agent),
        _ => false,
    };
    if is_allowed {
        Ok(())
    } else {
        Err(RefusalKind::Denied.because(format!("a token of role {role} does not allow this")))
    }
}

/// Settings and parameters are free text, and `${NAME}` may have put a secret there, so only an admin sees them.
pub(super) fn withhold_secrets(role: Role, reply: &mut Reply) {
    match reply {
        _ if role == Role::Admin => {}
        Reply::Modules(modules) => modules.iter_mut().for_each(|module| module.settings.clear()),
        Reply::Hosts(hosts) => hosts.iter_mut().for_each(|host| host.parameters.clear()),
        Reply::Clusters(clusters) => clusters.iter_mut().for_each(|cluster| cluster.parameters.clear()),
        _ => {}
    }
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
                | Change::CreateClusters { .. }
                | Change::Cluster { .. }
                | Change::SetQuota { .. }
                | Change::RevokeToken(_)
                | Change::RecoverSlots { app: None, .. } => {
                    return Err(denied("change hosts, clusters, quotas or tokens").into());
                }
                change => self.app_of(Subject::of_change(change))?,
            },
            Request::Query(Query::ModuleNames(app) | Query::Apps(Some(app))) => {
                return Ok(self.check_same_project(own, *app)?);
            }
            Request::Query(Query::Tokens) => return Err(denied("list tokens").into()),
            Request::Query(query) => self.app_of(Subject::of_query(query))?,
            // A read is narrowed to the task's own app where it is answered.
            _ => None,
        };
        match app {
            Some(app) if app != own => Err(denied(format!("reach app {app}: its own is {own}")).into()),
            _ => Ok(()),
        }
    }

    /// Refuses a subject that does not exist.
    pub(super) fn app_of(&self, subject: Option<Subject>) -> Handled<Option<AppId>> {
        Ok(Some(match subject {
            Some(Subject::App(app)) => self.find_app(app).map(|_| app)?,
            Some(Subject::Task(task)) => self.find_task(task)?.app,
            Some(Subject::Vtask(vtask)) => self.find_vtask(vtask)?.app,
            Some(Subject::Slot(slot)) if self.slots.contains_key(&slot) => self.app_of_slot(slot),
            Some(Subject::Slot(slot)) => {
                return Err(RefusalKind::NotFound.because(format!("there is no slot {slot}")).into());
            }
            // Their handlers choose the app.
            Some(Subject::Module(_) | Subject::NewestApp | Subject::Inflow(..)) | None => return Ok(None),
        }))
    }

    /// The store still has rows of a deleted app for a while, and does not know which names are mistyped.
    pub(super) fn check_read(&self, read: &Read) -> Handled<()> {
        if let Read::Tasks { filter: TaskFilter { app, module: Some(name), .. }, .. }
        | Read::TaskPage { filter: TaskFilter { app, module: Some(name), .. }, .. }
        | Read::Output { filter: OutputFilter { app, module: Some(name), .. }, .. } = read
        {
            self.find_module(*app, name)?;
        }
        self.app_of(Subject::of_read(read)).map(drop)
    }
}
