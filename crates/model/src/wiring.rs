//! What an app's declarations imply for each module: whose groups its tasks hold up, and which tasks they give rise to.
//!
//! A *barrier* is a module's `gather` or `after`. A module is *upstream* of a barrier if its tasks can lead to tasks in
//! the module that the barrier names.

use crate::{AppSpec, Builtin, ModuleSpec, limits};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub enum Barrier {
    Gather,
    After,
}

/// Which groups of a barrier an upstream task could add to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Those that agree with it on these of the `by` fields, with a bit for each. With none, all.
    Fields(u64),
    /// Those of the tasks of the `per` module that it descends from.
    Ancestors,
}

/// How a module's tasks count for one barrier.
#[derive(Clone, Debug, PartialEq)]
pub struct Feed {
    /// The module that has the barrier.
    pub waiter: String,
    pub barrier: Barrier,
    pub reach: Reach,
    /// The barrier names this module.
    pub is_member: bool,
    /// Through a router two barriers can be upstream of each other. The earlier then does not wait for the later.
    pub counts_blocked: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stage {
    pub feeds: Vec<Feed>,
    /// The modules that get a task for each of its successes.
    pub followers: Vec<String>,
    /// Some `per` names it.
    pub is_ancestor: bool,
    /// Some `from` lists it with other modules.
    pub is_joined: bool,
    /// The fields that its tasks must have, each with the module that gathers by it.
    pub needed_fields: BTreeMap<String, String>,
}

/// All of it is empty for an app with no `from`, `gather` or `after`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wiring {
    /// In the order of the app's modules, as are the numbers below.
    pub stages: Vec<Stage>,
    /// The modules, each after all that it depends on, and otherwise as in the file.
    pub order: Vec<usize>,
    /// The modules that each one leads to, apart from those that a router chooses.
    pub successors: Vec<Vec<usize>>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("module {module}: {message}")]
pub struct WiringError {
    pub module: String,
    /// `from`, `gather` or `after`.
    pub key: &'static str,
    pub message: String,
}

/// How a task of one module leads to one of another.
#[derive(Clone, Copy, PartialEq)]
enum Link {
    /// The new task has the old one's fields and ancestors.
    Descent,
    /// It has only the `by` fields.
    Gathering,
}

struct Modules<'a> {
    specs: &'a [ModuleSpec],
    numbers: BTreeMap<&'a str, usize>,
    /// For each module, those whose tasks lead directly to its own.
    sources: Vec<Vec<(usize, Link)>>,
    /// Each module's place in `Wiring::order`.
    places: Vec<usize>,
}

impl AppSpec {
    /// Whether the file says that tasks of `from` may emit to `to`.
    pub fn declares_edge(&self, from: &ModuleSpec, to: &str) -> bool {
        self.router.as_ref() == Some(&from.name)
            || self.default_sink(from) == Some(to)
            || from.routing.sink_modules.iter().chain(&from.routing.sink_vmodules).any(|sink| sink == to)
    }
}

impl Wiring {
    pub fn of(app: &AppSpec) -> Result<Self, WiringError> {
        let specs = &app.modules[..];
        if specs.iter().all(|spec| spec.declared.from.is_empty() && !spec.declared.has_barrier()) {
            return Ok(Self::default());
        }
        let numbers: BTreeMap<_, _> = specs.iter().enumerate().map(|(number, spec)| (&*spec.name, number)).collect();
        specs.iter().try_for_each(|spec| check_names(spec, specs, &numbers))?;
        let successors = successors(app, &numbers);
        let order = order(specs, &numbers, &successors)?;
        let mut places = vec![0; specs.len()];
        order.iter().enumerate().for_each(|(place, number)| places[*number] = place);
        let modules = Modules { specs, sources: sources(app, &numbers), numbers, places };
        let mut stages = vec![Stage::default(); specs.len()];
        for waiter in 0..specs.len() {
            modules.wire(waiter, &mut stages)?;
        }
        order.iter().rev().for_each(|number| modules.pass_needs_up(*number, &mut stages));
        Ok(Self { stages, order, successors })
    }

