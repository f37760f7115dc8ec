//! Which modules are sure to come before which, and whose tasks cannot all be foretold.

use super::Stage;
use crate::app::AppDraft;
use scalebox_model::{ModuleSpec, Wiring};

/// Modules go by their numbers in the file.
pub(super) struct Order {
    /// Each after all that it depends on.
    pub modules: Vec<usize>,
    /// For each module, those that it follows or gathers, or with `per` the ancestor.
    pub sources: Vec<Vec<usize>>,
    /// Whether a module may get tasks that scripts or users add, or that follow from such.
    pub is_open: Vec<bool>,
    /// For each module, whether each other one leads to it.
    is_earlier: Vec<Vec<bool>>,
    /// For each module, whether each other one has ended before any of its tasks starts.
    has_ended: Vec<Vec<bool>>,
}

impl Order {
    pub fn of(app: &AppDraft, stages: &[Stage], wiring: &Wiring) -> Self {
        let specs = &app.spec.modules;
        let numbers = |names: &[String]| -> Vec<_> {
            names.iter().filter_map(|name| specs.iter().position(|spec| spec.name == *name)).collect()
        };
        let emitters = |spec: &ModuleSpec| -> Vec<_> {
            let takes_emits =
                |from: &usize| spec.declared.gather.is_none() && app.spec.declares_edge(&specs[*from], &spec.name);
            (0..specs.len()).filter(takes_emits).collect()
        };
        let before = specs
            .iter()
            .map(|spec| [numbers(&spec.launch.files.followed), numbers(&spec.declared.after), emitters(spec)]);
        let before: Vec<_> = before.collect();
        let earlier_than = |number: usize| {
            let (mut seen, mut stack) = (vec![false; specs.len()], before[number].concat());
            while let Some(other) = stack.pop() {
                if !std::mem::replace(&mut seen[other], true) {
                    stack.extend(before[other].iter().flatten());
                }
            }
            seen
        };
        let mut order = Self {
            modules: if wiring.is_empty() { (0..specs.len()).collect() } else { wiring.order.clone() },
            sources: vec![Vec::new(); specs.len()],
            is_open: vec![false; specs.len()],
            is_earlier: (0..specs.len()).map(earlier_than).collect(),
            has_ended: vec![vec![false; specs.len()]; specs.len()],
        };
        for number in order.modules.clone() {
            let (spec, [followed, after, emitters]) = (&specs[number], &before[number]);
            let has_start_tasks = app.start_tasks.iter().any(|task| task.module.as_ref() == Some(&spec.name));
            order.is_open[number] = followed.is_empty() && stages[number].for_each.is_none()
                || has_start_tasks
                || !emitters.is_empty()
                || followed.iter().any(|other| order.is_open[*other]);
            let awaited = || after.iter().chain(followed.iter().filter(|_| spec.declared.gathers_all()));
            let has_ended = |other: usize| {
                awaited().any(|awaited| *awaited == other || order.is_earlier[*awaited][other])
                    || followed.iter().any(|followed| order.has_ended[*followed][other])
            };
            order.has_ended[number] = (0..specs.len()).map(|other| other != number && has_ended(other)).collect();
            let parents = numbers(spec.declared.parents());
            order.sources[number] = if parents.is_empty() { followed.clone() } else { parents };
        }
        order
    }

    pub fn leads_to(&self, earlier: usize, later: usize) -> bool {
        self.is_earlier[later][earlier]
    }

    pub fn ends_before(&self, earlier: usize, later: usize) -> bool {
        self.has_ended[later][earlier]
    }
}
