//! Requests from clients and tasks: who asks, whether it was asked before, and which handler answers.

mod access;
mod apps;
mod chores;
mod inputs;
mod restore;
mod schedules;
mod shelf;
mod subject;
mod tasks;

pub use access::authorize;
pub(crate) use chores::Chore;
pub(crate) use inputs::INPUT_GRACE;
pub(crate) use shelf::Shelf;

use crate::shared::{Effective, call_digest};
use crate::state::entities::Token;
use crate::tasks::{List, Source};
use crate::{Effect, Engine, Fault, Handled, PeerId, SECOND, Stored};
use scalebox_model::*;
use scalebox_protocol::{Answer, Call, Change, FromServer, NewEvent, Query, RefusalKind, Reply, Request, RequestId};
use subject::Subject;

/// An answer is kept for one to two generations. Time in which the server is down does not count.
const ANSWER_GENERATION: crate::Micros = 900 * SECOND;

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

impl Engine {
    pub(crate) fn on_call(&mut self, caller: Caller, Call { id, request }: Call) -> Stored<()> {
        match self.handle(caller, id, request) {
            Ok(None) => {}
            Ok(Some(mut reply)) => {
                if let Origin::Client(role) = caller.origin {
                    access::withhold_secrets(role, &mut reply);
                }
                self.answer(caller.peer, id, Ok(reply));
            }
            Err(Fault::Refused(refusal)) => self.answer(caller.peer, id, Err(refusal)),
            Err(Fault::Store(error)) => return Err(error),
        }
        Ok(())
    }

    pub(crate) fn answer(&mut self, peer: PeerId, id: RequestId, answer: Answer) {
        self.emit(Effect::Send(peer, FromServer::Answer(id, answer)));
    }

    /// None when the answer comes later.
    fn handle(&mut self, caller: Caller, id: RequestId, request: Request) -> Handled<Option<Reply>> {
        self.check_current(caller)?;
        if let Origin::Client(role) = caller.origin {
            authorize(role, &request)?;
        }
        if let Some(attempt) = caller.attempt() {
            self.on_started(attempt)?;
        }
        if let Some(subject) = Subject::of_request(&request) {
            self.unshelve_subject(subject)?;
        }
        let only_app = caller.slot().map(|slot| self.app_of_slot(slot));
        if let Some(app) = only_app {
            self.check_access(app, &request)?;
        }
        match request {
            Request::Change(change) => self.change_once(caller, id, change, true).map(Some),
            Request::ChangeEachAttempt(change) => self.change_once(caller, id, change, false).map(Some),
            Request::Query(Query::Watch { app, seen }) => self.watch(caller.peer, id, app, seen),
            Request::Query(Query::LiveOutput { task, cursor }) if only_app.is_none() => {
                self.ask_for_output(caller.peer, id, task, cursor)
            }
            Request::Query(query) => {
                if query == Query::MeasuredHosts {
                    self.watch_usage();
                }
                self.query(caller, query).map(Some)
            }
            Request::Read(read) => {
                self.check_read(&read)?;
                self.emit(Effect::Read { peer: caller.peer, id, read, only_app });
                Ok(None)
            }
            Request::StopServer
            | Request::CreateToken { .. }
            | Request::Transfer(_)
            | Request::CheckToken { .. }
            | Request::OpenDashboard { .. } => {
                Err(RefusalKind::Denied.because("only the server's owner may ask this").into())
            }
        }
    }

    fn check_current(&self, caller: Caller) -> Result<(), scalebox_protocol::Refusal> {
        let is_current = match caller.origin {
            Origin::Client(_) | Origin::Slot(_, None) => true,
            Origin::Slot(slot, Some(attempt)) => {
                self.flight.task(attempt).is_some() && self.flight.attempts[&attempt].slot == slot
            }
            Origin::EndedSlot => false,
        };
        is_current
            .then_some(())
            .ok_or_else(|| RefusalKind::Stale.because("this attempt has been superseded, so its calls are refused"))
    }

    fn change_once(&mut self, caller: Caller, id: RequestId, change: Change, recorded: bool) -> Handled<Reply> {
        if let Some(reply) = self.store.answer(self.meta[&()].answer_generation, id)? {
            self.reattach_input(caller.peer, &change, &reply);
            return Ok(reply);
        }
        if let Some(why) = &self.config.server.unwritable {
            return Err(RefusalKind::Unwritable.because(format!("nothing was changed: {why}")).into());
        }
        let changed_app = match caller.origin {
            Origin::Slot(slot, attempt) => attempt.map(|_| self.app_of_slot(slot)),
            _ => self.app_of(Subject::of_change(&change))?,
        };
        let reply = match caller.attempt() {
            Some(attempt) => match call_digest(&change).filter(|_| recorded) {
                Some(digest) => self.once(attempt, digest, change, |engine, change| engine.change(caller, change))?,
                None => {
                    self.calls_of(attempt)?;
                    let Effective { reply, trace, .. } = self.change(caller, change)?;
                    // The change may have ended the attempt's own app.
                    if self.flight.attempts.contains_key(&attempt) {
                        self.calls_of(attempt)?.count_lines(&trace);
                    }
                    reply
                }
            },
            None => self.change(caller, change)?.reply,
        };
        if self.now - self.agenda.answers_since > ANSWER_GENERATION.max(2 * self.config.host_timeout) {
            self.agenda.answers_since = self.now;
            let meta = self.meta.edit(&());
            (meta.answer_generation, meta.has_old_answers) = (meta.answer_generation + 1, true);
        }
        self.store.put_answer(self.meta[&()].answer_generation, id, &reply)?;
        if let Some(app) = changed_app {
            self.recheck_soon(app);
        }
        Ok(reply)
    }

