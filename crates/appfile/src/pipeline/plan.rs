//! The tasks that an app's declarations foretell, as the engine will make them.

use super::Stage;
use super::for_each::TableRow;
use super::order::Order;
use crate::reader::Reader;
use crate::report::{Severity, Span};
use scalebox_model::*;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

/// So many faults of one key are shown.
const MOST_FAULTS: usize = 5;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// Each comes after those that it waits for, and a module's tasks stand together.
    pub tasks: Vec<PlannedTask>,
    /// For each module, whether it may get other tasks than these.
    pub(super) is_open: Vec<bool>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlannedTask {
    /// Its module's number in the app.
    pub module: usize,
    pub body: String,
    pub fields: Fields,
    /// The tasks that it follows or gathers, by their places in the plan.
    pub members: Arc<[usize]>,
    pub paths: TaskPaths,
    /// `run` adds it. The engine makes the others.
    pub is_start: bool,
    /// It descends from such a task, and not from a whole group, so it has the headers that pass on.
    pub follows_a_start_task: bool,
    pub(super) is_a_file: bool,
    pub(super) row: Option<TableRow>,
}

impl PlannedTask {
    pub(super) fn describe(&self, app: &AppSpec) -> String {
        let row = self.row.as_ref().map(|row| format!(" ({})", row.describe(std::iter::empty()))).unwrap_or_default();
        format!("the task `{:.100}` of module {}{row}", self.body, app.modules[self.module].name)
    }
}

/// Reports faults of single tasks, at the line of the path and the row of the table.
pub(super) struct Faults<'a> {
    app: &'a AppSpec,
    stages: &'a [Stage],
    counts: HashMap<(usize, usize), usize>,
}

impl<'a> Faults<'a> {
    pub fn new(app: &'a AppSpec, stages: &'a [Stage]) -> Self {
        Self { app, stages, counts: HashMap::new() }
    }

    pub fn add(&mut self, reader: &mut Reader, at: Span, message: String) {
        let count = self.counts.entry((at.line, at.column)).or_default();
        *count += 1;
        if *count <= MOST_FAULTS {
            reader.error(at, message);
        }
    }

    /// `number` counts the task's paths, of which one template may have given several.
    pub fn add_for_path(
        &mut self,
        reader: &mut Reader,
        plan: &Plan,
        task: usize,
        role: PathRole,
        number: usize,
        message: String,
    ) {
        let task = &plan.tasks[task];
        let PathTemplates { inputs, outputs } = PathTemplates::of(&self.app.modules[task.module].launch.files);
        let (lists, mut paths_so_far) = (plan.lists(self.app, task), 0);
        let values = TaskValues { body: task.body.as_bytes(), fields: &task.fields, lists: &lists };
        let index = if role == PathRole::Input { inputs } else { outputs }.iter().position(|template| {
            paths_so_far += template.expand(role, values, &task.paths).map_or(0, |paths| paths.len());
            paths_so_far > number
        });
        self.add_for_task(reader, task, PathError { role, index: index.unwrap_or_default(), message });
    }

    fn add_for_task(&mut self, reader: &mut Reader, task: &PlannedTask, PathError { role, index, message }: PathError) {
        let files = &self.app.modules[task.module].launch.files;
        let template =
            PathTemplate::parse(&if role == PathRole::Input { &files.inputs } else { &files.outputs }[index]);
        let message = match &task.row {
            _ if template.template.placeholders().next().is_none() && !message.starts_with("two") => message,
            Some(row) => format!("{}: {message}", row.describe(template.names())),
            None => format!("for the task `{:.100}`: {message}", task.body),
        };
        self.add(reader, self.stages[task.module].path_at(role, index), message);
    }
}

impl Plan {
    /// The tasks of each `for_each` that follows no other module, in order.
    pub fn into_start_tasks(self, app: &AppSpec) -> impl Iterator<Item = NewTask> {
        self.tasks.into_iter().filter(|task| task.is_start).map(|PlannedTask { module, body, fields, .. }| NewTask {
            module: Some(app.modules[module].name.clone()),
            body: Text(body.into()),
            fields,
            ..NewTask::default()
        })
    }

    /// Whether the module has `for_each`, `from` or `gather`.
    pub fn declares_tasks_of(&self, module: usize, app: &AppSpec) -> bool {
        !app.modules[module].launch.files.followed.is_empty() || self.tasks.iter().any(|task| task.module == module)
    }

    /// An app with no declarations has no plan, and nothing is known of its modules.
    pub fn is_open(&self, module: usize) -> bool {
        self.is_open.get(module).is_none_or(|is_open| *is_open)
    }

