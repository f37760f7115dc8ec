//! What attempts ran, put together from the rows of their modules and slots.

use crate::Reader;
use crate::sql::values;
use scalebox_engine::{Stored, Task, TaskExtra};
use scalebox_model::*;
use scalebox_protocol::{AttemptView, ExampleTask, ReportData, WhatRan};
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

/// Of each module, in a report.
const MOST_VERSIONS: usize = 5;
const MOST_EXAMPLES: usize = 2_000;
const MOST_CHARACTERS: usize = 200;
const MOST_FIELDS: usize = 20;

/// One app's rows. Those of a slot are read when they are first needed.
pub(crate) struct Provenances<'a> {
    reader: &'a Reader,
    app: AppId,
    modules: BTreeMap<(ModuleId, AttemptId), Provenance>,
    images: BTreeMap<SlotId, Vec<(AttemptId, SlotImage)>>,
}

/// What the record of an attempt needs of its task.
pub(crate) struct TaskFacts<'a> {
    pub module: ModuleId,
    pub body: &'a Text,
    pub headers: &'a Headers,
    pub extra: &'a TaskExtra,
}

fn parent_of(extra: &TaskExtra) -> Option<TaskId> {
    extra.emitter.map(|(emitter, _)| emitter).or_else(|| extra.lineage.as_ref()?.parents.first().copied())
}

fn has_container(module: &Provenance) -> bool {
    module.image.as_deref().map(ImageKind::of) == Some(ImageKind::Other)
}

impl<'a> Provenances<'a> {
    pub fn of(reader: &'a Reader, app: AppId) -> Stored<Self> {
        let sql = "SELECT module, first_attempt, record FROM provenance WHERE app = ?1 AND slot = 0";
        let rows =
            reader.database.all(sql, values![app], |mut row| Ok(((row.take()?, row.take()?), row.take_json()?)))?;
        Ok(Self { reader, app, modules: rows.into_iter().collect(), images: BTreeMap::new() })
    }

    /// An attempt from before the store was of format 2 gets only its parent.
    pub fn complete(&mut self, attempt: &mut AttemptView, task: TaskFacts) -> Stored<()> {
        attempt.parent_task_id = parent_of(task.extra);
        let mut versions = self.modules.range((task.module, AttemptId(0))..=(task.module, attempt.id));
        let Some((_, module)) = versions.next_back() else { return Ok(()) };
        attempt.command = module.command(&task.body.0, task.headers, &task.extra.fields);
        (attempt.directory, attempt.commit) = (Some(module.directory.clone()), module.commit.clone());
        attempt.image.clone_from(&module.image);
        if !has_container(module) {
            return Ok(());
        }
        if let Entry::Vacant(unread) = self.images.entry(attempt.slot) {
            let sql =
                "SELECT first_attempt, record FROM provenance WHERE app = ?1 AND slot = ?2 ORDER BY first_attempt";
            let key = values![self.app, attempt.slot];
            unread.insert(self.reader.database.all(sql, key, |mut row| Ok((row.take()?, row.take_json()?)))?);
        }
        if let Some((_, image)) = self.images[&attempt.slot].iter().rfind(|(first, _)| *first <= attempt.id) {
            attempt.image = Some(image.name.clone());
            attempt.image_digest = Some(image.digest.clone()).filter(|digest| !digest.is_empty());
        }
        Ok(())
    }
}

impl Reader {
    pub(crate) fn report_data(&self, app: AppId) -> Stored<ReportData> {
        let summary = crate::summary::current(&*self.database, app)?;
        let failed = summary.modules.values().flat_map(|module| &module.failures).flat_map(|group| &group.tasks);
        let slow = summary.modules.values().flat_map(|module| &module.slowest).map(|slow| &slow.task);
        let mut examples = BTreeMap::new();
        for id in failed.chain(slow).take(MOST_EXAMPLES) {
            examples.extend(self.stored_task(*id)?.map(|task| (*id, example(&task))));
        }
        Ok(ReportData { summary, examples, ran: self.what_ran(app)? })
    }

    fn what_ran(&self, app: AppId) -> Stored<Vec<WhatRan>> {
        let sql = "SELECT DISTINCT module, record FROM provenance WHERE app = ?1 AND slot > 0";
        let images: Vec<(ModuleId, SlotImage)> =
            self.database.all(sql, values![app], |mut row| Ok((row.take()?, row.take_json()?)))?;
        let (versions, mut ran) = (Provenances::of(self, app)?.modules, Vec::new());
        for (id, name) in self.module_names(app)? {
            let own: Vec<_> = versions.range((id, AttemptId(0))..=(id, AttemptId(u64::MAX))).collect();
            let images = || images.iter().filter(|(of, image)| *of == id && !image.digest.is_empty()).map(|it| &it.1);
            for (_, version) in &own[own.len().saturating_sub(MOST_VERSIONS)..] {
                // A name with slot expressions differs from all that it has stood for.
                let is_named = |image: &SlotImage| version.image.as_ref() == Some(&image.name);
                let is_its =
                    |image: &&SlotImage| has_container(version) && (is_named(image) || !images().any(is_named));
                let digests: BTreeSet<_> = images().filter(is_its).map(|image| image.digest.clone()).collect();
                ran.push(WhatRan {
                    module: name.clone(),
                    command: version.template(),
                    directory: version.directory.clone(),
                    image: version.image.clone(),
                    image_digests: digests.into_iter().collect(),
                    commit: version.commit.clone(),
                });
            }
        }
        Ok(ran)
    }
}

fn example(task: &Task) -> ExampleTask {
    let cut = |text: &str| match text.char_indices().nth(MOST_CHARACTERS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    };
    let fields = task.extra.fields.iter().take(MOST_FIELDS).map(|(name, value)| (name.clone(), cut(value)));
    let (body, parent_task_id) = (cut(&task.body.to_string()), parent_of(&task.extra));
    ExampleTask { task_id: task.id, body, fields: fields.collect(), parent_task_id }
}
