//! Requests from clients and tasks: who asks, whether it was asked before, and which handler answers.

use super::access::authorize;
use super::{access, follow, prune, views, watch};
use crate::ops::apps::subject::Subject;
use crate::ops::apps::{archive, inputs, nesting, specs, status};
use crate::ops::fleet::{clusters, host_changes, slot_faults};
use crate::ops::gangs;
use crate::ops::graph::rerun;
use crate::ops::provision::review;
use crate::ops::quotas;
use crate::ops::remote::send;
use crate::ops::shared::digest::call_digest;
use crate::ops::shared::journal::Effective;
use crate::ops::shared::{journal, values};
use crate::ops::tasks::emit::{List, Source};
use crate::ops::tasks::routing::VTASK_ID;
use crate::ops::tasks::{by_hand, emit, outputs};
use crate::ops::vtasks::{bind, moves, recovery};
use crate::state::{Effect, Fault, Handled, PeerId, ReadableApps, ResultReader, State, Stored};
use scalebox_model::*;
use scalebox_protocol::{Call, Change, InputState, NewEvent, Query, Read, RefusalKind, Reply, Request, RequestId};

#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub peer: PeerId,
    origin: Origin,
}

#[derive(Clone, Copy)]
enum Origin {
    Client(Role),
    /// A task, or with no attempt a hook.
    Slot(SlotId, Option<AttemptId>),
    EndedSlot,
}

impl Caller {
    pub fn client(peer: PeerId, role: Role) -> Self {
        Self { peer, origin: Origin::Client(role) }
    }

    pub fn on_host(peer: PeerId, slot: Option<SlotId>, attempt: Option<AttemptId>) -> Self {
        Self { peer, origin: slot.map_or(Origin::EndedSlot, |slot| Origin::Slot(slot, attempt)) }
    }

    pub fn slot(self) -> Option<SlotId> {
        if let Origin::Slot(slot, _) = self.origin { Some(slot) } else { None }
    }

    pub fn attempt(self) -> Option<AttemptId> {
        if let Origin::Slot(_, attempt) = self.origin { attempt } else { None }
    }
}

pub(crate) fn on_call(state: &mut State, caller: Caller, Call { id, request }: Call) -> Stored<()> {
    match handle(state, caller, id, request) {
        Ok(None) => {}
        Ok(Some(mut reply)) => {
            if let Origin::Client(role) = caller.origin {
                withhold_secrets(role, &mut reply);
            }
            state.answer(caller.peer, id, Ok(reply));
        }
        Err(Fault::Refused(refusal)) => state.answer(caller.peer, id, Err(refusal)),
        Err(Fault::Store(error)) => return Err(error),
    }
    Ok(())
}

