//! What the original Scalebox's command line does, and this one leaves out.

use crate::output;
use clap::error::ContextKind;
use scalebox_model::{AppSpec, ImageKind, NewTask};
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

/// Only an app on the original's images can expect its bodies to be split.
pub fn note_unsplit_body(spec: &AppSpec, tasks: &[NewTask]) {
    let scripts = spec.modules.iter().filter(|module| module.launch.run.is_none());
    if !scripts.filter_map(|module| module.launch.image.as_deref()).any(|it| ImageKind::platform_name(it).is_some()) {
        return;
    }
    if let Some(task) = tasks.iter().find(|task| task.body.0.contains(&b' ') && !task.body.0.starts_with(b"{")) {
        let body = output::excerpt(&task.body.to_string());
        output::note(format_args!(
            "`{body}` is one body: unlike the original Scalebox, this one splits none at spaces"
        ));
    }
}
