//! One connection, used from a thread that waits for it. Statements that are sent together take one round trip.

use super::Postgres;
use crate::sql::Value;
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use scalebox_engine::{StoreError, Stored};
use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;
use tokio::runtime::Runtime;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Error, Row, Statement};

/// Readers write filters into their queries, so there is no end to the different ones.
const CACHED_STATEMENTS: usize = 256;

/// Every query has an index that gives its rows in their order. Tables grow a thousandfold between two `ANALYZE`s, so
/// the planner is kept from the plans that suit only small ones.
const SETTINGS: &str = "
    SET search_path = scalebox; SET default_transaction_isolation = 'read committed'; SET statement_timeout = 0;
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off; SET enable_hashjoin = off;
    SET enable_mergejoin = off; SET plan_cache_mode = force_generic_plan; SET jit = off;
    SET max_parallel_workers_per_gather = 0;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';";

pub(super) struct Session {
    client: Client,
    runtime: Runtime,
    patience: Option<Duration>,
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
    /// With `patience`, a call that takes longer fails, and the session is of no further use.
    pub fn open(database: &Postgres, patience: Option<Duration>) -> Stored<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| StoreError(error.to_string()))?;
        let config = &database.config;
        let timeout = config.get_connect_timeout().map(|each| *each * (config.get_hosts().len() as u32 + 1));
        let client = runtime.block_on(within(timeout, connect(database)))?;
        let session = Self { client, runtime, patience, statements: RefCell::default() };
        session.run_script(SETTINGS)?;
        Ok(session)
    }

    fn wait<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Stored<T> {
        self.runtime.block_on(within(self.patience, async { work.await.map_err(failed) }))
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
            let mut stream = std::pin::pin!(self.client.query_raw(&statement, parameters).await?);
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

async fn within<T>(patience: Option<Duration>, work: impl Future<Output = Stored<T>>) -> Stored<T> {
    let Some(patience) = patience else { return work.await };
    let silent = |_| StoreError(format!("the database gave no answer for {} s", patience.as_secs()));
    tokio::time::timeout(patience, work).await.map_err(silent)?
}

async fn connect(database: &Postgres) -> Stored<Client> {
    let attempt = async |mode| database.config.clone().ssl_mode(mode).connect(database.tls.connector.clone()).await;
    let (client, connection) = match (attempt(database.tls.tries.0).await, database.tls.tries.1) {
        (Err(first), Some(other)) if may_depend_on_tls(&first) => attempt(other).await.map_err(|second| {
            let mut words = vec![in_words(&first), in_words(&second)];
            words.dedup();
            StoreError(words.join("; "))
        })?,
        (connected, _) => connected.map_err(failed)?,
    };
    tokio::spawn(connection);
    Ok(client)
}

/// A wrong password is not tried twice.
fn may_depend_on_tls(error: &Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
    error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION)
        || cause.and_then(std::io::Error::get_ref).is_some_and(|cause| cause.is::<rustls::Error>())
}
