//! Finding tasks by the hash of their identity.
//!
//! An ordinary index on a hash takes a random page write per task. Here the newest tasks' hashes stay in memory, where
//! they can be rebuilt from the tasks' rows, and are then written once, as a sorted run per module with a Bloom
//! filter. Adding a task that is new, as nearly all are, reads and writes nothing.

use crate::sql::{Connection, values};
use scalebox_engine::{Stored, Task};
use scalebox_model::{AppId, ModuleId, TaskId, Text};
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};

/// How many tasks may be added before their hashes are written. It bounds memory, and the rows read after a restart.
const OPEN_TASKS: u64 = 1 << 18;
const ENTRIES_PER_BUCKET: usize = 120;
/// Sixteen bits per entry: about one false hit in 250 look-ups of a run.
const ENTRIES_PER_WORD: usize = 4;
const BITS_SET: u32 = 6;
/// A run is written anew once no more than this many of its tasks are left.
const FEW_ENTRIES: usize = 4_000;

pub(crate) struct Identities {
    open_tasks: u64,
    /// Tasks up to this id are in runs.
    sealed: TaskId,
    open: BTreeMap<ModuleId, OpenRun>,
    /// Loaded for modules that have been asked about since the last seal.
    runs: BTreeMap<ModuleId, Vec<Run>>,
}

#[derive(Default)]
struct OpenRun {
    app: AppId,
    entries: Vec<(u64, TaskId)>,
    /// Where a hash last stands in `entries`, and for a hash that stands there twice, where it stood before.
    last: HashMap<u64, u32, foldhash::fast::FixedState>,
    earlier: BTreeMap<u32, u32>,
}

struct Run {
    id: TaskId,
    buckets: u64,
    filter: Vec<u64>,
}

impl OpenRun {
    fn push(&mut self, app: AppId, hash: i64, task: TaskId) {
        let index = self.entries.len() as u32;
        self.app = app;
        self.entries.push((hash as u64, task));
        self.earlier.extend(self.last.insert(hash as u64, index).map(|earlier| (index, earlier)));
    }

    fn find(&self, hash: u64) -> impl Iterator<Item = TaskId> {
        let indexes = std::iter::successors(self.last.get(&hash), |index| self.earlier.get(index));
        indexes.map(|index| self.entries[*index as usize].1)
    }
}

/// Maps a hash to `0..count` and keeps the order, so that a sorted run splits into buckets without a gap.
fn share(hash: u64, count: u64) -> u64 {
    ((u128::from(hash) * u128::from(count)) >> 64) as u64
}

fn filter_bits(hash: u64) -> u64 {
    (0..BITS_SET).fold(0, |bits, index| bits | 1 << (hash >> (6 * index) & 63))
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word))
}

