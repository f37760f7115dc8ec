//! The counts that tell when a group is complete, and the events by which tasks hear of those that they depend on.
//!
//! An upstream task is counted in one group of each barrier that it feeds: the one that has just those of the `by`
//! fields that the task has and passes on. A gather is complete when its own group is, and each group with fewer fields.

use super::{
    GroupKey, Lineage, Node, Progress, Relation, State, StateChange, Stored, Task, TaskList, TaskState, is_default,
    keep, result_hash,
};
use scalebox_model::*;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, VecDeque, btree_map};
use std::sync::Arc;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Group {
    /// The upstream tasks that have not succeeded, members among them.
    #[serde(skip_serializing_if = "is_default")]
    pub open: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub failed: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub cancelled: u64,
    /// The tasks of the module that the barrier names, and those of them that have succeeded.
    #[serde(skip_serializing_if = "is_default")]
    pub members: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub succeeded: u64,
    /// For `after`: the sum of their result hashes.
    #[serde(skip_serializing_if = "is_default")]
    pub hash: u128,
    /// The least of their orders, and all of their pasts.
    #[serde(skip_serializing_if = "is_default")]
    pub order: Option<Vec<u64>>,
    #[serde(skip_serializing_if = "is_default")]
    pub past: BTreeSet<ModuleId>,
    /// Whether its lists of dependents and watchers need a look when it changes.
    #[serde(skip_serializing_if = "is_default")]
    pub has_released: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub is_watched: bool,
}

impl Group {
    pub fn is_complete(&self) -> bool {
        self.open + self.failed + self.cancelled == 0
    }
}

/// Something that `ops::graph` must follow up before any task starts.
pub(crate) enum GraphEvent {
    /// The task has come to a state from which it could start, and something may forbid that.
    Entered(TaskId),
    /// A task whose module has followers has succeeded.
    Succeeded(Box<Task>),
    /// A group has its first member, which has these fields and this past.
    Formed {
        waiter: ModuleId,
        fields: Fields,
        past: BTreeSet<ModuleId>,
    },
    /// The app's input may have ended.
    InputChanged(AppId),
    Walk(AppId, Walk),
}

/// Something to do for each task of a list, which may take many turns.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Walk {
    pub node: Node,
    pub step: Step,
    pub after: TaskId,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Step {
    /// The node runs again, so its children go until it makes them anew.
    Withdraw,
    /// The node has changed after its dependents were let go.
    Reset,
    /// Looks again at its dependents, or at its watchers.
    Review,
    Wake,
    /// Adds these to the counts of the lines that wait for the node.
    Count {
        unmet: i64,
        cancelled: i64,
        hash: u128,
    },
}

impl Walk {
    pub fn new(node: Node, step: Step) -> Self {
        Self { node, step, after: TaskId(0) }
    }

    pub fn list(&self) -> TaskList {
        let relation = match self.step {
            Step::Withdraw => Relation::Children,
            Step::Wake => Relation::Watchers,
            Step::Reset | Step::Review | Step::Count { .. } => Relation::Dependents,
        };
        TaskList(self.node, relation)
    }

    /// Until such a walk has ended, some tasks look ready or done that are not.
    pub fn takes_back(&self) -> bool {
        matches!(self.step, Step::Withdraw | Step::Reset | Step::Count { unmet: 1.., .. })
    }
}

#[derive(Default)]
pub(super) struct Groups {
    /// Those that this batch has changed. They are written when it commits.
    changed: BTreeMap<GroupKey, (AppId, Group)>,
    events: VecDeque<GraphEvent>,
    pub apps_with_walks: BTreeSet<AppId>,
}

/// A task as it was before a move.
pub(super) struct Before {
    state: TaskState,
    lineage: Option<Arc<Lineage>>,
    overwrites: u32,
}

impl Before {
    pub const NOTHING: Self = Self { state: TaskState::Staged, lineage: None, overwrites: 0 };

    pub fn of(task: &Task) -> Self {
        Self { state: task.state, lineage: task.extra.lineage.clone(), overwrites: task.extra.overwrites }
    }
}

impl GroupKey {
    pub(crate) fn of(parts: &impl Serialize) -> Self {
        Self(xxhash_rust::xxh3::xxh3_128(&postcard::to_stdvec(parts).expect("plain data")))
    }

    pub(crate) fn of_ancestor(waiter: ModuleId, ancestor: TaskId) -> Self {
        Self::of(&(waiter, "per", ancestor))
    }