/// None when the answer comes later.
fn handle(state: &mut State, caller: Caller, id: RequestId, request: Request) -> Handled<Option<Reply>> {
    check_current(state, caller)?;
    if let Request::Gang(call) = request {
        return gangs::commands::on_call(state, caller.attempt(), id, call);
    }
    let caller = as_further_member(state, caller, &request)?;
    if let Origin::Client(role) = caller.origin {
        authorize(role, &request)?;
    }
    if let Some(attempt) = caller.attempt() {
        state.on_started(attempt)?;
    }
    if let Some(subject) = Subject::of_request(&request) {
        archive::unarchive_subject(state, subject)?;
    }
    let caller = match caller.attempt() {
        Some(attempt) if access::is_for_nested_app(state, attempt, &request)? => {
            Caller::client(caller.peer, Role::Admin)
        }
        _ => caller,
    };
    let only_app = caller.slot().map(|slot| state.app_of_slot(slot));
    if let Some(app) = only_app {
        access::check_access(state, app, &request)?;
    }
    match request {
        Request::Change(change) => change_once(state, caller, id, change, true),
        Request::ChangeEachAttempt(change) => change_once(state, caller, id, change, false),
        Request::Query(Query::Watch { app, seen }) => watch::watch(state, caller.peer, id, app, seen),
        Request::Query(Query::LiveOutput { task, cursor }) if only_app.is_none() => {
            follow::ask_for_output(state, caller.peer, id, task, cursor)
        }
        Request::Query(query) => {
            if query == Query::MeasuredHosts {
                state.watch_usage();
            }
            views::query(state, caller, query).map(Some)
        }
        Request::Read(Read::Results { app, cursor }) => {
            state.watchers_mut().result_readers.push(ResultReader { peer: caller.peer, id, app, cursor });
            Ok(None)
        }
        Request::Blob(request) => {
            let app = request.app();
            let dir = state.find_app(app)?.live.spec.blobs;
            let dir = dir.ok_or_else(|| RefusalKind::Invalid.because(format!("app {app} keeps no blobs")))?;
            state.emit(Effect::Blob { peer: caller.peer, id, dir, request });
            Ok(None)
        }
        Request::Read(read) => {
            access::check_read(state, &read)?;
            let nested = caller.attempt().into_iter().flat_map(|attempt| state.nested_apps(attempt)).collect();
            let only_app = only_app.map(|own| ReadableApps { own, nested });
            // The submitter's shell may have put a secret into the command of `run -- CMD`.
            let hides_commands = matches!(caller.origin, Origin::Client(role) if role != Role::Admin)
                && access::app_of(state, Subject::of_read(&read))?
                    .is_some_and(|app| state.app(app).live.spec.every_line_is_a_task);
            state.emit(Effect::Read { peer: caller.peer, id, read, only_app, hides_commands });
            Ok(None)
        }
        Request::StopServer
        | Request::CreateToken { .. }
        | Request::Transfer(_)
        | Request::Gang(_)
        | Request::CheckToken { .. }
        | Request::OpenDashboard { .. } => {
            Err(RefusalKind::Denied.because("only the server's owner may ask this").into())
        }
    }
}

fn check_current(state: &State, caller: Caller) -> Result<(), scalebox_protocol::Refusal> {
    let is_current = match caller.origin {
        Origin::Client(_) | Origin::Slot(_, None) => true,
        Origin::Slot(slot, Some(attempt)) => {
            state.task_behind(attempt).is_some() && state.attempts()[&attempt].slot == slot
        }
        Origin::EndedSlot => false,
    };
    is_current
        .then_some(())
        .ok_or_else(|| RefusalKind::Stale.because("this attempt has been superseded, so its calls are refused"))
}

/// A member of a gang other than member 0 has no task that its calls could be recorded against, and so calls as a hook
/// does.
fn as_further_member(state: &State, caller: Caller, request: &Request) -> Handled<Caller> {
    let Origin::Slot(slot, Some(attempt)) = caller.origin else { return Ok(caller) };
    let is_for_member_0 = match request {
        _ if state.task_of(attempt).is_some() => return Ok(caller),
        Request::Change(change) => {
            call_digest(change).is_some() || matches!(change, Change::AddTasks { .. } | Change::CreateApp { .. })
        }
        Request::ChangeEachAttempt(change) => matches!(change, Change::AddTasks { .. }),
        _ => false,
    };
    if is_for_member_0 {
        let message =
            "only member 0 of a gang may add tasks or make a call that must happen once: test $GANG_RANK first";
        return Err(RefusalKind::Denied.because(message).into());
    }
    Ok(Caller { origin: Origin::Slot(slot, None), ..caller })
}

