//! A map in memory whose changed entries are written to the store when the batch commits.

use super::{Store, Stored};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, Index};

/// The saved part, to which it derefs, and a live part that a restart builds afresh.
pub(crate) struct Entry<S, L> {
    saved: S,
    pub live: L,
}

impl<S, L> Deref for Entry<S, L> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.saved
    }
}

pub(crate) struct Table<K, S, L = ()> {
    kind: &'static str,
    entries: BTreeMap<K, Entry<S, L>>,
    changed: BTreeSet<K>,
}

impl<K, S, L> Default for Table<K, S, L> {
    fn default() -> Self {
        Self { kind: "record", entries: BTreeMap::new(), changed: BTreeSet::new() }
    }
}

impl<K, S, L> Table<K, S, L>
where
    K: Ord + Clone + Serialize + DeserializeOwned,
    S: Serialize + DeserializeOwned,
    L: Default,
{
    pub fn load(store: &dyn Store, kind: &'static str) -> Stored<Self> {
        let mut entries = BTreeMap::new();
        for (key, value) in store.documents(kind)? {
            entries.insert(
                serde_json::from_str(&key)?,
                Entry { saved: serde_json::from_str(&value)?, live: L::default() },
            );
        }
        Ok(Self { kind, entries, changed: BTreeSet::new() })
    }

    pub fn save(&mut self, store: &mut dyn Store) -> Stored<()> {
        for key in std::mem::take(&mut self.changed) {
            let value = self.entries.get(&key).map(|entry| serde_json::to_string(&entry.saved)).transpose()?;
            store.put_document(self.kind, &serde_json::to_string(&key)?, value.as_deref())?;
        }
        Ok(())
    }

    pub fn has_unsaved(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn insert(&mut self, key: K, saved: S) {
        self.changed.insert(key.clone());
        self.entries.insert(key, Entry { saved, live: L::default() });
    }

    pub fn remove(&mut self, key: &K) -> Option<Entry<S, L>> {
        let entry = self.entries.remove(key)?;
        self.changed.insert(key.clone());
        Some(entry)
    }

    pub fn edit(&mut self, key: &K) -> &mut S {
        self.changed.insert(key.clone());
        &mut self.entry(key).saved
    }

    /// For fields of the saved part that are skipped when it is written.
    pub fn unsaved(&mut self, key: &K) -> &mut S {
        &mut self.entry(key).saved
    }

    pub fn live(&mut self, key: &K) -> &mut L {
        &mut self.entry(key).live
    }

    pub fn ids(&self) -> Vec<K> {
        self.entries.keys().cloned().collect()
    }

    fn entry(&mut self, key: &K) -> &mut Entry<S, L> {
        self.entries.get_mut(key).unwrap_or_else(|| panic!("an unknown {} is referred to", self.kind))
    }
}

/// Reading is that of a plain map.
impl<K, S, L> Deref for Table<K, S, L> {
    type Target = BTreeMap<K, Entry<S, L>>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl<K: Ord, S, L> Index<&K> for Table<K, S, L> {
    type Output = Entry<S, L>;

    #[track_caller]
    fn index(&self, key: &K) -> &Entry<S, L> {
        match self.entries.get(key) {
            Some(entry) => entry,
            None => panic!("an unknown {} is referred to", self.kind),
        }
    }
}

/// Makes the set hold the item, or not.
pub(super) fn keep<T: Ord>(set: &mut BTreeSet<T>, item: T, wanted: bool) {
    if wanted {
        set.insert(item);
    } else {
        set.remove(&item);
    }
}