    pub fn is_empty(&self) -> bool {
        self.stages.is_empty()
    }
}

fn error(spec: &ModuleSpec, key: &'static str, message: String) -> WiringError {
    WiringError { module: spec.name.clone(), key, message }
}

/// The modules that its declarations name, each with the key that does.
fn named(spec: &ModuleSpec) -> impl Iterator<Item = (&'static str, &String)> {
    let gathered = spec.declared.gather.iter().flat_map(|gather| [&gather.from].into_iter().chain(&gather.per));
    let followed = spec.declared.from.iter().map(|name| ("from", name));
    followed.chain(gathered.map(|name| ("gather", name))).chain(spec.declared.after.iter().map(|name| ("after", name)))
}

fn check_names(spec: &ModuleSpec, specs: &[ModuleSpec], numbers: &BTreeMap<&str, usize>) -> Result<(), WiringError> {
    for (key, name) in named(spec) {
        let Some(number) = numbers.get(name.as_str()) else {
            return Err(error(spec, key, format!("`{key}` names `{name:.100}`, which is no module of this app")));
        };
        if specs[*number].service.is_some() {
            return Err(error(spec, key, format!("`{key}` names `{name}`, which is a service and has no tasks")));
        }
    }
    let repeats = |names: &[String]| names.iter().collect::<BTreeSet<_>>().len() < names.len();
    let (key, message) = match &spec.declared.gather {
        _ if repeats(&spec.declared.from) => ("from", "`from` names a module twice".into()),
        Some(_) if !spec.declared.from.is_empty() => ("gather", "give `from` or `gather`, not both".into()),
        Some(gather) if gather.per.is_some() && !gather.by.is_empty() => {
            ("gather", "give `by` or `per`, not both".into())
        }
        Some(gather) if repeats(&gather.by) => ("gather", "`by` names a field twice".into()),
        Some(gather) if gather.by.len() > limits::GATHER_FIELDS => {
            ("gather", format!("`by` is past the limit of {} fields", limits::GATHER_FIELDS))
        }
        _ => return Ok(()),
    };
    Err(error(spec, key, message))
}

fn successors(app: &AppSpec, numbers: &BTreeMap<&str, usize>) -> Vec<Vec<usize>> {
    let is_router = |name: &String| app.router.as_ref() == Some(name);
    let mut successors = vec![Vec::new(); app.modules.len()];
    for (number, spec) in app.modules.iter().enumerate() {
        named(spec).for_each(|(_, name)| successors[numbers[name.as_str()]].push(number));
        // Every task passes a router, so the way through it makes no cycle.
        let sinks = spec.routing.sink_modules.iter().filter(|sink| !is_router(sink) && !is_router(&spec.name));
        successors[number].extend(sinks.filter_map(|sink| numbers.get(sink.as_str())));
    }
    successors
}

fn sources(app: &AppSpec, numbers: &BTreeMap<&str, usize>) -> Vec<Vec<(usize, Link)>> {
    let of_module = |spec: &ModuleSpec| {
        let mut sources: Vec<_> =
            spec.declared.parents().iter().map(|name| (numbers[name.as_str()], Link::Descent)).collect();
        match &spec.declared.gather {
            Some(gather) => sources.extend(gather.per.is_none().then(|| (numbers[&*gather.from], Link::Gathering))),
            None => {
                let emitters = app.modules.iter().enumerate().filter(|(_, from)| app.declares_edge(from, &spec.name));
                sources.extend(emitters.map(|(from, _)| (from, Link::Descent)));
            }
        }
        sources
    };
    app.modules.iter().map(of_module).collect()
}