fn change_once(
    state: &mut State,
    caller: Caller,
    id: RequestId,
    change: Change,
    recorded: bool,
) -> Handled<Option<Reply>> {
    if let Some(reply) = state.stored_answer(id)? {
        reattach_input(state, caller.peer, &change, &reply);
        return Ok(Some(reply));
    }
    if state.await_bulk_job(id, caller.peer) {
        return Ok(None);
    }
    if let Some(why) = &state.config().server.unwritable {
        return Err(RefusalKind::Unwritable.because(format!("nothing was changed: {why}")).into());
    }
    let changed_app = match caller.origin {
        Origin::Slot(slot, attempt) => attempt.map(|_| state.app_of_slot(slot)),
        _ => access::app_of(state, Subject::of_change(&change))?,
    };
    let reply = match caller.attempt() {
        Some(attempt) => match call_digest(&change).filter(|_| recorded) {
            Some(digest) => {
                journal::once(state, attempt, digest, change, |state, change| apply_change(state, caller, id, change))?
            }
            None => {
                journal::calls_of(state, attempt)?;
                let Effective { reply, trace, .. } = apply_change(state, caller, id, change)?;
                // The change may have ended the attempt's own app.
                if state.attempts().contains_key(&attempt) {
                    journal::calls_of(state, attempt)?.count_lines(&trace);
                }
                reply
            }
        },
        None => apply_change(state, caller, id, change)?.reply,
    };
    if let Some(app) = changed_app {
        slot_faults::recheck_soon(state, app);
    }
    if state.await_bulk_job(id, caller.peer) {
        return Ok(None);
    }
    state.store_answer(id, &reply)?;
    Ok(Some(reply))
}

fn apply_change(state: &mut State, caller: Caller, id: RequestId, change: Change) -> Handled<Effective> {
    let own_task = |state: &State| caller.attempt().and_then(|attempt| state.task_of(attempt)).cloned();
    let done = |()| Reply::Done;
    let reply = match change {
        Change::Shared(change) => return values::change_shared(state, change),
        Change::AddTasks { app, tasks, .. } => {
            let list = state.input_of(caller.peer, app).filter(|_| caller.slot().is_none());
            let list = list.map_or(List::Own, |input| List::Stream(input.0));
            let source = Source { slot: caller.slot(), task: own_task(state), list };
            state.find_app(app)?;
            archive::unarchive_targets(state, &tasks)?;
            let (added, trace) = emit::add_traced_tasks(state, app, &source, tasks)?;
            // After a restart the call is made again. What it sent out of the vtask has records of its own.
            return Ok(Effective { reply: Reply::Added(added), trace, vtask: source.task.and_then(|task| task.vtask) });
        }
        Change::CreateApp { mut spec, tasks, input } => {
            if caller.slot().is_some() {
                nesting::lend(state, caller.attempt(), &mut spec, &tasks)?;
            }
            specs::create_app(state, caller.peer, *spec, tasks, input)?
        }
        Change::UpdateApp { app, spec } => specs::update_app(state, app, *spec)?,
        Change::SetAppStatus { app, status, result, reviver } => {
            status::set_app_status(state, app, status, result, reviver).map(done)?
        }
        Change::InterruptApp { app } => status::interrupt_app(state, app).map(done)?,
        Change::SuspendApp { app, suspended } => status::suspend_app(state, app, suspended).map(done)?,
        Change::DeleteApp { app } => {
            state.find_app(app)?;
            status::delete_app(state, app).map(done)?
        }
        Change::PruneApps { rule, after } => Reply::Pruned(prune::prune(state, rule, after)?),
        Change::SetInput { app, input, state: change } => {
            inputs::set_input(state, caller.peer, app, input, change).map(done)?
        }
        Change::RetryTasks(selection) => Reply::Count(by_hand::retry_tasks(state, selection, Some(id))?),
        Change::CancelTasks(selection) => Reply::Count(by_hand::cancel_tasks(state, selection, Some(id))?),
        Change::WithdrawTasks { app, tasks } => Reply::TaskIds(by_hand::withdraw_tasks(state, app, tasks)?),
        Change::RerunTasks(selection) => Reply::Count(rerun::rerun_tasks(state, selection)?),
        Change::SetHeader { task, name, value } => by_hand::set_header(state, task, name, value).map(done)?,
        Change::RecoverSlots { app, module, slot, host } => {
            Reply::Count(slot_faults::recover_slots(state, app, module.as_deref(), slot, host.as_deref())?)
        }
        Change::SwitchSlot { slot, is_off } => slot_faults::switch_slot(state, slot, is_off).map(done)?,
        Change::Host { host, change } => host_changes::change_host(state, &host, change).map(done)?,
        Change::CreateClusters { clusters, only_if_idle } => {
            Reply::Names(clusters::create_clusters(state, clusters, only_if_idle)?)
        }
        Change::Cluster { cluster, change } => review::change_cluster(state, &cluster, change).map(done)?,
        Change::SetQuota { project, limits } => quotas::set_quota(state, project, limits).map(done)?,
        Change::FailVtask(vtask) => recovery::fail_vtask(state, vtask).map(done)?,
        Change::RestartVtask(vtask) => moves::restart_by_hand(state, vtask).map(done)?,
        Change::RetryVtask(vtask) => recovery::retry_vtask(state, vtask).map(done)?,
        Change::BindVtask => Reply::Text(bind::bind_vtask(state, own_task(state))?),
        Change::UnbindVtask(vtask) => {
            bind::unbind_vtask(state, vtask.map_or_else(|| own_vtask(state, caller), Ok)?).map(done)?
        }
        Change::AddEvent(event) => add_event(state, event).map(done)?,
        Change::Remote(change) => send::change_remote(state, change)?,
        Change::ClearCache { dir, after } => Reply::CacheCleared(outputs::clear_cache(state, &dir, &after)?),
        Change::RevokeToken(token) => revoke_token(state, token).map(done)?,
    };
    Ok(reply.into())
}

