//! Semaphores, variables, globals and queues.

mod digest;
mod journal;
mod select;

pub(crate) use digest::{call_digest, digest};
pub(crate) use journal::{Calls, Effective};

use crate::{Engine, Handled, Owner, QueueItem, Stored, Trace};
use scalebox_model::*;
use scalebox_protocol::{Extreme, Name, Refusal, RefusalKind, Reply, Scope, SharedChange, SharedQuery};
use select::Selection;

/// The record of a call that creates or deletes semaphores names this many at most.
const NAMES_TRACED: usize = 10_000;

fn not_found(kind: &str, name: &str) -> Refusal {
    RefusalKind::NotFound.because(format!("there is no {kind} `{name}`"))
}

pub(crate) fn check_size(what: &str, text: &str, limit: usize) -> Result<(), Refusal> {
    match text.len() {
        size if size > limit => {
            Err(RefusalKind::Invalid.because(format!("a {what} of {size} bytes is past the limit of {limit}")))
        }
        _ => Ok(()),
    }
}

fn check_name(name: &str) -> Result<(), Refusal> {
    if name.is_empty() {
        return Err(RefusalKind::Invalid.because("a name cannot be empty"));
    }
    check_size("name", name, limits::NAME_BYTES)
}

/// Whether the engine keeps this semaphore as a counter of this kind, such as `host_vtask_size:fetch:n1`.
fn is_counter_of(kind: &str, name: &str) -> bool {
    let name = name.trim_start_matches(':').trim_start_matches("host_").trim_start_matches("slot_");
    name.strip_prefix(kind).is_some_and(|rest| rest.starts_with(':'))
}

impl Engine {
    pub(crate) fn owner_of(&self, scope: Scope) -> Handled<Owner> {
        Ok(match scope {
            Scope::Server => Owner::SERVER,
            Scope::App(app) => self.find_app(app).map(|_| Owner::app(app))?,
            Scope::Vtask(vtask) => Owner { app: self.find_vtask(vtask)?.app, vtask },
        })
    }