/// Which modules `start` leads to, itself included.
fn reached(start: usize, successors: &[Vec<usize>]) -> Vec<bool> {
    let (mut seen, mut stack) = (vec![false; successors.len()], vec![start]);
    while let Some(number) = stack.pop() {
        if !std::mem::replace(&mut seen[number], true) {
            stack.extend(&successors[number]);
        }
    }
    seen
}

/// `sink_modules` alone may go round. A cycle with a declaration in it would wait for itself.
fn order(
    specs: &[ModuleSpec],
    numbers: &BTreeMap<&str, usize>,
    successors: &[Vec<usize>],
) -> Result<Vec<usize>, WiringError> {
    fn place(number: usize, leads: &[Vec<bool>], is_placed: &mut [bool], order: &mut Vec<usize>) {
        if !std::mem::replace(&mut is_placed[number], true) {
            let earlier = (0..leads.len()).filter(|other| leads[*other][number] && !leads[number][*other]);
            earlier.for_each(|other| place(other, leads, is_placed, order));
            order.push(number);
        }
    }
    let leads: Vec<_> = (0..specs.len()).map(|number| reached(number, successors)).collect();
    for (number, spec) in specs.iter().enumerate() {
        if let Some((key, name)) = named(spec).find(|(_, name)| leads[number][numbers[name.as_str()]]) {
            let message = format!("`{key}` makes a cycle: {0} waits for {name}, which depends on {0}", spec.name);
            return Err(error(spec, key, message));
        }
    }
    let (mut is_placed, mut order) = (vec![false; specs.len()], Vec::new());
    (0..specs.len()).for_each(|number| place(number, &leads, &mut is_placed, &mut order));
    Ok(order)
}

