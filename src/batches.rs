//! A list of tasks that is in memory, sent in batches of a size that holds the server up for no long time.

use crate::client::Client;
use anyhow::Result;
use scalebox_model::{After, NewTask};
use scalebox_protocol::Added;

/// A task counts as one row, and so does each task that it waits for. This many take the server one short turn.
const BATCH_ROWS: usize = 8_000;
const BATCH_TASKS: usize = 5_000;
const BATCH_BYTES: usize = 1 << 20;

pub struct Batches {
    tasks: std::vec::IntoIter<NewTask>,
}

impl Batches {
    pub fn new(tasks: Vec<NewTask>) -> Self {
        Self { tasks: tasks.into_iter() }
    }

    pub fn has_more(&self) -> bool {
        self.tasks.len() > 0
    }

    pub fn next_batch(&mut self) -> Vec<NewTask> {
        let (mut batch, mut rows, mut bytes) = (Vec::new(), 0, 0);
        while batch.len() < BATCH_TASKS
            && rows < BATCH_ROWS
            && bytes < BATCH_BYTES
            && let Some(task) = self.tasks.next()
        {
            rows += 1 + if let Some(After::Line(line)) = task.after.as_deref() { line.after.len() } else { 0 };
            bytes +=
                task.body.0.len() + task.headers.values().chain(task.fields.values()).map(String::len).sum::<usize>();
            batch.push(task);
        }
        batch
    }

    pub fn send_rest(
        &mut self,
        client: &mut Client,
        total: &mut Added,
        send: impl Fn(&mut Client, Vec<NewTask>) -> Result<Added>,
    ) -> Result<()> {
        while self.has_more() {
            let added = send(client, self.next_batch())?;
            total.created += added.created;
            total.skipped += added.skipped;
        }
        Ok(())
    }
}
