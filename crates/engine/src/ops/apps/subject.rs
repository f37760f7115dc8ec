//! What a request is about, and so which app it concerns.

use crate::state::State;
use scalebox_model::*;
use scalebox_protocol::{
    Change, Delivery, NewEvent, OutputFilter, Query, Read, Refusal, RefusalKind, RemoteApp, RemoteChange, Request,
    Rerun, Scope, TaskFilter, TaskSelection, UsualSecondsOf,
};

#[derive(Clone, Copy)]
pub(crate) enum Subject<'a> {
    App(AppId),
    Module(ModuleId),
    Slot(SlotId),
    Task(TaskId),
    Vtask(VtaskId),
    NewestApp,
    /// Another server's stream of tasks for an app of this name.
    Inflow(&'a str, u64),
}

impl<'a> Subject<'a> {
    pub fn of_request(request: &'a Request) -> Option<Self> {
        match request {
            Request::Change(change) | Request::ChangeEachAttempt(change) => Self::of_change(change),
            Request::Query(query) => Self::of_query(query),
            Request::Read(read) => Self::of_read(read),
            Request::Blob(request) => Some(Self::App(request.app())),
            _ => None,
        }
    }

    pub fn of_change(change: &'a Change) -> Option<Self> {
        match change {
            Change::UpdateApp { app, .. }
            | Change::SetAppStatus { app, .. }
            | Change::InterruptApp { app }
            | Change::SuspendApp { app, .. }
            | Change::DeleteApp { app }
            | Change::SetInput { app, .. }
            | Change::AddTasks { app, .. }
            | Change::RerunTasks(Rerun::Module(app, _))
            | Change::WithdrawTasks { app, .. }
            | Change::Remote(RemoteChange::Link { app, .. })
            | Change::RetryTasks(TaskSelection::Matching(TaskFilter { app, .. }))
            | Change::CancelTasks(TaskSelection::Matching(TaskFilter { app, .. })) => Some(Self::App(*app)),
            Change::RetryTasks(TaskSelection::One(task))
            | Change::CancelTasks(TaskSelection::One(task))
            | Change::SetHeader { task, .. } => Some(Self::Task(*task)),
            Change::FailVtask(vtask) | Change::RetryVtask(vtask) | Change::RestartVtask(vtask) => {
                Some(Self::Vtask(*vtask))
            }
            Change::RerunTasks(Rerun::Tasks(tasks)) => tasks.first().copied().map(Self::Task),
            Change::UnbindVtask(vtask) => vtask.map(Self::Vtask),
            Change::RecoverSlots { app, .. } => app.map(Self::App),
            Change::SwitchSlot { slot, .. } => Some(Self::Slot(*slot)),
            Change::Shared(change) => Self::of_scope(change.scope()),
            Change::AddEvent(event) => Self::of_event(event),
            Change::Remote(RemoteChange::Deliver(Delivery { to, stream, .. })) => Some(match to {
                RemoteApp::Id(app) => Self::App(*app),
                RemoteApp::Named(name) => Self::Inflow(name, *stream),
            }),
            Change::CreateApp { .. }
            | Change::Host { .. }
            | Change::CreateClusters { .. }
            | Change::Cluster { .. }
            | Change::Remote(_)
            | Change::SetQuota { .. }
            | Change::BindVtask
            | Change::ClearCache { .. }
            | Change::PruneApps { .. }
            | Change::RevokeToken(_) => None,
        }
    }

    pub fn of_query(query: &Query) -> Option<Self> {
        match query {
            Query::FindApp { module } => Some(module.map_or(Self::NewestApp, Self::Module)),
            Query::Explain { task: Some(task), .. } | Query::LiveOutput { task, .. } => Some(Self::Task(*task)),
            Query::Apps(app) | Query::Modules(app) | Query::Slots(app) | Query::Explain { app, .. } => {
                app.map(Self::App)
            }
            Query::ModuleNames(app) | Query::Invocation(app) | Query::Watch { app, .. } => Some(Self::App(*app)),
            Query::UsualSeconds(UsualSecondsOf::App(app)) => Some(Self::App(*app)),
            Query::UsualSeconds(UsualSecondsOf::Spec(_)) => None,
            Query::Shared(query) => Self::of_scope(query.scope()),
            Query::Ping
            | Query::Status
            | Query::AppsAfter { .. }
            | Query::Hosts
            | Query::MeasuredHosts
            | Query::Clusters
            | Query::Quotas
            | Query::Tokens
            | Query::OutputClaims(_)
            | Query::OwnVtask => None,
        }
    }

    pub fn of_read(read: &Read) -> Option<Self> {
        match read {
            Read::Tasks { filter: TaskFilter { app, .. }, .. }
            | Read::TaskPage { filter: TaskFilter { app, .. }, .. }
            | Read::Attempts { app, .. }
            | Read::Timeline { app, .. }
            | Read::Summary(app)
            | Read::Report(app)
            | Read::Results { app, .. }
            | Read::Output { filter: OutputFilter { app, .. }, .. }
            | Read::Vtasks { app, .. } => Some(Self::App(*app)),
            Read::LatestEvents { app, .. } | Read::Events { app, .. } => app.map(Self::App),
            Read::Task(task) | Read::Members { task, .. } => Some(Self::Task(*task)),
            Read::Vtask(vtask) => Some(Self::Vtask(*vtask)),
            Read::OutputChunk { .. } | Read::Queues { .. } => None,
        }
    }

    pub fn of_event(event: &NewEvent) -> Option<Self> {
        event.task.map(Self::Task).or(event.slot.map(Self::Slot)).or(event.app.map(Self::App))
    }

    fn of_scope(scope: Scope) -> Option<Self> {
        match scope {
            Scope::Server => None,
            Scope::App(app) => Some(Self::App(app)),
            Scope::Vtask(vtask) => Some(Self::Vtask(vtask)),
        }
    }
}

pub(crate) fn check_same_project(state: &State, own: AppId, other: AppId) -> Result<(), Refusal> {
    let same = state.find_app(own)?.live.spec.project == state.find_app(other)?.live.spec.project;
    same.then_some(()).ok_or_else(|| denied(format!("reach app {other}, which is in another project")))
}

pub(crate) fn denied(what: impl std::fmt::Display) -> Refusal {
    RefusalKind::Denied.because(format!("a task may not {what}"))
}
