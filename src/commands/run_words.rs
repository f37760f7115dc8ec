//! Whether a word of `run` is a start task's body, or a slip for an app or a command.

use anyhow::{Result, bail};
use scalebox_appfile::DEFAULT_APP_FILE;
use scalebox_model::near_miss;
use std::ffi::OsStr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;

/// A mistyped app would be taken for a body, and would start the app of the working directory.
pub fn check_is_no_mistyped_app(word: &OsStr) -> Result<()> {
    let (path, text) = (Path::new(word), word.to_string_lossy());
    if path.exists() {
        return Ok(());
    }
    let why = match close_app(path) {
        Some(app) => format!("did you mean the app `{app}`?"),
        None if looks_like_a_path(&text) => "it looks like the path of an app.".into(),
        None => return Ok(()),
    };
    let quoted = shlex::try_quote(&text)?;
    bail!(
        "`{text}` does not exist; {why} To pass it as a start task's body, pipe it or write `scalebox run . -- {quoted}`"
    )
}

/// Not an address such as `s3://bucket/key` or `host:/data`, and not JSON.
fn looks_like_a_path(text: &str) -> bool {
    text.split_once('/').is_some_and(|(first, _)| !first.contains([':', '{', '[', ' ', '=']))
}

/// The app directory or file beside `path` that it nearly names.
fn close_app(path: &Path) -> Option<String> {
    let (name, parent) = (path.file_name()?.to_str()?, path.parent()?);
    let is_yaml = |entry: &Path| entry.extension().is_some_and(|ending| ending == "yaml" || ending == "yml");
    let is_meant = |entry: &Path| {
        let is_close = |known: Option<&OsStr>| near_miss(name, known.and_then(OsStr::to_str)).is_some();
        is_close(entry.file_name()) && (is_yaml(entry) || entry.join(DEFAULT_APP_FILE).exists())
            || is_yaml(entry) && entry.file_stem() == Some(name.as_ref()) && declares_modules(entry)
    };
    let entries = Path::new(".").join(parent).read_dir().ok()?.flatten();
    Some(
        entries
            .map(|entry| parent.join(entry.file_name()))
            .filter(|entry| is_meant(entry))
            .min()?
            .display()
            .to_string(),
    )
}

/// A body is often the name of a YAML file of settings, less its ending.
fn declares_modules(file: &Path) -> bool {
    std::fs::read_to_string(file).is_ok_and(|text| text.lines().any(|line| line.starts_with("modules:")))
}

/// Whether the one word after `--` is a body. It is if it is no program, and there is an app to give it to.
///
/// With no app named, piped lines show that a command was meant: it may exist on other hosts only.
pub fn is_body_after_dashes(word: &str, names_an_app: bool) -> bool {
    let is_program =
        |path: &Path| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let is_runnable = match word.contains('/') {
        true => Path::new(word).is_file(),
        false => std::env::split_paths(&search_path).any(|dir| is_program(&dir.join(word))),
    };
    // A terminal, or /dev/null.
    let has_no_input = || std::fs::metadata("/dev/stdin").is_ok_and(|input| input.file_type().is_char_device());

    let has_app_here = || Path::new(DEFAULT_APP_FILE).exists() || Path::new("code").is_dir();
    !is_runnable && !word.is_empty() && (names_an_app || has_app_here() && (word.ends_with('/') || has_no_input()))
}
