//! The lists and records by which tasks depend on one another.

use super::Writer;
use crate::sql::{Connection, values};
use scalebox_engine::*;
use scalebox_model::*;

pub(crate) fn listed(
    database: &(dyn Connection + 'static),
    app: AppId,
    list: TaskList,
    after: TaskId,
    limit: usize,
) -> Stored<Vec<TaskId>> {
    let sql = "SELECT task FROM graph_lists WHERE app = ?1 AND list = ?2 AND task > ?3 ORDER BY task";
    database.first(limit, sql, values![app, list.stored_key().as_slice(), after], |mut row| row.take())
}

pub(crate) fn graph_record(database: &(dyn Connection + 'static), app: AppId, node: Node) -> Stored<Option<String>> {
    let sql = "SELECT record FROM graph_records WHERE app = ?1 AND node = ?2";
    database.one(sql, values![app, node.stored_key().as_slice()], |mut row| row.take())
}

impl GraphStore for Writer {
    fn listed(&self, app: AppId, list: TaskList, after: TaskId, limit: usize) -> Stored<Vec<TaskId>> {
        listed(&*self.database, app, list, after, limit)
    }

    fn put_listed(&mut self, app: AppId, list: TaskList, task: TaskId, is_listed: bool) -> Stored<()> {
        let sql = match is_listed {
            true => "INSERT INTO graph_lists VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING",
            false => "DELETE FROM graph_lists WHERE app = ?1 AND list = ?2 AND task = ?3",
        };
        self.write_row(sql, 3, values![app, list.stored_key().as_slice(), task])
    }

    fn graph_record(&self, app: AppId, node: Node) -> Stored<Option<String>> {
        graph_record(&*self.database, app, node)
    }

    fn put_graph_record(&mut self, app: AppId, node: Node, record: Option<&str>) -> Stored<()> {
        self.put(
            "INSERT INTO graph_records VALUES (?1, ?2, ?3) ON CONFLICT (app, node) DO UPDATE SET record = excluded.record",
            "DELETE FROM graph_records WHERE app = ?1 AND node = ?2",
            values![app, node.stored_key().as_slice()],
            record.map(Into::into),
        )
    }
}
