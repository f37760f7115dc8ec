//! The same seeded writes, reads, commits and rollbacks on both stores, which must give the same answers.

use crate::database::Database;
use crate::support::*;
use fastrand::Rng;
use scalebox_engine::*;
use scalebox_model::*;
use scalebox_protocol::{NewEvent, Read, Reply, RequestId, TaskFilter};
use scalebox_store::{Election, FORMAT_VERSION, Postgres, Reader, SqliteFile, Writer};

/// A language's collation would order these differently, and PostgreSQL's text has no room for the NUL.
const NAMES: [&str; 12] = ["a", "B", "a b", "ab", "a-c", "é", "a\0", "a\0\x01", "a\x01", "a\x02", "'\"\\{,}", "NULL"];
const APP: AppId = AppId(1 << 40);
const OWNER: Owner = Owner::app(APP);

fn lead(database: &Postgres, server: i32) -> (Election, Writer) {
    let election = Election::join(database, server, &[]).unwrap();
    let leadership = election.take_over(election.beat().unwrap().leader).unwrap().unwrap();
    (election, database.writer(leadership).unwrap())
}

fn variables(store: &Writer) -> Stored<Vec<String>> {
    let mut variables = Vec::new();
    store.variables(OWNER, "", &mut |name, value| {
        variables.push(format!("{name}={value}"));
        true
    })?;
    Ok(variables)
}

struct Trial {
    random: Rng,
    store: Writer,
    last_id: u64,
}

impl Trial {
    fn name(&mut self) -> &'static str {
        NAMES[self.random.usize(..NAMES.len())]
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn some_task(&mut self) -> Stored<Option<Task>> {
        let after = TaskId(self.last_id - self.random.u64(..300));
        self.store.scan_tasks(APP, after, 1)?.first().map_or(Ok(None), |(id, ..)| self.store.task(*id))
    }

    fn add_tasks(&mut self) -> Stored<()> {
        let (name, count) = (self.name(), [1, 2, 70][self.random.usize(..3)]);
        let task = |id: u64| Task {
            id: TaskId(id),
            app: APP,
            module: ModuleId(1),
            state: TaskState::Ready,
            lane: Lane::default(),
            sort_key: name.into(),
            identity: Some(i64::MIN + id as i64 % 50),
            vtask: None,
            due: None,
            body: Text(vec![0xff, id as u8]),
            headers: [("name".into(), name.into())].into(),
            created: WallTime(1 << 50),
            attempts: 0,
            attempt: None,
            outcome: None,
            host: None,
            extra: Default::default(),
        };
        let tasks: Vec<_> = (0..count).map(|_| task(self.next_id())).collect();
        self.store.name_module(ModuleId(1), APP, "only")?;
        self.store.insert_tasks(&tasks)
    }

    fn move_task(&mut self) -> Stored<()> {
        let Some(mut task) = self.some_task()? else { return Ok(()) };
        for _ in 0..self.random.u8(1..3) {
            task.state = TaskState::ALL[self.random.usize(..8)];
            task.due = (task.state == TaskState::Delayed).then(|| self.next_id());
            (task.host, task.sort_key) = (Some(self.name().into()), self.name().into());
            self.store.update_task(&task)?;
        }
        let (id, time) = (AttemptId(self.next_id()), WallTime(task.created.0 + self.random.i64(0..1 << 33)));
        self.store.update_task(&Task { attempt: Some(id), ..task.clone() })?;
        self.store.insert_attempt(AttemptRecord {
            id,
            app: APP,
            module: task.module,
            source: task.host.clone(),
            task: task.id,
            number: 1,
            host: task.host.unwrap_or_default(),
            slot: SlotId(1),
            outcome: Outcome::of(Cause::Lost),
            waiting_since: task.created,
            dispatched: time,
            recorded: time,
            measured: Measured { stderr: task.body, duration_us: 1 << 33, ..Measured::default() },
            stdout_chunks: 0,
        })?;
        Ok(())
    }

    fn expire_task(&mut self) -> Stored<()> {
        let Some(task) = self.some_task()? else { return Ok(()) };
        let (id, attempts) = (task.id, self.store.attempts_kept(task.id)?);
        self.store.delete_old(APP, &[(task, attempts)], &[])?;
        assert_eq!((self.store.task(id)?, self.store.attempts_kept(id)?.bytes), (None, 0));
        self.store.trim_history(APP, WallTime(0), id, 10).map(drop)
    }

