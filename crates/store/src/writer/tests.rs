//! Seeded writes, compared with a plain map of the tasks.

use super::Writer;
use crate::InMemory;
use fastrand::Rng;
use scalebox_engine::*;
use scalebox_model::*;
use scalebox_protocol::{Read, Reply, TaskFilter};
use std::collections::BTreeMap;

const APP: AppId = AppId(1);
const MODULE: ModuleId = ModuleId(1);

struct Trial {
    random: Rng,
    disk: InMemory,
    store: Writer,
    tasks: BTreeMap<TaskId, Task>,
    attempts: Vec<AttemptRecord>,
    last_attempt: u64,
}

impl Trial {
    fn add(&mut self) {
        let (first, sort_key) = (self.tasks.len() as u64 + 1, vec![self.random.u8(..3)]);
        let task = |id: u64| Task {
            id: TaskId(id),
            app: APP,
            module: MODULE,
            state: TaskState::Ready,
            lane: Lane::default(),
            sort_key: sort_key.clone(),
            identity: None,
            vtask: None,
            due: None,
            body: id.to_string().as_str().into(),
            headers: Headers::new(),
            created: WallTime(1),
            attempts: 0,
            attempt: None,
            outcome: None,
            host: None,
            extra: TaskExtra::default(),
        };
        let tasks = Vec::from_iter((first..first + self.random.u64(1..100)).map(task));
        self.store.insert_tasks(&tasks).unwrap();
        self.tasks.extend(tasks.into_iter().map(|task| (task.id, task)));
    }

    fn in_state(&self, state: TaskState) -> Vec<Task> {
        self.tasks.values().filter(|task| task.state == state).cloned().collect()
    }

    fn hand_out(&mut self) {
        let (mut expected, most) = (self.in_state(TaskState::Ready), self.random.usize(1..120));
        expected.sort_by(|a, b| (&a.sort_key, a.id).cmp(&(&b.sort_key, b.id)));
        expected.truncate(most);
        assert_eq!(self.store.ready_tasks(MODULE, &Lane::default(), most).unwrap(), expected);
        let is_scattered = self.random.u8(..4) == 0;
        for mut task in expected {
            if is_scattered && self.random.bool() {
                continue;
            }
            self.last_attempt += 1;
            (task.state, task.attempt) = (TaskState::Queued, Some(AttemptId(self.last_attempt)));
            task.host = Some(format!("n{}", most % 2));
            task.extra.lease = Some(Lease { slot: SlotId(most as u64 % 3), ..Lease::default() });
            self.store.lease_task(&task).unwrap();
            self.tasks.insert(task.id, task);
        }
    }

    fn end(&mut self) {
        let mut leased = self.in_state(TaskState::Queued);
        leased.drain(..self.random.usize(..=leased.len() / 2));
        leased.truncate(self.random.usize(..70));
        if self.random.u8(..4) == 0 {
            leased.reverse();
        }
        for mut task in leased {
            let has_failed = self.random.u8(..30) == 0;
            let (outcome, lease) = (Outcome::exit(has_failed.into()), task.extra.lease.take().unwrap());
            task.state = if has_failed { TaskState::Ready } else { TaskState::Succeeded };
            (task.attempts, task.outcome) = (task.attempts + 1, Some(outcome));
            let time = WallTime(self.attempts.len() as i64 * 10_000);
            let measured = Measured {
                started: Some(time),
                duration_us: task.id.0,
                stderr: task.body.clone(),
                ..Measured::default()
            };
            let attempt = AttemptRecord {
                id: task.attempt.unwrap(),
                app: APP,
                module: MODULE,
                source: None,
                task: task.id,
                number: task.attempts,
                host: task.host.clone().unwrap(),
                slot: lease.slot,
                outcome,
                waiting_since: task.created,
                dispatched: time,
                recorded: time,
                measured,
                stdout_chunks: 0,
            };
            self.store.insert_attempt(attempt.clone()).unwrap();
            self.store.update_task(&task).unwrap();
            self.attempts.push(attempt);
            self.tasks.insert(task.id, task);
        }
    }

