//! The forms that settings' values take.

use crate::git::is_git_address;
use crate::module::ModuleDraft;
use crate::reader::{Reader, is_map};
use crate::report::{Severity, SourceFile, Span};
use crate::setting_table::{MODULE_SETTINGS, SLOT_OPTIONS};
use crate::settings::{self, Kind};
use crate::yaml::{Entry, Node, Value};
use regex::Regex;
use scalebox_model::*;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;

/// In seconds, over thirty years; in GiB, an exbibyte.
const MOST_NUMBER: f64 = 1e9;

pub(crate) fn flag(text: &str) -> Result<bool, String> {
    parse_bool(text).ok_or_else(|| format!("`{text}` is not one of yes, no, true, false"))
}

pub(crate) fn whole(text: &str, least: u64, most: u64) -> Result<u64, String> {
    match text.trim().parse::<f64>().ok().filter(|number| number.fract() == 0.0) {
        Some(number) if number < least as f64 => Err(format!("it must be at least {least}, not {text}")),
        Some(number) if number > most as f64 => Err(format!("{text} is past the limit of {most}")),
        Some(number) => Ok(number as u64),
        None => Err(format!("`{text}` is not a whole number")),
    }
}

pub(crate) fn number(text: &str) -> Result<f64, String> {
    match text.trim().parse::<f64>().ok().filter(|number| !number.is_nan()) {
        Some(number) if number < 0.0 => Err(format!("{text} is negative")),
        Some(number) if number > MOST_NUMBER => Err(format!("{text} is past the limit of {MOST_NUMBER}")),
        Some(number) => Ok(number),
        None => Err(format!("`{text}` is not a number")),
    }
}

/// For settings in which 0 means off.
pub(crate) fn above_zero<T: PartialOrd + Default>(value: T) -> Option<T> {
    (value > T::default()).then_some(value)
}

pub(crate) fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|(_, value)| *value);
    let words = || choices.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(", ");
    found.ok_or_else(|| format!("`{text}` is not one of {}", words()))
}

pub(crate) fn code(reader: &mut Reader, node: &Node) -> Option<Code> {
    let written = reader.text(node)?;
    let path = if is_git_address(written) {
        written.parse().and_then(|address| reader.checkouts.fetch(&address, &reader.dir)).map(|(path, _)| path)
    } else {
        let path = reader.path(written);
        // Its hosts may have it. The module's slots decide whether that will do.
        if written.starts_with('/') && path.try_exists().is_ok_and(|exists| !exists) {
            return Some(Code { path: reader.path_text(written), commit: None, stamp: 0 });
        }
        path.canonicalize().map_err(|error| format!("`code_path` {}: {error}", path.display()))
    };
    let code = path.and_then(|path| match path.to_str() {
        Some(text) if path.is_dir() => {
            let commit = reader.checkouts.commit_of(&path);
            Ok(Code { path: text.into(), stamp: if commit.is_some() { 0 } else { stamp_of(&path) }, commit })
        }
        Some(_) => Err(format!("`code_path` {written} is not a directory")),
        None => Err(format!("`code_path` {} is not a UTF-8 path", path.display())),
    });
    reader.check(node.at, code)
}

/// From the identity, size and time of the files nearest the top, less hidden ones and what Python writes by itself.
fn stamp_of(code: &Path) -> u64 {
    const MOST_FILES: usize = 2_000;
    let (mut paths, mut hasher) = (vec![code.to_owned()], DefaultHasher::new());
    for number in 0..MOST_FILES {
        let Some(path) = paths.get(number) else { break };
        let Ok(file) = path.metadata() else { continue };
        (path, file.ino(), file.is_file().then(|| (file.len(), file.ctime(), file.ctime_nsec()))).hash(&mut hasher);
        if !file.is_dir() {
            continue;
        }
        let names = path.read_dir().into_iter().flatten().flatten().take(MOST_FILES.saturating_sub(paths.len()));
        let is_code = |name: &OsStr| !name.as_encoded_bytes().starts_with(b".") && name != "__pycache__";
        paths.extend(names.filter(|entry| is_code(&entry.file_name())).map(|entry| entry.path()).collect::<Vec<_>>());
    }
    hasher.finish()
}

