//! Semaphores, variables, globals and queues.

use super::group_names::stored_name;
use super::journal::Effective;
use super::select;
use super::select::Selection;
use crate::state::{Handled, ListPhase, Owner, QueueItem, State, Stored, Trace};
use scalebox_model::*;
use scalebox_protocol::{Extreme, Name, Refusal, RefusalKind, Reply, Scope, SharedChange, SharedQuery};
use std::collections::BTreeMap;

/// The record of a call that creates or deletes semaphores names this many at most.
pub(super) const NAMES_TRACED: usize = 10_000;

pub(crate) fn check_size(what: &str, text: &str, limit: usize) -> Result<(), Refusal> {
    match text.len() {
        size if size > limit => {
            Err(RefusalKind::Invalid.because(format!("a {what} of {size} bytes is past the limit of {limit}")))
        }
        _ => Ok(()),
    }
}

pub(super) fn check_name(name: &str) -> Result<(), Refusal> {
    if name.is_empty() {
        return Err(RefusalKind::Invalid.because("a name cannot be empty"));
    }
    check_size("name", name, limits::NAME_BYTES)
}

/// Whether the engine keeps this semaphore as a counter of this kind, such as `host_vtask_size:fetch:n1`.
pub(super) fn is_counter_of(kind: &str, name: &str) -> bool {
    let name = name.trim_start_matches(':').trim_start_matches("host_").trim_start_matches("slot_");
    name.strip_prefix(kind).is_some_and(|rest| rest.starts_with(':'))
}

pub(super) fn owner_of(state: &State, scope: Scope) -> Handled<Owner> {
    Ok(match scope {
        Scope::Server => Owner::SERVER,
        Scope::App(app) => state.find_app(app).map(|_| Owner::app(app))?,
        Scope::Vtask(vtask) => Owner { app: state.find_vtask(vtask)?.app, vtask },
    })
}

pub(crate) fn change_shared(state: &mut State, change: SharedChange) -> Handled<Effective> {
    match change {
        SharedChange::CreateSemaphores { scope, values, conflict } => {
            let owner = owner_of(state, scope)?;
            match state.staged_list().and_then(|list| list.checked.clone()) {
                Some(checked) => accept_staged_semaphores(state, owner, checked?),
                None => create_semaphores(state, owner, values, conflict),
            }
        }
        SharedChange::AddToSemaphore { scope, name, delta, auto_create } => {
            let owner = owner_of(state, scope)?;
            let selection = select::select_semaphores(state, owner, &name, auto_create)?;
            add_to(state, owner, selection, delta)
        }
        SharedChange::AddToSemaphores { scope, deltas, auto_create } => {
            add_to_each(state, owner_of(state, scope)?, deltas, auto_create)
        }
        SharedChange::StepGroup { scope, pattern, member } => {
            let owner = owner_of(state, scope)?;
            let selection = Selection::Many(vec![select::group_extreme(state, owner, &pattern, member)?]);
            add_to(state, owner, selection, if member == Extreme::Min { 1 } else { -1 })
        }
        SharedChange::DeleteSemaphore { scope, name } => delete_semaphores(state, owner_of(state, scope)?, &name),
        SharedChange::SetVariable { scope, name, value } => {
            check_name(&name).and(check_size("value", &value, limits::VALUE_BYTES))?;
            let owner = owner_of(state, scope)?;
            state.store_mut().put_variable(owner, &name, Some(&value))?;
            Ok(Effective::within(owner))
        }
        SharedChange::DeleteVariable { scope, name } => {
            let owner = owner_of(state, scope)?;
            for name in select::select_variable_names(state, owner, &name)? {
                state.store_mut().put_variable(owner, &name, None)?;
            }
            Ok(Effective::within(owner))
        }
        SharedChange::Push { queue, value, priority } => {
            check_name(&queue).and(check_size("value", &value, limits::VALUE_BYTES))?;
            if !priority.is_finite() {
                return Err(RefusalKind::Invalid
                    .because(format!("a priority must be a number, not {priority}"))
                    .into());
            }
            let seq = state.next_id(|ids| &mut ids.queue_item);
            state.store_mut().push_item(&QueueItem { queue, priority, seq, value })?;
            Ok(Reply::Done.into())
        }
        SharedChange::Pull { queue } => {
            let item = queue_front(state, &queue, 1)?.swap_remove(0);
            state.store_mut().remove_item(&item)?;
            Ok(Effective { reply: Reply::Text(item.value.clone()), trace: Trace::Pulled(item), vtask: None })
        }
        SharedChange::Purge { queue } => {
            state.store_mut().purge_queue(&queue)?;
            Ok(Reply::Done.into())
        }
    }
}