impl Modules<'_> {
    fn number(&self, name: &str) -> usize {
        self.numbers[name]
    }

    fn wire(&self, waiter: usize, stages: &mut [Stage]) -> Result<(), WiringError> {
        let spec = &self.specs[waiter];
        for parent in spec.declared.parents() {
            let stage = &mut stages[self.number(parent)];
            stage.followers.push(spec.name.clone());
            stage.is_joined |= spec.declared.from.len() > 1;
            stage.is_ancestor |= spec.declared.gather.is_some();
        }
        let after: Vec<_> = spec.declared.after.iter().map(|name| self.number(name)).collect();
        let mut feeds = self.feeds_by_fields(waiter, Barrier::After, &after, &[])?;
        if let Some(gather) = &spec.declared.gather {
            let from = self.number(&gather.from);
            feeds.extend(match &gather.per {
                Some(ancestor) => self.feeds_by_ancestor(waiter, from, self.number(ancestor))?,
                None => self.feeds_by_fields(waiter, Barrier::Gather, &[from], &gather.by)?,
            });
            stages[from].needed_fields.extend(gather.by.iter().map(|field| (field.clone(), spec.name.clone())));
        }
        feeds.into_iter().for_each(|(number, feed)| stages[number].feeds.push(feed));
        Ok(())
    }

    fn feed(&self, from: usize, waiter: usize, barrier: Barrier, reach: Reach, is_member: bool) -> (usize, Feed) {
        let counts_blocked = self.places[from] < self.places[waiter];
        (from, Feed { waiter: self.specs[waiter].name.clone(), barrier, reach, is_member, counts_blocked })
    }

    /// The modules upstream of `members`, each with those of `by` that its tasks pass on along every way there.
    fn upstream(&self, waiter: usize, members: &[usize], by: &[String]) -> BTreeMap<usize, u64> {
        let mut masks = BTreeMap::new();
        let mut stack: Vec<_> = members.iter().map(|member| (*member, all_fields(by))).collect();
        while let Some((number, mask)) = stack.pop() {
            let known = masks.get(&number).copied();
            let mask = mask & known.unwrap_or(mask);
            if number == waiter || known == Some(mask) {
                continue;
            }
            masks.insert(number, mask);
            let kept = self.specs[number].declared.gather.iter().flat_map(|gather| &gather.by);
            let kept: u64 = kept.filter_map(|field| Some(1 << by.iter().position(|name| name == field)?)).sum();
            for &(source, link) in &self.sources[number] {
                match link {
                    Link::Descent => stack.push((source, mask)),
                    Link::Gathering if self.places[number] < self.places[waiter] => stack.push((source, mask & kept)),
                    Link::Gathering => {}
                }
            }
        }
        masks
    }

    fn feeds_by_fields(
        &self,
        waiter: usize,
        barrier: Barrier,
        members: &[usize],
        by: &[String],
    ) -> Result<Vec<(usize, Feed)>, WiringError> {
        let mut feeds = Vec::new();
        for (from, mask) in self.upstream(waiter, members, by) {
            if self.specs[from].launch.is_builtin(Builtin::Cron) {
                let (key, cron) = (if barrier == Barrier::Gather { "gather" } else { "after" }, &self.specs[from].name);
                let message =
                    format!("module {cron} is a schedule and never ends, so only a `gather` with `per` can follow it");
                return Err(error(&self.specs[waiter], key, message));
            }
            let is_member = members.contains(&from);
            if is_member {
                feeds.push(self.feed(from, waiter, barrier, Reach::Fields(all_fields(by)), true));
            }
            if !is_member || mask != all_fields(by) {
                feeds.push(self.feed(from, waiter, barrier, Reach::Fields(mask), false));
            }
        }
        Ok(feeds)
    }

    fn feeds_by_ancestor(
        &self,
        waiter: usize,
        member: usize,
        ancestor: usize,
    ) -> Result<Vec<(usize, Feed)>, WiringError> {
        let (mut down, mut up) = (vec![Vec::new(); self.specs.len()], vec![Vec::new(); self.specs.len()]);
        for (number, sources) in self.sources.iter().enumerate().filter(|(number, _)| *number != waiter) {
            for (source, _) in sources.iter().filter(|(_, link)| *link == Link::Descent) {
                down[*source].push(number);
                up[number].push(*source);
            }
        }
        let (descends, leads) = (reached(ancestor, &down), reached(member, &up));
        if !descends[member] || member == ancestor {
            let (member, ancestor) = (&self.specs[member].name, &self.specs[ancestor].name);
            let message = format!(
                "`per` names {ancestor}, whose tasks do not lead to {member}: add `sink_modules: [{member}]` to the module that emits them"
            );
            return Err(error(&self.specs[waiter], "gather", message));
        }
        let between: Vec<_> = (0..self.specs.len()).filter(|number| descends[*number] && leads[*number]).collect();
        // Any task on the other side of a join may yet give the ancestor a descendant.
        let joins =
            between.iter().filter(|number| **number != ancestor).map(|number| &self.specs[*number].declared.from);
        let joined: Vec<_> = joins.filter(|from| from.len() > 1).flatten().map(|name| self.number(name)).collect();
        let feed = |from, reach, is_member| self.feed(from, waiter, Barrier::Gather, reach, is_member);
        let of_joins = self.upstream(waiter, &joined, &[]).into_keys().map(|from| feed(from, Reach::Fields(0), false));
        Ok(between.iter().map(|from| feed(*from, Reach::Ancestors, *from == member)).chain(of_joins).collect())
    }

    /// No script can add a field on the way from a task to the one that follows it.
    fn pass_needs_up(&self, number: usize, stages: &mut [Stage]) {
        let declared = &self.specs[number].declared;
        if let [parent] = declared.parents() {
            let mut needed = stages[number].needed_fields.clone();
            needed.retain(|field, _| declared.rows.first().is_none_or(|row| !row.fields.contains_key(field)));
            stages[self.number(parent)].needed_fields.extend(needed);
        }
    }
}

/// The mask with a bit for each of a gather's `by` fields.
pub fn all_fields(by: &[String]) -> u64 {
    (1 << by.len()) - 1
}