    pub(super) fn of(reader: &mut Reader, app: &AppSpec, stages: &mut [Stage], order: &Order) -> Self {
        let mut plan = Self { tasks: Vec::new(), is_open: order.is_open.clone() };
        let mut ranges = vec![0..0; stages.len()];
        for &number in &order.modules {
            let (spec, first) = (&app.modules[number], plan.tasks.len());
            let of_module =
                |name: &String| app.modules.iter().position(|module| module.name == *name).expect("it was checked");
            let followed = Vec::from_iter(spec.launch.files.followed.iter().map(of_module));
            plan.is_open[number] |= followed.iter().any(|other| plan.is_open[*other]);
            let (is_a_file, rows) = match &mut stages[number].for_each {
                Some(for_each) => (for_each.has_file_bodies, std::mem::take(&mut for_each.rows)),
                None => (false, Vec::new()),
            };
            if followed.is_empty() {
                let task = |(Row { body, fields }, row)| PlannedTask {
                    module: number,
                    body,
                    fields,
                    is_start: true,
                    is_a_file,
                    row,
                    ..PlannedTask::default()
                };
                plan.tasks.extend(rows.into_iter().map(task));
            } else {
                let groups = match &spec.declared.gather {
                    None => {
                        let sides = followed.iter().map(|other| ranges[*other].clone());
                        let joined = plan.joined(sides.clone());
                        if let Some(joined) = joined.as_ref().filter(|_| followed.len() > 1 && !plan.is_open[number]) {
                            plan.warn_of_unpaired(reader, app, stages[number].at("from"), sides.flatten(), joined);
                        }
                        joined
                    }
                    Some(Gather { per: Some(per), .. }) => {
                        Some(plan.per(ranges[followed[0]].clone(), ranges[of_module(per)].clone()))
                    }
                    Some(Gather { by, .. }) => Some(plan.grouped(ranges[followed[0]].clone(), by, spec)),
                };
                match groups.filter(|groups| groups.len().saturating_mul(rows.len()) <= limits::FOR_EACH_TASKS) {
                    Some(groups) => plan.tasks.extend(
                        groups
                            .into_iter()
                            .flat_map(|task| multiplied(PlannedTask { module: number, ..task }, &rows, spec)),
                    ),
                    // So many tasks are checked when they start.
                    None => plan.is_open[number] = true,
                }
            }
            ranges[number] = first..plan.tasks.len();
            plan.add_paths(reader, app, stages, number, first);
            plan.check_requests(reader, app, stages, number, first);
        }
        plan
    }

    fn add_paths(&mut self, reader: &mut Reader, app: &AppSpec, stages: &[Stage], module: usize, first: usize) {
        let (files, mut faults) = (&app.modules[module].launch.files, Faults::new(app, stages));
        let templates = PathTemplates::of(files);
        let needs_lists = templates.name_lists(files);
        for number in first..self.tasks.len() {
            let task = &self.tasks[number];
            let lists = if needs_lists { self.lists(app, task) } else { Lists::new() };
            match templates.expand(TaskValues { body: task.body.as_bytes(), fields: &task.fields, lists: &lists }) {
                Ok(paths) => self.tasks[number].paths = paths,
                // The members that are not known yet may give what it lacks.
                Err(_) if needs_lists && self.is_open[module] => {}
                Err(error) => faults.add_for_task(reader, task, error),
            }
        }
    }

    /// Checks the fields that give amounts. Else a later module's bad one would show only when its task is made.
    fn check_requests(&self, reader: &mut Reader, app: &AppSpec, stages: &[Stage], module: usize, first: usize) {
        let (stage, mut faults) = (&stages[module], Faults::new(app, stages));
        for (resource, field) in &app.modules[module].needs.resource_fields {
            for task in &self.tasks[first..] {
                let value = task.fields.get(field).map(|value| value.trim()).filter(|value| !value.is_empty());
                if let Some(Err(cause)) = value.map(|value| parse_requested(resource, value)) {
                    let row = task.row.as_ref().map(|row| format!("{}: ", row.describe([field.as_str()].into_iter())));
                    let message = format!(
                        "{}task `{:.100}`: bad field `{field}` for `slot_req.{resource}`: {cause:.300}",
                        row.unwrap_or_default(),
                        task.body
                    );
                    faults.add(reader, stage.at(stage.first_key().unwrap_or("run")), message);
                }
            }
        }
    }

    pub(super) fn lists(&self, app: &AppSpec, task: &PlannedTask) -> Lists {
        let mut lists = app.modules[task.module].launch.files.lists([]);
        for member in task.members.iter().map(|member| &self.tasks[*member]) {
            let words = if member.paths.outputs.is_empty() {
                std::slice::from_ref(&member.body)
            } else {
                &member.paths.outputs
            };
            lists.entry(module_variable(&app.modules[member.module].name)).or_default().extend_from_slice(words);
        }
        lists
    }

    fn following(&self, number: usize) -> PlannedTask {
        let parent = &self.tasks[number];
        let (body, fields, row) = (parent.body.clone(), parent.fields.clone(), parent.row.clone());
        let follows_a_start_task = parent.is_start || parent.follows_a_start_task;
        PlannedTask { body, fields, row, follows_a_start_task, members: [number].into(), ..Default::default() }
    }

