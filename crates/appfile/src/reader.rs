//! Typed access to the tree of one file. A method that gives nothing for a value that is set has reported why.

use crate::Context;
use crate::git::Checkouts;
use crate::report::{Report, Severity, SourceFile, Span, did_you_mean};
use crate::yaml::{self, Entry, Node, Value};
use scalebox_model::near_miss;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

pub(crate) struct Reader<'a> {
    pub context: &'a Context<'a>,
    pub report: &'a mut Report,
    /// None for an app that has no file.
    pub file: Option<Rc<SourceFile>>,
    /// Relative paths start here.
    pub dir: PathBuf,
    pub checkouts: Checkouts,
    pub module_names: Vec<String>,
}

/// The structural keys of one map, under their main spellings.
pub(crate) struct Fields(HashMap<&'static str, Node>);

impl Fields {
    pub fn get(&self, key: &str) -> &Node {
        static UNSET: Node = Node { at: Span { line: 1, column: 0, width: 0 }, value: Value::Null };
        self.0.get(key).unwrap_or(&UNSET)
    }
}

impl Reader<'_> {
    pub fn add(&mut self, severity: Severity, at: Span, message: impl AsRef<str>) {
        self.report.add(severity, self.file.as_ref().and_then(|file| file.at(at)), message.as_ref());
    }

    pub fn error(&mut self, at: Span, message: impl AsRef<str>) {
        self.add(Severity::Error, at, message);
    }

    pub fn check<T>(&mut self, at: Span, result: Result<T, String>) -> Option<T> {
        result.map_err(|message| self.error(at, message)).ok()
    }

    pub fn text<'n>(&mut self, node: &'n Node) -> Option<&'n str> {
        if matches!(node.value, Value::List(_) | Value::Map(_)) {
            self.error(node.at, "expected one value, not a list or map; quote a value that starts with `{` or `[`");
        }
        node.as_text().filter(|text| !text.is_empty())
    }

    pub fn string(&mut self, node: &Node) -> Option<String> {
        self.text(node).map(String::from)
    }

    pub fn parse<T>(&mut self, node: &Node, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        let result = parse(self.text(node)?);
        self.check(node.at, result)
    }

    /// The items that are set. Any other value than a list, or a string that holds one, is the only item.
    pub fn list(&mut self, node: &Node) -> Vec<Node> {
        let node = unfold(node).unwrap_or_else(|_| node.clone());
        let mut items = if let Value::List(items) = node.value { items } else { vec![node] };
        items.retain(|item| !item.is_unset());
        items
    }

    /// The items of a list, or of a text such as `a,b`.
    pub fn words(&mut self, node: &Node) -> Vec<(Span, String)> {
        let mut words = Vec::new();
        for item in self.list(node) {
            let split = self.text(&item).unwrap_or_default().split(',').map(str::trim);
            words.extend(split.filter(|word| !word.is_empty()).map(|word| (item.at, word.to_owned())));
        }
        words
    }

    /// The entries of a map, or of a string that holds one. A repeated key is an error.
    pub fn map(&mut self, node: &Node) -> Vec<Entry> {
        let mut entries = match self.check(node.at, unfold(node)).map(|node| node.value) {
            Some(Value::Map(entries)) => entries,
            Some(Value::Text { .. } | Value::List(_)) if !node.is_unset() => {
                self.error(node.at, "expected a map, with lines such as `key: value`");
                Vec::new()
            }
            _ => Vec::new(),
        };
        // In `{a:1}` YAML sees the key `a:1` with no value, and an unset value would be passed over.
        for Entry { key, at, .. } in
            entries.extract_if(.., |entry| entry.node.is_unset() && is_run_together(&entry.key))
        {
            self.error(
                at,
                format!("YAML reads `{key}` as one name with no value: write `NAME: VALUE`, with the space"),
            );
        }
        let mut lines = HashMap::new();
        entries.retain(|Entry { key, at, .. }| match lines.insert(key.clone(), at.line) {
            Some(line) => {
                self.error(*at, format!("`{key}` is repeated; it is also on line {line}"));
                false
            }
            None => true,
        });
        entries
    }

    /// Reads a map whose keys are fixed. Each key is given as its spellings, the main one first.
    /// `hint` may say where a misplaced key belongs.
    pub fn fields(&mut self, node: &Node, keys: &[&[&'static str]], hint: fn(&str) -> Option<String>) -> Fields {
        let mut fields = HashMap::new();
        for Entry { key, at, node } in self.map(node) {
            let Some(spellings) = keys.iter().find(|spellings| spellings.contains(&key.as_str())) else {
                let close = || Some(did_you_mean(&key, keys.concat())).filter(|close| !close.is_empty());
                let all = || format!("; the keys here are {}", keys.concat().join(", "));
                self.error(at, format!("unknown key `{key}`{}", hint(&key).or_else(close).unwrap_or_else(all)));
                continue;
            };
            if fields.contains_key(spellings[0]) {
                self.error(at, format!("`{key}` is repeated: `{}` are the same key", spellings.join("` and `")));
            }
            fields.entry(spellings[0]).or_insert(node);
        }
        Fields(fields)
    }

    /// An absolute path. `~/` is the home directory, and any other relative path starts at the app file.
    pub fn path(&self, written: &str) -> PathBuf {
        let in_home = written.strip_prefix("~/").zip(self.context.variable("HOME"));
        let path = in_home.map_or_else(|| self.dir.join(written), |(rest, home)| Path::new(home).join(rest));
        path.components().collect()
    }

    /// Settings are text, so a path that is not UTF-8 is an error.
    pub fn path_text(&mut self, written: &str) -> String {
        let path = self.path(written);
        if path.to_str().is_none() {
            self.report.error(None, format!("`{written}` stands for {}, which is not UTF-8", path.display()));
        }
        path.to_string_lossy().into()
    }

    /// A plain process starts where `run` was typed, but `./tool` in an app file is the one beside that file.
    pub fn find_beside_app(&mut self, program: &mut String) {
        let must_stay_relative = self.dir.to_str().is_none() && self.dir == self.context.working_dir;
        if program.contains('/') && self.path(program).is_file() && !must_stay_relative {
            *program = self.path_text(program);
        }
    }

    /// An error if the name is a slip for a known one, else a warning.
    pub fn unknown_name(&mut self, at: Span, kind: &str, name: &str, known: &[&str]) {
        let message = format!("unknown {kind} `{name}`");
        match near_miss(name, known.iter().copied()) {
            Some(meant) => self.error(at, format!("{message}; did you mean `{meant}`?")),
            None => self.add(Severity::Warning, at, message + &did_you_mean(name, known.iter().copied())),
        }
    }

    pub fn check_module(&mut self, severity: Severity, at: Span, name: &str) {
        if !self.module_names.iter().any(|known| known == name) {
            let close = did_you_mean(name, self.module_names.iter().map(String::as_str));
            self.add(severity, at, format!("the app has no module `{name}`{close}"));
        }
    }
}

fn is_run_together(key: &str) -> bool {
    key.contains([':', '=', ' '])
}

/// The list or map that a string holds. Any other node stays as it is.
pub(crate) fn unfold(node: &Node) -> Result<Node, String> {
    let holds_yaml = |text: &&str| text.trim_start().starts_with(['[', '{']) || text.trim_start().starts_with("- ");
    let Some(text) = node.as_text().filter(holds_yaml) else { return Ok(node.clone()) };
    let mut inner = yaml::parse(text).map_err(|(_, cause)| format!("in `{text}`: {cause}"))?;
    inner.move_to(node.at);
    Ok(inner)
}

pub(crate) fn is_map(node: &Node) -> bool {
    matches!(node.value, Value::Map(_)) || node.as_text().is_some_and(|text| text.trim_start().starts_with('{'))
}
