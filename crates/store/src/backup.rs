//! Copying a whole store, table by table. A backup is a SQLite file, whichever store it came from.

use crate::sql::Connection;
use crate::{Reader, SqliteFile, Writer, schema};
use scalebox_engine::{Store, Stored};
use std::path::Path;

/// The tables that leave their keys to the database.
const NUMBERED: [(&str, &str); 2] = [("attempts", "seq"), ("events", "id")];

fn backup_at(path: &Path) -> SqliteFile {
    SqliteFile { path: path.into(), exclusive: true }
}

impl Reader {
    /// Writes the state as of one commit to an empty file, while the writer goes on.
    pub fn back_up(self, path: &Path) -> Stored<()> {
        let backup = backup_at(path).backup()?;
        self.database.begin()?;
        backup.begin()?;
        copy(&*self.database, &*backup)?;
        backup.commit()
    }
}

impl Writer {
    /// Puts a backup in the place of all that the store holds. Like any write, it lasts only once it is committed.
    pub fn restore(&mut self, path: &Path) -> Stored<()> {
        let backup = backup_at(path).checked_backup()?;
        self.rollback();
        copy(&*backup, self.transaction()?)
    }
}

pub(crate) fn copy(from: &dyn Connection, to: &dyn Connection) -> Stored<()> {
    for table in schema::tables() {
        to.execute(&format!("DELETE FROM {table}"), &[])?;
        let mut insert = None;
        from.scan(&format!("SELECT * FROM {table}"), &[], &mut |row| {
            let values = row.values()?;
            let insert = insert.get_or_insert_with(|| {
                let parameters: Vec<_> = (1..=values.len()).map(|number| format!("?{number}")).collect();
                format!("INSERT INTO {table} VALUES ({})", parameters.join(", "))
            });
            to.write_row(insert, 0, &values).map(|()| true)
        })?;
    }
    NUMBERED.iter().try_for_each(|(table, key)| to.resume_numbering(table, key))
}