pub(crate) fn start_tasks(reader: &mut Reader, node: &Node) -> Vec<NewTask> {
    // A string that looks like a list is a body all the same.
    let items = if let Value::List(items) = &node.value { &items[..] } else { std::slice::from_ref(node) };
    let mut tasks = Vec::new();
    for item in items.iter().filter(|item| !item.is_unset()) {
        let body = item.to_text();
        if let Some(name) = body.strip_prefix("FILE:") {
            tasks.extend(task_file(reader, item.at, name.trim()).unwrap_or_default());
        } else {
            let task = NewTask { body: body.as_str().into(), ..NewTask::default() };
            tasks.extend(reader.check(item.at, task.check()).map(|()| task));
        }
    }
    tasks
}

fn task_file(reader: &mut Reader, at: Span, name: &str) -> Option<Vec<NewTask>> {
    let path = reader.path(name);
    let file = std::fs::File::open(&path).map_err(|error| format!("cannot read {}: {error}", path.display()));
    let input = TextReader::new(reader.check(at, file)?);
    let is_module = |name: &str| reader.module_names.iter().any(|module| module == name);
    let (mut lines, mut fields) = (TaskLines::new(input, LineFormat::Parsed, is_module), ModuleFields::default());
    let checked =
        std::iter::from_fn(|| {
            let (task, line) = (lines.next()?, lines.line());
            Some(task.and_then(|task| {
                fields.check(line, &task).map(|()| task).map_err(|message| LineError { line, message })
            }))
        });
    let tasks = checked.collect::<Result<_, _>>();
    let place = |line| SourceFile::unquoted(name).at(Span::line(line as usize));
    tasks.map_err(|error| reader.report.error(place(error.line), error.message)).ok()
}

pub(crate) fn slot_group(reader: &mut Reader, node: &Node) -> BTreeMap<String, u32> {
    let mut counts = BTreeMap::new();
    for Entry { key, at, node } in reader.map(node) {
        reader.check_module(Severity::Error, at, &key);
        let count = reader.parse(&node, |text| whole(text, 0, limits::SLOTS_PER_RULE.into()));
        counts.extend(count.map(|count| (key, count as u32)));
    }
    counts
}

pub(crate) fn slot_options(reader: &mut Reader, module: &mut ModuleDraft, node: &Node) {
    let mut options = Vec::new();
    if is_map(node) {
        for Entry { key, at, node } in reader.map(node) {
            options.extend(reader.parse(&node, flag).map(|on| (at, key, on)));
        }
    } else {
        for (at, words) in reader.words(node) {
            options.extend(words.split_whitespace().map(|name| (at, name.to_owned(), true)));
        }
    }
    for (at, name, on) in options {
        match settings::find(MODULE_SETTINGS, &name).map(|setting| &setting.kind) {
            Some(Kind::Flag(set)) if SLOT_OPTIONS.contains(&name.as_str()) => set(module, on),
            Some(_) => reader.error(at, format!("`{name}` is no slot option: write it as a setting of its own")),
            None => reader.unknown_name(at, "slot option", &name, SLOT_OPTIONS),
        }
    }
}

pub(crate) fn group_index(reader: &mut Reader, node: &Node) -> Vec<usize> {
    let index = |word: &str| whole(word, 0, u16::MAX.into()).map_err(|cause| format!("bad `group_index`: {cause}"));
    reader.words(node).iter().filter_map(|(at, word)| reader.check(*at, index(word))).map(|n| n as usize).collect()
}

