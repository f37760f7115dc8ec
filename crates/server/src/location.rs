//! Which store a server uses: the one that it is given, else that of the home's last server.

use crate::claim::{Claim, is_on_network};
use crate::{Options, secrets};
use anyhow::{Context, anyhow, bail, ensure};
use scalebox_protocol::{Home, private_file, replace_file};
use scalebox_store::{Location, Postgres, SqliteFile};
use std::path::{Path, PathBuf};

/// Gives a file with the claim on it, since servers of several homes may be pointed at one.
pub(crate) fn choose(Options { home, store, background, .. }: &Options) -> anyhow::Result<(Location, Option<Claim>)> {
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
    let unopened = || format!("cannot open the store {}", path.display());
    // A link must lead to the same claim as its file.
    let claim = Claim::take(path.canonicalize().unwrap_or(path.clone()).with_added_extension("lock"));
    let claim = claim.with_context(unopened)?;
    // SQLite gives its side files the mode of this one.
    private_file().open(&path).with_context(unopened)?;
    let file = SqliteFile { exclusive: is_on_network(&path)?, path: path.clone() };
    file.check_log().with_context(unopened)?;
    Ok((Location::Sqlite(file), Some(claim)))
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

/// What was meant for a database must not become the name of a file. It is not quoted, since it may hold a password.
fn path_of(text: &str) -> anyhow::Result<PathBuf> {
    let path = text.strip_prefix("sqlite://").unwrap_or(text);
    ensure!(
        !path.split('/').next().unwrap_or_default().contains([':', '=', '@']),
        "--store takes a postgres:// URL or the path of a SQLite file; write ./ before a path with : = or @"
    );
    Ok(std::path::absolute(path)?)
}