    fn check_writer(&self) {
        for state in [TaskState::Ready, TaskState::Queued] {
            let mut found = self.store.tasks_in_state(MODULE, state, usize::MAX).unwrap();
            found.sort_by_key(|task| task.id);
            assert_eq!(found, self.in_state(state));
        }
        let states = Vec::from_iter(self.tasks.values().map(|task| (task.id, MODULE, task.state)));
        assert_eq!(self.store.scan_tasks(APP, TaskId(0), usize::MAX).unwrap(), states);
        assert!(self.tasks.values().all(|task| self.store.task(task.id).unwrap().as_ref() == Some(task)));
    }

    fn check_readers(&self) {
        let reader = self.disk.reader();
        let shown = |task: &Task| (task.id, task.state.status().unwrap().to_string(), task.host.clone());
        let sql = "SELECT task_id, status, host FROM task_records ORDER BY task_id";
        let in_view = reader.database.all(sql, &[], |mut row| Ok((row.take()?, row.take()?, row.take()?))).unwrap();
        assert_eq!(in_view, Vec::from_iter(self.tasks.values().map(shown)));
        for (status, host) in [(Some(TaskStatus::Ready), None), (Some(TaskStatus::Queued), None), (None, Some("n1"))] {
            let filter = TaskFilter { app: APP, status, host: host.map(Into::into), ..TaskFilter::default() };
            let mut listed = Vec::new();
            loop {
                let page = reader.tasks(&filter, listed.last().copied().unwrap_or_default(), 300).unwrap();
                if page.is_empty() {
                    break;
                }
                listed.extend(page.iter().map(|task| task.id));
            }
            let is_wanted = |task: &&Task| task.state.status() == status || host.is_some() && task.shown_host() == host;
            assert_eq!(listed, Vec::from_iter(self.tasks.values().filter(is_wanted).map(|task| task.id)));
        }
    }
}

#[test]
fn gathered_writes_and_leases_read_back_as_single_writes_would() {
    let disk = InMemory::new().unwrap();
    let (random, store) = (Rng::with_seed(3), disk.writer());
    let mut trial = Trial { random, disk, store, tasks: BTreeMap::new(), attempts: Vec::new(), last_attempt: 0 };
    trial.store.name_module(MODULE, APP, "work").unwrap();
    trial.store.commit().unwrap();
    let mut committed = Default::default();
    for step in 1..=600 {
        match trial.random.u8(..40) {
            0 => {
                trial.store.rollback();
                (trial.tasks, trial.attempts) = Clone::clone(&committed);
            }
            1..=8 => {
                trial.store.commit().unwrap();
                committed = (trial.tasks.clone(), trial.attempts.clone());
            }
            9..=15 => trial.add(),
            16..=23 => trial.hand_out(),
            _ => trial.end(),
        }
        if step % 100 == 0 {
            trial.check_writer();
            trial.store.commit().unwrap();
            committed = (trial.tasks.clone(), trial.attempts.clone());
            trial.check_readers();
        }
    }
    trial.store = trial.disk.writer();
    trial.check_writer();

    let reader = trial.disk.reader();
    let sql = "SELECT id, task, host, code, stderr FROM attempts ORDER BY seq";
    let stored =
        reader.database.all(sql, &[], |mut row| Ok((row.take()?, row.take()?, row.take()?, row.take()?, row.take()?)));
    let given = trial.attempts.into_iter().map(|it| (it.id, it.task, it.host, it.outcome.code, it.measured.stderr));
    assert!(given.len() > 2_500, "{} are too few for the sums to be saved twice", given.len());
    assert_eq!(stored.unwrap(), Vec::from_iter(given));

    let with_saved_sums = reader.read(Read::Summary(APP), None);
    assert!(matches!(with_saved_sums, Ok(Reply::Summary(_))));
    reader.database.execute("DELETE FROM summaries", &[]).unwrap();
    assert_eq!(reader.read(Read::Summary(APP), None), with_saved_sums);
}
