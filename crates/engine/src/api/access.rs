//! What each caller may do and see, whichever way its request comes.
//!
//! A client has the role of its token. A task may ask about its own app, globals and queues, and add tasks to apps of
//! the same project. It may also start apps, and is their owner.

use crate::ops::apps::subject;
use crate::ops::apps::subject::{Subject, denied};
use crate::state::{Handled, State};
use scalebox_model::*;
use scalebox_protocol::{Change, OutputFilter, Query, Read, Refusal, RefusalKind, RemoteChange, Request, TaskFilter};

/// Refuses a request that a client with this role may not make. The server's owner is an admin.
pub fn authorize(role: Role, request: &Request) -> Result<(), Refusal> {
    let is_allowed = match request {
        _ if role == Role::Admin => true,
        Request::Query(Query::Ping) => true,
        Request::Query(Query::Invocation(_) | Query::Tokens | Query::OutputClaims(_)) => false,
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

/// Whether the request concerns nothing but an app that this attempt has started.
pub(super) fn is_for_nested_app(state: &State, attempt: AttemptId, request: &Request) -> Handled<bool> {
    let reaches_further = match request {
        Request::Change(change) | Request::ChangeEachAttempt(change) => match change {
            Change::AddTasks { tasks, .. } => tasks.iter().any(|task| task.app.is_some()),
            change => matches!(change, Change::Remote(_)),
        },
        _ => false,
    };
    if reaches_further || state.nested_apps(attempt).next().is_none() {
        return Ok(false);
    }
    let app = app_of(state, Subject::of_request(request))?;
    Ok(app.and_then(|app| state.app(app).live.spec.loan).is_some_and(|loan| loan.attempt == attempt))
}

pub(super) fn check_access(state: &State, own: AppId, request: &Request) -> Handled<()> {
    let app = match request {
        Request::Change(change) | Request::ChangeEachAttempt(change) => match change {
            Change::AddTasks { app, .. } | Change::SetInput { app, .. } => {
                return Ok(subject::check_same_project(state, own, *app)?);
            }
            Change::UpdateApp { .. } => return Err(denied("update apps").into()),
            Change::PruneApps { .. } => return Err(denied("prune apps").into()),
            Change::ClearCache { .. } => return Err(denied("clear the cache").into()),
            Change::Remote(RemoteChange::AddServer { .. } | RemoteChange::Deliver(_))
            | Change::Host { .. }
            | Change::CreateClusters { .. }
            | Change::Cluster { .. }
            | Change::SetQuota { .. }
            | Change::RevokeToken(_)
            | Change::RecoverSlots { app: None, .. } => {
                return Err(denied("change hosts, clusters, quotas or tokens").into());
            }
            change => app_of(state, Subject::of_change(change))?,
        },
        Request::Query(Query::ModuleNames(app) | Query::Apps(Some(app))) => {
            return Ok(subject::check_same_project(state, own, *app)?);
        }
        Request::Query(Query::OutputClaims(_)) => return Err(denied("read the cache").into()),
        Request::Query(Query::Tokens) => return Err(denied("list tokens").into()),
        Request::Query(query) => app_of(state, Subject::of_query(query))?,
        Request::Blob(request) => Some(request.app()),
        Request::Read(Read::Results { app, .. }) => Some(*app),
        // Any other read is narrowed to the task's own app where it is answered.
        _ => None,
    };
    match app {
        Some(app) if app != own => Err(denied(format!("reach app {app}: its own is {own}")).into()),
        _ => Ok(()),
    }
}

/// Refuses a subject that does not exist.
pub(super) fn app_of(state: &State, subject: Option<Subject>) -> Handled<Option<AppId>> {
    Ok(Some(match subject {
        Some(Subject::App(app)) => state.find_app(app).map(|_| app)?,
        Some(Subject::Task(task)) => state.find_task(task)?.app,
        Some(Subject::Vtask(vtask)) => state.find_vtask(vtask)?.app,
        Some(Subject::Slot(slot)) if state.slots().contains_key(&slot) => state.app_of_slot(slot),
        Some(Subject::Slot(slot)) => {
            return Err(RefusalKind::NotFound.because(format!("there is no slot {slot}")).into());
        }
        // Their handlers choose the app.
        Some(Subject::Module(_) | Subject::NewestApp | Subject::Inflow(..)) | None => return Ok(None),
    }))
}

/// The store still has rows of a deleted app for a while, and does not know which names are mistyped.
pub(super) fn check_read(state: &State, read: &Read) -> Handled<()> {
    if let Read::Tasks { filter: TaskFilter { app, module: Some(name), .. }, .. }
    | Read::TaskPage { filter: TaskFilter { app, module: Some(name), .. }, .. }
    | Read::Output { filter: OutputFilter { app, module: Some(name), .. }, .. } = read
    {
        state.find_module(*app, name)?;
    }
    app_of(state, Subject::of_read(read)).map(drop)
}