pub(crate) fn query_shared(state: &State, query: SharedQuery) -> Handled<Reply> {
    Ok(match query {
        SharedQuery::Semaphore { scope, name, auto_create } => {
            select::select_semaphores(state, owner_of(state, scope)?, &name, auto_create)?
                .into_reply(Reply::Number, Reply::Numbers)
        }
        SharedQuery::Semaphores { scope, pattern } => {
            Reply::Numbers(select::matching_semaphores(state, owner_of(state, scope)?, &pattern)?)
        }
        SharedQuery::GroupExtreme { scope, pattern, member } => {
            Reply::Numbers(vec![select::group_extreme(state, owner_of(state, scope)?, &pattern, member)?])
        }
        SharedQuery::GroupDistance { scope, argument, from } => {
            Reply::Number(select::group_distance(state, owner_of(state, scope)?, &argument, from)?)
        }
        SharedQuery::Variable { scope, name } => {
            select::select_variables(state, owner_of(state, scope)?, &name)?.into_reply(Reply::Text, Reply::Texts)
        }
        SharedQuery::Variables { scope, pattern } => {
            Reply::Texts(select::listed_variables(state, owner_of(state, scope)?, &pattern)?)
        }
        SharedQuery::Peek { queue, count } => {
            let items = queue_front(state, &queue, count.clamp(1, limits::QUEUE_VALUES_PER_CALL) as usize)?;
            let values: Vec<_> = items.into_iter().map(|item| item.value).collect();
            if values.iter().map(String::len).sum::<usize>() > limits::LISTED_VALUES_BYTES {
                let message = format!("the values are past the limit of {} bytes", limits::LISTED_VALUES_BYTES);
                return Err(RefusalKind::Invalid.because(message).into());
            }
            Reply::Names(values)
        }
    })
}

/// At least one item.
fn queue_front(state: &State, queue: &str, count: usize) -> Handled<Vec<QueueItem>> {
    match state.store().queue_front(queue, count)? {
        items if items.is_empty() => Err(RefusalKind::NotFound.because(format!("queue `{queue}` is empty")).into()),
        items => Ok(items),
    }
}

pub(super) fn create_semaphores(
    state: &mut State,
    owner: Owner,
    values: Vec<(String, i64)>,
    conflict: Option<ConflictAction>,
) -> Handled<Effective> {
    let values: Vec<_> = values.into_iter().map(|(name, value)| (stored_name(state, owner, &name), value)).collect();
    let names: Vec<_> = values.iter().map(|(name, _)| name.as_str()).collect();
    names.iter().try_for_each(|name| check_name(name))?;
    let stored = state.store().semaphores_named(owner, &names)?;
    let mut wanted = wanted_semaphores(&stored, values, conflict)?;
    wanted.iter().try_for_each(|(name, value)| state.create_semaphore(owner, name, *value))?;
    wanted.retain(|name, _| !stored.contains_key(name));
    let trace = Trace::Created(owner, wanted.into_iter().take(NAMES_TRACED).collect());
    Ok(Effective { trace, ..Effective::within(owner) })
}

fn accept_staged_semaphores(state: &mut State, owner: Owner, created: Vec<(String, i64)>) -> Handled<Effective> {
    state.edit_staged_list().phase = ListPhase::Accepted;
    Ok(Effective { trace: Trace::Created(owner, created), ..Effective::within(owner) })
}