    fn change(&mut self, caller: Caller, change: Change) -> Handled<Effective> {
        let own_task = |engine: &Self| caller.attempt().and_then(|attempt| engine.flight.task(attempt)).cloned();
        let done = |()| Reply::Done;
        let reply = match change {
            Change::Shared(change) => return self.change_shared(change),
            Change::AddTasks { app, tasks, .. } => {
                let list = self.input_of(caller.peer, app).filter(|_| caller.slot().is_none());
                let list = list.map_or(List::Own, |input| List::Stream(input.0));
                let source = Source { slot: caller.slot(), task: own_task(self), list };
                self.find_app(app)?;
                self.unshelve_targets(&tasks)?;
                let (added, trace) = self.add_traced_tasks(app, &source, tasks)?;
                // After a restart the call is made again. What it sent out of the vtask has records of its own.
                return Ok(Effective {
                    reply: Reply::Added(added),
                    trace,
                    vtask: source.task.and_then(|task| task.vtask),
                });
            }
            Change::CreateApp { spec, tasks, input } => self.create_app(caller.peer, *spec, tasks, input)?,
            Change::UpdateApp { app, spec } => self.update_app(app, *spec)?,
            Change::SetAppStatus { app, status, result, reviver } => {
                self.set_app_status(app, status, result, reviver).map(done)?
            }
            Change::InterruptApp { app } => self.interrupt_app(app).map(done)?,
            Change::SuspendApp { app, suspended } => self.suspend_app(app, suspended).map(done)?,
            Change::DeleteApp { app } => self.delete_app(app).map(done)?,
            Change::SetInput { app, input, state } => self.set_input(caller.peer, app, input, state).map(done)?,
            Change::RetryTasks(selection) => Reply::Count(self.retry_tasks(selection)?),
            Change::CancelTasks(selection) => Reply::Count(self.cancel_tasks(selection)?),
            Change::SetHeader { task, name, value } => self.set_header(task, name, value).map(done)?,
            Change::RecoverSlots { app, module, slot, host } => {
                Reply::Count(self.recover_slots(app, module.as_deref(), slot, host.as_deref())?)
            }
            Change::Host { host, change } => self.change_host(&host, change).map(done)?,
            Change::CreateClusters { clusters, only_if_idle } => {
                Reply::Names(self.create_clusters(clusters, only_if_idle)?)
            }
            Change::Cluster { cluster, change } => self.change_cluster(&cluster, change).map(done)?,
            Change::SetQuota { project, limits } => self.set_quota(project, limits).map(done)?,
            Change::FailVtask(vtask) => self.fail_vtask(vtask).map(done)?,
            Change::RetryVtask(vtask) => self.retry_vtask(vtask).map(done)?,
            Change::BindVtask => Reply::Text(self.bind_vtask(own_task(self))?),
            Change::UnbindVtask(vtask) => {
                self.unbind_vtask(vtask.map_or_else(|| self.own_vtask(caller), Ok)?).map(done)?
            }
            Change::AddEvent(event) => self.add_event(event).map(done)?,
            Change::Remote(change) => self.change_remote(change)?,
            Change::RevokeToken(token) => self.revoke_token(token).map(done)?,
        };
        Ok(reply.into())
    }

    /// The header also serves the tail's follow-on task, which is no member.
    pub(crate) fn own_vtask(&self, caller: Caller) -> Handled<VtaskId> {
        let task = caller.attempt().and_then(|attempt| self.flight.task(attempt));
        let vtask = task.and_then(|task| task.vtask.or_else(|| task.header(crate::tasks::VTASK_ID)?.parse().ok()));
        Ok(vtask.ok_or_else(|| RefusalKind::Invalid.because("the caller is in no vtask: name one with --vtask-id"))?)
    }

    fn add_event(&mut self, mut event: NewEvent) -> Handled<()> {
        let size = event.tag.len() + event.level.len() + event.text.len() + event.json.as_ref().map_or(0, String::len);
        if size > limits::VALUE_BYTES {
            return Err(RefusalKind::Invalid
                .because(format!("an event of {size} bytes is past the limit of {}", limits::VALUE_BYTES))
                .into());
        }
        event.app = self.app_of(Subject::of_event(&event))?;
        Ok(self.store.insert_event(self.wall, &event)?)
    }

    /// Records one of the engine's own events.
    pub(crate) fn log(&mut self, app: Option<AppId>, tag: &str, level: &str, text: String) -> Stored<()> {
        self.store.insert_event(
            self.wall,
            &NewEvent { app, tag: tag.into(), level: level.into(), text, ..NewEvent::default() },
        )
    }

    pub(crate) fn add_token(&mut self, role: Role, fingerprint: String) {
        let id = self.next_id(|ids| &mut ids.token);
        self.tokens.insert(id, Token { role, fingerprint, created: self.wall, revoked: false });
    }

    /// The token with this fingerprint, or why it admits no one.
    pub fn token(&self, fingerprint: &str) -> Result<(TokenId, Role), String> {
        match self.tokens.iter().find(|(_, token)| token.fingerprint == fingerprint) {
            Some((id, token)) if token.revoked => Err(format!("token {id} has been revoked")),
            Some((id, token)) => Ok((*id, token.role)),
            None => Err("the token is not one of this server's".into()),
        }
    }

    fn revoke_token(&mut self, id: TokenId) -> Handled<()> {
        self.tokens.get(&id).ok_or_else(|| RefusalKind::NotFound.because(format!("there is no token {id}")))?;
        self.tokens.edit(&id).revoked = true;
        self.emit(Effect::Revoked(id));
        Ok(())
    }
}
