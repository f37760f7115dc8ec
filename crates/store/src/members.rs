//! The tasks that a task follows, gathers or comes after, for its script and for users.

use crate::Reader;
use crate::reader::{PAGE_BYTES, PAGE_ROWS};
use crate::sql::values;
use crate::writer::graph::{graph_record, listed};
use scalebox_engine::{LineRecord, Node, Relation, Stored, Task, TaskList, TaskState};
use scalebox_model::*;
use scalebox_protocol::MemberOutput;

impl Reader {
    fn member_ids(&self, task: &Task, after: TaskId, limit: usize) -> Stored<Vec<TaskId>> {
        let Some(lineage) = task.lineage().filter(|lineage| lineage.is_derived) else { return Ok(Vec::new()) };
        if let Some(key) = lineage.group {
            return listed(&*self.database, task.app, TaskList(Node::Group(key), Relation::Members), after, limit);
        }
        let mut ids: Vec<_> = lineage.parents.iter().copied().filter(|id| *id > after).collect();
        ids.sort();
        Ok(ids)
    }

    pub(crate) fn members(&self, task: &Task, after: TaskId) -> Stored<Vec<MemberOutput>> {
        let (names, mut members, mut bytes) = (self.module_names(task.app)?, Vec::new(), 0);
        for id in self.member_ids(task, after, PAGE_ROWS)? {
            let Some(member) = self.stored_task(id)?.filter(|member| member.state == TaskState::Succeeded) else {
                continue;
            };
            let attempt = member.attempt.unwrap_or_default();
            let member = member.as_member(names.get(&member.module).map_or("", String::as_str));
            let sql = "SELECT stdout, stdout_chunks FROM attempts WHERE task = ?1 AND id = ?2";
            let read =
                || self.database.one(sql, values![id, attempt], |mut row| Ok((row.take::<Text>()?, row.take()?)));
            let (stdout, stdout_chunks) = member.has_stdout.then(read).transpose()?.flatten().unwrap_or_default();
            bytes += member.body.0.len() + stdout.0.len() + member.fields.values().map(String::len).sum::<usize>();
            members.push(MemberOutput { member, attempt, stdout, stdout_chunks });
            if bytes >= PAGE_BYTES {
                break;
            }
        }
        Ok(members)
    }

    /// The first of the tasks that led to this one.
    pub(crate) fn parents(&self, task: &Task) -> Stored<Vec<TaskId>> {
        let mut parents: Vec<_> = task.extra.emitter.map(|(emitter, _)| emitter).into_iter().collect();
        parents.extend(task.lineage().into_iter().flat_map(|lineage| lineage.parents.iter().chain(&lineage.after)));
        parents.extend(self.member_ids(task, TaskId(0), limits::PARENTS_SHOWN)?);
        if let Some(line) = task.line() {
            let record = |number| -> Stored<Option<LineRecord>> {
                let json = graph_record(&*self.database, task.app, Node::Line(line.graph, number))?;
                Ok(json.map(|json| serde_json::from_str(&json)).transpose()?)
            };
            for number in record(line.number)?.into_iter().flat_map(|own| own.after).take(limits::PARENTS_SHOWN) {
                parents.extend(record(number)?.map(|other| other.task));
            }
        }
        parents.sort();
        parents.dedup();
        parents.truncate(limits::PARENTS_SHOWN);
        Ok(parents)
    }
}