    fn write(&mut self) -> Stored<()> {
        let (name, value, number) =
            (self.name(), Some(self.name()).filter(|_| self.random.bool()), self.random.i64(..));
        match self.random.u8(..12) {
            11 => self.expire_task(),
            0 => self.add_tasks(),
            1..=3 => self.move_task(),
            4 => self.store.put_document("kind", name, value),
            5 => self.store.put_semaphore(OWNER, name, value.map(|_| number)),
            6 => self.store.put_variable(OWNER, name, value),
            7 => {
                let priority = [-0.5, 0.1, 1e300][self.random.usize(..3)];
                let item = QueueItem { queue: "q".into(), priority, seq: self.next_id(), value: name.into() };
                self.store.push_item(&item)
            }
            8 => self.store.queue_front("q", 1)?.pop().map_or(Ok(()), |item| {
                self.store.remove_item(&item)?;
                value.map_or(Ok(()), |_| self.store.push_item(&item))
            }),
            9 => {
                let id = self.next_id();
                self.store.push_outgoing(APP, "far", id, name.as_bytes())?;
                self.store.drop_outgoing(APP, "far", id - 2_000)
            }
            _ => {
                let id = RequestId(u128::from(self.next_id()).to_le_bytes());
                self.store.put_answer(4, id, &Reply::Text(name.into()))?;
                assert_eq!(self.store.answer(5, id)?, Some(Reply::Text(name.into())));
                Ok(())
            }
        }
    }

    fn read(&mut self) -> Stored<String> {
        let (name, choice, store) = (self.name(), self.random.u8(..8), &self.store);
        Ok(match choice {
            0 | 1 => {
                let ready = store.ready_tasks(ModuleId(1), &Lane::default(), 3)?;
                let mut all = store.tasks_in_state(ModuleId(1), TaskState::Ready, 100_000)?;
                all.sort_by_key(|task| (task.sort_key.clone(), task.id));
                assert_eq!(ready, all[..all.len().min(3)]);
                format!("{ready:?}")
            }
            2 => format!("{:?}", (store.due_tasks(50, 2)?, store.first_due()?, store.next_due(ModuleId(1))?)),
            3 => format!("{:?}", std::collections::BTreeMap::from_iter(store.documents("kind")?)),
            4 => {
                let named = store.semaphores_named(OWNER, &[NAMES[..9].repeat(8), vec![name]].concat())?;
                format!("{:?}", (store.semaphores(OWNER, &name[..name.len().min(2)])?, named))
            }
            5 => format!("{:?}", (variables(store)?, store.variable(OWNER, name)?)),
            6 => format!("{:?}", (store.queue_front("q", 3)?, store.outgoing(APP, "far", 40, 60)?)),
            _ => format!("{:?}", store.tasks_with_identity(ModuleId(1), i64::MIN)?),
        })
    }
}

fn transcript(store: Writer, reader: Reader) -> Stored<Vec<String>> {
    let (mut trial, mut lines) = (Trial { random: Rng::with_seed(9), store, last_id: 1 << 33 }, Vec::new());
    for _ in 0..1_200 {
        match trial.random.u8(..40) {
            0 => trial.store.rollback(),
            1..=3 => trial.store.commit()?,
            4..=9 => lines.push(trial.read()?),
            _ => trial.write()?,
        }
    }
    for name in NAMES {
        let event = NewEvent { app: Some(APP), text: name.into(), ..Default::default() };
        trial.store.insert_event(WallTime(1 << 50), &event)?;
    }
    trial.store.commit()?;
    let list = |status| Read::Tasks {
        filter: TaskFilter { app: APP, status, ..Default::default() },
        after: TaskId(0),
        limit: 500,
    };
    let lists = [None, Some(TaskStatus::Failed), Some(TaskStatus::Running)].map(list);
    let on_host = TaskFilter { app: APP, host: Some("a\0".into()), ..Default::default() };
    let others = [
        Read::TaskPage { filter: on_host, after: TaskId(0), limit: 50 },
        Read::Events { app: Some(APP), task: None, after: 0 },
        Read::LatestEvents { app: None, limit: 3 },
        Read::Timeline { app: APP, limit: 50 },
        Read::Vtasks { app: APP, status: Some(VtaskStatus::Failed), after: VtaskId(0) },
    ];
    for read in lists.into_iter().chain(others) {
        lines.push(format!("{:?}", reader.read(read, None).unwrap()));
    }
    // Positions differ, since PostgreSQL does not take back the numbers of a rollback.
    for texts in [false, true] {
        let read = reader.read(Read::Attempts { app: APP, after: 0, limit: 500, texts }, None);
        let Ok(Reply::Attempts(rows)) = read else { panic!("{read:?}") };
        lines.extend(rows.iter().map(|row| format!("{:?}", row.attempt)));
    }
    while !trial.store.purge_app(APP, 500)? {}
    assert_eq!((trial.store.scan_tasks(APP, TaskId(0), 1)?, variables(&trial.store)?), (vec![], vec![]));
    Ok(lines)
}

