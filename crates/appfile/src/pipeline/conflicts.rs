//! The faults in the paths of the foretold tasks: inputs that nothing provides in time, and outputs that collide.

use super::Stage;
use super::order::Order;
use super::plan::{Faults, Plan};
use crate::reader::Reader;
use crate::slot_rules::may_be_on_head;
use scalebox_model::*;
use std::collections::{HashMap, HashSet};
use std::path::Path;

struct Output {
    full: String,
    task: usize,
    number: usize,
}

struct Checker<'a> {
    app: &'a AppSpec,
    order: &'a Order,
    plan: &'a Plan,
    dir: &'a Path,
    /// Sorted by their full paths, so that what lies in a directory follows it.
    outputs: Vec<Output>,
    /// The outputs of the modules whose tasks are not all foretold.
    open_outputs: Vec<(usize, PathTemplate)>,
    exists: HashMap<&'a str, bool>,
    /// The last task whose ancestors were needed, and those.
    ancestors: Option<(usize, HashSet<usize>)>,
}

pub(super) fn check(reader: &mut Reader, app: &AppSpec, stages: &[Stage], order: &Order, plan: &Plan, dir: &Path) {
    let text = &*dir.to_string_lossy();
    let outputs = plan.tasks.iter().enumerate().flat_map(|(task, planned)| {
        planned.paths.outputs.iter().enumerate().map(move |(number, path)| Output {
            full: full_path(text, path),
            task,
            number,
        })
    });
    let mut outputs: Vec<_> = outputs.collect();
    outputs.sort_by(|a, b| a.full.cmp(&b.full));
    let open = (0..stages.len()).filter(|number| plan.is_open[*number]);
    let open_outputs = open.flat_map(|number| {
        PathTemplates::of(&app.modules[number].launch.files).outputs.into_iter().map(move |path| (number, path))
    });
    let mut checker = Checker {
        app,
        order,
        plan,
        dir,
        outputs,
        open_outputs: open_outputs.collect(),
        exists: HashMap::new(),
        ancestors: None,
    };
    let mut faults = Faults::new(app, stages);
    for pair in checker.outputs.windows(2).filter(|pair| pair[1].full.starts_with(&pair[0].full)) {
        let [first, second] = [&pair[0], &pair[1]].map(|output| &plan.tasks[output.task].paths.outputs[output.number]);
        let other = plan.tasks[pair[0].task].describe(app);
        let message = match pair[0].full == pair[1].full {
            true if pair[0].task == pair[1].task => format!("the output `{second}` is declared twice"),
            true => format!("two tasks have the same output `{second}`; the other is {other}"),
            false => format!("the output `{second}` lies in `{first}`, which is the output of {other}"),
        };
        faults.add_for_path(reader, plan, pair[1].task, PathRole::Output, pair[1].number, message);
    }
    // An app that is under way may have used its inputs up, and hosts that are elsewhere may have files of their own.
    let is_update = reader.context.earlier.working_dir.is_some();
    for (number, task) in plan.tasks.iter().enumerate() {
        let must_exist = !is_update && may_be_on_head(&app.modules[task.module].slots.rules);
        for (index, input) in task.paths.inputs.iter().enumerate() {
            if let Err(message) = checker.check_input(number, input, &full_path(text, input), must_exist) {
                faults.add_for_path(reader, plan, number, PathRole::Input, index, message);
            }
        }
        if let Some(maker) = task.is_a_file.then(|| checker.maker_of(&full_path(text, &task.body))).flatten() {
            let maker = plan.tasks[maker.task].describe(app);
            let message =
                format!("`files` matches `{}`, which is the output of {maker}: put the outputs elsewhere", task.body);
            faults.add(reader, stages[task.module].at("for_each"), message);
        }
    }
    checker.check_templates(reader, stages);
}

/// Whether some values could make the template give this path, or a directory that holds it.
fn could_give(template: &PathTemplate, dir: &str, full: &str) -> bool {
    let starts_anywhere = matches!(template.template.pieces.first(), Some(Piece::Placeholder(_)));
    let marked = String::from_utf8_lossy(&template.template.render(|_, text| text.push(0))).into_owned();
    let pattern = if starts_anywhere { marked.trim_end_matches('/').to_owned() + "/" } else { full_path(dir, &marked) };
    let mut parts = pattern.split('\0');
    let rest = full.strip_prefix(parts.next().unwrap_or_default());
    rest.and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}

fn no_order(input: &str, maker: &str, module: &str) -> String {
    format!("the input `{input}` is made by {maker}, and nothing says that it comes first: add `after: {module}`")
}

