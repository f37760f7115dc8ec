//! Modules that want more than fits.
//!
//! Those that ask for the same stand in one line, in the order in which they go first. Room that comes free is offered
//! to the front of each line, so its cost does not grow with the number that wait.

use super::{Class, Micros};
use scalebox_model::*;
use scalebox_placement::Shape;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

/// What the modules of one line have in common. Where one lacks resources or quota, all do.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LineKey {
    pub class: Class,
    pub resources: Resources,
    /// Their project, if it has a quota.
    pub project: Option<String>,
    /// Their tasks' time limit, by which they may borrow room that is held.
    pub time_limit: Option<Micros>,
    /// A mixed module may have a use for any room, so it has a line to itself.
    pub only: Option<ModuleId>,
}

/// An app's dominant share, and when it was last given a task. Lower goes first.
pub(crate) type Standing = (u64, Micros);

/// Where a module stands in its line. An app's later stages go first.
pub(crate) type Position = (Standing, AppId, Reverse<usize>, ModuleId);

pub(crate) struct Waiter {
    pub since: Micros,
    /// The newest attempt when it began to wait. Later ones have overtaken it.
    pub last_attempt: u64,
    /// How many slots it holds room for on each host.
    pub holds: BTreeMap<HostId, u64>,
    /// No host takes another slot, so one more task that may run anywhere changes nothing.
    pub is_saturated: bool,
    /// When the room that it holds was last expected to be free.
    pub expected_start: Option<Micros>,
    pub line: Rc<LineKey>,
    pub app: AppId,
    pub stage: usize,
}

pub(crate) struct Line {
    /// The amounts that each of its modules asks for, with none of their constraints.
    pub amounts: Shape,
    apps: BTreeSet<(Standing, AppId)>,
    modules: BTreeMap<AppId, BTreeSet<(Reverse<usize>, ModuleId)>>,
}

impl Line {
    /// Its modules in order, from the front or from behind `after`.
    pub fn positions(&self, after: Option<Position>) -> impl Iterator<Item = Position> {
        let first_app = after.map(|(standing, app, ..)| (standing, app)).unwrap_or_default();
        self.apps.range(first_app..).flat_map(move |&(standing, app)| {
            let passed = after.filter(|_| (standing, app) == first_app).map(|(.., stage, module)| (stage, module));
            let from = passed.map_or(std::ops::Bound::Unbounded, std::ops::Bound::Excluded);
            let modules = self.modules[&app].range((from, std::ops::Bound::Unbounded));
            modules.map(move |&(stage, module)| (standing, app, stage, module))
        })
    }

    pub fn modules_of(&self, app: AppId) -> impl Iterator<Item = ModuleId> {
        self.modules.get(&app).into_iter().flatten().map(|(_, module)| *module)
    }

    /// The first waiter of each other app, and then the rest of that app's, in order.
    pub fn modules_but(&self, own: AppId) -> impl Iterator<Item = ModuleId> {
        self.apps.iter().filter(move |(_, app)| *app != own).flat_map(|(_, app)| self.modules_of(*app))
    }
}

#[derive(Default)]
pub(crate) struct Waiters {
    by_module: BTreeMap<ModuleId, Waiter>,
    lines: BTreeMap<Rc<LineKey>, Line>,
    /// Where each app with a waiter stands, and in which lines.
    apps: BTreeMap<AppId, (Standing, BTreeSet<Rc<LineKey>>)>,
}

impl Waiters {
    pub fn get(&self, module: ModuleId) -> Option<&Waiter> {
        self.by_module.get(&module)
    }

    pub fn modules(&self) -> impl Iterator<Item = ModuleId> {
        self.by_module.keys().copied()
    }

    pub fn lines(&self) -> &BTreeMap<Rc<LineKey>, Line> {
        &self.lines
    }

    pub fn lines_of(&self, app: AppId) -> impl Iterator<Item = &Line> {
        self.apps.get(&app).into_iter().flat_map(|(_, keys)| keys).map(|key| &self.lines[key])
    }

    pub fn holds_on(&self, module: ModuleId, host: HostId) -> u64 {
        self.get(module).and_then(|waiter| waiter.holds.get(&host)).copied().unwrap_or(0)
    }

    /// How many slots the module holds room for in all.
    pub fn holds(&self, module: ModuleId) -> u64 {
        self.get(module).map_or(0, |waiter| waiter.holds.values().sum())
    }

    pub fn is_saturated(&self, module: ModuleId) -> bool {
        self.get(module).is_some_and(|waiter| waiter.is_saturated)
    }

    /// For the fields that do not decide its place in a line.
    pub(super) fn get_mut(&mut self, module: ModuleId) -> Option<&mut Waiter> {
        self.by_module.get_mut(&module)
    }

    pub(super) fn apps(&self) -> impl Iterator<Item = AppId> {
        self.apps.keys().copied()
    }

    pub(super) fn has_app(&self, app: AppId) -> bool {
        self.apps.contains_key(&app)
    }

    pub(super) fn insert(&mut self, module: ModuleId, waiter: Waiter, standing: Standing, amounts: Shape) {
        let (standing, keys) = self.apps.entry(waiter.app).or_insert((standing, BTreeSet::new()));
        keys.insert(waiter.line.clone());
        let empty = || Line { amounts, apps: BTreeSet::new(), modules: BTreeMap::new() };
        let line = self.lines.entry(waiter.line.clone()).or_insert_with(empty);
        line.apps.insert((*standing, waiter.app));
        line.modules.entry(waiter.app).or_default().insert((Reverse(waiter.stage), module));
        self.by_module.insert(module, waiter);
    }

    pub(super) fn restage(&mut self, module: ModuleId, stage: usize) {
        let Some(waiter) = self.by_module.get_mut(&module) else { return };
        let line = self.lines.get_mut(&waiter.line).expect("a waiter stands in a line");
        let siblings = line.modules.get_mut(&waiter.app).expect("a waiter's app stands in its line");
        siblings.remove(&(Reverse(std::mem::replace(&mut waiter.stage, stage)), module));
        siblings.insert((Reverse(stage), module));
    }

    pub(super) fn remove(&mut self, module: ModuleId) -> Option<Waiter> {
        let waiter = self.by_module.remove(&module)?;
        let line = self.lines.get_mut(&waiter.line).expect("a waiter stands in a line");
        let siblings = line.modules.get_mut(&waiter.app).expect("a waiter's app stands in its line");
        siblings.remove(&(Reverse(waiter.stage), module));
        if siblings.is_empty() {
            let (standing, keys) = self.apps.get_mut(&waiter.app).expect("a waiter's app has a standing");
            line.modules.remove(&waiter.app);
            line.apps.remove(&(*standing, waiter.app));
            keys.remove(&waiter.line);
            if keys.is_empty() {
                self.apps.remove(&waiter.app);
            }
            if line.apps.is_empty() {
                self.lines.remove(&waiter.line);
            }
        }
        Some(waiter)
    }

    pub(super) fn set_standing(&mut self, app: AppId, new: Standing) {
        let Some((standing, keys)) = self.apps.get_mut(&app) else { return };
        let old = std::mem::replace(standing, new);
        for key in keys.iter().filter(|_| old != new) {
            let line = self.lines.get_mut(key).expect("an app's lines exist");
            line.apps.remove(&(old, app));
            line.apps.insert((new, app));
        }
    }
}
