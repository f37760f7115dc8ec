//! Pages of an app's tasks that match a filter, each at a bounded cost however long the history is.

use crate::Reader;
use crate::leases::Leases;
use crate::reader::{PAGE_BYTES, PAGE_ROWS, task_view};
use crate::rows::{read_task, select_tasks};
use crate::sql::values;
use scalebox_engine::{Stored, TaskState};
use scalebox_model::*;
use scalebox_protocol::{TaskFilter, TaskPage, TaskView};
use std::collections::BTreeMap;

/// What one `Read::TaskPage` goes through at most: task ids in the database, and whole tasks here.
const PAGE_ID_RANGE: u64 = 100_000;
const PAGE_CANDIDATES: usize = 10_000;
const PAGE_LEASED_TASKS: usize = 1_000;
/// Entries of an index that are read, at most, to find where the next page begins.
const PROBED_TASKS: u64 = 300_000;

impl Reader {
    /// Empty only at the end of the list.
    pub(crate) fn tasks(&self, filter: &TaskFilter, mut after: TaskId, limit: u32) -> Stored<Vec<TaskView>> {
        loop {
            match self.task_page(filter, after, limit)? {
                TaskPage { tasks, next: Some(next) } if tasks.is_empty() => after = next,
                page => return Ok(page.tasks),
            }
        }
    }

    fn first_task_after(&self, app: AppId, after: TaskId) -> Stored<Option<TaskId>> {
        let sql = "SELECT id FROM tasks WHERE app = ?1 AND id > ?2 ORDER BY id";
        self.database.one(sql, values![app, after], |mut row| row.take())
    }

    pub(crate) fn task_page(&self, filter: &TaskFilter, after: TaskId, limit: u32) -> Stored<TaskPage> {
        let Some(first) = self.first_task_after(filter.app, after)? else { return Ok(TaskPage::default()) };
        let names = self.module_names(filter.app)?;
        let leases = Leases::load(&*self.database)?;
        let (condition, mut last) = self.task_condition(filter, &names, &leases, first)?;
        // A task with no host may be bound to one, which only its `extra` tells.
        let on_host = match filter.host {
            None => "?4 = ''",
            Some(_) if leases.is_empty() => "host = ?4 OR host IS NULL AND extra IS NOT NULL",
            Some(_) => "host = ?4 OR host IS NULL AND extra IS NOT NULL OR +state = 1",
        };
        let exact_body = filter.search.exact_body();
        let has_body = if exact_body.is_some() { "AND body = ?5" } else { "" };
        let has_fields = if filter.search.fields.is_empty() { "" } else { "AND extra IS NOT NULL" };
        let sql = format!(
            "{}WHERE {condition} AND id > ?2 AND id <= ?3 AND ({on_host}) {has_body} {has_fields} ORDER BY id",
            select_tasks!("")
        );
        let (mut tasks, mut bytes, mut candidates) = (Vec::new(), 0, 0);
        let host = filter.host.as_deref();
        let mut values = values![filter.app, after, last, host.unwrap_or_default()].to_vec();
        values.extend(exact_body.map(crate::sql::Value::from));
        self.database.scan(&sql, &values, &mut |row| {
            let task = leases.applied_to(read_task(row)?);
            let id = task.id;
            candidates += 1;
            let has_status = filter.status.is_none_or(|status| task.state.status() == Some(status));
            let is_found = filter.search.finds(&task.body.0, &task.extra.fields);
            if has_status && is_found && (host.is_none() || task.shown_host() == host) {
                bytes += task.body.0.len() + task.headers.values().map(String::len).sum::<usize>();
                tasks.extend(task_view(task, &names));
            }
            let goes_on =
                tasks.len() < PAGE_ROWS.min(limit as usize) && bytes < PAGE_BYTES && candidates < PAGE_CANDIDATES;
            if !goes_on {
                last = id;
            }
            Ok(goes_on)
        })?;
        let next = self.first_task_after(filter.app, last)?.map(|_| last);
        if next.is_some() && candidates == 0 && filter.status.is_some_and(|status| status != TaskStatus::Succeeded) {
            return Ok(TaskPage { tasks, next: self.skip_history(filter, &names, last)? });
        }
        Ok(TaskPage { tasks, next })
    }