    pub(crate) fn change_shared(&mut self, change: SharedChange) -> Handled<Effective> {
        match change {
            SharedChange::CreateSemaphores { scope, values, conflict } => {
                self.create_semaphores(self.owner_of(scope)?, values, conflict)
            }
            SharedChange::AddToSemaphore { scope, name, delta, auto_create } => {
                let owner = self.owner_of(scope)?;
                let selection = self.select_semaphores(owner, &name, auto_create)?;
                self.add_to(owner, selection, delta)
            }
            SharedChange::StepGroup { scope, pattern, member } => {
                let owner = self.owner_of(scope)?;
                let selection = Selection::Many(vec![self.group_extreme(owner, &pattern, member)?]);
                self.add_to(owner, selection, if member == Extreme::Min { 1 } else { -1 })
            }
            SharedChange::DeleteSemaphore { scope, name } => self.delete_semaphores(self.owner_of(scope)?, &name),
            SharedChange::SetVariable { scope, name, value } => {
                check_name(&name).and(check_size("value", &value, limits::VALUE_BYTES))?;
                let owner = self.owner_of(scope)?;
                self.store.put_variable(owner, &name, Some(&value))?;
                Ok(Effective::within(owner))
            }
            SharedChange::DeleteVariable { scope, name } => {
                let owner = self.owner_of(scope)?;
                for name in self.select_variable_names(owner, &name)? {
                    self.store.put_variable(owner, &name, None)?;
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
                let seq = self.next_id(|ids| &mut ids.queue_item);
                self.store.push_item(&QueueItem { queue, priority, seq, value })?;
                Ok(Reply::Done.into())
            }
            SharedChange::Pull { queue } => {
                let item = self.queue_front(&queue)?;
                self.store.remove_item(&item)?;
                Ok(Effective { reply: Reply::Text(item.value.clone()), trace: Trace::Pulled(item), vtask: None })
            }
        }
    }

    pub(crate) fn query_shared(&self, query: SharedQuery) -> Handled<Reply> {
        Ok(match query {
            SharedQuery::Semaphore { scope, name, auto_create } => self
                .select_semaphores(self.owner_of(scope)?, &name, auto_create)?
                .into_reply(Reply::Number, Reply::Numbers),
            SharedQuery::Semaphores { scope, pattern } => {
                Reply::Numbers(self.matching_semaphores(self.owner_of(scope)?, &pattern)?)
            }
            SharedQuery::GroupExtreme { scope, pattern, member } => {
                Reply::Numbers(vec![self.group_extreme(self.owner_of(scope)?, &pattern, member)?])
            }
            SharedQuery::GroupDistance { scope, argument, from } => {
                Reply::Number(self.group_distance(self.owner_of(scope)?, &argument, from)?)
            }
            SharedQuery::Variable { scope, name } => {
                self.select_variables(self.owner_of(scope)?, &name)?.into_reply(Reply::Text, Reply::Texts)
            }
            SharedQuery::Variables { scope, pattern } => {
                Reply::Texts(self.listed_variables(self.owner_of(scope)?, &pattern)?)
            }
            SharedQuery::Peek { queue } => Reply::Text(self.queue_front(&queue)?.value),
        })
    }

    fn queue_front(&self, queue: &str) -> Handled<QueueItem> {
        Ok(self
            .store
            .queue_front(queue)?
            .ok_or_else(|| RefusalKind::NotFound.because(format!("queue `{queue}` is empty")))?)
    }

    fn create_semaphores(
        &mut self,
        owner: Owner,
        values: Vec<(String, i64)>,
        conflict: Option<ConflictAction>,
    ) -> Handled<Effective> {
        let names: Vec<_> = values.iter().map(|(name, _)| name.as_str()).collect();
        names.iter().try_for_each(|name| check_name(name))?;
        let (stored, mut wanted) = (self.store.semaphores_named(owner, &names)?, std::collections::BTreeMap::new());
        for (name, value) in values {
            match (wanted.get(&name).or(stored.get(&name)), conflict) {
                (None, _) | (_, Some(ConflictAction::Overwrite)) => drop(wanted.insert(name, value)),
                (_, Some(ConflictAction::Ignore)) => {}
                (Some(old), None) => {
                    let message =
                        format!("semaphore `{name}` exists, at {old}; conflict_action may say IGNORE or OVERWRITE");
                    return Err(RefusalKind::Clash.because(message).into());
                }
            }
        }
        wanted.iter().try_for_each(|(name, value)| self.create_semaphore(owner, name, *value))?;
        wanted.retain(|name, _| !stored.contains_key(name));
        let trace = Trace::Created(owner, wanted.into_iter().take(NAMES_TRACED).collect());
        Ok(Effective { trace, ..Effective::within(owner) })
    }

    /// A regex takes the engine's own counters only if it names their kind, since a limit rests on them.
    fn delete_semaphores(&mut self, owner: Owner, pattern: &Name) -> Handled<Effective> {
        let is_spared = |name: &str| {
            ["vtask_size", "node_progress"].iter().any(|kind| is_counter_of(kind, name) && !pattern.text.contains(kind))
        };
        let selected = self.select_semaphores(owner, pattern, false)?.into_members().into_iter();
        let mut names: Vec<_> = selected.map(|(name, _)| name).filter(|name| !is_spared(name)).collect();
        names.iter().try_for_each(|name| self.set_semaphore(owner, name, None))?;
        names.truncate(NAMES_TRACED);
        Ok(Effective { trace: Trace::Deleted(owner, names), ..Effective::within(owner) })
    }

    fn add_to(&mut self, owner: Owner, mut selection: Selection<i64>, delta: i64) -> Handled<Effective> {
        for (name, value) in selection.members_mut() {
            let overflow =
                || RefusalKind::Invalid.because(format!("semaphore `{name}` would pass the limit of 64 bits"));
            *value = value.checked_add(delta).ok_or_else(overflow)?;
        }
        let (mut deltas, is_new) = (Vec::new(), matches!(selection, Selection::Missing(_)));
        for (name, value) in selection.members_mut() {
            if is_new {
                self.create_semaphore(owner, name, *value)?;
            } else {
                self.set_semaphore(owner, name, Some(*value))?;
            }
            deltas.push((name.clone(), delta));
        }
        let reply = selection.into_reply(Reply::Number, Reply::Numbers);
        Ok(Effective { reply, trace: Trace::Added(owner, deltas), ..Effective::within(owner) })
    }

    /// Gives the values before and after.
    pub(crate) fn add_if_exists(&mut self, owner: Owner, name: &str, delta: i64) -> Stored<Option<(i64, i64)>> {
        let Some(old) = self.store.semaphore(owner, name)? else { return Ok(None) };
        let new = old.saturating_add(delta);
        self.set_semaphore(owner, name, Some(new)).map(|()| Some((old, new)))
    }

    /// Its serial number tells it from an earlier semaphore of the same name, for which tasks have recorded calls.
    fn create_semaphore(&mut self, owner: Owner, name: &str, value: i64) -> Stored<()> {
        let serial = self.next_id(|ids| &mut ids.semaphore);
        self.store.create_semaphore(owner, name, value, serial)?;
        self.on_semaphore_change(owner, name, Some(value))
    }

    pub(crate) fn set_semaphore(&mut self, owner: Owner, name: &str, value: Option<i64>) -> Stored<()> {
        self.store.put_semaphore(owner, name, value)?;
        self.on_semaphore_change(owner, name, value)
    }

    /// Some semaphores are gates.
    fn on_semaphore_change(&mut self, owner: Owner, name: &str, value: Option<i64>) -> Stored<()> {
        let Some(app) = self.apps.get(&owner.app).filter(|_| owner == Owner::app(owner.app)) else { return Ok(()) };
        let mut parts = name.splitn(3, ':');
        let (kind, module, place) = (parts.next().unwrap_or_default(), parts.next(), parts.next().unwrap_or_default());
        let Some(module) = module.and_then(|module| app.live.modules.get(module)).copied() else { return Ok(()) };
        let spot = match kind {
            "node_progress" => {
                self.on_progress_change(module, place, value);
                return Ok(());
            }
            "host_vtask_size" => crate::Spot::Host(place.into()),
            "slot_vtask_size" => place.parse().map(crate::Spot::Slot).unwrap_or_default(),
            "vtask_size" => crate::Spot::Any,
            _ => return Ok(()),
        };
        self.apps.live(&owner.app).version += 1;
        self.wake_spot(module, &spot);
        Ok(())
    }
}
