//! What the original Scalebox has and this one leaves out, where an app file shows that it is used.

use crate::reader::Reader;
use crate::report::{Severity, Span};
use crate::scripts::script_text;
use regex::Regex;
use scalebox_model::{ImageKind, Launch};
use std::path::Path;
use std::sync::LazyLock;

const IMAGES: [&str; 3] = ["ftp-copy", "rsync-copy", "dir-copy"];
/// In the original these end an idle slot, or let a slot take a task twice.
const POLLING_SETTINGS: [&str; 5] =
    ["max_idle_polls", "default_idle_polls", "max_sleep_count", "default_sleep_count", "repeatable"];
const MOST_SCRIPTS: usize = 200;

pub(crate) fn check_image(image: &str) -> Result<(), String> {
    match ImageKind::platform_name(image).filter(|name| IMAGES.contains(name)) {
        Some(name) => Err(format!(
            "the module `{name}` of the original Scalebox is left out: use `builtin:file-copy`, which copies files and \
             directories over SSH, or give an image of your own another name"
        )),
        None => Ok(()),
    }
}

pub(crate) fn note_setting(reader: &mut Reader, at: Span, name: &str) {
    if POLLING_SETTINGS.contains(&name) {
        let message = format!("`{name}` does nothing, since polling is left out: an idle slot waits at no cost");
        reader.add(Severity::Note, at, message);
    }
}

/// A script of the module's own may never pass such a location to the built-in module.
pub(crate) fn check_locations(reader: &mut Reader, launch: &Launch, at: Span) {
    let Some(ImageKind::Builtin(builtin)) = launch.image.as_deref().map(ImageKind::of) else { return };
    let severity = if launch.code.is_none() && launch.run.is_none() { Severity::Error } else { Severity::Warning };
    for (name, value) in &launch.environments {
        if ["SOURCE_URL", "TARGET_URL", "PREFIX_URL"].contains(&name.as_str()) && value.starts_with("rsync://") {
            let message =
                format!("`rsync://` locations are left out of `{builtin}`: write {name}=user@host[:port]/path");
            reader.add(severity, at, message);
        }
    }
}

/// Looks for uses of the original's tables and of its gRPC service in the shell scripts at the top of the code directory.
pub(crate) fn check_scripts(reader: &mut Reader, launch: &Launch, at: Span) {
    static QUERY: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?im)^[^#\n]*\b(?:from|into|update|join)\s+(t_(?:app|module|task|task_exec|slot|host|cluster|semaphore|variable|global))\b")
            .expect("a valid regex")
    });
    static GRPC: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?m)^[^#\n]*\bgrpcurl\b(?:.*\\\n)*.*(?:GRPC_SERVER|scalebox\.)").expect("a valid regex")
    });
    let entries = launch.code.iter().flat_map(|code| Path::new(&code.path).read_dir()).flatten().flatten();
    let scripts = entries.map(|entry| entry.path()).filter(|path| path.extension().is_some_and(|end| end == "sh"));
    for script in scripts.take(MOST_SCRIPTS) {
        let (text, script) = (script_text(&script), script.file_name().unwrap_or_default().to_string_lossy());
        if GRPC.is_match(&text) {
            let message = format!(
                "{script} runs `grpcurl`, but the gRPC service of the original Scalebox is left out: use the command line"
            );
            reader.add(Severity::Warning, at, message);
        }
        if let Some(found) = QUERY.captures(&text) {
            let table = &found[1];
            let message = format!(
                "{script} queries `{table}`, but the SQL tables of the original Scalebox are left out: every listing of \
                 the command line has --json"
            );
            reader.add(Severity::Warning, at, message);
        }
    }
}