impl Identities {
    pub fn load(database: &(dyn Connection + 'static)) -> Stored<Self> {
        let sealed = database.one("SELECT task FROM identities_sealed", &[], |mut row| row.take())?.unwrap_or_default();
        let mut open: BTreeMap<_, OpenRun> = BTreeMap::new();
        let sql = "SELECT module, app, identity, id FROM tasks WHERE id > ?1 AND identity IS NOT NULL";
        database.scan(sql, values![sealed], &mut |mut row| {
            open.entry(row.take()?).or_default().push(row.take()?, row.take()?, row.take()?);
            Ok(true)
        })?;
        Ok(Self { open_tasks: OPEN_TASKS, sealed, open, runs: BTreeMap::new() })
    }

    /// It may give tasks that have been deleted, and never leaves one out.
    pub fn find(&mut self, database: &(dyn Connection + 'static), module: ModuleId, hash: i64) -> Stored<Vec<TaskId>> {
        let hash = hash as u64;
        let mut found: Vec<_> = self.open.get(&module).into_iter().flat_map(|run| run.find(hash)).collect();
        if let Entry::Vacant(unloaded) = self.runs.entry(module) {
            let sql = "SELECT run, buckets, filter FROM identity_runs WHERE module = ?1";
            unloaded.insert(database.all(sql, values![module], |mut row| {
                Ok(Run { id: row.take()?, buckets: row.take()?, filter: words(row.take()?).collect() })
            })?);
        }
        let bits = filter_bits(hash);
        for run in self.runs[&module]
            .iter()
            .filter(|run| run.filter[share(hash, run.filter.len() as u64) as usize] & bits == bits)
        {
            let sql = "SELECT entries FROM identity_buckets WHERE module = ?1 AND run = ?2 AND bucket = ?3";
            let bucket: Option<Text> =
                database.one(sql, values![module, run.id, share(hash, run.buckets)], |mut row| row.take())?;
            let entries: Vec<_> = words(&bucket.unwrap_or_default().0).collect();
            found.extend(
                entries.as_chunks().0.iter().filter(|[entry, _]| *entry == hash).map(|[_, task]| TaskId(*task)),
            );
        }
        Ok(found)
    }

    /// For tasks that have just been inserted, in id order, in a transaction that is open.
    pub fn add(&mut self, database: &dyn Connection, tasks: &[Task]) -> Stored<()> {
        for task in tasks {
            if let Some(hash) = task.identity {
                self.open.entry(task.module).or_default().push(task.app, hash, task.id);
            }
        }
        match tasks.last() {
            Some(last) if last.id.0 >= self.sealed.0 + self.open_tasks => self.seal(database, last.id),
            _ => Ok(()),
        }
    }

    pub fn forget_app(&mut self, app: AppId) {
        self.open.retain(|_, run| run.app != app);
        self.runs.clear();
    }

    /// Shrinks or drops the app's runs up to `last` whose tasks have nearly all been deleted.
    pub fn compact(&mut self, database: &(dyn Connection + 'static), app: AppId, last: TaskId) -> Stored<()> {
        let sql = "SELECT module, run, buckets FROM identity_runs WHERE app = ?1 AND run <= ?2 ORDER BY module, run";
        let runs: Vec<(ModuleId, TaskId, usize)> = database
            .all(sql, values![app, last], |mut row| Ok((row.take()?, row.take()?, row.take::<u64>()? as usize)))?;
        let mut starts = BTreeMap::new();
        for (module, run, buckets) in runs {
            let after = starts.insert(module, run).unwrap_or_default();
            let sql = "SELECT identity, id FROM tasks WHERE app = ?1 AND id > ?2 AND id <= ?3 AND +module = ?4 \
                       AND identity IS NOT NULL ORDER BY id";
            let left = database.first(FEW_ENTRIES + 1, sql, values![app, after, run, module], |mut row| {
                Ok((row.take::<i64>()? as u64, row.take()?))
            })?;
            if left.len() <= FEW_ENTRIES && left.len().div_ceil(ENTRIES_PER_BUCKET) < buckets {
                database.execute("DELETE FROM identity_runs WHERE module = ?1 AND run = ?2", values![module, run])?;
                database
                    .execute("DELETE FROM identity_buckets WHERE module = ?1 AND run = ?2", values![module, run])?;
                self.runs.remove(&module);
                if !left.is_empty() {
                    write_run(database, app, module, run, left)?;
                }
            }
        }
        Ok(())
    }

    fn seal(&mut self, database: &dyn Connection, last: TaskId) -> Stored<()> {
        self.runs.retain(|module, _| self.open.contains_key(module));
        for (module, OpenRun { app, entries, .. }) in std::mem::take(&mut self.open) {
            let run = write_run(database, app, module, last, entries)?;
            self.runs.entry(module).and_modify(|runs| runs.push(run));
        }
        self.sealed = last;
        database.execute("UPDATE identities_sealed SET task = ?1", values![last]).map(drop)
    }
}

fn write_run(
    database: &dyn Connection,
    app: AppId,
    module: ModuleId,
    id: TaskId,
    mut entries: Vec<(u64, TaskId)>,
) -> Stored<Run> {
    entries.sort_unstable();
    let buckets = entries.len().div_ceil(ENTRIES_PER_BUCKET) as u64;
    for bucket in entries.chunk_by(|a, b| share(a.0, buckets) == share(b.0, buckets)) {
        let bytes: Vec<_> = bucket.iter().flat_map(|(hash, task)| [*hash, task.0]).flat_map(u64::to_le_bytes).collect();
        let values = values![module, id, share(bucket[0].0, buckets), app, bytes.as_slice()];
        database.write_row("INSERT INTO identity_buckets VALUES (?1, ?2, ?3, ?4, ?5)", 0, values)?;
    }
    let mut filter = vec![0; entries.len().div_ceil(ENTRIES_PER_WORD)];
    for (hash, _) in entries {
        let word = share(hash, filter.len() as u64) as usize;
        filter[word] |= filter_bits(hash);
    }
    let bytes: Vec<_> = filter.iter().copied().flat_map(u64::to_le_bytes).collect();
    database.execute(
        "INSERT INTO identity_runs VALUES (?1, ?2, ?3, ?4, ?5)",
        values![module, id, app, buckets, bytes.as_slice()],
    )?;
    Ok(Run { id, buckets, filter })
}

#[cfg(test)]
mod tests {
    use super::*;
    use scalebox_engine::{Store, TaskState, TaskStore};

    fn task(id: u64, hash: i64) -> Task {
        Task {
            id: TaskId(id),
            app: AppId(1),
            module: ModuleId(1 + id / 70 % 2),
            state: TaskState::Ready,
            lane: Default::default(),
            sort_key: Vec::new(),
            identity: Some(hash),
            vtask: None,
            due: None,
            body: id.to_string().as_str().into(),
            headers: Default::default(),
            created: Default::default(),
            attempts: 0,
            attempt: None,
            outcome: None,
            host: None,
            extra: Default::default(),
        }
    }

    #[test]
    fn every_task_is_found_across_seals_rollbacks_and_collisions() {
        let mut random = fastrand::Rng::with_seed(7);
        let hashes: Vec<_> = (0..1_500).map(|_| random.i64(..)).collect();
        let mut store = crate::InMemory::new().unwrap().writer();
        let mut kept: Vec<Task> = Vec::new();
        for round in 0..30 {
            let ids = (1..=random.u64(1..200)).map(|offset| kept.len() as u64 + offset);
            let tasks: Vec<_> = ids.map(|id| task(id, hashes[random.usize(..hashes.len())])).collect();
            store.identities().unwrap().open_tasks = 700;
            store.insert_tasks(&tasks).unwrap();
            if round % 4 == 3 {
                store.rollback();
            } else {
                store.commit().unwrap();
                kept.extend(tasks);
            }
        }
        assert!(store.identities().unwrap().sealed.0 > 1_400);
        for (hash, module) in hashes.iter().flat_map(|hash| [(*hash, ModuleId(1)), (*hash, ModuleId(2))]) {
            let mut found = store.tasks_with_identity(module, hash).unwrap();
            found.sort_by_key(|task| task.id);
            let expected: Vec<_> =
                kept.iter().filter(|task| task.identity == Some(hash) && task.module == module).cloned().collect();
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn runs_shrink_with_their_tasks_and_still_find_those_that_are_left() {
        use scalebox_engine::HistoryStore;
        let mut store = crate::InMemory::new().unwrap().writer();
        store.identities().unwrap().open_tasks = 700;
        let tasks: Vec<_> = (1..=2_100).map(|id| task(id, (id as i64).wrapping_mul(i64::MAX / 1_001))).collect();
        tasks.chunks(700).for_each(|tasks| store.insert_tasks(tasks).unwrap());
        let (left, old): (Vec<_>, Vec<_>) = tasks.into_iter().partition(|task| [5, 6, 1_000].contains(&task.id.0));
        let old: Vec<_> = old.into_iter().map(|task| (task, Default::default())).collect();
        store.delete_old(AppId(1), &old, &[]).unwrap();
        store.trim_history(AppId(1), Default::default(), TaskId(2_100), 10).unwrap();
        let count = |mut row: crate::sql::Row| row.take::<u64>();
        assert_eq!(
            store.transaction().unwrap().one("SELECT count(*) FROM identity_buckets", &[], count).unwrap(),
            Some(2)
        );
        for task in left {
            assert_eq!(store.tasks_with_identity(task.module, task.identity.unwrap()).unwrap(), [task]);
        }
    }
}
