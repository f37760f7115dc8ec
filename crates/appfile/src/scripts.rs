//! A module's scripts: whether one of them will do the work, and has what it needs.

use crate::reader::Reader;
use crate::report::Span;
use crate::text_file::read_text;
use regex::Regex;
use scalebox_model::{ImageKind, Launch, ModuleSpec, Run, has_script_name, limits, near_miss};
use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;

pub(crate) const RUN_VARIABLE: &str = "ACTION_RUN";
/// Each hook's file, and the variable that names another file for it.
pub(crate) const HOOKS: [(&str, &str); 4] = [
    ("run.sh", RUN_VARIABLE),
    ("setup.sh", "ACTION_SETUP"),
    ("teardown.sh", "ACTION_TEARDOWN"),
    ("check.sh", "ACTION_CHECK"),
];
/// A code directory may also hold a great deal of data.
const MOST_FILES: usize = 2_000;

/// A module with no run script forwards its bodies, so a misnamed script would skip the work in silence.
pub(crate) fn check_run_script(reader: &mut Reader, launch: &mut Launch, at: Span) {
    let image = launch.image.as_deref().map(ImageKind::of);
    let named = |variable: &str| {
        let own = launch.environments.iter().rfind(|(name, _)| name == variable).map(|(_, value)| value);
        own.map(String::as_str)
            .or_else(|| reader.context.variable(variable)?.to_str())
            .filter(|value| !value.is_empty())
    };
    let is_in_command = launch.command.as_ref().is_some_and(|command| command.contains(RUN_VARIABLE));
    if launch.run.is_some() || named(RUN_VARIABLE).is_some() || is_in_command {
        return;
    }
    let Some(code) = &launch.code else {
        let slip = launch.environments.iter().find(|(name, _)| near_miss(name, [RUN_VARIABLE]).is_some());
        if let (Some((name, _)), None | Some(ImageKind::Stock)) = (slip, image) {
            reader
                .error(at, format!("the module has no run script, and sets `{name}`; did you mean `{RUN_VARIABLE}`?"));
        }
        return;
    };
    let dir = Path::new(&code.path);
    if dir.join(HOOKS[0].0).is_file() {
        return;
    }
    let hooks: Vec<_> = HOOKS.iter().map(|(file, variable)| named(variable).unwrap_or(file)).collect();
    let has_hook = HOOKS.iter().any(|(file, variable)| dir.join(file).is_file() || named(variable).is_some());
    match (find_other_script(dir, &hooks), image) {
        // Only the image's host can tell whether the image has a run script.
        (Some(script), Some(ImageKind::Other)) => launch.stray_script = Some(script),
        (Some(script), None | Some(ImageKind::Stock)) => reader.error(
            at,
            format!(
                "`code_path` has {script} but no run.sh, so no task would do any work: rename it, or add \
                 `{RUN_VARIABLE}={script}` to `environments`"
            ),
        ),
        _ if has_hook => {}
        _ => reader.error(at, format!("`code_path` {} has no script: none of {}", code.path, hooks.join(", "))),
    }
}

/// A script in the directory or one level down that is no hook, and that no hook loads with `source`.
fn find_other_script(dir: &Path, hooks: &[&str]) -> Option<String> {
    static SOURCE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?m)(?:^|[;&]|\bthen)\s*(?:source|\.)\s.*").expect("a valid regex"));
    let texts: Vec<_> = hooks.iter().map(|hook| script_text(&dir.join(hook))).collect();
    let is_used = |path: &Path| {
        let name = path.file_name().unwrap_or_default();
        let mut loads = texts.iter().flat_map(|text| SOURCE.find_iter(text));
        hooks.iter().any(|hook| dir.join(hook) == path || hook.starts_with('/') && Path::new(hook).ends_with(name))
            || loads.any(|line| line.as_str().contains(&*name.to_string_lossy()))
    };
    let entries = |dir: &Path| {
        let entries = dir.read_dir().into_iter().flatten().flatten();
        entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")).map(|entry| entry.path())
    };
    let paths = entries(dir).chain(entries(dir).flat_map(|inner| entries(&inner))).take(MOST_FILES);
    let script = paths.filter(|path| is_script(path) && !is_used(path)).min()?;
    Some(script.strip_prefix(dir).ok()?.to_string_lossy().into())
}

/// The executable bit says nothing, since some file systems give it to every file.
fn is_script(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let starts_as_a_program = || {
        let mut start = [0; 4];
        let read = std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start));
        read.is_ok() && (start.starts_with(b"#!") || start == *b"\x7fELF")
    };
    path.is_file() && (has_script_name(path) || name == "run" || name.starts_with("run.sh") || starts_as_a_program())
}

pub(crate) fn script_text(path: &Path) -> String {
    path.is_file().then(|| read_text(path, "", limits::APP_FILE_BYTES).ok()).flatten().unwrap_or_default()
}

/// Outside a vtask `$VTASK_DIR/x` is `/x`. A script that tests for the variable or sets it knows that, and so does one
/// that also serves a module with a role.
pub(crate) fn check_use_of_vtask_dir(module: &ModuleSpec, all: &[ModuleSpec]) -> Result<(), String> {
    static USE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?m)^[^#\n]*(?:\S#[^#\n]*)*\$\{?VTASK_DIR\b").expect("a valid regex"));
    static TEST: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"VTASK_DIR(?:=|:?[-+=]|\}?"?\s+(?:\]|!?=))|\s-[nzdev]\s+"?\$?\{?VTASK_DIR"#)
            .expect("a valid regex")
    });
    let Launch { run, code, environments, .. } = &module.launch;
    let has_role = |other: &ModuleSpec| other.admission.vtask_role.is_some();
    let is_shared = all.iter().any(|other| has_role(other) && (&other.launch.run, &other.launch.code) == (run, code));
    if is_shared || environments.iter().any(|(name, _)| name == "VTASK_DIR") {
        return Ok(());
    }
    let script = match (run, code) {
        (Some(Run::Shell(line)), _) => line.clone(),
        (Some(Run::Argv(argv)), _) => argv.join(" "),
        (None, Some(code)) => script_text(&Path::new(&code.path).join(HOOKS[0].0)),
        (None, None) => return Ok(()),
    };
    if USE.is_match(&script) && !TEST.is_match(&script) {
        return Err("the script uses VTASK_DIR, which is not set in a module with no `vtask_role`: give the module a \
                    role, or use WORK_DIR"
            .into());
    }
    Ok(())
}
