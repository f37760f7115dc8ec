//! Reads what stands under `arguments` and `parameters`, as a table of settings directs.

use crate::app::TOP_KEYS;
use crate::git::hide_credentials;
use crate::module::MODULE_KEYS;
use crate::reader::{Fields, Reader, is_map};
use crate::report::{Severity, Span, did_you_mean};
use crate::setting_table::{APP_SETTINGS, MODULE_SETTINGS, NEEDLESS};
use crate::setting_values::{flag, number, whole};
use crate::yaml::{Entry, Node, Value};
use scalebox_model::{meant_resource, near_miss};
use std::collections::BTreeMap;

pub(crate) struct Setting<T> {
    /// Its spellings, the main one first.
    pub names: &'static [&'static str],
    /// One line, for the reference page and for messages about a bad value.
    pub doc: &'static str,
    pub kind: Kind<T>,
}

/// The values that a setting takes, and where they go.
pub(crate) enum Kind<T> {
    Flag(fn(&mut T, bool)),
    /// From the first bound to the second.
    Whole(u64, u64, fn(&mut T, u64)),
    /// Not negative, fractions allowed.
    Number(fn(&mut T, f64)),
    Text(fn(&mut T, &str) -> Result<(), String>),
    /// A list, a map or a path.
    Custom(fn(&mut Reader, &mut T, &Node)),
}

/// The settings of one app or module as they were written.
pub(crate) struct Written<T: 'static> {
    known: Vec<(&'static Setting<T>, Entry)>,
    pub unknown: Vec<Unknown>,
    /// All of them under their flattened names.
    pub texts: BTreeMap<String, String>,
}

/// A setting that the table lacks. Apps carry settings of their own, so only a slip for a known name is an error.
pub(crate) struct Unknown {
    pub name: String,
    pub at: Span,
    pub severity: Severity,
    pub message: String,
}

/// `start_task` as it was called before 2026. Apps still carry it, and it does nothing.
pub(crate) const OLD_START_TASK: &str = "start_message";