impl<'a> Checker<'a> {
    /// The output that is this path or holds it.
    fn maker_of(&self, full: &str) -> Option<&Output> {
        let last = self.outputs.partition_point(|output| *output.full <= *full).checked_sub(1)?;
        Some(&self.outputs[last]).filter(|output| full.starts_with(&output.full))
    }

    fn check_input(&mut self, number: usize, input: &'a str, full: &str, must_exist: bool) -> Result<(), String> {
        let (plan, module) = (self.plan, self.plan.tasks[number].module);
        let mut makers = Vec::from_iter(self.maker_of(full).map(|output| output.task));
        if makers == [number] {
            return Err(format!(
                "the input `{input}` is also the task's output or lies in it, and would be removed before it starts"
            ));
        }
        let inside = self.outputs[self.outputs.partition_point(|output| *output.full <= *full)..].iter();
        makers.extend(
            inside
                .take_while(|output| output.full.starts_with(full))
                .map(|output| output.task)
                .filter(|task| *task != number),
        );
        if let Some(maker) =
            makers.iter().find(|maker| !self.comes_before(**maker, number)).map(|maker| &plan.tasks[*maker])
        {
            return Err(match maker.module == module {
                true => format!(
                    "the input `{input}` is made by {}, and a module's tasks run in any order",
                    maker.describe(self.app)
                ),
                false => no_order(input, &maker.describe(self.app), &self.app.modules[maker.module].name),
            });
        }
        if !makers.is_empty()
            || !must_exist
            || *self.exists.entry(input).or_insert_with(|| self.dir.join(input).exists())
        {
            return Ok(());
        }
        let dir = &*self.dir.to_string_lossy();
        let fits = |template: &PathTemplate| {
            could_give(template, dir, full) || full_path(dir, template.directory()).starts_with(full)
        };
        let possible =
            Vec::from_iter(self.open_outputs.iter().filter(|(_, template)| fits(template)).map(|(maker, _)| *maker));
        match possible.first().map(|maker| &self.app.modules[*maker].name) {
            _ if possible.iter().any(|maker| self.order.leads_to(*maker, module)) => Ok(()),
            Some(name) => Err(no_order(input, &format!("module {name}"), name)),
            None => Err(format!("the input `{input}` is missing, and no task has it among its `outputs`")),
        }
    }

    fn comes_before(&mut self, maker: usize, task: usize) -> bool {
        let tasks = &self.plan.tasks;
        if self.order.ends_before(tasks[maker].module, tasks[task].module) {
            return true;
        }
        let has_same_members = |other: usize| std::sync::Arc::ptr_eq(&tasks[other].members, &tasks[task].members);
        if !self.ancestors.as_ref().is_some_and(|(other, _)| has_same_members(*other)) {
            let (mut seen, mut stack) = (HashSet::new(), tasks[task].members.to_vec());
            while let Some(next) = stack.pop() {
                // What has ended anyway need not be listed, which keeps the search within the task's own group.
                if !self.order.ends_before(tasks[next].module, tasks[task].module) && seen.insert(next) {
                    stack.extend(tasks[next].members.iter());
                }
            }
            self.ancestors = Some((task, seen));
        }
        self.ancestors.as_ref().is_some_and(|(_, ancestors)| ancestors.contains(&maker))
    }

    /// Of tasks that come later, only the same words in two modules show that one makes the other's input.
    fn check_templates(&self, reader: &mut Reader, stages: &[Stage]) {
        let modules = || self.app.modules.iter().enumerate();
        for (number, spec) in modules()
            .filter(|(number, spec)| stages[*number].for_each.is_some() || !spec.launch.files.followed.is_empty())
        {
            for (index, input) in
                spec.launch.files.inputs.iter().enumerate().filter(|(_, input)| !input.starts_with('{'))
            {
                let is_unordered = |(maker, other): &(usize, &ModuleSpec)| {
                    (self.plan.is_open[*maker] || self.plan.is_open[number])
                        && !self.order.leads_to(*maker, number)
                        && other.launch.files.outputs.contains(input)
                };
                if let Some((maker, ModuleSpec { name, .. })) =
                    modules().find(is_unordered).filter(|_| reader.report.errors() == 0)
                {
                    let message = match maker == number {
                        true => format!(
                            "the input `{input}` is also the task's output, and would be removed before it starts"
                        ),
                        false => no_order(input, &format!("module {name}"), name),
                    };
                    reader.error(stages[number].path_at(PathRole::Input, index), message);
                }
            }
        }
    }
}
