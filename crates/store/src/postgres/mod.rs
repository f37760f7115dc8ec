//! PostgreSQL: the same queries as on SQLite, and the election of the one server that may write.

mod connection;
mod election;
mod gathered;
mod login;
mod password;
mod session;
mod tls;
mod url;
mod values;

pub use election::{Election, Leadership, Observed};
pub use url::Postgres;

use crate::{Reader, Writer};
use connection::Database;
use scalebox_engine::Stored;
use session::Session;

impl Postgres {
    pub fn reader(&self) -> Stored<Reader> {
        let session = Session::open(self, None)?;
        // The few tasks that are running are found by their state, and then put in order.
        session.run_script("SET enable_sort = on")?;
        Ok(Reader::new(Box::new(Database::new(session, None))))
    }

    /// Its commits fail once there is a later leadership.
    pub fn writer(&self, leadership: Leadership) -> Stored<Writer> {
        let session = Session::open(self, None)?;
        election::mark_session(&session, leadership.server)?;
        Ok(Writer::new(Box::new(Database::new(session, Some(leadership.epoch)))))
    }
}