/// The header also serves the tail's follow-on task, which is no member.
pub(super) fn own_vtask(state: &State, caller: Caller) -> Handled<VtaskId> {
    let task = caller.attempt().and_then(|attempt| state.task_of(attempt));
    let vtask = task.and_then(|task| task.vtask.or_else(|| task.header(VTASK_ID)?.parse().ok()));
    Ok(vtask.ok_or_else(|| RefusalKind::Invalid.because("the caller is in no vtask: name one with --vtask-id"))?)
}

fn add_event(state: &mut State, mut event: NewEvent) -> Handled<()> {
    let size = event.tag.len() + event.level.len() + event.text.len() + event.json.as_ref().map_or(0, String::len);
    if size > limits::VALUE_BYTES {
        return Err(RefusalKind::Invalid
            .because(format!("an event of {size} bytes is past the limit of {}", limits::VALUE_BYTES))
            .into());
    }
    event.app = access::app_of(state, Subject::of_event(&event))?;
    Ok(state.insert_event(&event)?)
}

fn revoke_token(state: &mut State, id: TokenId) -> Handled<()> {
    state.tokens().get(&id).ok_or_else(|| RefusalKind::NotFound.because(format!("there is no token {id}")))?;
    state.tokens_mut().edit(&id).revoked = true;
    state.emit(Effect::Revoked(id));
    Ok(())
}

/// A resent request changes nothing, but the stream that it opened now belongs to the new connection.
fn reattach_input(state: &mut State, peer: PeerId, change: &Change, reply: &Reply) {
    if let (Change::CreateApp { input: Some(input), .. }, Reply::Created { app, .. })
    | (Change::SetInput { app, input, state: InputState::Open }, _) = (change, reply)
    {
        let _deleted_since = inputs::set_input(state, peer, *app, *input, InputState::Open);
    }
}

/// Settings and parameters are free text, and `${NAME}` may have put a secret there, so only an admin sees them.
fn withhold_secrets(role: Role, reply: &mut Reply) {
    match reply {
        _ if role == Role::Admin => {}
        Reply::Modules(modules) => modules.iter_mut().for_each(|module| module.settings.clear()),
        Reply::Hosts(hosts) => hosts.iter_mut().for_each(|host| host.parameters.clear()),
        Reply::Clusters(clusters) => clusters.iter_mut().for_each(|cluster| cluster.parameters.clear()),
        _ => {}
    }
}
