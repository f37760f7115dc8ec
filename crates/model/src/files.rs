//! A module's `inputs` and `outputs`, and the paths that they give for one task.

use crate::{Fields, Member, Piece, Placeholder, Subject, WordTemplate, limits, module_variable};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What a host must know of a module's place in a declared pipeline.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeclaredFiles {
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// The modules that it follows or gathers.
    pub followed: Vec<String>,
    /// The places outside the submitter's directory that a container needs, and whether tasks write there.
    pub mounts: BTreeMap<String, bool>,
    /// `{.}` and its like in an argv list are ours, and not those of a program in it such as GNU parallel.
    pub takes_path_forms: bool,
    /// Set in every module of an app in which some module has outputs.
    pub key: Option<KeySources>,
}

/// What a module's command names, and so what its tasks' keys must cover.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeySources {
    /// The words of `run` and the values of `environments`. Any of them may name a file, once `~` and each `$NAME` in
    /// it are replaced.
    pub words: Vec<String>,
    pub variables: Vec<String>,
    /// The script may read all of `gathered.jsonl`, and not only its members' outputs.
    pub reads_members: bool,
    pub gang: Option<u32>,
}

/// What `"${align[@]}"` and its like hold, by variable.
pub type Lists = BTreeMap<String, Vec<String>>;

impl DeclaredFiles {
    /// The variables of its shell line that hold lists.
    pub fn list_names(&self) -> impl Iterator<Item = String> {
        let paths =
            [("inputs", &self.inputs), ("outputs", &self.outputs)].into_iter().filter(|(_, paths)| !paths.is_empty());
        paths.map(|(name, _)| name.into()).chain(self.followed.iter().map(|module| module_variable(module)))
    }

    /// Each followed module has a list, even if it has no member.
    pub fn lists<'a>(&self, members: impl IntoIterator<Item = &'a Member>) -> Lists {
        let mut lists: Lists = self.followed.iter().map(|name| (module_variable(name), Vec::new())).collect();
        for member in members {
            lists.entry(module_variable(&member.module)).or_default().extend(member.words());
        }
        lists
    }
}

impl Member {
    /// Its outputs, or its body if it declares none.
    pub fn words(&self) -> Vec<String> {
        let outputs = self.product.as_ref().map(|product| &product.outputs).filter(|outputs| !outputs.is_empty());
        outputs.cloned().unwrap_or_else(|| vec![self.body.to_string()])
    }
}

/// One task's declared paths, as its script names them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TaskPaths {
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
}

/// What the placeholders stand for in one task.
#[derive(Clone, Copy)]
pub struct TaskValues<'a> {
    pub body: &'a [u8],
    pub fields: &'a Fields,
    pub lists: &'a Lists,
}