#[test]
fn both_stores_give_the_same_answers() {
    let (sandbox, database) = (Sandbox::new(), Database::start());
    let file = SqliteFile { path: sandbox.path("state.db"), exclusive: false };
    let postgres = Postgres::from_url(&database.url()).unwrap();
    let (_election, writer) = lead(&postgres, 1);
    let on_postgres = transcript(writer, postgres.reader().unwrap()).unwrap();
    let on_sqlite = transcript(file.writer().unwrap(), file.reader().unwrap()).unwrap();
    assert!(on_sqlite.len() > 100 && on_sqlite.len() == on_postgres.len());
    on_sqlite.iter().zip(&on_postgres).for_each(|(sqlite, postgres)| assert_eq!(sqlite, postgres));
}

#[test]
fn an_old_leader_writes_nothing_even_from_inside_a_transaction() {
    let database = Database::start();
    let postgres = Postgres::from_url(&database.url()).unwrap();
    let (election, mut old) = lead(&postgres, 1);
    let old_leadership = election.beat().unwrap().leader;
    old.put_document("kind", "kept", Some("1")).unwrap();
    old.commit().unwrap();
    old.put_document("kind", "open", Some("2")).unwrap();
    assert_eq!(old.documents("kind").unwrap().len(), 2);
    assert_eq!(database.sql("SELECT count(*) FROM pg_stat_activity WHERE state = 'idle in transaction'"), "1");

    let (successor, new) = lead(&postgres, 2);
    assert!(old.commit().is_err());
    let mut reconnected = postgres.writer(old_leadership).unwrap();
    reconnected.put_document("kind", "late", Some("3")).unwrap();
    assert_contains(&reconnected.commit().unwrap_err().0, "another server has become the leader");
    assert_eq!(successor.take_over(old_leadership).unwrap(), None);
    assert_eq!(new.documents("kind").unwrap(), [("kept".into(), "1".into())]);
}

#[test]
fn a_newer_format_is_refused_and_left_untouched() {
    let (sandbox, database) = (Sandbox::new(), Database::start());
    drop(sandbox.start_server(&database.store()));
    database.sql("UPDATE scalebox.format SET version = 99");
    let rows = || database.sql("TABLE scalebox.leader; TABLE scalebox.servers; TABLE scalebox.documents");
    let before = rows();
    let error = sandbox.scalebox(format!("server start {}", database.store())).fails(1);
    assert!(error.contains("version 99") && error.contains(&format!("up to {FORMAT_VERSION}")), "{error}");
    assert_eq!(rows(), before);
}

#[test]
fn the_views_show_the_same_on_both_stores() {
    const QUERY: &str = "SELECT module || ' ' || body || ' ' || status || ' ' || attempt || ' ' || a.code || ' ' || stdout \
                         || (headers ->> 'colour') FROM task_records JOIN attempt_records a USING (task_id, module) \
                         WHERE created <= ended AND seconds > 0 ORDER BY task_id";
    let run = |sandbox: &Sandbox| {
        sandbox.app("modules: {greet: {run: 'printf \"hello $1 \"; [ $1 = wörld ]'}}");
        let app = sandbox.scalebox("run").app_id();
        sandbox
            .scalebox(format!("task add --app-id {app} --sink-module greet --header colour=red"))
            .stdin("wörld\nmoon\n")
            .ok();
        sandbox.scalebox(format!("app wait --app-id {app}")).exits(1);
    };
    let expected = "greet wörld succeeded 1 0 hello wörld red\ngreet moon failed 1 1 hello moon red";
    let (on_sqlite, on_postgres, database) = (Sandbox::new(), Sandbox::new(), Database::start());
    let _server = on_postgres.start_server(&database.store());
    run(&on_postgres);
    let grants = "CREATE ROLE analyst; GRANT USAGE ON SCHEMA scalebox TO analyst; \
                  GRANT SELECT ON scalebox.task_records, scalebox.attempt_records TO analyst";
    assert_eq!(database.sql(&format!("{grants}; SET ROLE analyst; SET search_path = scalebox; {QUERY}")), expected);
    for order in ["", "--keep-order"] {
        assert_eq!(
            on_postgres.scalebox(format!("run --wait --slots 1 {order} -- echo")).stdin("a\nb\n").ok(),
            "a\nb\n"
        );
    }
    assert_contains(&on_postgres.scalebox("app report --app-id 1").ok(), "greet");
    assert_eq!(database.sql(r"SELECT scalebox.as_text('a\377\000'::bytea)"), r"a\377\000");
    run(&on_sqlite);
    let file = rusqlite::Connection::open(on_sqlite.home().join("state.db")).unwrap();
    let rows: Vec<String> = file.prepare(QUERY).unwrap().query_map([], |row| row.get(0)).unwrap().flatten().collect();
    assert_eq!(rows.join("\n"), expected);
}

