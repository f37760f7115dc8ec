//! The work on files and locations behind `functions.sh`.

use crate::builtin::location::Remote;
use crate::files::{append, total_bytes};
use anyhow::{Context, bail, ensure};
use std::ffi::OsString;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

pub const ENTRY: &str = "internal-path";

pub fn run(arguments: &[OsString]) -> anyhow::Result<()> {
    let [verb, subject, rest @ ..] = arguments else { bail!("{ENTRY} serves functions.sh only") };
    let (verb, path) = (verb.to_string_lossy(), Path::new(subject));
    let answer = match &*verb {
        "append" => {
            let mut line = Vec::new();
            io::stdin().read_to_end(&mut line)?;
            return append(path, &line).with_context(|| format!("cannot write {}", path.display()));
        }
        "size" => match total_bytes(path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => 0,
            bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
        }
        .to_string(),
        part => {
            let jumps = rest.first().map(|jumps| jumps.to_string_lossy()).unwrap_or_default();
            let url = subject.to_str().context("a location must be UTF-8");
            url.and_then(|url| part_of(url, part, &jumps)).with_context(|| format!("url::{part}"))?
        }
    };
    Ok(writeln!(io::stdout(), "{answer}")?)
}

fn part_of(url: &str, part: &str, jumps: &str) -> anyhow::Result<String> {
    ensure!(!url.is_empty(), "the location is empty");
    let (mode, remote, path) = match url.strip_prefix("rsync://") {
        Some(rest) => {
            let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            ("RSYNC", Some(Remote::parse(authority)?), path)
        }
        None => Remote::split(url)?.map_or(("LOCAL", None, url), |(remote, path)| ("SSH", Some(remote), path)),
    };
    let remote = match part {
        "mode" => return Ok(mode.into()),
        "data_root" => return Ok(path.into()),
        _ => remote.with_context(|| format!("`{url}` is a path, and names no host"))?.through(jumps)?,
    };
    let jump = remote.jumps.as_ref().map(|jumps| format!(" -J {jumps}")).unwrap_or_default();
    let options = format!("-p {}{jump}", remote.port.unwrap_or(22));
    Ok(match part {
        "host" => remote.host().into(),
        "ssh_host" => remote.login,
        "to_ssh_conn" => format!("{}:{path}", remote.login),
        "ssh_option" => options,
        "ssh_cmd" => format!("ssh {options} {}", remote.login),
        _ => bail!("{ENTRY} serves functions.sh only"),
    })
}
