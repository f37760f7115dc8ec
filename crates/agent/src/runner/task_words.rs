//! A task's fields, paths and lists, as its command gets them: in variables, or in the words of an argv list.

use super::shell_line::{LISTS_VARIABLE, ShellLists, quoted};
use super::slot::Prepared;
use super::spawn::variable;
use scalebox_model::{Quoting, Subject, TaskValues, WordTemplate, limits, shell_text};
use scalebox_protocol::Assignment;
use std::ffi::{CString, OsString};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

/// In the slot's directory: the assignments of lists that are too long for a variable.
const LISTS_FILE: &str = "lists.sh";

pub fn variables(task: &Assignment, prepared: &Prepared) -> io::Result<Vec<CString>> {
    let paths = [("input", &prepared.paths.inputs), ("output", &prepared.paths.outputs)];
    let paths = paths.into_iter().filter_map(|(name, paths)| Some((name, paths.first()?)));
    let all = task.fields.iter().map(|(name, value)| (name.as_str(), value)).chain(paths);
    all.map(|(name, value)| variable(name.as_ref(), value.as_ref())).collect()
}

/// The text for `-c`, and the variable that it reads the lists from.
pub fn shell_code(
    lists: &ShellLists,
    code: &str,
    prepared: &Prepared,
    slot_dir: &Path,
) -> io::Result<(OsString, CString)> {
    let values_of = |name: &str| match name {
        "inputs" if !prepared.paths.inputs.is_empty() => &prepared.paths.inputs[..],
        "outputs" if !prepared.paths.outputs.is_empty() => &prepared.paths.outputs,
        name => prepared.lists.get(name).map_or(&[][..], Vec::as_slice),
    };
    let mut assignments = lists.assignments(values_of);
    if assignments.len() > limits::BODY_BYTES {
        let path = slot_dir.join(LISTS_FILE);
        std::fs::write(&path, assignments)?;
        assignments = format!(". {}", quoted(&path.to_string_lossy()));
    }
    Ok((lists.code(code, values_of).into(), variable(LISTS_VARIABLE.as_ref(), assignments.as_ref())?))
}

/// Braces that stand for nothing of this task stay as they are.
pub fn argv(
    words: &[String],
    takes_forms: bool,
    task: &Assignment,
    prepared: &Prepared,
) -> Result<Vec<OsString>, String> {
    let values = TaskValues { body: &task.body.0, fields: &task.fields, lists: &prepared.lists };
    let values_of = |subject: &Subject| values.of(subject, &prepared.paths);
    let mut argv = Vec::with_capacity(words.len());
    for word in words {
        if !word.contains('{') {
            argv.push(word.into());
            continue;
        }
        let mut template = WordTemplate::parse(word, |subject| values_of(subject).is_some());
        if !takes_forms {
            template.keep_forms_of_the_body();
        }
        let is_shell_text = || (0..words.len()).any(|at| shell_text(&words[at], &words[at + 1..]) == Some(word));
        let is_code = |subject| {
            values_of(subject).into_iter().flatten().any(|value| Quoting::Bare.first_special(value).is_some())
        };
        let mut named = template.placeholders().filter(|placeholder| placeholder.subject != Subject::Body);
        if let Some(placeholder) = named.find(|placeholder| is_shell_text() && is_code(&placeholder.subject)) {
            return Err(format!("a shell would read the value of {placeholder} as code: make `run` a shell line"));
        }
        let expanded = template.expand_lists(values_of).expect("only what has a value counts");
        argv.extend(expanded.into_iter().map(OsString::from_vec));
    }
    Ok(argv)
}