impl<'a> TaskValues<'a> {
    pub fn of(self, subject: &Subject, paths: &'a TaskPaths) -> Option<Vec<&'a [u8]>> {
        let all = |list: &'a [String]| Some(list.iter().map(String::as_bytes).collect());
        match subject {
            Subject::Body => Some(vec![self.body]),
            Subject::Name(name) => match name.as_str() {
                "input" => all(paths.inputs.get(..1)?),
                "output" => all(paths.outputs.get(..1)?),
                "inputs" => all(&paths.inputs),
                "outputs" => all(&paths.outputs),
                name => {
                    all(self.lists.get(name).map(Vec::as_slice).or(self.fields.get(name).map(std::slice::from_ref))?)
                }
            },
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathRole {
    Input,
    Output,
    Log,
}

impl std::fmt::Display for PathRole {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Input => "input",
            Self::Output => "output",
            Self::Log => "log",
        })
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct PathError {
    pub role: PathRole,
    /// Which of the module's `inputs` or `outputs` is at fault.
    pub index: usize,
    pub message: String,
}

/// One item of `inputs` or `outputs`.
pub struct PathTemplate {
    pub text: String,
    pub template: WordTemplate,
}

impl PathTemplate {
    /// All braces count, so that a mistyped name is an error and not part of a path.
    pub fn parse(text: &str) -> Self {
        let counts = |subject: &Subject| !matches!(subject, Subject::Name(name) if name.ends_with(['.', '/']));
        Self { text: text.into(), template: WordTemplate::parse(text, counts) }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.template.placeholders().filter_map(|placeholder| match &placeholder.subject {
            Subject::Name(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// The directory that is written before the first placeholder, with its last `/`.
    pub fn directory(&self) -> &str {
        let literal = if let Some(Piece::Text(text)) = self.template.pieces.first() { text.len() } else { 0 };
        &self.text[..self.text[..literal].rfind('/').map_or(0, |slash| slash + 1)]
    }

    pub fn expand(&self, role: PathRole, values: TaskValues, paths: &TaskPaths) -> Result<Vec<String>, String> {
        let text = &self.text;
        let unknown = |placeholder| format!("the {role} `{text}` names {placeholder}, which this task does not have");
        let words = self.template.expand_lists(|subject| values.of(subject, paths)).map_err(unknown)?;
        let check = |word: Vec<u8>| match String::from_utf8(word) {
            Err(_) => Err(format!("the {role} `{text}` gives a path that is not UTF-8")),
            Ok(path) if path.is_empty() => Err(format!("the {role} `{text}` gives an empty path")),
            Ok(path) if path.len() > limits::PATH_BYTES => {
                Err(format!("the {role} `{text}` gives a path that is past the limit of {} bytes", limits::PATH_BYTES))
            }
            Ok(path) if role != PathRole::Input && self.is_left_by(&path, values.fields) => {
                Err(format!("a value leads the {role} `{text}` out of its directory, to `{path}`"))
            }
            Ok(path) => Ok(path),
        };
        words.into_iter().map(check).collect()
    }

    /// An output that starts with the body or with another path, as `{.}.gz` does, goes wherever that is.
    fn is_left_by(&self, path: &str, fields: &Fields) -> bool {
        let is_field = |it: &Placeholder| matches!(&it.subject, Subject::Name(name) if fields.contains_key(name));
        let starts_with_a_path =
            matches!(self.template.pieces.first(), Some(Piece::Placeholder(first)) if !is_field(first));
        let steps_up = |path: &str| path.split('/').filter(|part| *part == "..").count();
        if starts_with_a_path {
            let mut later = self.names().filter_map(|name| fields.get(name));
            return later.any(|value| steps_up(value) > 0);
        }
        let names_nothing = || path[self.directory().len()..].split('/').all(|part| matches!(part, "" | "."));
        self.template.placeholders().next().is_some()
            && (steps_up(path) > steps_up(&self.text)
                || path.starts_with('/') != self.text.starts_with('/')
                || names_nothing())
    }
}

pub struct PathTemplates {
    pub inputs: Vec<PathTemplate>,
    pub outputs: Vec<PathTemplate>,
}

impl PathTemplates {
    pub fn of(files: &DeclaredFiles) -> Self {
        let parse = |texts: &[String]| texts.iter().map(|text| PathTemplate::parse(text)).collect();
        Self { inputs: parse(&files.inputs), outputs: parse(&files.outputs) }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.inputs.iter().chain(&self.outputs).flat_map(PathTemplate::names)
    }

    /// Whether the paths depend on the tasks that the module follows or gathers.
    pub fn name_lists(&self, files: &DeclaredFiles) -> bool {
        files.followed.iter().map(|module| module_variable(module)).any(|list| self.names().any(|name| name == list))
    }

    /// An output may be named after the inputs.
    pub fn expand(&self, values: TaskValues) -> Result<TaskPaths, PathError> {
        let mut paths = TaskPaths::default();
        for (role, templates) in [(PathRole::Input, &self.inputs), (PathRole::Output, &self.outputs)] {
            for (index, template) in templates.iter().enumerate() {
                let more =
                    template.expand(role, values, &paths).map_err(|message| PathError { role, index, message })?;
                if role == PathRole::Input { &mut paths.inputs } else { &mut paths.outputs }.extend(more);
            }
        }
        Ok(paths)
    }
}

pub fn has_script_name(path: &std::path::Path) -> bool {
    const EXTENSIONS: [&str; 10] = ["sh", "bash", "zsh", "py", "pl", "r", "rb", "js", "jl", "lua"];
    path.extension().is_some_and(|own| EXTENSIONS.iter().any(|extension| own.eq_ignore_ascii_case(extension)))
}

/// The name by which a server knows a path, whichever way it is spelled. Links are not followed.
/// It ends in `/`, so that all that lies in a directory starts with the directory's name.
pub fn full_path(dir: &str, path: &str) -> String {
    let mut full = String::with_capacity(dir.len() + path.len() + 2);
    full.push('/');
    for part in (if path.starts_with('/') { "" } else { dir }).split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => full.truncate(full[..full.len() - 1].rfind('/').map_or(1, |slash| slash + 1)),
            name => full.extend([name, "/"]),
        }
    }
    full
}

/// A full path and the directories above it, the longest first.
pub fn full_ancestors(full: &str) -> impl Iterator<Item = &str> {
    full.rmatch_indices('/').map(|(slash, _)| &full[..=slash])
}

/// A full path as a user in `dir` would write it.
pub fn short_path<'a>(dir: &str, full: &'a str) -> &'a str {
    let short = full.strip_prefix(dir).and_then(|rest| rest.strip_prefix('/')).unwrap_or(full);
    short.strip_suffix('/').unwrap_or(short)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outputs(template: &str, body: &str, value: &str) -> Result<Vec<String>, String> {
        let files =
            DeclaredFiles { inputs: vec!["/in/a.fq".into()], outputs: vec![template.into()], ..Default::default() };
        let (fields, lists) =
            ([("x".into(), value.into())].into(), [("m".into(), vec!["a".into(), "b".into()])].into());
        let values = TaskValues { body: body.as_bytes(), fields: &fields, lists: &lists };
        PathTemplates::of(&files).expand(values).map(|paths| paths.outputs).map_err(|error| error.message)
    }

    #[test]
    fn paths_take_fields_the_body_inputs_and_lists() {
        assert_eq!(outputs("out/{x.}-{/.}.txt", "/d/e.fq", "v.1").unwrap(), ["out/v-e.txt"]);
        assert_eq!(outputs("{.}.gz", "../e.fq", "").unwrap(), ["../e.gz"]);
        assert_eq!(outputs("{input//}/{x}", "", "a/b").unwrap(), ["/in/a/b"]);
        assert_eq!(outputs("../{m}.idx", "", "").unwrap(), ["../a.idx", "../b.idx"]);
        assert!(outputs("{y}", "", "").unwrap_err().contains("{y}"));
    }

    #[test]
    fn no_value_leads_an_output_out_of_its_directory() {
        for (template, value) in
            [("out/{x}.txt", "../a"), ("{x}.txt", "/etc/a"), ("out/{x}", ""), ("out/{x}", "."), ("{//}/{x}", "..")]
        {
            assert!(
                outputs(template, "d/e", value).unwrap_err().contains("out of its directory"),
                "{template} {value}"
            );
        }
        assert!(outputs("out/{}", "../../e", "").is_err());
    }

    #[test]
    fn every_spelling_has_one_full_path() {
        for path in ["out/a", "./out//a/", "/w/out/a", "../w/x/../out/a", "../../../w/out/a"] {
            assert_eq!(full_path("/w", path), "/w/out/a/");
        }
        assert_eq!(Vec::from_iter(full_ancestors("/w/a/")), ["/w/a/", "/w/", "/"]);
        assert_eq!([short_path("/w", "/w/out/a/"), short_path("/w", "/wx/a/")], ["out/a", "/wx/a"]);
    }
}
