//! The names that a module uses in braces and in `by`: each must be a field that its tasks have, in a place that takes it.

use super::Stage;
use super::key_sources::variables_in;
use super::order::Order;
use crate::placeholders::{is_program_text, shell_texts};
use crate::reader::Reader;
use crate::report::did_you_mean;
use crate::shell::{Word, commands};
use scalebox_model::*;
use std::collections::BTreeSet;

/// Every name that the app may mean as a field.
pub(super) fn used_by(app: &AppSpec) -> Vec<String> {
    let mut names = BTreeSet::new();
    for spec in &app.modules {
        let words = match &spec.launch.run {
            Some(Run::Shell(line)) => {
                names.extend(variables_in(line));
                &[][..]
            }
            Some(Run::Argv(words)) => words,
            None => &[],
        };
        for text in
            spec.launch.files.inputs.iter().chain(&spec.launch.files.outputs).chain(&spec.launch.log).chain(words)
        {
            names.extend(PathTemplate::parse(text).names().map(String::from));
        }
        names.extend(spec.needs.resource_fields.values().cloned());
        names.extend(spec.declared.gather.iter().flat_map(|gather| gather.by.clone()));
    }
    names.into_iter().collect()
}

/// The names that one module's tasks have.
struct Known {
    fields: BTreeSet<String>,
    /// No script or user can add a field to them.
    is_complete: bool,
}

impl Known {
    fn check_field(&self, name: &str, whose: &str) -> Result<(), String> {
        if self.fields.contains(name) || !self.is_complete && check_field_name(name).is_ok() {
            return Ok(());
        }
        let fields = Vec::from_iter(self.fields.iter().map(String::as_str));
        let hint = match did_you_mean(name, fields.iter().copied()) {
            close if !close.is_empty() => close,
            _ if fields.is_empty() => "; they have none".into(),
            _ => format!("; they have {}", fields.join(", ")),
        };
        Err(format!("unknown field `{name:.100}` for the tasks of module {whose}{hint}"))
    }
}

pub(super) fn check(reader: &mut Reader, app: &AppSpec, stages: &[Stage], order: &Order) {
    let mut all: Vec<_> = stages.iter().map(|_| Known { fields: BTreeSet::new(), is_complete: false }).collect();
    for &number in &order.modules {
        let (spec, stage, sources) = (&app.modules[number], &stages[number], &order.sources[number]);
        let mut known = match spec.declared.gather.as_ref().filter(|gather| gather.per.is_none()) {
            Some(gather) => {
                for name in &gather.by {
                    reader.check(stage.at("gather"), all[sources[0]].check_field(name, &gather.from));
                }
                Known { fields: gather.by.iter().cloned().collect(), is_complete: true }
            }
            None => Known {
                fields: sources.iter().flat_map(|source| all[*source].fields.clone()).collect(),
                is_complete: match spec.declared.gather {
                    Some(_) => all[sources[0]].is_complete,
                    None => !order.is_open[number],
                },
            },
        };
        for name in stage.own_fields().filter(|name| !known.fields.insert(name.to_string())) {
            reader.error(
                stage.at("for_each"),
                format!("the field `{name}` is repeated: the tasks that this module follows have it"),
            );
        }
        let templates = PathTemplates::of(&spec.launch.files);
        for (role, templates) in [(PathRole::Input, &templates.inputs), (PathRole::Output, &templates.outputs)] {
            for (index, template) in templates.iter().enumerate() {
                reader.check(stage.path_at(role, index), check_path(template, role, spec, &known));
            }
        }
        for name in spec.needs.resource_fields.values() {
            reader.check(stage.at(stage.first_key().unwrap_or("run")), known.check_field(name, &spec.name));
        }
        // Its tasks fail without the fields that its paths name, so they have them.
        known.fields.extend(templates.names().filter(|name| !is_list_or_path(name, spec)).map(String::from));
        match &spec.launch.run {
            Some(Run::Shell(line)) => reader.check(stage.at("run"), check_shell_line(line, spec, &known)),
            Some(Run::Argv(argv)) if stage.first_key().is_some() => {
                reader.check(stage.at("run"), check_argv(argv, spec, &known))
            }
            _ => None,
        };
        all[number] = known;
    }
}