/// Those of `values` that must be written.
pub(super) fn wanted_semaphores(
    stored: &BTreeMap<String, i64>,
    values: Vec<(String, i64)>,
    conflict: Option<ConflictAction>,
) -> Result<BTreeMap<String, i64>, Refusal> {
    let mut wanted = BTreeMap::new();
    for (name, value) in values {
        match (wanted.get(&name).or(stored.get(&name)), conflict) {
            (None, _) | (_, Some(ConflictAction::Overwrite)) => drop(wanted.insert(name, value)),
            (_, Some(ConflictAction::Ignore)) => {}
            (Some(old), None) => {
                let message =
                    format!("semaphore `{name}` exists, at {old}; conflict_action may say IGNORE or OVERWRITE");
                return Err(RefusalKind::Clash.because(message));
            }
        }
    }
    Ok(wanted)
}

/// A regex takes the engine's own counters only if it names their kind, since a limit rests on them.
fn delete_semaphores(state: &mut State, owner: Owner, pattern: &Name) -> Handled<Effective> {
    let is_spared = |name: &str| {
        ["vtask_size", "node_progress"].iter().any(|kind| is_counter_of(kind, name) && !pattern.text.contains(kind))
    };
    let selected = select::select_semaphores(state, owner, pattern, false)?.into_members().into_iter();
    let mut names: Vec<_> =
        selected.map(|(name, _)| stored_name(state, owner, &name)).filter(|name| !is_spared(name)).collect();
    names.iter().try_for_each(|name| state.set_semaphore(owner, name, None))?;
    names.truncate(NAMES_TRACED);
    Ok(Effective { trace: Trace::Deleted(owner, names), ..Effective::within(owner) })
}

fn sum(name: &str, value: i64, delta: i64) -> Result<i64, Refusal> {
    let overflow = || RefusalKind::Invalid.because(format!("semaphore `{name}` would pass the limit of 64 bits"));
    value.checked_add(delta).ok_or_else(overflow)
}

fn write_sum(state: &mut State, owner: Owner, name: &str, value: i64, is_new: bool) -> Stored<()> {
    if is_new { state.create_semaphore(owner, name, value) } else { state.set_semaphore(owner, name, Some(value)) }
}

fn add_to(state: &mut State, owner: Owner, mut selection: Selection<i64>, delta: i64) -> Handled<Effective> {
    for (name, value) in selection.members_mut() {
        *value = sum(name, *value, delta)?;
    }
    let (mut deltas, is_new) = (Vec::new(), matches!(selection, Selection::Missing(_)));
    for (name, value) in selection.members_mut() {
        let name = stored_name(state, owner, name);
        write_sum(state, owner, &name, *value, is_new)?;
        deltas.push((name, delta));
    }
    let reply = selection.into_reply(Reply::Number, Reply::Numbers);
    Ok(Effective { reply, trace: Trace::Added(owner, deltas), ..Effective::within(owner) })
}

fn add_to_each(
    state: &mut State,
    owner: Owner,
    deltas: BTreeMap<String, i64>,
    auto_create: bool,
) -> Handled<Effective> {
    if deltas.len() > limits::SEMAPHORES_PER_ADD {
        let message = format!("{} semaphores are past the limit of {}", deltas.len(), limits::SEMAPHORES_PER_ADD);
        return Err(RefusalKind::Invalid.because(message).into());
    }
    let stored_deltas: Vec<_> = deltas.iter().map(|(name, delta)| (stored_name(state, owner, name), *delta)).collect();
    let names: Vec<_> = stored_deltas.iter().map(|(name, _)| name.as_str()).collect();
    let before = state.store().semaphores_named(owner, &names)?;
    let mut after = before.clone();
    for (name, delta) in &stored_deltas {
        check_name(name)?;
        let value = after.get(name).copied().or(auto_create.then_some(0));
        let value = value.ok_or_else(|| select::not_found("semaphore", name))?;
        after.insert(name.clone(), sum(name, value, *delta)?);
    }
    after.iter().try_for_each(|(name, value)| write_sum(state, owner, name, *value, !before.contains_key(name)))?;
    let reply = Reply::Numbers(deltas.into_keys().zip(names.iter().map(|name| after[*name])).collect());
    Ok(Effective { reply, trace: Trace::Added(owner, stored_deltas), ..Effective::within(owner) })
}