    pub(crate) fn of_after(waiter: ModuleId) -> Self {
        Self::of(&(waiter, "after"))
    }

    /// With the values of those of `by` that are in both `mask` and `fields`.
    pub(crate) fn of_fields(waiter: ModuleId, by: &[String], mask: u64, fields: &Fields) -> Self {
        Self::of(&(waiter, "by", Vec::from_iter(selected_fields(by, mask, fields))))
    }
}

pub(crate) fn selected_fields<'a>(
    by: &'a [String],
    mask: u64,
    fields: &'a Fields,
) -> impl Iterator<Item = (&'a String, &'a String)> {
    let names = by.iter().enumerate().filter(move |(bit, _)| mask & 1 << bit != 0);
    names.filter_map(|(_, name)| fields.get_key_value(name))
}

impl State {
    /// None in an app with no `from`, `gather` or `after`.
    pub fn wired_stage(&self, module: ModuleId) -> Option<&Stage> {
        let module = self.module(module);
        self.app(module.app).live.wiring.stages.get(module.live.stage)
    }

    pub fn peek_group(&self, app: AppId, key: GroupKey) -> Stored<Cow<'_, Group>> {
        Ok(match self.groups.changed.get(&key) {
            Some((_, group)) => Cow::Borrowed(group),
            None => Cow::Owned(self.graph_record(app, Node::Group(key))?.unwrap_or_default()),
        })
    }

    pub fn group_mut(&mut self, app: AppId, key: GroupKey) -> Stored<&mut Group> {
        let (_, group) = match self.groups.changed.entry(key) {
            btree_map::Entry::Occupied(entry) => entry.into_mut(),
            btree_map::Entry::Vacant(entry) => {
                let stored = self.store.graph_record(app, Node::Group(key))?;
                entry.insert((app, stored.map(|json| serde_json::from_str(&json)).transpose()?.unwrap_or_default()))
            }
        };
        Ok(group)
    }

    pub fn graph_record<T: serde::de::DeserializeOwned>(&self, app: AppId, node: Node) -> Stored<Option<T>> {
        Ok(self.store.graph_record(app, node)?.map(|json| serde_json::from_str(&json)).transpose()?)
    }

    pub fn put_graph_record(&mut self, app: AppId, node: Node, record: &impl Serialize) -> Stored<()> {
        self.store.put_graph_record(app, node, Some(&serde_json::to_string(record)?))
    }

    pub fn save_groups(&mut self) -> Stored<()> {
        let mut changed = std::mem::take(&mut self.groups.changed).into_iter();
        changed.try_for_each(|(key, (app, group))| self.put_graph_record(app, Node::Group(key), &group))
    }

    pub(super) fn has_unsaved_groups(&self) -> bool {
        !self.groups.changed.is_empty()
    }

    pub fn next_graph_event(&mut self) -> Option<GraphEvent> {
        self.groups.events.pop_front()
    }

    pub fn has_graph_events(&self) -> bool {
        !self.groups.events.is_empty()
    }

    pub(super) fn note_app_edit(&mut self, app: AppId) {
        if !self.app(app).awaited_inputs.is_empty() {
            self.groups.events.push_back(GraphEvent::InputChanged(app));
        }
    }

    pub fn begin_walk(&mut self, app: AppId, walk: Walk) {
        self.groups.events.push_back(GraphEvent::Walk(app, walk));
    }

    /// Keeps the rest of a walk for a later turn.
    pub fn put_off_walk(&mut self, app: AppId, walk: Walk) -> Stored<()> {
        let walks = &mut self.catalog.apps.edit(&app).walks;
        let number = walks.end;
        walks.end += 1;
        self.groups.apps_with_walks.insert(app);
        self.put_graph_record(app, Node::Walk(number), &walk)
    }

    /// Takes up to `most` of the walks that one app has put off, and begins them again.
    pub fn resume_walks(&mut self, most: u64) -> Stored<Option<AppId>> {
        let Some(&app) = self.groups.apps_with_walks.first() else { return Ok(None) };
        let walks = &mut self.catalog.apps.edit(&app).walks;
        let taken = walks.start..walks.end.min(walks.start + most);
        walks.start = taken.end;
        keep(&mut self.groups.apps_with_walks, app, !walks.is_empty());
        self.touch_app(app);
        for number in taken {
            let walk = self.graph_record(app, Node::Walk(number))?;
            self.groups.events.extend(walk.map(|walk| GraphEvent::Walk(app, walk)));
            self.store.put_graph_record(app, Node::Walk(number), None)?;
        }
        Ok(Some(app))
    }

    /// The app starts no task until this attempt, whose task has been taken back, has ended.
    pub fn await_withdrawn(&mut self, app: AppId, attempt: AttemptId) {
        self.catalog.apps.live(&app).withdrawn_attempts.insert(attempt);
    }

    pub(super) fn note_fenced_end(&mut self, slot: SlotId, attempt: AttemptId) {
        let app = self.app_of_slot(slot);
        if self.catalog.apps.live(&app).withdrawn_attempts.remove(&attempt) {
            self.touch_app(app);
            self.note(StateChange::App(app));
        }
    }

    /// Counts a task's arrival or move in its groups, and tells whoever depends on it.
    pub(super) fn note_move(&mut self, task: &Task, before: &Before) -> Stored<()> {
        if task.extra.lineage.is_none() && before.lineage.is_none() && !task.extra.has_dependents {
            return Ok(());
        }
        let (old, new) = (Progress::from(before.state), Progress::from(task.state));
        if old != new || before.lineage != task.extra.lineage {
            // The new comes first, so that no group looks complete or empty in between.
            self.count_in_groups(task, new, task.lineage(), 1)?;
            self.count_in_groups(task, old, before.lineage.as_deref(), -1)?;
        }
        let is_undone = old != new && (old == Progress::Succeeded || new == Progress::Absent);
        let runs_anew = old != Progress::Absent && (is_undone || task.extra.overwrites > before.overwrites);
        if let Some(stage) = self.wired_stage(task.module) {
            if old != new && new == Progress::Succeeded && !stage.followers.is_empty() {
                self.groups.events.push_back(GraphEvent::Succeeded(task.clone().into()));
            } else if runs_anew && task.attempts > 0 {
                self.begin_walk(task.app, Walk::new(Node::Task(task.id), Step::Withdraw));
            }
        }
        if old != new {
            self.tell_dependents(task, before);
        }
        let could_start = matches!(task.state, TaskState::Ready | TaskState::AwaitsPermit);
        let is_counting = task.line().is_some_and(|line| line.unmet > 0 && line.cancelled <= 0);
        let may_be_let_go = task.state == TaskState::Blocked && !is_counting;
        if could_start && (task.is_waiting() || task.extra.must_not_repeat) || may_be_let_go && old != new {
            self.groups.events.push_back(GraphEvent::Entered(task.id));
        }
        Ok(())
    }

    fn tell_dependents(&mut self, task: &Task, before: &Before) {
        let (old, new) = (Progress::from(before.state), Progress::from(task.state));
        let change = |progress| i64::from(new == progress) - i64::from(old == progress);
        let (unmet, cancelled) = (-change(Progress::Succeeded), change(Progress::Cancelled));
        if task.extra.has_dependents && (unmet, cancelled) != (0, 0) {
            self.begin_walk(
                task.app,
                Walk::new(Node::Task(task.id), if unmet > 0 { Step::Reset } else { Step::Review }),
            );
        }
        let Some(line) = task.line() else { return };
        if old == Progress::Absent && line.is_last {
            let step = Step::Count { unmet: -1, cancelled: 0, hash: 0 };
            self.begin_walk(task.app, Walk::new(Node::Graph(line.graph), step));
        }
        let hash = match unmet {
            0 if cancelled == 0 => return,
            0 => 0,
            1 => result_hash(task.id, before.lineage.as_deref()).wrapping_neg(),
            _ => result_hash(task.id, task.lineage()),
        };
        self.begin_walk(
            task.app,
            Walk::new(Node::Line(line.graph, line.number), Step::Count { unmet, cancelled, hash }),
        );
    }

    fn count_in_groups(
        &mut self,
        task: &Task,
        progress: Progress,
        lineage: Option<&Lineage>,
        delta: i64,
    ) -> Stored<()> {
        let Some(lineage) = lineage.filter(|_| progress != Progress::Absent) else { return Ok(()) };
        let (wiring, stage) = (self.app(task.app).live.wiring.clone(), self.module(task.module).live.stage);
        for feed in wiring.stages.get(stage).into_iter().flat_map(|stage| &stage.feeds) {
            let waiter = self.app(task.app).live.modules[&feed.waiter];
            let counts = match progress {
                Progress::Succeeded => feed.is_member,
                Progress::Blocked => feed.counts_blocked,
                // Or two barriers that are upstream of each other would keep each other cancelled.
                Progress::Cancelled if lineage.is_waiting => feed.counts_blocked,
                _ => true,
            };
            if counts && !lineage.past.contains(&waiter) {
                for key in self.groups_of(task, lineage, waiter, feed) {
                    self.count_in_group(key, Side { task, progress, lineage, waiter, feed }, delta)?;
                }
            }
        }
        Ok(())
    }

    fn groups_of(&mut self, task: &Task, lineage: &Lineage, waiter: ModuleId, feed: &Feed) -> Vec<GroupKey> {
        let spec = self.module(waiter).live.spec.clone();
        let Some(gather) = spec.declared.gather.as_ref().filter(|_| feed.barrier == Barrier::Gather) else {
            return vec![GroupKey::of_after(waiter)];
        };
        let Reach::Fields(mask) = feed.reach else {
            let per = gather.per.as_ref().map(|name| self.app(task.app).live.modules[name]);
            let ancestors = lineage.ancestors.iter().filter(|(module, _)| Some(*module) == per);
            return ancestors.map(|(_, ancestor)| GroupKey::of_ancestor(waiter, *ancestor)).collect();
        };
        let present = gather.by.iter().enumerate().filter(|(_, name)| task.extra.fields.contains_key(*name));
        let mask = mask & present.map(|(bit, _)| 1 << bit).sum::<u64>();
        if !self.module(waiter).group_masks.contains(&mask) {
            self.catalog.modules.edit(&waiter).group_masks.insert(mask);
        }
        vec![GroupKey::of_fields(waiter, &gather.by, mask, &task.extra.fields)]
    }

    fn count_in_group(&mut self, key: GroupKey, counted: Side, delta: i64) -> Stored<()> {
        let Side { task, progress, lineage, waiter, feed } = counted;
        let add = |count: &mut u64| *count = count.checked_add_signed(delta).expect("a count stays above zero");
        let (node, group) = (Node::Group(key), self.group_mut(task.app, key)?);
        let verdict = |group: &Group| (group.is_complete(), group.cancelled > 0);
        let verdict_before = verdict(group);
        add(match progress {
            Progress::Succeeded => &mut group.succeeded,
            Progress::Failed => &mut group.failed,
            Progress::Cancelled => &mut group.cancelled,
            _ => &mut group.open,
        });
        if feed.is_member {
            add(&mut group.members);
        }
        if progress == Progress::Succeeded {
            group.count_success(task.id, lineage, feed.barrier, delta);
        }
        let is_formed = feed.is_member && delta > 0 && group.members == 1;
        let is_outdated = feed.is_member && (progress == Progress::Succeeded) == (delta < 0);
        let must_reset = is_outdated && std::mem::take(&mut group.has_released);
        let must_wake = verdict(group) != verdict_before && std::mem::take(&mut group.is_watched);

        if is_formed && feed.barrier == Barrier::Gather && feed.reach != Reach::Ancestors {
            let (fields, past) = (task.extra.fields.clone(), lineage.past.clone());
            self.groups.events.push_back(GraphEvent::Formed { waiter, fields, past });
        }
        for (step, _) in [(Step::Reset, must_reset), (Step::Wake, must_wake)].into_iter().filter(|(_, is_due)| *is_due)
        {
            self.begin_walk(task.app, Walk::new(node, step));
        }
        let relation = match progress {
            Progress::Succeeded if feed.barrier == Barrier::Gather => Relation::Members,
            Progress::Failed => Relation::Failures,
            _ => return Ok(()),
        };
        let is_listed = delta > 0 || Progress::from(task.state) == progress;
        self.store.put_listed(task.app, TaskList(node, relation), task.id, is_listed)
    }
}

/// A task on one side of a move, as one barrier sees it.
struct Side<'a> {
    task: &'a Task,
    progress: Progress,
    lineage: &'a Lineage,
    waiter: ModuleId,
    feed: &'a Feed,
}

impl Group {
    fn count_success(&mut self, task: TaskId, lineage: &Lineage, barrier: Barrier, delta: i64) {
        if barrier == Barrier::After {
            let hash = result_hash(task, Some(lineage));
            self.hash = if delta > 0 { self.hash.wrapping_add(hash) } else { self.hash.wrapping_sub(hash) };
        }
        if delta > 0 {
            self.past.extend(&lineage.past);
            if self.order.as_ref().is_none_or(|least| lineage.order < *least) {
                self.order = Some(lineage.order.clone());
            }
        } else if self.succeeded == 0 {
            self.order = None;
        }
    }
}
