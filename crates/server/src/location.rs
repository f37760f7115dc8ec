//! Which store a server uses: the one that it is given, else that of the home's last server.

use crate::lock_file::LockFile;
use crate::{Options, secrets};
use anyhow::{Context, anyhow, bail, ensure};
use scalebox_outside::is_on_network;
use scalebox_protocol::{Home, private_file, replace_file};
use scalebox_store::{Location, Postgres, SqliteFile};
use std::path::{Path, PathBuf};

/// A SQLite store comes with its lock file, since servers of several homes may be pointed at one store.
pub(crate) fn choose(
    Options { home, store, background, .. }: &Options,
) -> anyhow::Result<(Location, Option<LockFile>)> {
    let path = match (store, home.last_store()) {
        (Some(url), _) if Postgres::is_url(url) => return Ok((database_at(url)?, None)),
        (Some(text), _) => path_of(text)?,
        (None, None) => usual_file(home),
        (None, Some(url)) if Postgres::is_url(&url) && !background => return Ok((database_at(&url)?, None)),
        (None, Some(path)) if Path::new(&path).is_file() => path.into(),
        (None, Some(last)) => {
            bail!("its last server kept the state in {last}; run `scalebox server start --store URL`")
        }
    };
    let open_error = || format!("cannot open the store {}", path.display());
    // A symbolic link to a store must lead to the same lock file as the store's own path.
    let lock = LockFile::acquire(path.canonicalize().unwrap_or(path.clone()).with_added_extension("lock"));
    let lock = lock.with_context(open_error)?;
    // SQLite gives its side files the mode of this one.
    private_file().open(&path).with_context(open_error)?;
    let file = SqliteFile { exclusive: is_on_network(&path)?, path: path.clone() };
    file.check_log().with_context(open_error)?;
    Ok((Location::Sqlite(file), Some(lock)))
}

pub(crate) fn remember(home: &Home, location: &Location) -> std::io::Result<()> {
    if !matches!(location, Location::Sqlite(file) if file.path == usual_file(home)) {
        return replace_file(&home.store_file(), &location.to_string());
    }
    let _there_may_be_none = std::fs::remove_file(home.store_file());
    Ok(())
}

fn usual_file(home: &Home) -> PathBuf {
    home.0.join("state.db")
}

fn database_at(url: &str) -> anyhow::Result<Location> {
    let database = Postgres::from_url(url).map_err(|error| anyhow!("cannot use the URL of --store: {error}"))?;
    secrets::hide_password(url, &database.to_string());
    Ok(Location::Postgres(Box::new(database)))
}

/// A mistyped database URL must not become a file's name. The error does not quote the text, which may hold a password.
fn path_of(text: &str) -> anyhow::Result<PathBuf> {
    let path = text.strip_prefix("sqlite://").unwrap_or(text);
    ensure!(
        !path.split('/').next().unwrap_or_default().contains([':', '=', '@']),
        "--store takes a postgres:// URL or the path of a SQLite file; write ./ before a path with : = or @"
    );
    Ok(std::path::absolute(path)?)
}
