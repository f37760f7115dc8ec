//! What the original Scalebox has and this one leaves out, where an app file shows that it is used.

use crate::reader::Reader;
use crate::report::{Severity, Span};
use crate::scripts::script_text;
use regex::Regex;
use scalebox_model::{ImageKind, Launch};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

const IMAGES: [&str; 3] = ["ftp-copy", "rsync-copy", "dir-copy"];
/// In the original these end an idle slot, or let a slot take a task twice.
const POLLING_SETTINGS: [&str; 5] =
    ["max_idle_polls", "default_idle_polls", "max_sleep_count", "default_sleep_count", "repeatable"];
/// A regex whose group is what a script uses, and why that will not work.
const IN_SCRIPTS: [(&str, &str); 3] = [
    (
        r"\b(?i:from|into|update|join)\s+(t_(?:app|module|task|task_exec|slot|host|cluster|semaphore|variable|global))\b",
        "the SQL tables of the original Scalebox are left out: every listing of the command line has --json",
    ),
    (
        r"\b(grpcurl)\b(?:.*\\\n)*.*(?:GRPC_SERVER|scalebox\.)",
        "the gRPC service of the original Scalebox is left out: use the command line",
    ),
    (
        r#"\b(repeatable)(?:=|\\?"\s*:\s*\\?")(?:yes|true)"#,
        "that header of the original Scalebox is left out: `conflict_action: OVERWRITE` runs a task again",
    ),
];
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

/// Looks at the shell and Python scripts at the top of the code directory. A task would find out too late, or never.
pub(crate) fn check_scripts(reader: &mut Reader, launch: &Launch, at: Span) {
    static PATTERNS: LazyLock<[Regex; IN_SCRIPTS.len()]> = LazyLock::new(|| {
        IN_SCRIPTS.map(|(pattern, _)| Regex::new(&format!(r"(?m)^[^#\n]*{pattern}")).expect("a valid regex"))
    });
    let entries = launch.code.iter().flat_map(|code| Path::new(&code.path).read_dir()).flatten().flatten();
    let is_script = |path: &PathBuf| path.extension().is_some_and(|end| end == "sh" || end == "py");
    for script in entries.map(|entry| entry.path()).filter(is_script).take(MOST_SCRIPTS) {
        let (text, script) = (script_text(&script), script.file_name().unwrap_or_default().to_string_lossy());
        for (pattern, (_, why)) in PATTERNS.iter().zip(IN_SCRIPTS) {
            if let Some(found) = pattern.captures(&text) {
                reader.add(Severity::Warning, at, format!("{script} uses `{}`, but {why}", &found[1]));
            }
        }
    }
}