pub(crate) fn find<T>(table: &'static [Setting<T>], name: &str) -> Option<&'static Setting<T>> {
    table.iter().find(|setting| setting.names.contains(&name))
}

/// The hint for a setting that stands among structural keys.
pub(crate) fn misplaced<T>(table: &'static [Setting<T>], key: &str, under: &str) -> Option<String> {
    find(table, key).map(|_| format!("; it is a setting, and belongs under {under}"))
}

/// `a: {b: 1}` as `a.b: 1`, without the values that are unset.
pub(crate) fn flatten(entry: Entry) -> Vec<Entry> {
    let Value::Map(children) = entry.node.value else {
        return if entry.node.is_unset() { Vec::new() } else { vec![entry] };
    };
    children
        .into_iter()
        .flat_map(|child| flatten(Entry { key: format!("{}.{}", entry.key, child.key), ..child }))
        .collect()
}

/// The settings that stand among the structural keys, as one more map for [`collect`].
pub(crate) fn among_keys(fields: &Fields, names: &[&str]) -> Node {
    let entry = |name: &&str| Entry { key: (*name).into(), at: fields.get(name).at, node: fields.get(name).clone() };
    Node { at: Span::line(1), value: Value::Map(names.iter().map(entry).collect()) }
}

pub(crate) fn collect<T>(reader: &mut Reader, table: &'static [Setting<T>], maps: &[&Node]) -> Written<T> {
    let mut written = Written { known: Vec::new(), unknown: Vec::new(), texts: BTreeMap::new() };
    let entries: Vec<_> = maps.iter().flat_map(|map| reader.map(map)).collect();
    for entry in entries.into_iter().filter(|entry| !entry.node.is_unset()) {
        let leaves = flatten(entry.clone()).into_iter();
        written.texts.extend(leaves.map(|leaf| (leaf.key, hide_credentials(&leaf.node.to_text()))));
        let (name, inner_key) = entry.key.split_once('.').map_or((&*entry.key, None), |(name, key)| (name, Some(key)));
        if let Some(setting) = find(table, name) {
            let (at, mut node) = (entry.at, entry.node);
            if let Some(key) = inner_key {
                node = Node { at, value: Value::Map(vec![Entry { key: key.into(), at, node }]) };
            }
            written.add(reader, setting, Entry { key: name.into(), at, node });
        } else if NEEDLESS.contains(&name) {
            crate::left_out::note_setting(reader, entry.at, name);
        } else {
            let (severity, hint) = match slip_hint(table, name) {
                Some(hint) => (Severity::Error, hint),
                None if name == OLD_START_TASK => (Severity::Warning, "; it adds no task: write `start_task`".into()),
                None => (Severity::Warning, did_you_mean(name, names_of(table).chain(NEEDLESS.iter().copied()))),
            };
            let message = format!("unknown setting `{}`{hint}", entry.key);
            written.unknown.push(Unknown { name: entry.key, at: entry.at, severity, message });
        }
    }
    written
}

fn names_of<T>(table: &'static [Setting<T>]) -> impl Iterator<Item = &'static str> {
    table.iter().flat_map(|setting| setting.names).copied()
}

/// What was meant, if `name` is a known name that is mistyped or stands in the wrong place.
fn slip_hint<T>(table: &'static [Setting<T>], name: &str) -> Option<String> {
    let is_key = |keys: &[&[&str]]| keys.concat().contains(&name) && !["name", "label", "version"].contains(&name);
    let elsewhere = names_of(MODULE_SETTINGS).chain(names_of(APP_SETTINGS));
    let resource = name.strip_prefix("slot_req_").unwrap_or(name);
    misplaced(MODULE_SETTINGS, name, "a module's `parameters`")
        .or_else(|| misplaced(APP_SETTINGS, name, "the app's `parameters`"))
        .or_else(|| {
            (is_key(MODULE_KEYS) || is_key(TOP_KEYS)).then(|| "; it is a key, and stands beside `parameters`".into())
        })
        .or_else(|| near_miss(name, names_of(table).chain(elsewhere)).map(|meant| format!("; did you mean `{meant}`?")))
        .or_else(|| {
            meant_resource(resource).map(|meant| format!("; did you mean a module's `slot_req: {{{meant}: …}}`?"))
        })
}

impl<T> Written<T> {
    fn add(&mut self, reader: &mut Reader, setting: &'static Setting<T>, entry: Entry) {
        let Some((_, earlier)) = self.known.iter_mut().find(|(known, _)| known.names == setting.names) else {
            return self.known.push((setting, entry));
        };
        if let (Value::Map(entries), true) = (&mut earlier.node.value, is_map(&entry.node)) {
            entries.extend(reader.map(&entry.node));
        } else if earlier.node.to_text() != entry.node.to_text() {
            let (name, line) = (&earlier.key, earlier.at.line);
            reader.error(entry.at, format!("`{}` is repeated: `{name}` on line {line} has another value", entry.key));
        }
    }

    pub fn place_of(&self, name: &str) -> Option<Span> {
        self.known.iter().find(|(setting, _)| setting.names[0] == name).map(|(_, entry)| entry.node.at)
    }

    pub fn apply(&self, reader: &mut Reader, target: &mut T) {
        for (setting, Entry { key, node, .. }) in &self.known {
            let mut scalar = |set: &mut dyn FnMut(&str) -> Result<(), String>| {
                reader.parse(node, |text| {
                    set(text.trim()).map_err(|cause| format!("bad `{key}`: {cause}\n{}", setting.doc))
                });
            };
            match setting.kind {
                Kind::Flag(set) => scalar(&mut |text| flag(text).map(|value| set(target, value))),
                Kind::Whole(least, most, set) => scalar(&mut |text| whole(text, least, most).map(|n| set(target, n))),
                Kind::Number(set) => scalar(&mut |text| number(text).map(|value| set(target, value))),
                Kind::Text(set) => scalar(&mut |text| set(target, text)),
                Kind::Custom(read) => read(reader, target, node),
            }
        }
    }
}