    /// A task for each combination that agrees on the fields that its members share. None if there are too many.
    fn joined(&self, mut sides: impl Iterator<Item = std::ops::Range<usize>>) -> Option<Vec<PlannedTask>> {
        let mut tasks: Vec<_> = sides.next()?.map(|number| self.following(number)).collect();
        for side in sides {
            let (Some(left), Some(right)) = (tasks.first(), self.tasks[side.clone()].first()) else {
                return Some(Vec::new());
            };
            let shared = Vec::from_iter(left.fields.keys().filter(|name| right.fields.contains_key(*name)).cloned());
            let mut partners: HashMap<_, Vec<_>> = HashMap::new();
            side.for_each(|number| {
                partners.entry(values(&self.tasks[number].fields, &shared)).or_default().push(number)
            });
            let pairs = tasks.iter().flat_map(|task| {
                partners.get(&values(&task.fields, &shared)).into_iter().flatten().map(move |partner| (task, *partner))
            });
            let joined = pairs.take(limits::FOR_EACH_TASKS + 1).map(|(task, partner)| {
                let mut task = PlannedTask { members: [&task.members[..], &[partner]].concat().into(), ..task.clone() };
                task.fields.extend(self.tasks[partner].fields.clone());
                task
            });
            tasks = Some(Vec::from_iter(joined)).filter(|tasks| tasks.len() <= limits::FOR_EACH_TASKS)?;
        }
        Some(tasks)
    }

    /// A typo in one of two tables would lose its row in silence.
    fn warn_of_unpaired(
        &self,
        reader: &mut Reader,
        app: &AppSpec,
        at: Span,
        followed: impl Iterator<Item = usize>,
        joined: &[PlannedTask],
    ) {
        let paired = BTreeSet::from_iter(joined.iter().flat_map(|task| task.members.iter().copied()));
        for task in followed.filter(|task| !paired.contains(task)).take(MOST_FAULTS) {
            let task = self.tasks[task].describe(app);
            reader.add(
                Severity::Warning,
                at,
                format!("{task} has no partner with the same fields, so nothing follows it"),
            );
        }
    }

    /// The groups come in the order of their first members.
    fn grouped(&self, members: std::ops::Range<usize>, by: &[String], spec: &ModuleSpec) -> Vec<PlannedTask> {
        let (mut groups, mut numbers) = (vec![Vec::new(); usize::from(by.is_empty())], HashMap::new());
        for member in members {
            let next = numbers.len();
            let number = *numbers.entry(values(&self.tasks[member].fields, by)).or_insert(next);
            groups.resize(groups.len().max(number + 1), Vec::new());
            groups[number].push(member);
        }
        let task = |members: Vec<usize>| {
            let first = members.first().map(|member| &self.tasks[*member]).filter(|_| !by.is_empty());
            let fields = first.iter().flat_map(|first| &first.fields).filter(|(name, _)| by.contains(name));
            let fields: Fields = fields.map(|(name, value)| (name.clone(), value.clone())).collect();
            let values = Vec::from_iter(by.iter().filter_map(|name| fields.get(name)).map(String::as_str));
            let body = if by.is_empty() { spec.name.clone() } else { values.join(",") };
            let row = first.and_then(|first| first.row.clone());
            PlannedTask { body, fields, row, members: members.into(), ..Default::default() }
        };
        groups.into_iter().map(task).collect()
    }

    fn per(&self, members: std::ops::Range<usize>, ancestors: std::ops::Range<usize>) -> Vec<PlannedTask> {
        let mut groups = vec![Vec::new(); ancestors.len()];
        for member in members {
            let (mut found, mut stack) = (BTreeSet::new(), vec![member]);
            while let Some(number) = stack.pop() {
                if ancestors.contains(&number) {
                    found.insert(number - ancestors.start);
                } else if number >= ancestors.end {
                    stack.extend(self.tasks[number].members.iter());
                }
            }
            found.into_iter().for_each(|group| groups[group].push(member));
        }
        let task =
            |(ancestor, members): (_, Vec<_>)| PlannedTask { members: members.into(), ..self.following(ancestor) };
        ancestors.zip(groups).map(task).collect()
    }
}

fn values<'a>(fields: &'a Fields, names: &[String]) -> Vec<Option<&'a String>> {
    names.iter().map(|name| fields.get(name)).collect()
}

fn multiplied(task: PlannedTask, rows: &[(Row, Option<TableRow>)], spec: &ModuleSpec) -> Vec<PlannedTask> {
    if rows.is_empty() {
        return vec![task];
    }
    let with = |(row, place): &(Row, Option<TableRow>)| {
        let mut task = PlannedTask { row: place.clone().or(task.row.clone()), ..task.clone() };
        task.fields.extend(row.fields.clone());
        if spec.declared.gathers_all() {
            task.body.clone_from(&row.body);
        }
        task
    };
    rows.iter().map(with).collect()
}