    /// Open tasks lie behind any number of succeeded ones. Their own index is not in id order, but is quick to read.
    fn skip_history(
        &self,
        filter: &TaskFilter,
        names: &BTreeMap<ModuleId, String>,
        after: TaskId,
    ) -> Stored<Option<TaskId>> {
        let (modules, states) = Self::modules_and_states(filter, names);
        let sql = format!(
            "SELECT count(*), min(CASE WHEN id > ?1 THEN id END) FROM (SELECT id FROM tasks \
             WHERE state <> 0 AND module IN ({modules}) AND state IN ({states}) LIMIT {PROBED_TASKS}) AS probed"
        );
        let found = self.database.one(&sql, values![after], |mut row| Ok((row.take()?, row.take::<Option<u64>>()?)))?;
        Ok(match found {
            Some((0..PROBED_TASKS, first)) => first.map(|first| TaskId(first - 1)),
            _ => Some(after),
        })
    }

    /// As lists for `IN`.
    fn modules_and_states(filter: &TaskFilter, names: &BTreeMap<ModuleId, String>) -> (String, String) {
        let modules = names.iter().filter(|(_, name)| filter.module.as_ref().is_none_or(|wanted| wanted == *name));
        let is_wanted = |state: &TaskState| {
            let may_be_leased = *state == TaskState::Ready && filter.status == Some(TaskStatus::Queued);
            may_be_leased || state.status().is_some_and(|status| filter.status.is_none_or(|wanted| wanted == status))
        };
        let states: Vec<_> =
            TaskState::ALL.into_iter().filter(is_wanted).map(|state| (state as u8).to_string()).collect();
        (id_list(modules.map(|(id, _)| id.0)), states.join(", "))
    }

    /// With the app as `?1`. Also gives the last task that a page which starts at `first` may go through.
    fn task_condition(
        &self,
        filter: &TaskFilter,
        names: &BTreeMap<ModuleId, String>,
        leases: &Leases,
        first: TaskId,
    ) -> Stored<(String, TaskId)> {
        let (modules, states) = Self::modules_and_states(filter, names);
        // The unary plus keeps the planner on the index that gives id order.
        let (source, last) = match (filter.vtask, filter.status) {
            (Some(vtask), _) => (format!("vtask = {vtask} AND +app = ?1"), u64::MAX),
            (_, Some(TaskStatus::Failed)) => ("app = ?1 AND state = 4".into(), u64::MAX),
            // As a subquery, PostgreSQL would go through all tasks whenever its statistics say that many are running.
            (_, Some(status @ (TaskStatus::Queued | TaskStatus::Running))) => {
                let state = if status == TaskStatus::Queued { TaskState::Queued } else { TaskState::Running } as u8;
                let sql = format!(
                    "SELECT id FROM tasks WHERE state <> 0 AND module IN ({modules}) AND state = {state} \
                     AND +id >= ?1 ORDER BY +id"
                );
                let mut ids =
                    self.database.first(PAGE_LEASED_TASKS, &sql, values![first], |mut row| row.take::<u64>())?;
                let leased = leases.tasks_of(|module| status == TaskStatus::Queued && names.contains_key(&module));
                ids.extend(leased.filter(|id| *id >= first).take(PAGE_LEASED_TASKS).map(|id| id.0));
                ids.sort_unstable();
                ids.truncate(PAGE_LEASED_TASKS);
                let last = ids.get(PAGE_LEASED_TASKS - 1).copied().unwrap_or(u64::MAX);
                (format!("+app = ?1 AND id IN ({})", id_list(ids)), last)
            }
            _ => ("app = ?1".into(), first.0 + PAGE_ID_RANGE),
        };
        Ok((format!("{source} AND +module IN ({modules}) AND +state IN ({states})"), TaskId(last)))
    }
}

/// No id is 0, which keeps the list from being empty.
fn id_list(ids: impl IntoIterator<Item = u64>) -> String {
    ids.into_iter().fold("0".into(), |list, id| list + ", " + &id.to_string())
}
