//! A request that creates more semaphores than one turn can. They are staged first, and it is then handled as any other.

use super::access::authorize;
use super::calls::Caller;
use super::{agents, calls};
use crate::ops::apps::archive;
use crate::ops::apps::subject::Subject;
use crate::ops::shared::staged_semaphores;
use crate::state::{Fault, Input, ListPhase, State, Stored};
use scalebox_model::*;
use scalebox_protocol::{Call, Change, FromAgent, Query, Request, Scope, SharedChange, SharedQuery};
use std::collections::BTreeMap;

pub(crate) struct ManySemaphores {
    input: Input,
    staged: usize,
    created: BTreeMap<String, i64>,
}

type Creation<'a> = (Scope, &'a [(String, i64)], Option<ConflictAction>);

fn request_of(input: &Input) -> Option<&Request> {
    match input {
        Input::Call(_, role, Call { request, .. }) if authorize(*role, request).is_ok() => Some(request),
        Input::Agent(_, FromAgent::Call { call, .. }) => Some(&call.request),
        _ => None,
    }
}

fn shared_change(input: &Input) -> Option<&SharedChange> {
    match request_of(input)? {
        Request::Change(Change::Shared(change)) | Request::ChangeEachAttempt(Change::Shared(change)) => Some(change),
        _ => None,
    }
}

fn creation(input: &Input) -> Option<Creation<'_>> {
    match shared_change(input)? {
        SharedChange::CreateSemaphores { scope, values, conflict } => Some((*scope, values, *conflict)),
        _ => None,
    }
}

pub(crate) fn creates_many(state: &State, input: &Input) -> bool {
    creation(input).is_some_and(|(_, values, _)| values.len() > state.rows_per_turn())
}

/// Whether it would see or change the semaphores of an owner for which some are staged. It must wait for their end.
pub(crate) fn meets_staged(state: &State, input: &Input) -> bool {
    let Some((staged, _)) = state.staged_list().and_then(|list| list.semaphores) else { return false };
    let scope = match (shared_change(input), request_of(input)) {
        (Some(SharedChange::SetVariable { .. } | SharedChange::DeleteVariable { .. }), _) => return false,
        (Some(change), _) => change.scope(),
        (_, Some(Request::Query(Query::Shared(SharedQuery::Variable { .. } | SharedQuery::Variables { .. })))) => {
            return false;
        }
        (_, Some(Request::Query(Query::Shared(query)))) => query.scope(),
        _ => return false,
    };
    scope == staged && !state.is_read_only()
}

impl ManySemaphores {
    /// For an input that [`creates_many`]. None if it has been answered at once.
    pub fn begin(state: &mut State, input: Input) -> Stored<Option<Self>> {
        if let Some(subject) = request_of(&input).and_then(Subject::of_request) {
            archive::unarchive_subject(state, subject)?;
        }
        let (scope, ..) = creation(&input).expect("it creates many");
        match staged_semaphores::begin(state, scope) {
            Ok(()) => Ok(Some(Self { input, staged: 0, created: BTreeMap::new() })),
            Err(Fault::Refused(_)) => handle(state, input).map(|()| None),
            Err(Fault::Store(error)) => Err(error),
        }
    }

    /// Gives itself back while its list has more pieces.
    pub fn proceed(mut self, state: &mut State) -> Stored<Option<Self>> {
        let (_, values, conflict) = creation(&self.input).expect("it creates many");
        let (_, owner) = state.staged_list().and_then(|list| list.semaphores).expect("its list is staged");
        let end = values.len().min(self.staged + state.rows_per_piece());
        let checked =
            match staged_semaphores::stage(state, owner, &values[self.staged..end], conflict, &mut self.created) {
                Ok(()) if end < values.len() => return Ok(Some(Self { staged: end, ..self })),
                Ok(()) => Ok(self.created.into_iter().collect()),
                Err(Fault::Refused(refusal)) => Err(refusal),
                Err(Fault::Store(error)) => return Err(error),
            };
        state.edit_staged_list().checked = Some(checked);
        handle(state, self.input)?;
        // The call may have been stale, denied or a repeat, and then nothing has accepted its list.
        let list = state.edit_staged_list();
        list.checked = None;
        if list.phase == ListPhase::Undecided {
            list.phase = ListPhase::Rejected;
        }
        Ok(None)
    }
}

fn handle(state: &mut State, input: Input) -> Stored<()> {
    match input {
        Input::Call(peer, role, call) => calls::on_call(state, Caller::client(peer, role), call),
        Input::Agent(peer, message) => agents::on_agent_message(state, peer, message),
        _ => unreachable!("no other input is a request"),
    }
}
