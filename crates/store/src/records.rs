//! An app's attempts in bulk, for exports and timelines.

use crate::Reader;
use crate::provenance::{Provenances, TaskFacts};
use crate::reader::{ATTEMPT_COLUMNS, PAGE_BYTES, PAGE_ROWS, read_attempt};
use crate::sql::values;
use scalebox_engine::{Stored, TaskExtra};
use scalebox_model::*;
use scalebox_protocol::{AttemptRow, Span};

impl Reader {
    pub(crate) fn attempts(&self, app: AppId, after: u64, limit: u32, texts: bool) -> Stored<Vec<AttemptRow>> {
        let names = self.module_names(app)?;
        let outputs = if texts { "a.stdout, a.stderr" } else { "NULL, NULL" };
        let sql = format!(
            "SELECT a.module, t.headers, t.extra, a.seq, t.body, t.created, {ATTEMPT_COLUMNS}, {outputs} \
             FROM attempts a CROSS JOIN tasks t WHERE t.id = a.task AND a.app = ?1 AND a.seq > ?2 ORDER BY a.seq"
        );
        let (mut rows, mut bytes) = (Vec::new(), 0);
        self.database.scan(&sql, values![app, after], &mut |mut row| {
            let (module, headers, extra): (ModuleId, Headers, TaskExtra) =
                (row.take()?, row.take_json_or_default()?, row.take_json_or_default()?);
            let mut found = AttemptRow {
                position: row.take()?,
                module: names.get(&module).cloned().unwrap_or_default(),
                body: row.take()?,
                fields: extra.fields.clone(),
                created: ShownTime(row.take()?),
                attempt: read_attempt(row)?,
            };
            let attempt = &mut found.attempt;
            let files = attempt.input_files.iter().chain(&attempt.output_files).map(String::len).sum::<usize>();
            bytes += found.body.0.len() + attempt.stdout.0.len() + attempt.stderr.0.len();
            bytes += attempt.custom_text.len() + files + extra.fields.values().map(String::len).sum::<usize>();
            if !texts {
                attempt.custom_text.clear();
            }
            rows.push((found, module, headers, extra));
            Ok(rows.len() < PAGE_ROWS.min(limit as usize) && bytes < PAGE_BYTES)
        })?;
        let (mut provenances, mut page, mut bytes) = (Provenances::of(self, app)?, Vec::new(), 0);
        for (mut row, module, headers, extra) in rows {
            let task = TaskFacts { module, body: &row.body, headers: &headers, extra: &extra };
            provenances.complete(&mut row.attempt, task)?;
            bytes += row.attempt.command.as_ref().map_or(0, String::len);
            page.push(row);
            if bytes >= PAGE_BYTES {
                break;
            }
        }
        Ok(page)
    }

    pub(crate) fn timeline(&self, app: AppId, limit: u32) -> Stored<Vec<Span>> {
        let names = self.module_names(app)?;
        let sql = "SELECT task, module, host, slot, COALESCE(started, dispatched), \
                   CASE WHEN started IS NULL AND recorded > dispatched THEN recorded - dispatched ELSE duration_us END, \
                   code FROM attempts WHERE app = ?1 ORDER BY seq DESC";
        self.database.first(PAGE_ROWS.min(limit as usize), sql, values![app], |mut row| {
            Ok(Span {
                task_id: row.take()?,
                module: names.get(&row.take()?).cloned().unwrap_or_default(),
                host: row.take()?,
                slot: row.take()?,
                started_us: row.take()?,
                duration_us: row.take()?,
                succeeded: row.take::<i32>()? == 0,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::sql::values;
    use scalebox_engine::TaskState::{Ready, Succeeded};
    use scalebox_model::*;
    use scalebox_protocol::{Read, Reply, TaskFilter};

    #[test]
    fn a_page_of_tasks_is_bounded_and_the_next_skips_to_what_matches() {
        let reader = crate::InMemory::new().unwrap().reader();
        reader.database.execute("INSERT INTO modules VALUES (1, 1, 'work')", &[]).unwrap();
        for (id, state) in [(1_u64, Succeeded), (300_000, Succeeded), (900_000, Ready), (2_000_000, Succeeded)] {
            let sql = "INSERT INTO tasks (id, app, module, created, state, lane, sort_key, attempts, body) \
                       VALUES (?1, 1, 1, 0, ?2, '*', x'', 0, x'')";
            reader.database.execute(sql, values![id, state]).unwrap();
        }
        let pages = |status| {
            let filter = TaskFilter { app: AppId(1), status: Some(status), ..TaskFilter::default() };
            let (mut pages, mut next) = (Vec::new(), Some(TaskId(0)));
            while let Some(after) = next {
                let read = Read::TaskPage { filter: filter.clone(), after, limit: 10 };
                let Ok(Reply::TaskPage(page)) = reader.read(read, None) else { panic!("no page") };
                pages.push(page.tasks.iter().map(|task| task.id.0).collect::<Vec<_>>());
                next = page.next;
            }
            pages
        };
        assert_eq!(pages(TaskStatus::Ready), [vec![], vec![900_000], vec![]]);
        assert_eq!(pages(TaskStatus::Succeeded), [vec![1], vec![300_000], vec![], vec![2_000_000]]);
        assert_eq!(pages(TaskStatus::Cancelled), [[0; 0]]);
    }
}