fn is_list(name: &str, spec: &ModuleSpec) -> bool {
    ["inputs", "outputs"].contains(&name)
        || spec.launch.files.followed.iter().any(|module| module_variable(module) == name)
}

fn is_list_or_path(name: &str, spec: &ModuleSpec) -> bool {
    ["input", "output"].contains(&name) || is_list(name, spec)
}

fn check_name(name: &str, spec: &ModuleSpec, known: &Known) -> Result<(), String> {
    let files = &spec.launch.files;
    match name.trim_end_matches('s') {
        key @ ("input" | "output") if if key == "input" { &files.inputs } else { &files.outputs }.is_empty() => {
            Err(format!("`{{{name}}}` stands for nothing, since the module has no `{key}s`"))
        }
        _ if is_list_or_path(name, spec) => Ok(()),
        _ => known.check_field(name, &spec.name),
    }
}

fn check_path(path: &PathTemplate, role: PathRole, spec: &ModuleSpec, known: &Known) -> Result<(), String> {
    if let Some(name) = variables_in(&path.text).next() {
        return Err(format!(
            "no shell reads a path, so `${name}` would be part of its name: write `{{{name}}}` for a field, or \
             `${{{name}}}` for a variable that is set when `run` reads the file"
        ));
    }
    if role == PathRole::Output && matches!(path.text.trim_end_matches('/').rsplit('/').next(), Some("" | "." | "..")) {
        return Err(format!("the output `{}` must end in the name of a file or directory", path.text));
    }
    path.template.placeholders().try_for_each(|placeholder| match &placeholder.subject {
        Subject::Body => Ok(()),
        Subject::Name(name) if [role.to_string().as_str(), "output"].contains(&name.trim_end_matches('s')) => {
            Err(format!("`{placeholder}` cannot stand in `{role}s`"))
        }
        Subject::Name(name) => check_name(name, spec, known),
        _ => Err(format!("`{placeholder}` means nothing in a path")),
    })
}

/// The first placeholder in a shell's text for which a script has a variable.
fn spliced(text: &str, spec: &ModuleSpec, known: &Known) -> Option<(Placeholder, String)> {
    let is_known = |name: &String| {
        known.fields.contains(name) || is_list_or_path(name, spec) && check_name(name, spec, known).is_ok()
    };
    let template = WordTemplate::parse(text, |subject| matches!(subject, Subject::Name(name) if is_known(name)));
    let placeholder = template.placeholders().next()?.clone();
    let Subject::Name(name) = &placeholder.subject else { return None };
    let form = if is_list(name, spec) { format!("\"${{{name}[@]}}\"") } else { format!("\"${name}\"") };
    Some((placeholder, form))
}

fn check_shell_line(line: &str, spec: &ModuleSpec, known: &Known) -> Result<(), String> {
    // Python's format strings have braces of their own.
    let is_formatted = |word: &&Word| word.text.contains("f\"") || word.text.contains("f'");
    match commands(line)
        .iter()
        .flatten()
        .filter(|word| !is_formatted(word))
        .find_map(|word| spliced(&word.text, spec, known))
    {
        Some((placeholder, form)) => Err(format!("`{placeholder}` is not replaced in a shell line: write `{form}`")),
        None => Ok(()),
    }
}

fn check_argv(argv: &[String], spec: &ModuleSpec, known: &Known) -> Result<(), String> {
    let words: Vec<_> = argv.iter().map(|word| Word::literal(word)).collect();
    let texts: Vec<_> = shell_texts(argv).collect();
    for (at, word) in words.iter().enumerate() {
        if let Some((placeholder, form)) = spliced(&word.text, spec, known).filter(|_| texts.contains(&at)) {
            return Err(format!(
                "a shell would read the value of `{placeholder}` as code: make `run` a shell line, and write `{form}`"
            ));
        }
        if texts.contains(&at) || is_program_text(&words[..at], word) {
            continue;
        }
        if let Some(name) =
            variables_in(&word.text).find(|name| known.fields.contains(name) || is_list_or_path(name, spec))
        {
            return Err(format!("no shell reads a list, so `${name}` is not replaced: write `{{{name}}}`"));
        }
        let template = PathTemplate::parse(&word.text);
        let is_a_name = |name: &&str| check_field_name(name).is_ok() || is_list_or_path(name, spec);
        template.names().filter(is_a_name).try_for_each(|name| check_name(name, spec, known))?;
    }
    Ok(())
}
