//! One connection, used from a thread that waits for it. Statements that are sent together take one round trip.

use super::{Postgres, login};
use crate::sql::Value;
use futures_util::TryStreamExt;
use futures_util::future::{Either, select, try_join_all};
use scalebox_engine::{StoreError, Stored};
use std::cell::RefCell;
use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Error, Row, SimpleQueryMessage, Statement};

/// Readers write filters into their queries, so there is no end to the different ones.
const CACHED_STATEMENTS: usize = 256;

/// Every query has an index that gives its rows in their order. Tables grow a thousandfold between two `ANALYZE`s, so
/// the planner is kept from the plans that suit only small ones. A site's timeouts would end a quiet leader's session,
/// or a long backup; not every version has all of them.
const SETTINGS: &str = "
    SET search_path = scalebox; SET default_transaction_isolation = 'read committed';
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off; SET enable_hashjoin = off;
    SET enable_mergejoin = off; SET plan_cache_mode = force_generic_plan; SET jit = off;
    SET max_parallel_workers_per_gather = 0;
    SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN ('statement_timeout', 'lock_timeout',
        'transaction_timeout', 'idle_session_timeout', 'idle_in_transaction_session_timeout');
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';";

pub(super) struct Session {
    client: Client,
    runtime: Runtime,
    timeout: Option<Duration>,
    /// With its sender, whose end would count as a cut.
    cut: (watch::Sender<()>, watch::Receiver<()>),
    statements: RefCell<HashMap<String, Statement>>,
}

pub(super) struct Step<'a> {
    pub statement: Statement,
    pub parameters: Vec<&'a (dyn ToSql + Sync)>,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub rows: Vec<Row>,
    pub changed: usize,
}

/// The database's own words, where it had any.
pub(super) fn in_words(error: &Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        (Some(said), _) => said.message().into(),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

pub(super) fn failed(error: Error) -> StoreError {
    StoreError(in_words(&error))
}

impl Session {
    /// With `timeout`, a call that takes longer fails, and the session is of no further use.
    pub fn open(database: &Postgres, timeout: Option<Duration>) -> Stored<Self> {
        let session = Self::log_in(database, timeout)?;
        session.run_script(SETTINGS)?;
        Ok(session)
    }

    fn log_in(database: &Postgres, timeout: Option<Duration>) -> Stored<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| StoreError(error.to_string()))?;
        let cut = (database.cut.clone(), database.cut.subscribe());
        let client = runtime.block_on(login::connect(database))?;
        Ok(Self { client, runtime, timeout, cut, statements: RefCell::default() })
    }

    /// Refuses a pooler that shares the database's sessions among its clients, before any setting is left in one.
    pub fn check_own_sessions(database: &Postgres, timeout: Duration) -> Stored<()> {
        let (one, other) = (Self::log_in(database, Some(timeout))?, Self::log_in(database, Some(timeout))?);
        let [first, between, again] = [one.process()?, other.process()?, one.process()?];
        let advice = "its sessions are shared: connect directly, or through a pooler in session mode";
        (first == again && first != between).then_some(()).ok_or_else(|| StoreError(advice.into()))
    }

    /// Makes all sessions that are open on this database fail.
    pub fn cut_all(&self) {
        self.cut.0.send_replace(());
    }

    fn process(&self) -> Stored<Option<String>> {
        let messages = self.wait(self.client.simple_query("SELECT pg_backend_pid()"))?;
        Ok(messages.iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.get(0).map(Into::into),
            _ => None,
        }))
    }

    fn wait<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Stored<T> {
        let mut cut = self.cut.1.clone();
        self.runtime.block_on(within(self.timeout, async {
            match select(pin!(cut.changed()), pin!(work)).await {
                Either::Left(_) => Err(StoreError("the database has stopped answering".into())),
                Either::Right((result, _)) => result.map_err(failed),
            }
        }))
    }

    /// Several statements with no parameters, as one transaction.
    pub fn run_script(&self, script: &str) -> Stored<()> {
        self.wait(self.client.batch_execute(script))
    }

    /// Prepares what `write` gives, unless a statement of this name is ready.
    pub fn statement(&self, name: &str, write: impl FnOnce() -> Stored<String>) -> Stored<Statement> {
        if let Some(statement) = self.statements.borrow().get(name) {
            return Ok(statement.clone());
        }
        let statement = self.wait(self.client.prepare(&write()?))?;
        let mut statements = self.statements.borrow_mut();
        if statements.len() >= CACHED_STATEMENTS {
            statements.clear();
        }
        statements.insert(name.into(), statement.clone());
        Ok(statement)
    }

    pub fn parameter_types(&self, sql: &str) -> Stored<Vec<Type>> {
        Ok(self.wait(self.client.prepare(&sql.replace('?', "$")))?.params().into())
    }

    pub fn step<'a>(&self, sql: &str, parameters: &'a [Value]) -> Stored<Step<'a>> {
        let statement = self.statement(sql, || Ok(sql.replace('?', "$")))?;
        Ok(Step { statement, parameters: parameters.iter().map(|value| value as _).collect() })
    }

    /// Sends the steps at once, and gives what came of the last.
    pub fn run(&self, steps: Vec<Step>) -> Stored<Outcome> {
        let outcomes = steps.into_iter().map(|Step { statement, parameters }| async move {
            let mut stream = pin!(self.client.query_raw(&statement, parameters).await?);
            let rows = stream.as_mut().try_collect().await?;
            Ok(Outcome { rows, changed: stream.rows_affected().unwrap_or(0) as usize })
        });
        Ok(self.wait(try_join_all(outcomes))?.pop().unwrap_or_default())
    }

    pub fn query(&self, sql: &str, parameters: &[Value]) -> Stored<Outcome> {
        self.run(vec![self.step(sql, parameters)?])
    }

    /// For a statement whose columns differ from one run to the next.
    pub fn query_unprepared(&self, sql: &str) -> Stored<Vec<Row>> {
        self.wait(self.client.query_typed(sql, &[]))
    }
}

pub(super) async fn within<T>(timeout: Option<Duration>, work: impl Future<Output = Stored<T>>) -> Stored<T> {
    let Some(timeout) = timeout else { return work.await };
    let silent = |_| StoreError(format!("the database gave no answer for {} s", timeout.as_secs()));
    tokio::time::timeout(timeout, work).await.map_err(silent)?
}
