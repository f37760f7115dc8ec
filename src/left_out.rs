//! The commands and options of the original Scalebox that this one leaves out.

use clap::error::ContextKind;
use std::ffi::OsString;

const UPDATE_APP: &str = "change the module's `slots` in the app file, and run `scalebox app update`";
const START_AGENT: &str = "a host joins when `scalebox agent` starts on it, or through `scalebox cluster up`";
const PLAIN_VALUES: &str = "a queue holds plain values, which may be JSON";
const OWN_QUEUES: &str = "a queue belongs to one server, and only tasks travel to another";

/// The family of commands, the word in it that the parser does not know, and what to do instead.
const LEFT_OUT: [(&str, &str, &str); 14] = [
    ("", "ssh", "use `ssh` itself; `scalebox host list` has each host's address"),
    ("", "mcp", "other programs use the HTTP API, or a command's --json"),
    ("task", "delete", "use `scalebox task cancel`, or `scalebox app delete` for a whole app"),
    ("slot", "add", UPDATE_APP),
    ("slot", "delete", UPDATE_APP),
    ("app", "add-slots", UPDATE_APP),
    ("host", "new", START_AGENT),
    ("cluster", "renew", "a cluster's `backend` replaces each batch job before its time ends"),
    ("cluster", "init-local", "the cluster `local` exists from the start"),
    ("queue", "--header", PLAIN_VALUES),
    ("queue", "--headers", PLAIN_VALUES),
    ("queue", "--remote", OWN_QUEUES),
    ("queue", "--remote-cluster", OWN_QUEUES),
    ("queue", "--remote-server", OWN_QUEUES),
];

/// None unless the parser has stopped at one of them.
pub fn explain(arguments: &[OsString], error: &clap::Error) -> Option<String> {
    let unknown = error.get(ContextKind::InvalidSubcommand).or(error.get(ContextKind::InvalidArg))?.to_string();
    let is_in = |family: &str| family.is_empty() || arguments.iter().any(|word| word == family);
    let (family, word, instead) = LEFT_OUT.iter().find(|(family, word, _)| *word == unknown && is_in(family))?;
    Some(format!("`{}` of the original Scalebox is left out: {instead}", format!("{family} {word}").trim_start()))
}
