//! Keeping `explain` short: equal reasons are given once, and many of one kind are given as one example.

use super::stalls;
use crate::state::State;
use scalebox_model::*;
use scalebox_protocol::Waiting;
use std::collections::BTreeMap;
use std::mem::{Discriminant, discriminant};

/// Beyond this many, the reasons of one kind are not listed.
pub(super) const REASONS_LISTED: usize = 5;

/// The reasons of one module.
#[derive(Default)]
pub(super) struct ReasonGroups {
    kinds: Vec<Kind>,
    sets_added: usize,
}

/// Reasons that differ only in names and numbers, and agree on whether they will pass.
struct Kind {
    key: (Discriminant<Wait>, bool, bool),
    by_text: BTreeMap<String, Waiting>,
    /// A task counts once, however many of the reasons hold it.
    tasks: u64,
    last_set: usize,
    unlisted: u64,
}

impl ReasonGroups {
    /// Takes all the reasons of one set of tasks.
    pub fn add(&mut self, state: &State, entries: impl IntoIterator<Item = Waiting>) {
        self.sets_added += 1;
        for entry in entries {
            let key = (discriminant(&entry.reason), entry.reason.passes_by_itself(), stalls::will_pass(state, &entry));
            let index = self.kinds.iter().position(|kind| kind.key == key).unwrap_or_else(|| {
                self.kinds.push(Kind { key, by_text: BTreeMap::new(), tasks: 0, last_set: 0, unlisted: 0 });
                self.kinds.len() - 1
            });
            let kind = &mut self.kinds[index];
            if std::mem::replace(&mut kind.last_set, self.sets_added) != self.sets_added {
                kind.tasks += entry.tasks;
            }
            let empty = || Waiting { tasks: 0, hosts: Vec::new(), ..entry.clone() };
            let merged = kind.by_text.entry(entry.reason.to_string()).or_insert_with(empty);
            merged.tasks += entry.tasks;
            merged.hosts.extend(entry.hosts);
        }
    }

    /// Counts further reasons like `example` without spelling them out. More than are listed must have been added.
    pub fn add_alike(&mut self, example: &Wait, reasons: u64, tasks: u64) {
        if let Some(kind) = self.kinds.iter_mut().find(|kind| kind.key.0 == discriminant(example)) {
            kind.unlisted += reasons;
            kind.tasks += tasks;
        }
    }

    pub fn into_entries(self) -> impl Iterator<Item = Waiting> {
        let mut listed = BTreeMap::new();
        for Kind { mut by_text, tasks, unlisted, .. } in self.kinds {
            if by_text.len() > REASONS_LISTED
                && let Some((text, mut first)) = by_text.pop_first()
            {
                (first.tasks, first.alike) = (tasks, by_text.len() as u64 + unlisted);
                first.hosts.extend(by_text.into_values().flat_map(|entry| entry.hosts));
                listed.insert(text, first);
            } else {
                listed.append(&mut by_text);
            }
        }
        listed.into_values().map(|mut entry| {
            entry.hosts.sort();
            entry.hosts.dedup();
            entry
        })
    }
}