#[test]
fn a_table_that_fills_after_it_was_analysed_empty_is_still_searched_by_key() {
    let database = Database::start();
    let (_election, store) = lead(&Postgres::from_url(&database.url()).unwrap(), 1);
    let mut trial = Trial { random: Rng::with_seed(9), store, last_id: 0 };
    trial.add_tasks().and_then(|()| trial.store.commit()).unwrap();
    database.sql("DELETE FROM scalebox.tasks; ANALYZE scalebox.tasks");
    while trial.last_id < 3_000 {
        trial.add_tasks().and_then(|()| trial.store.commit()).unwrap();
    }
    let plan = database.sql("SET enable_seqscan = off; EXPLAIN SELECT * FROM scalebox.tasks WHERE id = 2000");
    assert_contains(&plan, "using tasks_pkey");
}

#[test]
fn long_keys_fit_the_indexes() {
    let (sandbox, database) = (Sandbox::new(), Database::start());
    let _server = sandbox.start_server(&database.store());
    let mut random = Rng::with_seed(1);
    let mut text = |bytes| (0..bytes).map(|_| random.alphanumeric()).collect::<String>();
    sandbox.app("modules: {work: {run: 'true', parameters: {task_dist_mode: HOST-BOUND}}}");
    let app = sandbox.scalebox("run").app_id();
    let add = |host: String| {
        format!("task add --app-id {app} --sink-module work --header to_host={host} {} --header", host.len())
    };
    sandbox.scalebox(add(text(limits::NAME_BYTES))).arg(format!("sort_tag={}", text(50_000))).ok();
    assert_contains(&sandbox.scalebox(add(text(5_000))).arg("a=b").fails(1), "to_host");
    assert_eq!(sandbox.tasks(app).len(), 1);
}

#[test]
fn running_tasks_are_listed_without_going_through_the_history() {
    const RUNNING: u64 = 1_500;
    let database = Database::start();
    let postgres = Postgres::from_url(&database.url()).unwrap();
    let (_election, _writer) = lead(&postgres, 1);
    let insert = |ids: &str, state: &str| {
        format!(
            "INSERT INTO tasks (id, app, module, created, state, lane, sort_key, attempts, body) \
             SELECT id, 1, 1, 0, {state}, '*', '', 0, '' FROM generate_series({ids}) AS id;"
        )
    };
    // The statistics are from a time when every task was running.
    let (early, late) = (insert("1, 2000", "3"), insert("2001, 50000", &format!("3 * (id > 50000 - {RUNNING})::int")));
    database.sql(&format!(
        "SET search_path = scalebox; ALTER TABLE tasks SET (autovacuum_enabled = off); \
         INSERT INTO modules VALUES (1, 1, 'only'); {early} ANALYZE tasks; UPDATE tasks SET state = 0; {late}"
    ));
    let (reader, mut ids) = (postgres.reader().unwrap(), Vec::new());
    loop {
        let filter = TaskFilter { app: AppId(1), status: Some(TaskStatus::Running), ..Default::default() };
        let page = reader.read(Read::Tasks { filter, after: TaskId(*ids.last().unwrap_or(&0)), limit: 5_000 }, None);
        match page {
            Ok(Reply::Tasks(tasks)) if tasks.is_empty() => break,
            Ok(Reply::Tasks(tasks)) => ids.extend(tasks.iter().map(|task| task.id.0)),
            other => panic!("{other:?}"),
        }
    }
    assert!(ids.into_iter().eq(50_001 - RUNNING..=50_000));
    // A session reports what it has read as it ends.
    drop(reader);
    let count = || database.sql("SELECT idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'tasks'").parse().ok();
    let read: u64 = wait_for("the count of rows read", || count().filter(|read| *read >= RUNNING));
    assert!(read < 10_000, "{read} rows were read");
}