pub(crate) fn retry_rules(reader: &mut Reader, node: &Node) -> RetryRules {
    let rules = match &node.value {
        Value::List(_) => reader.words(node).into_iter().map(|(_, rule)| rule).collect::<Vec<_>>().join(","),
        _ => reader.string(node).unwrap_or_default(),
    };
    reader.check(node.at, rules.parse().map_err(|cause| format!("bad `retry_rules`: {cause}"))).unwrap_or_default()
}

pub(crate) fn progress_gaps(reader: &mut Reader, node: &Node) -> Vec<(String, i64)> {
    let for_all_hosts = || vec![Entry { key: String::new(), at: node.at, node: node.clone() }];
    let gap = |text: &str| whole(text, 1, u32::MAX.into()).map_err(|cause| format!("bad `node_progress_gap`: {cause}"));
    let mut gaps = Vec::new();
    for Entry { key, at, node } in if is_map(node) { reader.map(node) } else { for_all_hosts() } {
        reader.check(at, limits::regex(&key));
        gaps.extend(reader.parse(&node, gap).map(|gap| (key, gap as i64)));
    }
    gaps
}

/// `{"/dir":10}`, `/dir~10` or `/dir:10`, or a list of those.
pub(crate) fn space_limits(reader: &mut Reader, node: &Node) -> Vec<SpaceLimit> {
    let mut written = Vec::new();
    for item in reader.list(node) {
        if is_map(&item) {
            for Entry { key, node, .. } in reader.map(&item) {
                written.extend(reader.string(&node).map(|gb| (node.at, key, gb)));
            }
        } else {
            let pairs = reader.parse(&item, split_space_limits).unwrap_or_default();
            written.extend(pairs.into_iter().map(|(dir, gb)| (item.at, dir, gb)));
        }
    }
    let mut limits = Vec::new();
    for (at, dir, gb) in written {
        let amount = if has_expressions(&gb) { check_expressions(&gb) } else { number(&gb).map(drop) };
        let place = if dir.is_empty() { Err("the directory is empty".into()) } else { check_expressions(&dir) };
        reader.check(at, amount.and(place).map_err(|cause| format!("bad space limit: {cause}")));
        let dir = if dir.starts_with("((") { dir } else { reader.path_text(&dir) };
        limits.push(SpaceLimit { dir, gb: gb.trim().into() });
    }
    limits
}

/// `/a~1,/b:((@v:limit))`. A comma or colon may also be part of a directory's name.
fn split_space_limits(text: &str) -> Result<Vec<(String, String)>, String> {
    if number(text) == Ok(0.0) {
        return Ok(Vec::new());
    }
    static LIMIT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^\s*(.*?)[~:]\s*([-+0-9.eE]+|\(\([^,]*)\s*(?:,|$)").expect("a valid regex"));
    let (mut pairs, mut rest) = (Vec::new(), text);
    while !rest.trim().is_empty() {
        let bad = || format!("bad space limit `{text}`: write /dir~GIB, /dir:GIB or {{\"/dir\":GIB}}");
        let (whole, [dir, gb]) = LIMIT.captures(rest).ok_or_else(bad)?.extract();
        pairs.push((dir.to_owned(), gb.to_owned()));
        rest = &rest[whole.len()..];
    }
    Ok(pairs)
}

pub(crate) fn on_end(reader: &mut Reader, node: &Node) -> Option<scalebox_model::Run> {
    let mut run = crate::module::read_run(reader, node)?;
    if let scalebox_model::Run::Argv(words) = &mut run
        && let Some(program) = words.first_mut()
    {
        reader.find_beside_app(program);
    }
    Some(run)
}

pub(crate) fn log(reader: &mut Reader, node: &Node) -> Option<String> {
    let check = |path: &str| scalebox_model::check_log(path).map_err(|cause| format!("bad `log`: {cause}"));
    let path = reader.parse(node, |path| check(path).map(|()| path.to_owned()))?;
    Some(if path.starts_with("~/") { reader.path_text(&path) } else { path })
}
